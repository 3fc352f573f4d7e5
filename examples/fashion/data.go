package main

import (
	"bytes"
	"compress/gzip"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
)

const (
	side    = 28
	pixels  = side * side
	classes = 10

	maxFileBytes = 1 << 30
)

// dataset is pictures of clothes, a byte for each pixel, and the class of each.
type dataset struct{ images, labels []byte }

// load reads the part named "train" or "t10k".
func load(dir, part string) (dataset, error) {
	images, err := readIDX(filepath.Join(dir, part+"-images-idx3-ubyte.gz"), side, side)
	if errors.Is(err, os.ErrNotExist) {
		err = fmt.Errorf("%w; install Debian's dataset-fashion-mnist, or give -data", err)
	}
	if err != nil {
		return dataset{}, err
	}
	labels, err := readIDX(filepath.Join(dir, part+"-labels-idx1-ubyte.gz"))
	if err == nil && (len(labels) == 0 || len(images) != len(labels)*pixels || slices.Max(labels) >= classes) {
		err = fmt.Errorf("%s: the labels of %q do not fit its images", dir, part)
	}
	return dataset{images, labels}, err
}

// readIDX reads a compressed IDX file of bytes, whose items have the given shape.
func readIDX(name string, shape ...uint32) ([]byte, error) {
	packed, err := os.ReadFile(name)
	if err != nil {
		return nil, err
	}
	var data []byte
	unpacked, err := gzip.NewReader(bytes.NewReader(packed))
	if err == nil {
		data, err = io.ReadAll(io.LimitReader(unpacked, maxFileBytes))
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	// The header is the type with the number of dimensions, the count, and the shape.
	const ofBytes = 0x800
	header := make([]uint32, 2+len(shape))
	size, err := binary.Decode(data, binary.BigEndian, header)
	if err != nil || header[0] != ofBytes+uint32(1+len(shape)) || !slices.Equal(header[2:], shape) {
		return nil, fmt.Errorf("%s: not an IDX file of bytes in items of shape %v", name, shape)
	}
	return data[size:], nil
}

// batch returns some examples, with pixels centred on 0.
func (d dataset) batch(examples []int) (inputs matrix, labels []byte) {
	inputs = newMatrix(len(examples), pixels)
	for row, example := range examples {
		for i, pixel := range d.images[example*pixels:][:pixels] {
			inputs.Data[row*pixels+i] = float32(pixel)/255 - 0.29
		}
		labels = append(labels, d.labels[example])
	}
	return inputs, labels
}
