// Package errs defines weft's error types, once for every layer. The public
// packages export them as aliases.
package errs

import (
	"errors"
	"fmt"
)

// ErrClosed is the error of a call on a closed communicator.
var ErrClosed = errors.New("weft: the communicator is closed")

// RankError names the rank that broke a communicator.
type RankError struct {
	Rank  int // as numbered in the communicator that reports it
	Host  string
	Cause error
	ID    int // the member's, which is the same in every communicator
}

func (e *RankError) Error() string {
	return fmt.Sprintf("rank %d on %s%s: %v", e.Rank, e.Host, Member(e.Rank, e.ID), e.Cause)
}

// Member gives a member's ID, to follow its rank, if the two differ.
func Member(rank, id int) string {
	if id == rank {
		return ""
	}
	return fmt.Sprintf(" (member %d)", id)
}

func (e *RankError) Unwrap() error { return e.Cause }

// MismatchError shows two ranks that made different calls: rank Ranks[i] made Calls[i].
type MismatchError struct {
	Ranks [2]int
	Calls [2]string
	IDs   [2]int // the members'
}

// Mismatch returns the error for two ranks' calls, with the lower rank first.
func Mismatch(a int, callA string, b int, callB string) *MismatchError {
	if b < a {
		return Mismatch(b, callB, a, callA)
	}
	return &MismatchError{Ranks: [2]int{a, b}, Calls: [2]string{callA, callB}, IDs: [2]int{a, b}}
}

func (e *MismatchError) Error() string {
	return fmt.Sprintf("mismatched calls: rank %d%s called %s, but rank %d%s called %s",
		e.Ranks[0], Member(e.Ranks[0], e.IDs[0]), e.Calls[0], e.Ranks[1], Member(e.Ranks[1], e.IDs[1]), e.Calls[1])
}

// ArgumentError reports a call that was refused before it started.
type ArgumentError struct {
	Call string // such as "AllReduce"
	Err  error  // the cause and the remedy
}

func (e *ArgumentError) Error() string { return fmt.Sprintf("weft: %s: %v", e.Call, e.Err) }

func (e *ArgumentError) Unwrap() error { return e.Err }

// SettingError reports a setting that is wrong or cannot be met.
type SettingError struct {
	Name  string // the variable, such as WEFT_SOCKET_IFNAME
	Value string
	Err   error // the cause and the remedy
}

func (e *SettingError) Error() string { return fmt.Sprintf("%s=%q: %v", e.Name, e.Value, e.Err) }

func (e *SettingError) Unwrap() error { return e.Err }

// ErrPeerSetting says that the other end of a link had a *SettingError.
var ErrPeerSetting = errors.New("a setting cannot be met")

// IsSetting reports whether err wraps a *SettingError.
func IsSetting(err error) bool {
	_, ok := errors.AsType[*SettingError](err)
	return ok
}
