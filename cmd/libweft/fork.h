// A forked child has none of the Go runtime's threads, so a call into Go could
// hang there. Each entry point is a C function that checks for that first.
#ifndef WEFT_FORK_H
#define WEFT_FORK_H

#include <stdbool.h>

// True in a process forked after the library was loaded.
extern __attribute__((visibility("hidden"))) bool weft_forked;

#define WEFT_FORKED_MESSAGE \
  "weft cannot run in a process forked after it was loaded; start workers with exec or spawn"

#endif
