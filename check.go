package weft

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/bits"

	"github.com/weftccl/weft/internal/base/reduce"
	"github.com/weftccl/weft/internal/engine/exec"
)

var (
	errNoComm    = errors.New("the communicator is nil; get one from Join")
	errNoContext = errors.New("the context is nil; pass context.Background() for none")
	errNoCall    = errors.New("the call is nil")
)

func refusal(call *Call, err error) error {
	if call == nil {
		return &ArgumentError{Call: "Call", Err: err}
	}
	return &ArgumentError{Call: call.Kind.String(), Err: err}
}

// usable checks the two arguments that every call has.
func (c *Comm) usable(ctx context.Context) error {
	switch {
	case c.isNil():
		return errNoComm
	case ctx == nil:
		return errNoContext
	}
	return nil
}

// check fills in checked from call, or says what is wrong with it.
func (c *Comm) check(ctx context.Context, call *Call, checked *exec.Call) error {
	if err := c.usable(ctx); err != nil {
		return err
	}
	if call == nil {
		return errNoCall
	}
	if call.Kind > KindRecvTagged {
		return errors.New("no such kind of call; use one of the Kind constants")
	}
	rank, n := c.engine.Rank(), c.engine.Size()
	elem, op, root := call.used()
	size := elem.Size()
	switch {
	case size == 0:
		return badType(elem)
	case uint(root) >= uint(n) && (root != AnyRank || call.Kind != KindRecvTagged):
		return badRoot(call, n)
	case (onDevice(call.Dst) || onDevice(call.Src)) && !call.Stream.set:
		return errNoStream
	case call.Timeout < 0:
		return fmt.Errorf("the timeout is %v; pass a positive one, or 0 for the communicator's", call.Timeout)
	case reduce.Type(elem).IsOpaque() && shapes[call.Kind].op:
		return fmt.Errorf("%v cannot be reduced; convert it to one of weft's types", elem)
	case op != Sum && reduce.For(reduce.Type(elem), reduce.Op(op)) == nil: // every other type has Sum
		return badOp(call)
	case call.Scale.set && shapes[call.Kind].op:
		if err := checkScale(call); err != nil {
			return err
		}
		checked.Scaled, checked.Scale = true, call.Scale.factor
	}
	if call.Kind >= KindSendTagged {
		if err := checkTag(call, checked); err != nil {
			return err
		}
	}
	checked.Timeout = call.Timeout
	checked.Signature = exec.Sign(exec.Kind(call.Kind), reduce.Type(elem), reduce.Op(op), root, 0)
	if exec.Kind(call.Kind).Uneven() && !call.Stream.set && call.listsDeviceMemory() {
		return errNoStream
	}
	if call.Kind == KindAllToAllV {
		checked.Dst, checked.Src = address(call.DstBlocks), address(call.SrcBlocks)
		return checkBlocks(call, rank, n)
	}
	if exec.Kind(call.Kind).Uneven() {
		return checkUneven(call, checked, rank, n)
	}

	var block int // in bytes
	shape := &shapes[call.Kind]
	switch dstBlocks, srcBlocks := shape.dst.count(n, rank == root), shape.src.count(n, rank == root); {
	case dstBlocks == 0 && srcBlocks == 0:
	case srcBlocks == 0:
		checked.Dst, block = address(call.Dst), len(call.Dst)
	case dstBlocks == 0:
		checked.Src, block = address(call.Src), len(call.Src)
	default:
		checked.Dst, checked.Src = address(call.Dst), address(call.Src)
		long, short := call.Dst, call.Src
		ratio := max(dstBlocks, srcBlocks)
		if dstBlocks < srcBlocks {
			long, short = short, long
		}
		block = len(short)
		if call.Kind == KindAllToAll {
			if len(short)%(n*size) != 0 {
				return fmt.Errorf("src has %d elements, which %d ranks cannot share equally", len(short)/size, n)
			}
			block /= n
			ratio = 1
		}
		if len(long) != len(short)*ratio {
			return badLengths(call, dstBlocks, srcBlocks)
		}
		offset := uintptr(address(short)) - uintptr(address(long))
		checked.InPlace = len(short) > 0 && (offset < uintptr(len(long)) || -offset < uintptr(len(short)))
		if checked.InPlace && offset != uintptr(min(rank, ratio-1)*len(short)) {
			return badOverlap(ratio)
		}
	}
	// Sizes are powers of two, and a division would cost a tenth of a small call.
	if block&(size-1) != 0 {
		return badBytes(block, elem)
	}
	checked.Count = block >> bits.TrailingZeros(uint(size))
	return nil
}

// used returns the fields that the call's kind uses, and zero for the others, so
// that ranks need not agree on those.
func (call *Call) used() (elem Type, op Op, root int) {
	shape := &shapes[call.Kind]
	if shape.elem {
		elem = call.Type
	}
	if shape.op {
		op = call.Op
	}
	if shape.root {
		root = call.Root
	}
	return elem, op, root
}

func badRoot(call *Call, n int) error {
	role := "root"
	if call.Kind >= KindSend {
		role = "peer"
	}
	return fmt.Errorf("%s %d is no rank of this communicator; use 0 to %d", role, call.Root, n-1)
}

