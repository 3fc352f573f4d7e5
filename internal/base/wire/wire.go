// Package wire frames set-up and control messages, and encodes their fields. No
// input makes a reader panic, or allocate much more than it was sent.
package wire

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
)

// ErrMalformed reports a message that does not parse.
var ErrMalformed = errors.New("malformed message")

// Message is a message being built. Each method appends one field.
type Message []byte

// Uint appends a number.
func (m Message) Uint(v uint64) Message { return binary.AppendUvarint(m, v) }

// Int appends a number that is not negative.
func (m Message) Int(v int) Message { return m.Uint(uint64(v)) }

// Bool appends a flag.
func (m Message) Bool(v bool) Message {
	if v {
		return append(m, 1)
	}
	return append(m, 0)
}

// Bytes appends b and its length.
func (m Message) Bytes(b []byte) Message { return append(m.Int(len(b)), b...) }

// Text appends s and its length.
func (m Message) Text(s string) Message { return append(m.Int(len(s)), s...) }

// Reader takes fields off a message. After the first bad one, all read as zero.
type Reader struct {
	rest []byte
	bad  bool
}

// Read starts reading b.
func Read(b []byte) *Reader { return &Reader{rest: b} }

// Err reports whether any field so far was bad.
func (r *Reader) Err() error {
	if r.bad {
		return ErrMalformed
	}
	return nil
}

// Reject marks the message as bad.
func (r *Reader) Reject() { r.rest, r.bad = nil, true }

// Rest returns what has not been read.
func (r *Reader) Rest() []byte { return r.rest }

// Uint reads a number.
func (r *Reader) Uint() uint64 {
	v, n := binary.Uvarint(r.rest)
	if n <= 0 {
		r.Reject()
		return 0
	}
	r.rest = r.rest[n:]
	return v
}

// Below reads a number that must be less than limit.
func (r *Reader) Below(limit int) int {
	v := int(r.Uint())
	if v < 0 || v >= limit {
		r.Reject()
		return 0
	}
	return v
}

// Count reads the length of a list whose items take at least a byte each.
func (r *Reader) Count() int { return r.Below(len(r.rest)) }

// Bool reads a flag.
func (r *Reader) Bool() bool { return r.Below(2) == 1 }

// Bytes reads a field that shares the message's memory.
func (r *Reader) Bytes() []byte {
	n := r.Count()
	if n > len(r.rest) {
		r.Reject()
		return nil
	}
	b := r.rest[:n:n]
	r.rest = r.rest[n:]
	return b
}

// Text reads a string.
func (r *Reader) Text() string { return string(r.Bytes()) }

// AppendFrame appends one message, made of parts, in the form ReadFrame takes.
func AppendFrame(b []byte, parts ...[]byte) []byte {
	var size uint32
	for _, p := range parts {
		size += uint32(len(p))
	}
	b = binary.LittleEndian.AppendUint32(b, size)
	for _, p := range parts {
		b = append(b, p...)
	}
	return b
}

// WriteFrame sends one message.
func WriteFrame(w io.Writer, msg []byte) error {
	_, err := w.Write(AppendFrame(nil, msg))
	return err
}

// ReadFrame receives one message of at most limit bytes, and reads no further.
func ReadFrame(r io.Reader, limit int) ([]byte, error) {
	var header [4]byte
	if _, err := io.ReadFull(r, header[:]); err != nil {
		return nil, err
	}
	size := int64(binary.LittleEndian.Uint32(header[:]))
	if size > int64(limit) {
		return nil, fmt.Errorf("%w: %d bytes is over the limit of %d", ErrMalformed, size, limit)
	}
	// Memory follows the bytes that arrive, not the length that was claimed.
	msg, err := io.ReadAll(io.LimitReader(r, size))
	if err == nil && int64(len(msg)) < size {
		err = io.ErrUnexpectedEOF
	}
	return msg, err
}

// WriteJSON sends v as one frame, in one Write.
func WriteJSON(w io.Writer, v any) error {
	msg, err := json.Marshal(v)
	if err != nil {
		return err
	}
	return WriteFrame(w, msg)
}

// ReadJSON receives one frame of at most limit bytes into v. If the frame is too
// long or does not parse, the error is an ErrMalformed; any other is r's own.
func ReadJSON(r io.Reader, limit int, v any) error {
	msg, err := ReadFrame(r, limit)
	if err != nil {
		return err
	}
	if err := json.Unmarshal(msg, v); err != nil {
		return fmt.Errorf("%w: %w", ErrMalformed, err)
	}
	return nil
}
