package graph

import (
	"bytes"
	"encoding/xml"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/charmap"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/encoding/unicode/utf32"
)

// Limits on a topology file. Real ones have tens of kilobytes, hundreds of
// elements and under ten levels.
const (
	maxFileBytes  = 16 << 20
	maxDepth      = 128
	maxElements   = 100_000
	maxAttributes = 64
	maxNUMANodes  = 256
	maxGPUs       = 1024
)

// holds says which elements mean something inside which. Others are skipped.
var holds = map[string][]string{
	"system": {"cpu"},
	"cpu":    {"pci", "nic"},
	"pci":    {"pci", "gpu", "nic", "pcilink"},
	"gpu":    {"nvlink", "xgmi", "c2c"},
	"nic":    {"net"},
}

// ReadFile reads an NCCL or RCCL topology file, as written. An error gives the
// file's name, the line and the cause.
func ReadFile(name string) (*Graph, error) {
	file, err := os.Open(name)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	return ReadXML(name, file)
}

// ReadXML is ReadFile for an open file, whose name is only used in errors.
func ReadXML(name string, r io.Reader) (*Graph, error) {
	data, err := io.ReadAll(io.LimitReader(r, maxFileBytes+1))
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	if len(data) > maxFileBytes {
		return nil, fmt.Errorf("%s: larger than the limit of %d MiB for a topology file", name, maxFileBytes>>20)
	}
	p := parser{counts: map[string]int{}}
	if err := p.parse(blankComments(toUTF8(data))); err != nil {
		return nil, fmt.Errorf("%s: line %d: %w", name, p.line, err)
	}
	return build(p.root), nil
}

// toUTF8 goes by the bytes, since editors change a file's encoding and leave
// its declaration as it was.
func toUTF8(data []byte) []byte {
	var from encoding.Encoding
	switch head := string(data[:min(4, len(data))]); {
	case head == "\xff\xfe\x00\x00", head == "\x00\x00\xfe\xff":
		from = utf32.UTF32(utf32.LittleEndian, utf32.UseBOM)
	case strings.HasPrefix(head, "\xff\xfe"), strings.HasPrefix(head, "\xfe\xff"), strings.IndexByte(head, 0) == 1:
		from = unicode.UTF16(unicode.LittleEndian, unicode.UseBOM)
	case strings.IndexByte(head, 0) == 0:
		from = unicode.UTF16(unicode.BigEndian, unicode.IgnoreBOM)
	case !utf8.Valid(data):
		data, from = bytes.TrimPrefix(data, []byte("\ufeff")), charmap.Windows1252
	}
	if from != nil {
		if decoded, err := from.NewDecoder().Bytes(data); err == nil {
			data = decoded
		}
	}
	data = bytes.TrimRight(bytes.TrimLeft(data, "\ufeff"), "\x00\x1a")
	data = bytes.ReplaceAll(data, []byte("\u00a0"), []byte(" "))
	return bytes.ReplaceAll(bytes.ReplaceAll(data, []byte("\r\n"), []byte("\n")), []byte("\r"), []byte("\n"))
}

// blankComments overwrites comments and declarations with spaces, and keeps the
// lines. NCCL takes "--" inside a comment, which encoding/xml refuses.
func blankComments(data []byte) []byte {
	for rest := data; ; {
		start := bytes.IndexByte(rest, '<')
		if start < 0 {
			return data
		}
		var closer string
		switch rest = rest[start:]; {
		case bytes.HasPrefix(rest, []byte("<!--")):
			closer = "-->"
		case bytes.HasPrefix(rest, []byte("<?")):
			closer = "?>"
		default:
			rest = rest[1:]
			continue
		}
		end := bytes.Index(rest, []byte(closer))
		if end < 0 {
			return data
		}
		for i := range end + len(closer) {
			if rest[i] != '\n' {
				rest[i] = ' '
			}
		}
		rest = rest[end:]
	}
}

type parser struct {
	root   *element
	open   []openElement
	counts map[string]int // by name; "" counts all
	line   int
}

type openElement struct {
	*element
	line int
}

func (p *parser) parse(data []byte) error {
	decoder := xml.NewDecoder(bytes.NewReader(data))
	for {
		p.line, _ = decoder.InputPos()
		token, err := decoder.RawToken()
		var syntax *xml.SyntaxError
		switch {
		case errors.Is(err, io.EOF):
			return p.finish()
		case errors.As(err, &syntax) && syntax.Msg == "unexpected EOF":
			return errors.New("the file ends inside a tag or a comment; was it cut short?")
		case errors.As(err, &syntax):
			p.line = syntax.Line
			return fmt.Errorf("not valid XML: %.100s", syntax.Msg)
		case err != nil:
			return err
		}
		switch token := token.(type) {
		case xml.StartElement:
			err = p.start(token)
		case xml.EndElement:
			err = p.end(strings.ToLower(token.Name.Local))
		case xml.CharData:
			err = p.text(string(token))
		}
		if err != nil {
			return err
		}
	}
}

