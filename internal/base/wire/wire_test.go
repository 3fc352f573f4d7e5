package wire

import (
	"bytes"
	"errors"
	"io"
	"runtime"
	"slices"
	"strings"
	"testing"
)

func FuzzRoundTrip(f *testing.F) {
	f.Add(uint64(1<<63), true, []byte("body"), "")
	f.Fuzz(func(t *testing.T, number uint64, flag bool, body []byte, text string) {
		sent := Message{}.Uint(number).Bool(flag).Bytes(body).Text(text)
		got, err := ReadFrame(bytes.NewReader(AppendFrame(nil, sent[:1], sent[1:])), len(sent))
		r := Read(got)
		if err != nil || r.Uint() != number || r.Bool() != flag || !bytes.Equal(r.Bytes(), body) || r.Text() != text || r.Err() != nil {
			t.Fatalf("%x came back as %x: %v", sent, got, err)
		}
		r = Read(sent[:len(sent)-1])
		_ = []any{r.Uint(), r.Bool(), r.Bytes(), r.Text()}
		if r.Err() == nil {
			t.Fatalf("%x parses without its last byte", sent)
		}
	})
}

func TestClaimedLengthCostsNoMemory(t *testing.T) {
	header := []byte{0, 0, 0, 0x40}
	if _, err := ReadFrame(bytes.NewReader(header), 1<<20); !errors.Is(err, ErrMalformed) {
		t.Errorf("over the limit: %v", err)
	}
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	_, err := ReadFrame(bytes.NewReader(header), 1<<30)
	runtime.ReadMemStats(&after)
	if used := after.TotalAlloc - before.TotalAlloc; !errors.Is(err, io.ErrUnexpectedEOF) || used > 1<<20 {
		t.Errorf("within the limit: allocated %d bytes: %v", used, err)
	}
}

func TestLongFrame(t *testing.T) {
	sent := bytes.Repeat([]byte("0123456"), 300_000)
	got, err := ReadFrame(bytes.NewReader(AppendFrame(nil, sent)), len(sent))
	if err != nil || !bytes.Equal(got, sent) {
		t.Errorf("%d bytes came back as %d: %v", len(sent), len(got), err)
	}
}

func TestReadJSON(t *testing.T) {
	var stream bytes.Buffer
	if err := WriteJSON(&stream, []int{1, 2}); err != nil {
		t.Fatal(err)
	}
	frame := stream.String()
	stream.WriteString("next")
	var got []int
	if err := ReadJSON(&stream, 5, &got); err != nil || !slices.Equal(got, []int{1, 2}) || stream.String() != "next" {
		t.Errorf("read %v and left %q: %v", got, &stream, err)
	}
	for input, want := range map[string]error{
		"": io.EOF, frame[:6]: io.ErrUnexpectedEOF, frame[:8] + "}": ErrMalformed, "\x06\x00\x00\x00": ErrMalformed,
	} {
		if err := ReadJSON(strings.NewReader(input), 5, &got); !errors.Is(err, want) {
			t.Errorf("%q: got %v, want %v", input, err, want)
		}
	}
}