func checkTag(call *Call, checked *exec.Call) error {
	if uint(call.Tag) > MaxTag && (call.Tag != AnyTag || call.Kind != KindRecvTagged) {
		return fmt.Errorf("the tag is %d; use 0 to %d, or AnyTag in a receive", call.Tag, MaxTag)
	}
	checked.Tag = int32(call.Tag)
	if call.Kind == KindRecvTagged {
		checked.Status = (*exec.Status)(call.Status)
	}
	return nil
}

func badType(elem Type) error {
	if elem == typeForeignFloat {
		return errors.New("the element type is another package's float, whose format is unknown; " +
			"pass the slice as weft.Float16, BFloat16, Float8E4M3 or Float8E5M2")
	}
	return fmt.Errorf("%v is no element type; use one of the Type constants", elem)
}

func badOp(call *Call) error {
	switch call.Op {
	case Avg:
		return fmt.Errorf("op Avg needs floats, not %v; use Sum and divide", call.Type)
	case Min, Max:
		return fmt.Errorf("op %v needs an order, which %v lacks; reduce the magnitudes", call.Op, call.Type)
	case And, Or, Xor:
		return fmt.Errorf("op %v needs integers or bool, not %v; pass the bits as integers", call.Op, call.Type)
	default:
		return fmt.Errorf("%v is no op; use Sum, Prod, Min, Max, Avg, And, Or or Xor", call.Op)
	}
}

func checkScale(call *Call) error {
	switch scale := call.Scale.factor; {
	case call.Op != Sum || !reduce.Type(call.Type).IsFloat():
		return fmt.Errorf("a scale goes with a sum of floats, not a %v of %v; scale the input first", call.Op, call.Type)
	case math.IsNaN(scale) || math.IsInf(scale, 0):
		return fmt.Errorf("the scale is %v; pass a finite one", scale)
	}
	return nil
}

func badBytes(bytes int, elem Type) error {
	return fmt.Errorf("%d bytes are no whole number of %v elements", bytes, elem)
}

func badLengths(call *Call, dstBlocks, srcBlocks int) error {
	rule := "they must be equally long"
	switch {
	case srcBlocks > dstBlocks:
		rule = fmt.Sprintf("src must be %d times as long as dst, a block for each rank", srcBlocks)
	case dstBlocks > srcBlocks:
		rule = fmt.Sprintf("dst must be %d times as long as src, a block for each rank", dstBlocks)
	}
	size := call.Type.Size()
	return fmt.Errorf("dst has %d elements and src has %d; %s", len(call.Dst)/size, len(call.Src)/size, rule)
}

func badOverlap(blocks int) error {
	if blocks > 1 {
		return errors.New("dst and src overlap; keep them apart, or make the shorter this rank's own block of the longer")
	}
	return errors.New("dst and src overlap in part; keep them apart, or pass the same slice twice")
}

// checkBlocks checks an AllToAllV: nothing may overlap a block that is written,
// but for the same rank's source, exactly.
func checkBlocks(call *Call, rank, n int) error {
	dst, src := call.DstBlocks, call.SrcBlocks
	size := call.Type.Size()
	if len(dst) != n || len(src) != n {
		return fmt.Errorf("dst has %d slices and src has %d; each must have %d, one for each rank", len(dst), len(src), n)
	}
	if len(dst[rank]) != len(src[rank]) {
		return fmt.Errorf("this rank sends itself %d elements but expects %d; dst[%d] and src[%d] must be equally long",
			len(src[rank])/size, len(dst[rank])/size, rank, rank)
	}
	for i := range n {
		for _, block := range [...][]byte{dst[i], src[i]} {
			if len(block)%size != 0 {
				return badBytes(len(block), call.Type)
			}
		}
	}
	memory := newExtents()
	defer memory.release()
	memory.addBlocks(call)
	if memory.overlap() {
		return errors.New("a slice of dst overlaps another slice; keep them apart, or make dst[i] the same slice as src[i]")
	}
	return nil
}

// checkUneven checks a call with a list of blocks on one side, and this rank's own on the other.
func checkUneven(call *Call, checked *exec.Call, rank, n int) error {
	list, own := call.DstBlocks, call.Src
	listName, ownName := "dst", "src"
	checked.Dst, checked.Src = address(list), address(own)
	if shapes[call.Kind].src&listed != 0 {
		list, own = call.SrcBlocks, call.Dst
		listName, ownName = ownName, listName
		checked.Dst, checked.Src = address(own), address(list)
	}
	checked.Own = len(own)
	size := call.Type.Size()
	if len(own)%size != 0 {
		return badBytes(len(own), call.Type)
	}
	if dst, src := call.Kind.Lists(rank == call.Root); !dst && !src {
		return nil
	}
	if len(list) != n {
		return fmt.Errorf("%s has %d slices; it must have %d, one for each rank", listName, len(list), n)
	}
	for _, block := range list {
		if len(block)%size != 0 {
			return badBytes(len(block), call.Type)
		}
	}
	if len(list[rank]) != len(own) {
		return fmt.Errorf("%s has %d elements and %s[%d], this rank's block, has %d; they must be equally long",
			ownName, len(own)/size, listName, rank, len(list[rank])/size)
	}
	checked.InPlace = len(own) > 0 && address(own) == address(list[rank])
	memory := newExtents()
	defer memory.release()
	memory.addCall(call, checked.InPlace, rank, n)
	if memory.overlap() {
		return fmt.Errorf("dst overlaps another slice; keep them apart, or make %s the same slice as %s[%d]", ownName, listName, rank)
	}
	return nil
}
