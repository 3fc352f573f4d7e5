package doctor

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"

	"github.com/weftccl/weft"
)

// maxMessage bounds what one rank's word can make another allocate.
const maxMessage = 1 << 28

// gather returns every rank's value on rank 0, and nil elsewhere.
func gather[T any](ctx context.Context, c *weft.Comm, mine T) ([]T, error) {
	data, err := json.Marshal(mine)
	if err != nil {
		return nil, err
	}
	longest := []int64{0}
	if err := weft.AllReduce(ctx, c, longest, []int64{int64(len(data))}, weft.Max); err != nil {
		return nil, err
	}
	each := int(longest[0])
	if each > maxMessage/c.Size() {
		return nil, errors.New("a rank's report is too long")
	}
	for len(data) < each {
		data = append(data, ' ')
	}
	if c.Rank() != 0 {
		return nil, weft.Gather(ctx, c, nil, data, 0)
	}
	all, values := make([]byte, each*c.Size()), make([]T, c.Size())
	err = weft.Gather(ctx, c, all, data, 0)
	for i := 0; i < len(values) && err == nil; i++ {
		err = json.Unmarshal(all[i*each:][:each], &values[i])
	}
	return values, err
}

// broadcast copies rank 0's value to the others.
func broadcast[T any](ctx context.Context, c *weft.Comm, value *T) error {
	return carry(value, func(buf []byte) error { return weft.Broadcast(ctx, c, buf, 0) })
}

// carry moves a value as its length and then its JSON. At the receiving end,
// move overwrites the buffers.
func carry[T any](value *T, move func([]byte) error) error {
	data, err := json.Marshal(value)
	if err != nil {
		return err
	}
	header := binary.BigEndian.AppendUint64(nil, uint64(len(data)))
	if err := move(header); err != nil {
		return err
	}
	length := binary.BigEndian.Uint64(header)
	if length > maxMessage {
		return errors.New("a rank's message is too long")
	}
	data = append(data, make([]byte, length)...)[:length]
	if err := move(data); err != nil {
		return err
	}
	return json.Unmarshal(data, value)
}
