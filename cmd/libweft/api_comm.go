package main

// #include "api.h"
import "C"

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"strings"
	"sync/atomic"
	"unsafe"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/launch"
)

// A comm is what a weft_comm stands for.
type comm struct {
	*weft.Comm
	split atomic.Int64 // the request of its last started split or grow, or 0
}

// checkOrder refuses a collective while a started split is open. That runs on
// a goroutine of its own, so the ranks could differ on which of the two is first.
func (c *comm) checkOrder() error {
	split := c.split.Load()
	if split == 0 {
		return nil
	}
	if _, open := handles.Load(C.int64_t(split)); open {
		return badArgument("request %d is a split or a grow of this communicator; wait for it before the next collective", split)
	}
	c.split.CompareAndSwap(split, 0)
	return nil
}

// withComm runs f on the communicator behind a handle.
func withComm(handle C.weft_comm, f func(c *comm) C.weft_result) C.weft_result {
	c, err := lookUp[*comm](handle, "communicator")
	if err != nil {
		return outcome(err)
	}
	return f(c)
}

// create runs something that makes a communicator, and stores its handle in out.
func create(out *C.weft_comm, mode C.weft_mode, f func(context.Context) (*weft.Comm, error)) C.weft_result {
	if out == nil {
		return outcome(badArgument("the place for the new communicator is NULL"))
	}
	if err := checkMode(mode); err != nil {
		return outcome(err)
	}
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan struct{})
	var err error
	go func() {
		defer close(done)
		defer cancel()
		var c *weft.Comm
		c, err = f(ctx)
		if c != nil {
			*out = newHandle(&comm{Comm: c})
		} else {
			*out = 0
		}
	}()
	r := &request{done: done, cancel: cancel, wait: func() error { <-done; return err }}
	if mode == C.WEFT_BLOCK {
		return outcome(r.wait())
	}
	return newHandle(r)
}

//export weftJoin
func weftJoin(config *C.weft_config, out *C.weft_comm, mode C.weft_mode) C.weft_result {
	return join(config, out, mode, weft.Join)
}

//export weftJoinRunning
func weftJoinRunning(config *C.weft_config, out *C.weft_comm, mode C.weft_mode) C.weft_result {
	config.size = 0 // which asks the launcher
	if config.address != nil || config.store != nil {
		config.size = 1
	}
	return join(config, out, mode, weft.JoinRunning)
}

func join(config *C.weft_config, out *C.weft_comm, mode C.weft_mode, enter func(context.Context, weft.Config) (*weft.Comm, error)) C.weft_result {
	cfg, err := readConfig(config)
	if err != nil {
		return outcome(err)
	}
	return create(out, mode, func(ctx context.Context) (*weft.Comm, error) {
		if store, ok := cfg.Store.(*callerStore); ok {
			defer store.detach()
		}
		return enter(ctx, cfg)
	})
}

func readConfig(config *C.weft_config) (weft.Config, error) {
	cfg := weft.Config{Rank: int(config.rank), Size: int(config.size), Addr: C.GoString(config.address)}
	setting, err := withOverrides(config.settings)
	if err != nil {
		return cfg, err
	}
	switch {
	case cfg.Size == 0:
		job, err := launch.Detect(setting)
		if err != nil {
			return cfg, err
		}
		cfg = weft.Config{Rank: job.Rank, Size: job.Size, Addr: job.Addr, Store: job.Store, JobID: job.ID}
	case config.store == nil:
	case config.store.set == nil || config.store.get == nil:
		return cfg, badArgument("a store needs both set and get")
	default:
		functions := *config.store
		cfg.Store = &callerStore{functions: &functions}
	}
	err = cfg.ReadSettings(setting)
	hostOnlyIfAsked(&cfg, setting)
	return cfg, err
}

// withOverrides returns getenv, with a NULL-ended list of NAME=value put first.
func withOverrides(list **C.char) (func(string) string, error) {
	overrides := map[string]string{}
	for ; list != nil && *list != nil; list = (**C.char)(unsafe.Add(unsafe.Pointer(list), unsafe.Sizeof(*list))) {
		name, value, ok := strings.Cut(C.GoString(*list), "=")
		if !ok {
			return nil, badArgument("setting %q is not of the form NAME=value", name)
		}
		overrides[name] = value
	}
	return func(name string) string {
		if value, ok := overrides[name]; ok {
			return value
		}
		return getenv(name)
	}, nil
}

//export weftSplit
func weftSplit(handle C.weft_comm, color, key C.int, out *C.weft_comm, mode C.weft_mode) C.weft_result {
	return derive(handle, out, mode, func(ctx context.Context, c *comm) (*weft.Comm, error) { return c.Split(ctx, int(color), int(key)) })
}

//export weftGrow
func weftGrow(handle C.weft_comm, count C.int, out *C.weft_comm, mode C.weft_mode) C.weft_result {
	return derive(handle, out, mode, func(ctx context.Context, c *comm) (*weft.Comm, error) { return c.Grow(ctx, int(count)) })
}

