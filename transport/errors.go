package transport

import (
	"github.com/weftccl/weft/internal/base/errs"
	"github.com/weftccl/weft/transport/internal/negotiate"
)

// ErrNotApplicable is wrapped by an error of [Endpoint.Connect] to say that the
// transport is not meant for this link, as shared memory is not between hosts.
// The registry then tries the next one without warning of a downgrade.
var ErrNotApplicable = negotiate.ErrNotApplicable

// NoDeviceError is an error of [Transport.Open] that also lists the devices it
// found and passed over, so that the registry can report them.
type NoDeviceError struct {
	Devices []Device
	Err     error
}

func (e *NoDeviceError) Error() string { return e.Err.Error() }

func (e *NoDeviceError) Unwrap() error { return e.Err }

// SettingError reports a setting that is wrong or cannot be met. Name is the
// variable, such as WEFT_SOCKET_IFNAME, Value is what it was set to, and Err gives
// the cause and the remedy.
type SettingError = errs.SettingError
