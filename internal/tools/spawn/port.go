package spawn

import (
	"fmt"
	"syscall"
)

// Port is a TCP port kept free for a job's rank 0.
type Port struct {
	Number int
	fd     int
}

// ReservePort binds a free port and never listens on it. Until Close, the
// kernel hands that port to nobody who asks for any port, while a listener
// that names it and sets SO_REUSEADDR, as Go's and PyTorch's do, gets it.
func ReservePort() (*Port, error) {
	syscall.ForkLock.RLock()
	fd, err := syscall.Socket(syscall.AF_INET, syscall.SOCK_STREAM, 0)
	if err == nil {
		syscall.CloseOnExec(fd)
	}
	syscall.ForkLock.RUnlock()
	if err != nil {
		return nil, fmt.Errorf("reserve a port: %w", err)
	}
	port := &Port{fd: fd}
	if err := port.bind(); err != nil {
		port.Close()
		return nil, fmt.Errorf("reserve a port: %w", err)
	}
	return port, nil
}

func (p *Port) bind() error {
	if err := syscall.Bind(p.fd, &syscall.SockaddrInet4{}); err != nil {
		return err
	}
	// Set only now, so that the bind could not pick a port that is already shared.
	if err := syscall.SetsockoptInt(p.fd, syscall.SOL_SOCKET, syscall.SO_REUSEADDR, 1); err != nil {
		return err
	}
	addr, err := syscall.Getsockname(p.fd)
	if err != nil {
		return err
	}
	p.Number = addr.(*syscall.SockaddrInet4).Port
	return nil
}

// Close gives the port up.
func (p *Port) Close() error { return syscall.Close(p.fd) }
