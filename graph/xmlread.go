package graph

import (
	"encoding/xml"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/weftccl/weft/internal/base/human"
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

// childrenOf says which elements mean something inside which. Others are skipped.
var childrenOf = map[string][]string{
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
	var decoded strings.Builder
	limited := &io.LimitedReader{R: r, N: maxFileBytes + 1}
	if _, err := io.Copy(&decoded, human.Decode(limited)); err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	if limited.N == 0 {
		return nil, fmt.Errorf("%s: larger than the limit of %d MiB for a topology file", name, maxFileBytes>>20)
	}
	text := comments.ReplaceAllStringFunc(spaces.Replace(invisible.Replace(decoded.String())), keepNewlines)
	p := parser{input: text, decoder: xml.NewDecoder(strings.NewReader(text)), counts: map[string]int{}}
	p.refused = strings.Count(text, "<")-strings.Count(text, "</") > maxElements && !strings.Contains(text, "<!")
	if err := p.content(nil, 0); err != nil {
		return nil, fmt.Errorf("%s: line %d: %w", name, p.line, err)
	}
	return build(p.root), nil
}

var (
	// Editors leave these characters, which XML forbids: zeros, DOS's end mark and
	// byte-order marks (þÿ is one in Latin-1).
	invisible = strings.NewReplacer("\x00\x00þÿ", "", "\x00", "", "\x1a", "", "\ufeff", "")
	spaces    = strings.NewReplacer("\r\n", "\n", "\r", "\n", "\u00a0", " ")

	// Comments and declarations are taken out first: NCCL allows "--" in a comment,
	// and editors change a file's encoding without changing its declaration.
	comments = regexp.MustCompile(`(?s)<!(?:-?|--.*?)(?:-->|$)|<(?:\?.*?)??(?:\?>|$)`)
)

// keepNewlines replaces a comment, so that line numbers stay right. The decoder
// reports one that is not closed.
func keepNewlines(comment string) string {
	if !strings.HasSuffix(comment, "-->") && !strings.HasSuffix(comment, "?>") {
		return comment
	}
	return " " + strings.Repeat("\n", strings.Count(comment, "\n"))
}

type parser struct {
	input   string
	decoder *xml.Decoder
	root    *element
	counts  map[string]int // by name; "" counts all
	refused bool           // it has too many elements, and is read only to find the line
	line    int            // of the last token
}

// content reads up to the end tag of parent or, if that is nil, the end of the file.
func (p *parser) content(parent *element, depth int) error {
	opened := p.line
	for {
		p.line, _ = p.decoder.InputPos()
		if err := p.checkAttributes(); err != nil {
			return err
		}
		token, err := p.decoder.RawToken()
		var syntax *xml.SyntaxError
		switch {
		case errors.Is(err, io.EOF) && parent != nil:
			return fmt.Errorf("the file ends while the <%.40s> of line %d is still open; was it cut short?", parent.name, opened)
		case errors.Is(err, io.EOF) && p.root == nil:
			return errors.New("the file is empty: it has no <system> element")
		case errors.Is(err, io.EOF):
			return nil
		case errors.As(err, &syntax) && syntax.Msg == "unexpected EOF":
			return errors.New("the file ends inside a tag or a comment; was it cut short?")
		case errors.As(err, &syntax):
			p.line = syntax.Line
			return fmt.Errorf("not valid XML: %.100s", syntax.Msg)
		}
		switch token := token.(type) {
		case xml.StartElement:
			err = p.element(parent, token, depth)
		case xml.CharData:
			err = p.text(parent, string(token))
		case xml.EndElement:
			name := strings.ToLower(token.Name.Local)
			if parent == nil {
				return fmt.Errorf("</%.40s> closes nothing", name)
			}
			if name != parent.name {
				return fmt.Errorf("found </%.40s> while the <%.40s> of line %d is still open", name, parent.name, opened)
			}
			return nil
		}
		if err != nil {
			return err
		}
	}
}

func (p *parser) element(parent *element, tag xml.StartElement, depth int) error {
	e := newElement(strings.ToLower(tag.Name.Local))
	if err := p.checkLimits(e.name, depth); err != nil {
		return err
	}
	if p.refused {
		tag.Attr = nil
	}
	for _, a := range tag.Attr {
		key := strings.ToLower(a.Name.Local)
		if a.Name.Space != "" || !plainKey.MatchString(key) {
			continue
		}
		if slices.ContainsFunc(e.attrs, func(a attribute) bool { return a.key == key }) {
			return fmt.Errorf("<%.40s> has two %s attributes", e.name, key)
		}
		e.set(key, canonical(key, strings.Join(strings.Fields(a.Value), " ")))
	}
	switch {
	case parent != nil:
		p.addChild(parent, e)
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
	return p.content(e, depth+1)
}

var plainKey = regexp.MustCompile(`^[a-z][a-z0-9_]{0,39}$`)

var crowdedTag = regexp.MustCompile(fmt.Sprintf(`^([^\s>!]+)(?:\s*[^\s=>]+\s*=\s*(?:"[^"]*"|'[^']*')){%d}`, maxAttributes+1))

// checkAttributes looks ahead of the decoder, which would hold all of a tag's attributes first.
func (p *parser) checkAttributes() error {
	rest, isTag := strings.CutPrefix(p.input[p.decoder.InputOffset():], "<")
	if !isTag {
		return nil
	}
	if tag, _, _ := strings.Cut(rest, "<"); strings.Count(tag, "=") > maxAttributes {
		if match := crowdedTag.FindStringSubmatch(tag); match != nil {
			return fmt.Errorf("<%.40s> has more attributes than the limit of %d", match[1], maxAttributes)
		}
	}
	return nil
}

func (p *parser) checkLimits(name string, depth int) error {
	p.counts[""]++
	p.counts[name]++
	switch {
	case depth >= maxDepth:
		return fmt.Errorf("elements are nested deeper than the limit of %d", maxDepth)
	case p.counts[""] > maxElements:
		return fmt.Errorf("more elements than the limit of %d", maxElements)
	case p.counts["cpu"] > maxNUMANodes:
		return fmt.Errorf("more <cpu> elements than the limit of %d", maxNUMANodes)
	case max(p.counts["gpu"], p.counts["gpu class"]) > maxGPUs:
		return fmt.Errorf("more GPUs than the limit of %d", maxGPUs)
	}
	return nil
}

// addChild skips an element that means nothing where it stands, as NCCL does. A
// known one gets a warning, since a device may be lost with it.
func (p *parser) addChild(parent, child *element) {
	if slices.Contains(childrenOf[parent.name], child.name) {
		parent.add(child)
		return
	}
	for _, proper := range []string{"system", "cpu", "pci", "gpu", "nic"} {
		if childrenOf[parent.name] != nil && slices.Contains(childrenOf[proper], child.name) {
			text := fmt.Sprintf("line %d: skipped a <%s> inside <%s>; it belongs inside <%s>", p.line, child.name, parent.name, proper)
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

// text refuses stray words, which are mostly a tag that lost its bracket.
func (p *parser) text(parent *element, text string) error {
	words := strings.TrimSpace(text)
	if words == "" || parent != nil && childrenOf[parent.name] == nil {
		return nil
	}
	space, _, _ := strings.Cut(text, words)
	p.line += strings.Count(space, "\n")
	words, _, _ = strings.Cut(words, "\n")
	return fmt.Errorf("expected an XML element, found %.40q", words)
}
