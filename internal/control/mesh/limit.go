package mesh

import (
	"errors"
	"fmt"
	"syscall"
)

// DescriptorLimit returns how many descriptors this process may have open.
func DescriptorLimit() uint64 {
	var limit syscall.Rlimit
	if syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit) != nil {
		return 1<<64 - 1
	}
	return limit.Cur
}

// LimitRemedy tells a user how to get more descriptors.
const LimitRemedy = "raise it with `ulimit -n 65536`, or with the container's or service's nofile limit"

// ExplainLimit adds the remedy to an error caused by running out of descriptors.
func ExplainLimit(err error) error {
	if !errors.Is(err, syscall.EMFILE) || errors.As(err, new(limitError)) {
		return err
	}
	return limitError{err}
}

type limitError struct{ error }

func (e limitError) Unwrap() error { return e.error }

func (e limitError) Error() string {
	return fmt.Sprintf("%v: the limit on open files is %d; %s", e.error, DescriptorLimit(), LimitRemedy)
}
