// Package ncclexport makes weft's transports a network for NCCL. It holds all
// of the plugin but the C tables, which are in cmd/libweft. It runs on Linux.
//
// NCCL's threads never enter Go to move data. They post and test requests in a
// [Queue] of shared words, which the lead worker serves. Its connection
// carries short messages whole. Of a long one it carries only a notice, and the
// pieces go over further connections, each driven by a bulk worker.
package ncclexport
