package secure

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"math/big"
	"net"
	"sync"
	"syscall"
)

// ErrDamaged says that bytes changed on the way. None of them was delivered, and
// the other end sees a reset.
var ErrDamaged = errors.New("data was damaged on the way")

// maxRecord is the most that one TLS record holds.
const maxRecord = 16 << 10

// Of Go's key exchanges and signatures, those on P-256 take the least time.
var curves = []tls.CurveID{tls.CurveP256}

var dialConfig = &tls.Config{
	MinVersion: tls.VersionTLS13, CurvePreferences: curves, DynamicRecordSizingDisabled: true,
	InsecureSkipVerify: true, //nolint:gosec // the proofs say who the listener is, and no certificate does
}

// listenConfig has a certificate only because TLS needs one.
var listenConfig = sync.OnceValues(func() (*tls.Config, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	blank := &x509.Certificate{SerialNumber: big.NewInt(1)}
	certificate, err := x509.CreateCertificate(rand.Reader, blank, blank, key.Public(), key)
	return &tls.Config{
		MinVersion: tls.VersionTLS13, CurvePreferences: curves, DynamicRecordSizingDisabled: true,
		Certificates:           []tls.Certificate{{Certificate: [][]byte{certificate}, PrivateKey: key}},
		SessionTicketsDisabled: true,
	}, err
})

// socket is a net.Conn to embed without exporting it.
type socket = net.Conn

// Conn is a proved TLS connection. It ends as its socket does: Close sends no
// alert and never blocks, so messages must show for themselves that they are whole.
type Conn struct {
	socket
	tls      *tls.Conn
	frames   frames
	dialled  bool
	key      Key    // the one that was proved
	exported []byte // the challenge, and then the seed of Keys

	writing  sync.Mutex // held until the socket has taken a whole record
	writeErr error
}

// startTLS runs the TLS handshake. Read is what has been taken from the socket already.
func startTLS(socket net.Conn, dialled bool, read []byte) (*Conn, error) {
	c := &Conn{socket: socket, dialled: dialled, frames: frames{socket: socket}}
	c.frames.haveHeader = copy(c.frames.header[:], read)
	if dialled {
		c.tls = tls.Client(&c.frames, dialConfig)
	} else {
		config, err := listenConfig()
		if err != nil {
			return nil, err
		}
		c.tls = tls.Server(&c.frames, config)
	}
	if err := c.tls.Handshake(); err != nil { //nolint:noctx // the caller's context ends it through the socket's deadline
		return nil, c.explain(err)
	}
	c.frames.queueing = true
	state := c.tls.ConnectionState()
	var err error
	c.exported, err = state.ExportKeyingMaterial("EXPERIMENTAL weft", nil, 2*len(Key{}))
	return c, err
}

func (c *Conn) challenge() []byte { return c.exported[:len(Key{})] }

// explain takes any error that is not the socket's own for damage. Closing then
// resets the connection, since a clean close could be taken for this process's end.
func (c *Conn) explain(err error) error {
	if err == nil || c.frames.socketFailed {
		return err
	}
	if tcp, ok := c.socket.(interface{ SetLinger(int) error }); ok {
		_ = tcp.SetLinger(0)
	}
	return fmt.Errorf("%w (%s)", ErrDamaged, err.Error())
}

// Read is for one goroutine at a time.
func (c *Conn) Read(p []byte) (int, error) {
	n, err := c.tls.Read(p)
	return n, c.explain(err)
}

func (c *Conn) Write(p []byte) (n int, err error) {
	c.writing.Lock()
	defer c.writing.Unlock()
	for n < len(p) && c.writeErr == nil {
		record, size := c.seal(p[n:])
		if c.send(record) {
			n += size
		}
	}
	return n, c.writeErr
}

// WriteNow writes what the socket takes without waiting, and returns the rest. It
// leaves errors to the next Write.
func (c *Conn) WriteNow(p []byte) (rest []byte) {
	conn, ok := c.socket.(syscall.Conn)
	if !ok {
		return p
	}
	raw, err := conn.SyscallConn()
	if err != nil || !c.writing.TryLock() {
		return p
	}
	for len(p) > 0 && c.writeErr == nil {
		record, size := c.seal(p)
		p = p[size:]
		_ = raw.Write(func(fd uintptr) bool {
			n, _ := syscall.Write(int(fd), record)
			record = record[max(n, 0):]
			return true
		})
		if len(record) > 0 {
			// A sealed record cannot be handed back, and nothing may overtake it.
			go func() {
				defer c.writing.Unlock()
				c.send(record)
			}()
			return p
		}
	}
	c.writing.Unlock()
	return p
}

// seal makes a record of the first size bytes of p.
func (c *Conn) seal(p []byte) (record []byte, size int) {
	size, c.writeErr = c.tls.Write(p[:min(len(p), maxRecord)])
	return c.frames.takeQueued(), size
}

func (c *Conn) send(record []byte) (ok bool) {
	if c.writeErr == nil {
		_, c.writeErr = c.socket.Write(record)
	}
	return c.writeErr == nil
}

// NetConn returns the socket, for its options. Reading or writing it breaks c.
func (c *Conn) NetConn() net.Conn { return c.socket }

// Keys are for one end of one connection. Its Send is the other end's Receive.
type Keys struct{ Send, Receive Key }

// Unwrap ends TLS on a TCP connection from [Dial] or [Serve]. It returns the socket,
// and keys that no other connection has. The caller must have read all that the
// other end wrote in TLS; whatever follows that is still in the socket.
func Unwrap(conn net.Conn) (net.Conn, Keys) {
	c := conn.(*Conn)
	seed := Derive(c.key, "exported "+string(c.exported[len(Key{}):]))
	dialler, listener := Derive(seed, "from the dialler"), Derive(seed, "from the listener")
	if c.dialled {
		return c.socket, Keys{Send: dialler, Receive: listener}
	}
	return c.socket, Keys{Send: listener, Receive: dialler}
}
