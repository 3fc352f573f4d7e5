package graph

import (
	"bytes"
	"encoding/xml"
	"io"
	"strings"
)

// WriteXML writes a topology file that ReadFile and NCCL read. What was assumed
// is left open, so that a reader detects or assumes it afresh. A machine with
// AMD GPUs gets RCCL's version of the format. Of an NVLink domain it writes one host,
// since NCCL takes all of a file for the host that reads it.
func (g *Graph) WriteXML(w io.Writer) error {
	root := g.fullestHost()
	root.attrs = []attribute{{"version", "1"}}
	for _, gpu := range root.all("gpu") {
		if gpu.get("gcn") != "" || gpu.child("xgmi") != nil {
			root.set("version", "2")
		}
	}
	var out bytes.Buffer
	root.write(&out, 0)
	// Read back, a literal U+FFFD would pass for three letters of Latin-1.
	_, err := io.WriteString(w, strings.ReplaceAll(out.String(), "\ufffd", "&#xfffd;"))
	return err
}

// write keeps to what NCCL's parser takes: no declaration, and no tabs.
func (e *element) write(out *bytes.Buffer, depth int) {
	indent := strings.Repeat("  ", depth)
	out.WriteString(indent + "<" + e.name)
	for _, a := range e.attrs {
		out.WriteString(" " + a.key + `="`)
		_ = xml.EscapeText(out, []byte(a.value)) // a Buffer takes every write
		out.WriteByte('"')
	}
	if len(e.children) == 0 {
		out.WriteString("/>\n")
		return
	}
	out.WriteString(">\n")
	for _, child := range e.children {
		child.write(out, depth+1)
	}
	out.WriteString(indent + "</" + e.name + ">\n")
}
