package main

// #include "api.h"
import "C"

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"
	"unsafe"
)

const (
	maxStoreValue = 64 << 20
	maxStorePause = 250 * time.Millisecond
)

// A callerStore is a weft.Store made of a C caller's functions.
type callerStore struct {
	mu        sync.Mutex
	functions *C.weft_store // nil once the join is over, when the caller may free them
}

func (s *callerStore) detach() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.functions = nil
}

// call runs the caller's set or get, and returns its result unless it failed.
func (s *callerStore) call(set bool, key string, value []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.functions == nil {
		return 0, errors.New("the store was used after the join")
	}
	cKey := (*C.char)(unsafe.Pointer(unsafe.StringData(key + "\x00")))
	data, size := unsafe.Pointer(unsafe.SliceData(value)), C.size_t(len(value))
	if set {
		if C.weft_store_set(s.functions, cKey, data, size) != 0 {
			return 0, fmt.Errorf("the store failed to set %q", key)
		}
		return 0, nil
	}
	n := C.weft_store_get(s.functions, cKey, data, size)
	if n < C.WEFT_STORE_MISSING || n > maxStoreValue {
		return 0, fmt.Errorf("the store failed to get %q", key)
	}
	return int(n), nil
}

func (s *callerStore) Set(_ context.Context, key string, value []byte) error {
	_, err := s.call(true, key, value)
	return err
}

// Get polls, since a function that waited in C could not be cancelled.
func (s *callerStore) Get(ctx context.Context, key string) ([]byte, error) {
	value := make([]byte, 4096)
	for pause := time.Millisecond; ; pause = min(pause*3/2, maxStorePause) {
		n, err := s.call(false, key, value)
		switch {
		case err != nil:
			return nil, err
		case n > len(value):
			value = make([]byte, n)
		case n != C.WEFT_STORE_MISSING:
			return value[:n], nil
		}
		select {
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		case <-time.After(pause):
		}
	}
}
