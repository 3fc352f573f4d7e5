package transport

import (
	"errors"
	"fmt"
)

// Encryption says which traffic is encrypted, as WEFT_ENCRYPT does. All the ranks
// of a job have the same.
type Encryption uint8

const (
	// EncryptAuto encrypts the TCP traffic that leaves the host.
	EncryptAuto Encryption = iota

	// EncryptAlways also encrypts TCP within a host, and passes over every
	// transport that is not [Confidential].
	EncryptAlways

	// EncryptOff leaves data in the clear, under a checksum.
	EncryptOff
)

const encryptSetting = "WEFT_ENCRYPT"

var errNotConfidential = errors.New("it does not encrypt, and " + encryptSetting + " is always")

func (e Encryption) String() string {
	switch e {
	case EncryptAuto:
		return "auto"
	case EncryptAlways:
		return "always"
	case EncryptOff:
		return "off"
	default:
		return fmt.Sprint(uint8(e))
	}
}

// Confidential is a Transport that says whether it can honour [EncryptAlways].
type Confidential interface {
	// Confidential reports whether, opened with EncryptAlways, it encrypts and
	// authenticates every byte that it gives to a network.
	Confidential() bool
}

func (e Encryption) check() error {
	if e > EncryptOff {
		return &SettingError{Name: encryptSetting, Value: e.String(), Err: errors.New("want auto, always or off")}
	}
	return nil
}

func (e Encryption) allows(t Transport) bool {
	c, ok := t.(Confidential)
	return e != EncryptAlways || ok && c.Confidential()
}
