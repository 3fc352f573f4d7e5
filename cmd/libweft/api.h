// What api.c and the Go side of weft.h share.
#ifndef WEFT_API_H
#define WEFT_API_H

#include "weft.h"

// The values of weft.Kind.
enum weft_kind {
  KIND_ALL_REDUCE, KIND_REDUCE, KIND_REDUCE_SCATTER, KIND_ALL_GATHER, KIND_ALL_TO_ALL, KIND_BROADCAST,
  KIND_GATHER, KIND_SCATTER, KIND_BARRIER, KIND_ALL_TO_ALL_V, KIND_SEND, KIND_RECV,
};

#pragma GCC visibility push(hidden)

// Records this thread's error. The text need not end in NUL.
void weft_set_error(const char *text, size_t size, int rank);

// Go cannot call a function pointer itself.
int64_t weft_store_set(const weft_store *store, const char *key, const void *value, size_t size);
int64_t weft_store_get(const weft_store *store, const char *key, void *value, size_t capacity);

#pragma GCC visibility pop

#endif
