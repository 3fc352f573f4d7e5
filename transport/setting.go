package transport

import "fmt"

// SettingError reports a setting that is wrong or cannot be met.
type SettingError struct {
	Name  string // the variable, such as WEFT_SOCKET_IFNAME
	Value string
	Err   error // the cause and the remedy
}

func (e *SettingError) Error() string {
	return fmt.Sprintf("%s=%q: %v", e.Name, e.Value, e.Err)
}

func (e *SettingError) Unwrap() error { return e.Err }
