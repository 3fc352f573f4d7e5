package socket

import (
	"net"
	"testing"

	"golang.org/x/sys/unix"
)

func TestAShortPathLosesOnlyBBR(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	for given, want := range map[string]string{"bbr": "reno", "cubic": "cubic"} {
		t.Run(given, func(t *testing.T) {
			fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM, 0)
			if err != nil {
				t.Fatal(err)
			}
			defer closeFD(fd)
			if err := unix.SetsockoptString(fd, unix.IPPROTO_TCP, unix.TCP_CONGESTION, given); err != nil {
				t.Skipf("this kernel does not offer %s: %v", given, err)
			}
			if err := unix.Connect(fd, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}, Port: listener.Addr().(*net.TCPAddr).Port}); err != nil {
				t.Fatal(err)
			}
			tune(fd, false, false)
			if got, err := unix.GetsockoptString(fd, unix.IPPROTO_TCP, unix.TCP_CONGESTION); got != want {
				t.Errorf("got %q (%v), want %s", got, err, want)
			}
		})
	}
}
