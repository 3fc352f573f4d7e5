package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/weftccl/weft/internal/base/tuning"
)

// prepare builds the programs that the tables need.
func (r *runner) prepare(ctx context.Context, tables []*table) error {
	if r.weft == "" {
		self, _ := os.Executable()
		r.weft = filepath.Join(filepath.Dir(self), "weft")
		if !isFile(r.weft) {
			r.weft = filepath.Join(r.dir, "weft")
			if err := buildWeft(ctx, ".", r.weft); err != nil {
				return fmt.Errorf("building weft (--weft names a binary instead): %w", err)
			}
		}
	}
	if r.protected {
		if err := r.buildProtected(ctx); err != nil {
			return err
		}
	}
	if r.revision != "" {
		return r.buildRevision(ctx)
	}
	if slices.ContainsFunc(tables, func(t *table) bool { return t.Against == againstPeers }) {
		return r.findPeers(ctx)
	}
	return nil
}

func isFile(path string) bool {
	info, err := os.Stat(path)
	return err == nil && !info.IsDir()
}

// build runs one step of a build, whose output matters only if it fails.
func build(ctx context.Context, command ...string) error {
	if out, err := exec.CommandContext(ctx, command[0], command[1:]...).CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w\n%s", strings.Join(command, " "), err, out)
	}
	return nil
}

func buildWeft(ctx context.Context, source, binary string, flags ...string) error {
	return build(ctx, slices.Concat([]string{"go", "build", "-C", source, "-o", binary}, flags, []string{"github.com/weftccl/weft/cmd/weft"})...)
}

// buildProtected builds a weft that takes loopback for a network, unless there is one beside the other.
func (r *runner) buildProtected(ctx context.Context) error {
	r.other = r.weft + "-protected"
	if isFile(r.other) {
		return nil
	}
	r.other = filepath.Join(r.dir, "weft-protected")
	return buildWeft(ctx, ".", r.other, "-ldflags=-X github.com/weftccl/weft/internal/base/tuning.off="+string(tuning.PlainInHost))
}

// buildRevision builds from a clone, which leaves the user's checkout alone.
func (r *runner) buildRevision(ctx context.Context) (err error) {
	if isFile(r.revision) {
		r.other, err = filepath.Abs(r.revision)
		return err
	}
	out, err := exec.CommandContext(ctx, "git", "rev-parse", "--show-toplevel", "--verify", "--end-of-options", r.revision+"^{commit}").Output()
	if err != nil {
		return fmt.Errorf("--revision %q: want a binary of weft, or a commit of the git repository that this runs in: %w", r.revision, err)
	}
	repository, commit, _ := strings.Cut(strings.TrimSpace(string(out)), "\n")
	source := filepath.Join(r.dir, "source")
	if err := build(ctx, "git", "clone", "--shared", "--no-checkout", repository, source); err != nil {
		return err
	}
	if err := build(ctx, "git", "-C", source, "checkout", commit); err != nil {
		return err
	}
	r.other = filepath.Join(r.dir, "revision")
	return buildWeft(ctx, source, r.other)
}