func (p *parser) start(tag xml.StartElement) error {
	e := newElement(strings.ToLower(tag.Name.Local))
	if err := p.count(e.name, len(tag.Attr)); err != nil {
		return err
	}
	for _, a := range tag.Attr {
		key := strings.ToLower(a.Name.Local)
		if a.Name.Space != "" || !plainKey.MatchString(key) {
			continue
		}
		if _, twice := e.lookup(key); twice {
			return fmt.Errorf("<%.40s> has two %s attributes", e.name, key)
		}
		e.set(key, canonical(key, strings.Join(strings.Fields(a.Value), " ")))
	}
	switch {
	case len(p.open) > 0:
		p.adopt(p.open[len(p.open)-1].element, e)
	case p.root != nil:
		return fmt.Errorf("<%.40s> comes after the end of <system>", e.name)
	case e.name == "graphs":
		return errors.New("<graphs> starts a file for NCCL_GRAPH_FILE; a topology file starts with <system>")
	case e.name != "system":
		return fmt.Errorf("the root element is <%.40s>; a topology file starts with <system>", e.name)
	default:
		p.root = e
	}
	if e.name == "pci" && kindOf(e) == GPU {
		p.counts["gpu class"]++
	}
	p.open = append(p.open, openElement{e, p.line})
	return nil
}

var plainKey = regexp.MustCompile(`^[a-z][a-z0-9_]{0,39}$`)

func (p *parser) count(name string, attributes int) error {
	p.counts[""]++
	p.counts[name]++
	switch {
	case len(p.open) >= maxDepth:
		return fmt.Errorf("elements are nested deeper than the limit of %d", maxDepth)
	case p.counts[""] > maxElements:
		return fmt.Errorf("more elements than the limit of %d", maxElements)
	case attributes > maxAttributes:
		return fmt.Errorf("<%.40s> has more attributes than the limit of %d", name, maxAttributes)
	case p.counts["cpu"] > maxNUMANodes:
		return fmt.Errorf("more <cpu> elements than the limit of %d", maxNUMANodes)
	case max(p.counts["gpu"], p.counts["gpu class"]) > maxGPUs:
		return fmt.Errorf("more GPUs than the limit of %d", maxGPUs)
	}
	return nil
}

// adopt skips an element that means nothing where it stands, as NCCL does. A
// known one gets a warning, since a device may be lost with it.
func (p *parser) adopt(parent, child *element) {
	if slices.Contains(holds[parent.name], child.name) {
		parent.add(child)
		return
	}
	for _, home := range []string{"system", "cpu", "pci", "gpu", "nic"} {
		if holds[parent.name] != nil && slices.Contains(holds[home], child.name) {
			text := fmt.Sprintf("line %d: skipped a <%s> inside <%s>; it belongs inside <%s>", p.line, child.name, parent.name, home)
			p.root.notes = append(p.root.notes, Note{Text: text, Warning: true})
			return
		}
	}
}

// canonical gives each value one spelling, which NCCL reads as weft does.
func canonical(key, value string) string {
	switch key {
	case "busid", "target":
		value, _ = busID(value)
	case "class", "tclass":
		if code := class(value); code != "" {
			return "0x" + code
		}
	case "link_speed":
		if gts := linkSpeed(value); gts > 0 {
			return spellSpeed(gts)
		}
	case "vendor":
		for _, name := range []string{"GenuineIntel", "AuthenticAMD", "CentaurHauls", "  Shanghai  "} {
			if strings.EqualFold(value, strings.TrimSpace(name)) {
				return name
			}
		}
		if strings.HasPrefix(value, "0X") {
			return strings.ToLower(value)
		}
	case "arch", "affinity", "guid", "host_hash", "gcn", "device", "subsystem_vendor", "subsystem_device":
		return strings.ToLower(value)
	}
	return value
}

func (p *parser) end(name string) error {
	if len(p.open) == 0 {
		return fmt.Errorf("</%.40s> closes nothing", name)
	}
	top := p.open[len(p.open)-1]
	if top.name != name {
		return fmt.Errorf("found </%.40s> while the <%.40s> of line %d is still open", name, top.name, top.line)
	}
	p.open = p.open[:len(p.open)-1]
	return nil
}

// text refuses stray words, which are mostly a tag that lost its bracket.
func (p *parser) text(text string) error {
	words := strings.TrimSpace(text)
	if words == "" || len(p.open) > 0 && holds[p.open[len(p.open)-1].name] == nil {
		return nil
	}
	space, _, _ := strings.Cut(text, words)
	p.line += strings.Count(space, "\n")
	words, _, _ = strings.Cut(words, "\n")
	return fmt.Errorf("expected an XML element, found %.40q", words)
}

func (p *parser) finish() error {
	if len(p.open) > 0 {
		top := p.open[len(p.open)-1]
		return fmt.Errorf("the file ends while the <%.40s> of line %d is still open; was it cut short?", top.name, top.line)
	}
	if p.root == nil {
		return errors.New("the file is empty: it has no <system> element")
	}
	return nil
}