// derive runs a collective that makes a communicator.
func derive(handle C.weft_comm, out *C.weft_comm, mode C.weft_mode, f func(context.Context, *comm) (*weft.Comm, error)) C.weft_result {
	return withComm(handle, func(c *comm) C.weft_result {
		if err := c.checkOrder(); err != nil {
			return outcome(err)
		}
		result := create(out, mode, func(ctx context.Context) (*weft.Comm, error) { return f(ctx, c) })
		if result > 0 {
			c.split.Store(int64(result))
		}
		return result
	})
}

//export weftSubgroup
func weftSubgroup(handle C.weft_comm, ranks *C.int, count C.size_t, out *C.weft_comm, mode C.weft_mode) C.weft_result {
	return fromRanks(handle, "ranks", ranks, count, out, mode, (*weft.Comm).Subgroup)
}

//export weftShrink
func weftShrink(handle C.weft_comm, exclude *C.int, count C.size_t, out *C.weft_comm, mode C.weft_mode) C.weft_result {
	return fromRanks(handle, "exclude", exclude, count, out, mode, (*weft.Comm).Shrink)
}

// fromRanks runs a method that makes a communicator from a list of ranks.
func fromRanks(handle C.weft_comm, name string, list *C.int, count C.size_t, out *C.weft_comm, mode C.weft_mode,
	method func(*weft.Comm, context.Context, ...int) (*weft.Comm, error),
) C.weft_result {
	return withComm(handle, func(c *comm) C.weft_result {
		args := buffers{elemSize: C.sizeof_int}
		args.bytes(name, unsafe.Pointer(list), count, 1)
		if args.err != nil {
			return outcome(args.err)
		}
		var ranks []int
		for _, rank := range unsafe.Slice(list, count) {
			ranks = append(ranks, int(rank))
		}
		return create(out, mode, func(ctx context.Context) (*weft.Comm, error) { return method(c.Comm, ctx, ranks...) })
	})
}

//export weftAbort
func weftAbort(handle C.weft_comm, cause *C.char) C.weft_result {
	return withComm(handle, func(c *comm) C.weft_result {
		text := C.GoString(cause)
		if text == "" {
			text = "no cause was given"
		}
		c.Abort(errors.New(text))
		return C.WEFT_OK
	})
}

//export weftClose
func weftClose(handle C.weft_comm) C.weft_result {
	return withComm(handle, func(c *comm) C.weft_result {
		handles.Delete(handle)
		return outcome(c.Close())
	})
}

//export weftRank
func weftRank(handle C.weft_comm) C.weft_result {
	return withComm(handle, func(c *comm) C.weft_result { return C.weft_result(c.Rank()) })
}

//export weftSize
func weftSize(handle C.weft_comm) C.weft_result {
	return withComm(handle, func(c *comm) C.weft_result { return C.weft_result(c.Size()) })
}

//export weftWaiting
func weftWaiting(handle C.weft_comm) C.weft_result {
	return withComm(handle, func(c *comm) C.weft_result { return C.weft_result(c.Waiting()) })
}

//export weftSharesGPU
func weftSharesGPU(handle C.weft_comm) C.weft_result {
	return withComm(handle, func(c *comm) C.weft_result {
		if c.SharesGPU() {
			return 1
		}
		return 0
	})
}

//export weftTimeout
func weftTimeout(handle C.weft_comm, seconds *C.double) C.weft_result {
	return withComm(handle, func(c *comm) C.weft_result {
		if seconds == nil {
			return outcome(badArgument("the place for the timeout is NULL"))
		}
		*seconds = C.double(c.Timeout().Seconds())
		return C.WEFT_OK
	})
}

//export weftMember
func weftMember(handle C.weft_comm, rank C.int, out *C.weft_member_info) C.weft_result {
	return withComm(handle, func(c *comm) C.weft_result {
		m := c.Member(int(rank))
		switch {
		case out == nil:
			return outcome(badArgument("the place for the member is NULL"))
		case m.ID < 0:
			return outcome(badArgument("there is no rank %d: the ranks are 0 to %d", rank, c.Size()-1))
		}
		*out = C.weft_member_info{id: C.int(m.ID), local_rank: C.int(m.LocalRank)}
		copyText(out.host[:], m.Host)
		copyText(out.address[:], c.Addr(int(rank)))
		return C.WEFT_OK
	})
}

// copyText leaves the last byte of a zeroed array for the NUL.
func copyText(dst []C.char, text string) {
	copy(unsafe.Slice((*byte)(unsafe.Pointer(&dst[0])), len(dst)-1), text)
}

//export weftStats
func weftStats(handle C.weft_comm, out unsafe.Pointer, capacity C.size_t) C.weft_result {
	return withComm(handle, func(c *comm) C.weft_result {
		args := buffers{elemSize: 1}
		room := args.bytes("the place for the text", out, capacity, 1)
		text, err := json.Marshal(c.Stats())
		if err := cmp.Or(args.err, err); err != nil {
			return outcome(err)
		}
		if len(text) < len(room) {
			copy(room, append(text, 0))
		}
		return C.weft_result(len(text))
	})
}
