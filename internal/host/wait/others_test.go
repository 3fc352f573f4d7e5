package wait

import "testing"

func TestWhichGoroutinesAreBusy(t *testing.T) {
	const weft = "\ngithub.com/weftccl/weft"
	for stack, want := range map[string]bool{
		"[sleep]:\ntime.Sleep(0x1)\nmain.main()":                                                  true,
		"[syscall]:\nos.(*File).Sync(0x1)\nmain.main()":                                           true,
		"[IO wait, 2 minutes]:\ninternal/poll.(*FD).Read(0x1)\nmain.main()":                       true,
		"[select]:" + weft + "/internal/control.(*Group).Grow(0x1)" + weft + ".(*Comm).Grow(0x1)": true,

		"[chan receive]:\nmain.main()":                                                               false,
		"[syscall]:\nos/signal.signal_recv()":                                                        false,
		"[IO wait]:\ninternal/poll.(*FD).Accept(0x1)\nmain.main()":                                   false,
		"[IO wait]:" + weft + "/internal/host/wait.(*Parker).Sleep(0x1)" + weft + ".(*Comm).Do(0x1)": false,
		"[runnable]:" + weft + "/internal/engine/exec.(*mailbox).serve(0x1)":                         false,
	} {
		if got := busy("goroutine 7 " + stack); got != want {
			t.Errorf("busy is %v for %s", got, stack)
		}
	}
}
