// What api.c and the Go side of weft.h share.
#ifndef WEFT_API_H
#define WEFT_API_H

#include "weft.h"

enum weft_verb {
  VERB_ALL_REDUCE, VERB_REDUCE_SCATTER, VERB_REDUCE, VERB_ALL_GATHER, VERB_ALL_TO_ALL, VERB_ALL_TO_ALL_V,
  VERB_GATHER, VERB_SCATTER, VERB_BROADCAST, VERB_SEND, VERB_RECV, VERB_BARRIER,
};

#pragma GCC visibility push(hidden)

// Records this thread's error. The text need not end in NUL.
void weft_set_error(const char *text, size_t size, int rank);

// Go cannot call a function pointer itself.
int64_t weft_store_set(const weft_store *store, const char *key, const void *value, size_t size);
int64_t weft_store_get(const weft_store *store, const char *key, void *value, size_t capacity);

#pragma GCC visibility pop

#endif
