// Package weft runs collectives, such as allreduce, among the processes of a
// training job, on host or GPU memory, over shared memory, sockets, RDMA or a plugin.
//
// Each process is a rank. It calls [ConfigFromEnv] and [Join] to get a [Comm],
// and then all the ranks make the same collective calls in the same order.
//
// The typed functions, such as [AllReduce], are wrappers over [Comm.Do] and
// [Comm.Start], which take any [Call]. [Comm.DoBatch] runs a group of calls as one.
//
// # Buffers
//
// Buffers are ordinary slices, of any length and alignment. A call's two buffers
// are either apart or, for a call in place, the same memory; where one is longer,
// the shorter is then this rank's own block of it. A buffer that only the root
// needs is ignored on the other ranks. A blocking call that reuses its buffers
// allocates nothing.
//
// # GPUs
//
// A [Call] with a [CUDAStream] takes device memory, from [DeviceBuffer]. It returns
// once it is enqueued, and later work on that stream sees the result. Synchronize the
// stream, and then ask [Comm.Err] whether it failed. docs/gpu.md has the rules.
//
// # Errors
//
// A call with wrong arguments, or a blocking collective that overlaps another, fails
// with an [*ArgumentError] and changes nothing. Nor does a receive into host memory whose
// context ends before it has matched. Any other failure, the end of a call's context
// included, breaks the communicator on every rank: its open and
// later calls fail, with a [*RankError] or a [*MismatchError] that says why.
// Output buffers then hold anything, and no transport touches them again.
// [Comm.Shrink] carries on with the survivors.
//
// # Goroutines
//
// Collectives match in the order in which they are called or started, so one
// goroutine at a time should issue them; [Comm.Split] makes a communicator for
// another. Everything else, [Send] and [Recv] included, is safe at any time.
package weft
