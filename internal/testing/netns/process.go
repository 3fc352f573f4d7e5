package netns

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"strconv"

	"github.com/weftccl/weft/internal/testing/testenv"
)

// initScript is process 1 of a host. It gives the host its name, /proc and /sys,
// and reaps orphans until its input ends. The kernel then kills every process
// of the host and frees its namespaces, even if the test binary was killed.
const initScript = `mount -t proc proc /proc; mount -t sysfs sysfs /sys
echo "$0" >/proc/sys/kernel/hostname; echo; cat; exit`

// boot starts the host's process 1, which holds its namespaces until the test ends.
func (h *Host) boot() {
	h.tb.Helper()
	var complaint testenv.Log
	cmd := exec.Command("sh", "-ec", initScript, h.Name)
	cmd.SysProcAttr = newNamespaces()
	cmd.Stderr = &complaint
	input, _ := cmd.StdinPipe()   // Start reports a lack of descriptors too
	output, _ := cmd.StdoutPipe() // likewise
	if err := cmd.Start(); err != nil {
		testenv.Missing(h.tb, "needs namespaces: %v", err)
	}
	h.pid = strconv.Itoa(cmd.Process.Pid)
	h.tb.Cleanup(func() {
		_ = input.Close()
		// Process 1 cannot end before the others are reaped.
		for _, p := range h.started {
			_, _ = p.Wait()
		}
		_ = cmd.Wait()
	})
	if _, err := output.Read(make([]byte, 1)); err != nil {
		testenv.Missing(h.tb, "needs to mount /proc and /sys in a namespace: %s", &complaint)
	}
}

// Cmd is a command on a host. Its Process is the program itself, so every
// signal reaches it. A Cmd literal runs on this machine.
type Cmd struct {
	*exec.Cmd
	host *Host
}

// Exec returns a command that runs on the host, and is killed when the test
// ends. Append to its Env to add variables.
func (h *Host) Exec(argv ...string) *Cmd {
	dir, _ := os.Getwd() // entering a mount namespace leaves it
	// nsenter would fork to enter the PID namespace, so Start does that.
	enter := []string{"--target", h.pid, "--net", "--ipc", "--uts", "--mount", "sh", "-c", `cd "$0" && exec "$@"`, dir}
	cmd := exec.CommandContext(h.tb.Context(), "nsenter", append(enter, argv...)...)
	cmd.Env = os.Environ()
	return &Cmd{cmd, h}
}

// Start starts the command in its host's PID namespace.
func (c *Cmd) Start() error {
	if c.host == nil {
		return c.Cmd.Start()
	}
	if err := startIn(c.host.pid, c.Cmd); err != nil {
		return err
	}
	c.host.mu.Lock()
	defer c.host.mu.Unlock()
	c.host.started = append(c.host.started, c.Process)
	return nil
}

// Run starts the command and waits for it.
func (c *Cmd) Run() error {
	if err := c.Start(); err != nil {
		return err
	}
	return c.Wait()
}

// Output runs the command and returns its standard output.
func (c *Cmd) Output() ([]byte, error) {
	var out bytes.Buffer
	c.Stdout = &out
	err := c.Run()
	return out.Bytes(), err
}

// CombinedOutput runs the command and returns both of its outputs.
func (c *Cmd) CombinedOutput() ([]byte, error) {
	var out bytes.Buffer
	c.Stdout, c.Stderr = &out, &out
	err := c.Run()
	return out.Bytes(), err
}

// RemoteShell returns the text of a script that stands in for ssh on other
// hosts: `script NAME COMMAND...` runs the command on this one, with env added,
// and exits with its status. It takes one command at a time, whose output is
// dropped. No process can enter a sibling PID namespace, hence the server.
func (h *Host) RemoteShell(env ...string) string {
	h.tb.Helper()
	dir := h.tb.TempDir()
	h.Run("mkfifo", dir+"/command", dir+"/status")
	server := h.Exec("sh", "-c", `while command=$(cat "$0/command"); do sh -c "$command"; echo $? >"$0/status"; done`, dir)
	server.Env = append(server.Env, env...)
	if err := server.Start(); err != nil {
		h.tb.Fatal(err)
	}
	return fmt.Sprintf(`#!/bin/sh
shift
printf %%s "$*" >'%[1]s/command'
exit "$(cat '%[1]s/status')"
`, dir)
}
