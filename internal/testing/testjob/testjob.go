// Package testjob runs a function on each rank of a weft job, for tests.
package testjob

import (
	"context"
	"errors"
	"log/slog"
	"testing"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/testing/testrank"
)

// Body is what each rank does between Join and Close.
type Body = func(context.Context, *weft.Comm) error

// Option edits one rank's Config, in which Rank and Size are already set.
type Option = func(*weft.Config)

// Join joins n ranks in this process, on loopback, with their logs discarded.
// The caller closes them.
func Join(ctx context.Context, n int, options ...Option) ([]*weft.Comm, []error) {
	comms := make([]*weft.Comm, n)
	errs := make([]error, n)
	store := new(testrank.Store)
	testrank.Each(n, func(rank int) {
		// With a Store, Addr only shows which network to use.
		cfg := weft.Config{Rank: rank, Size: n, Addr: "127.0.0.1:1", Store: store, Log: slog.New(slog.DiscardHandler)}
		for _, edit := range options {
			edit(&cfg)
		}
		comms[rank], errs[rank] = weft.Join(ctx, cfg)
	})
	return comms, errs
}

// Run runs body on each of n ranks in this process. An error on one fails the
// test and stops the others.
func Run(tb testing.TB, n int, body Body, options ...Option) {
	tb.Helper()
	ctx, cancel := context.WithTimeout(tb.Context(), testrank.Timeout)
	defer cancel()
	comms, errs := Join(ctx, n, options...)
	testrank.Each(n, func(rank int) {
		c, err := comms[rank], errs[rank]
		if err != nil {
			tb.Errorf("rank %d: %v", rank, err)
			return
		}
		if err := body(ctx, c); err != nil {
			tb.Errorf("rank %d: %v", rank, err)
			c.Abort(err)
		}
		if err := c.Close(); err != nil {
			tb.Errorf("rank %d: Close: %v", rank, err)
		}
	})
}

// Role makes a role for [testrank.Main] that joins the job which its
// environment describes, runs body and closes.
func Role(body Body, options ...Option) func() error {
	return func() error {
		ctx, cancel := context.WithTimeout(context.Background(), testrank.Timeout)
		defer cancel()
		cfg, err := weft.ConfigFromEnv()
		if err != nil {
			return err
		}
		for _, edit := range options {
			edit(&cfg)
		}
		c, err := weft.Join(ctx, cfg)
		if err != nil {
			return err
		}
		return errors.Join(body(ctx, c), c.Close())
	}
}
