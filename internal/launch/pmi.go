package launch

import (
	"bufio"
	"cmp"
	"encoding/hex"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"syscall"
)

// maxPMIChunk fits every server's line of 1024 bytes, with the command around it.
const maxPMIChunk = 512

// pmiBroadcast speaks PMI-1, as MPICH's hydra and srun --mpi=pmi2 serve it, on
// an inherited socket.
func pmiBroadcast(fd, rank int) broadcast {
	return func(value []byte) ([]byte, error) {
		// A child inherits the variable, but its descriptor may be something else.
		addr, err := syscall.Getsockname(fd)
		if _, local := addr.(*syscall.SockaddrUnix); err != nil || !local {
			return nil, fmt.Errorf("PMI_FD=%q is not the launcher's socket: did a wrapper close it?", strconv.Itoa(fd))
		}
		socket := os.NewFile(uintptr(fd), "PMI_FD")
		defer socket.Close()
		return newPMI(socket).broadcast(rank, value)
	}
}

// pmi is a client that keeps its first error.
type pmi struct {
	w     io.Writer
	lines *bufio.Scanner
	err   error
}

func newPMI(rw io.ReadWriter) *pmi { return &pmi{w: rw, lines: bufio.NewScanner(rw)} }

func (p *pmi) broadcast(rank int, value []byte) ([]byte, error) {
	p.call("init pmi_version=1 pmi_subversion=1", "response_to_init")
	limit, _ := strconv.Atoi(p.call("get_maxes", "maxes")["vallen_max"])
	space := p.call("get_my_kvsname", "my_kvsname")["kvsname"]

	// Hex, since a value is cut at a space; a full stop marks the last piece.
	text := hex.EncodeToString(value) + "."
	if rank == 0 {
		chunk := min(max(limit-1, 16), maxPMIChunk)
		for i := 0; i*chunk < len(text); i++ {
			piece := text[i*chunk : min((i+1)*chunk, len(text))]
			p.call(fmt.Sprintf("put kvsname=%s key=weft-%d value=%s", space, i, piece), "put_result")
		}
	}
	p.call("barrier_in", "barrier_out")
	if rank != 0 {
		text = p.getPieces(space)
	}
	p.call("finalize", "finalize_ack")
	if p.err != nil {
		return nil, p.err
	}
	return hex.DecodeString(strings.TrimSuffix(text, "."))
}

func (p *pmi) getPieces(space string) string {
	var text strings.Builder
	for i := 0; p.err == nil && !strings.HasSuffix(text.String(), "."); i++ {
		piece := p.call(fmt.Sprintf("get kvsname=%s key=weft-%d", space, i), "get_result")["value"]
		text.WriteString(piece)
		if p.err == nil && (piece == "" || text.Len() > 2*maxValue) {
			p.err = fmt.Errorf("PMI key weft-%d holds a piece that weft did not put", i)
		}
	}
	return text.String()
}

// call sends one command and returns the fields of its reply.
func (p *pmi) call(command, want string) map[string]string {
	if p.err != nil {
		return nil
	}
	verb, _, _ := strings.Cut(command, " ") // the rest may hold a secret
	_, err := fmt.Fprintf(p.w, "cmd=%s\n", command)
	if err != nil || !p.lines.Scan() {
		p.err = fmt.Errorf("PMI %s: %w (the launcher serves one program for each rank)", verb, cmp.Or(err, p.lines.Err(), io.EOF))
		return nil
	}
	fields := map[string]string{}
	for field := range strings.FieldsSeq(p.lines.Text()) {
		name, value, _ := strings.Cut(field, "=")
		fields[name] = value
	}
	if fields["cmd"] != want || cmp.Or(fields["rc"], "0") != "0" {
		p.err = fmt.Errorf("PMI %s: the launcher replied %.40q, rc %.10q, %.80q", verb, fields["cmd"], fields["rc"], fields["msg"])
	}
	return fields
}
