// Package ncclexport makes weft's transports a network for NCCL. It holds all
// of the plugin but the C tables, which are in cmd/libweft. It runs on Linux.
//
// NCCL's threads never enter Go to move data. They post and test requests in a
// [Queue] of shared words, which one goroutine for each connection serves.
package ncclexport
