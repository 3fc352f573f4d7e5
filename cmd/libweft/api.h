// What api.c and the Go side of weft.h share.
#ifndef WEFT_API_H
#define WEFT_API_H

#include "weft.h"

typedef void (*weft_callback)(void *user, weft_result outcome);

#pragma GCC visibility push(hidden)

// Records this thread's error. The text need not end in NUL.
void weft_set_error(const char *text, size_t size, int rank, int member);

// Go cannot call a function pointer itself.
void weft_call_back(weft_callback done, uintptr_t user, weft_result outcome);
int64_t weft_store_set(const weft_store *store, const char *key, const void *value, size_t size);
int64_t weft_store_get(const weft_store *store, const char *key, void *value, size_t capacity);

#pragma GCC visibility pop

#endif
