// Package forkfd marks the sockets that a forked child must not keep.
//
// A C or Python host may fork without exec, as data loaders do. If the child
// kept a rank's sockets open, the peers would not see the rank die. The C
// library closes every marked descriptor in the child.
package forkfd

// Signal is the mark: the signal that F_SETSIG names for a descriptor. It is
// never raised, since no descriptor here asks for O_ASYNC.
const Signal = 61
