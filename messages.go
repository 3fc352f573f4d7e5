package weft

import (
	"context"
	"math"

	"github.com/weftccl/weft/internal/engine/exec"
)

const (
	// AnyRank matches every sender in a [RecvTagged].
	AnyRank = exec.Any

	// AnyTag matches every tag there.
	AnyTag = exec.Any

	// MaxTag is the highest tag. The lowest is 0.
	MaxTag = math.MaxInt32

	// BufferedBytes is the longest message that is sent without waiting for its receive,
	// on every transport, if the peer has received the earlier ones.
	BufferedBytes = exec.BufferedBytes
)

// Status describes the message that a [RecvTagged] took.
type Status struct {
	Rank  int // that sent it
	Tag   int
	Count int // of its elements
}

// Send copies buf to peer's next Recv from this rank, whose buffer must have the
// same type and length. It returns when buf may be reused. For a message over
// [BufferedBytes], or one behind many that peer has yet to receive, that is only after
// peer has called Recv; two ranks that exchange such messages use StartSend or
// StartRecv. peer may be this rank.
func Send[T Value](ctx context.Context, c *Comm, buf []T, peer int) error {
	return c.Do(ctx, &Call{Kind: KindSend, Type: TypeOf[T](), Src: Bytes(buf), Root: peer})
}

// Recv fills buf from peer's next Send to this rank. If ctx ends before a message has
// matched, it returns ctx's error and the communicator stays sound.
func Recv[T Value](ctx context.Context, c *Comm, buf []T, peer int) error {
	return c.Do(ctx, &Call{Kind: KindRecv, Type: TypeOf[T](), Dst: Bytes(buf), Root: peer})
}

// SendTagged is [Send] for a [RecvTagged]. Messages to one peer with one tag keep their
// order, and those with other tags may be received ahead of them.
func SendTagged[T Value](ctx context.Context, c *Comm, buf []T, peer, tag int) error {
	return c.Do(ctx, &Call{Kind: KindSendTagged, Type: TypeOf[T](), Src: Bytes(buf), Root: peer, Tag: tag})
}

// RecvTagged is [Recv] for peer's oldest [SendTagged] with that tag. peer may be [AnyRank],
// and tag [AnyTag]. A shorter message leaves the rest of buf as it was. A longer one, or
// one of another type, is a [*MismatchError].
func RecvTagged[T Value](ctx context.Context, c *Comm, buf []T, peer, tag int) (Status, error) {
	// This is Do, except that Call.Status would be moved to the heap.
	call := &Call{Kind: KindRecvTagged, Type: TypeOf[T](), Dst: Bytes(buf), Root: peer, Tag: tag}
	var checked exec.Call
	if err := c.check(ctx, call, &checked); err != nil {
		return Status{}, refusal(call, err)
	}
	status, err := c.engine.Transfer(ctx, &checked)
	return Status(status), err
}

// StartSend begins [Send] in the background. While it needs a receive that has not been
// made, only the time for which somebody waits for it counts toward its timeout.
func StartSend[T Value](ctx context.Context, c *Comm, buf []T, peer int) *Request {
	return c.Start(ctx, &Call{Kind: KindSend, Type: TypeOf[T](), Src: Bytes(buf), Root: peer})
}

// StartRecv begins [Recv] in the background. Until it has matched, only the time for
// which somebody waits for it counts toward its timeout.
func StartRecv[T Value](ctx context.Context, c *Comm, buf []T, peer int) *Request {
	return c.Start(ctx, &Call{Kind: KindRecv, Type: TypeOf[T](), Dst: Bytes(buf), Root: peer})
}

// StartSendTagged begins [SendTagged] in the background.
func StartSendTagged[T Value](ctx context.Context, c *Comm, buf []T, peer, tag int) *Request {
	return c.Start(ctx, &Call{Kind: KindSendTagged, Type: TypeOf[T](), Src: Bytes(buf), Root: peer, Tag: tag})
}

// StartRecvTagged begins [RecvTagged] in the background, as [StartRecv] does.
// [Request.Status] then describes the message.
func StartRecvTagged[T Value](ctx context.Context, c *Comm, buf []T, peer, tag int) *Request {
	return c.Start(ctx, &Call{Kind: KindRecvTagged, Type: TypeOf[T](), Dst: Bytes(buf), Root: peer, Tag: tag})
}
