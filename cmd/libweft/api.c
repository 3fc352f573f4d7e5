// The entry points of weft.h. Each checks for a fork and calls into Go.
#include "api.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "_cgo_export.h"
#include "fork.h"
#include "fpmode.h"

struct error {
  int rank;
  char text[];
};

// A key, unlike a thread-local variable, frees the text when its thread ends.
static pthread_key_t error_key;

__attribute__((constructor)) static void make_error_key(void) { pthread_key_create(&error_key, free); }

void weft_set_error(const char *text, size_t size, int rank) {
  struct error *error = calloc(1, sizeof *error + size + 1);
  if (error) {
    error->rank = rank;
    memcpy(error->text, text, size);
  }
  free(pthread_getspecific(error_key));
  pthread_setspecific(error_key, error);
}

const char *weft_last_error(void) {
  const struct error *error = pthread_getspecific(error_key);
  return error ? error->text : "";
}

int weft_last_error_rank(void) {
  const struct error *error = pthread_getspecific(error_key);
  return error ? error->rank : -1;
}

int64_t weft_store_set(const weft_store *store, const char *key, const void *value, size_t size) {
  return store->set(store->user, key, value, size);
}

int64_t weft_store_get(const weft_store *store, const char *key, void *value, size_t capacity) {
  return store->get(store->user, key, value, capacity);
}

static weft_result refuse_forked(void) {
  weft_set_error(WEFT_FORKED_MESSAGE, strlen(WEFT_FORKED_MESSAGE), -1);
  return WEFT_ERR_FORKED;
}

#define GO(call)                                                 \
  ({                                                             \
    uint64_t callers = fp_default();                             \
    weft_result result = weft_forked ? refuse_forked() : (call); \
    fp_restore(callers);                                         \
    result;                                                      \
  })

// Go ends the process if it moves a stack that holds an address in the first
// page, and Rust gives every empty slice such an address.
static void *for_go(const void *address) { return (uintptr_t)address < 4096 ? NULL : (void *)address; }

int weft_abi_version(void) { return WEFT_ABI_VERSION; }

weft_result weft_wait(weft_result request, double seconds) {
  return request <= 0 ? request : GO(weftWait(request, seconds));
}

weft_result weft_cancel(weft_result request) { return GO(weftCancel(request)); }

weft_result weft_join(const weft_config *config, weft_comm *comm, weft_mode mode) {
  weft_config copy = config ? *config : (weft_config){0};
  return GO(weftJoin(&copy, comm, mode));
}

weft_result weft_split(weft_comm comm, int color, int key, weft_comm *part, weft_mode mode) {
  return GO(weftSplit(comm, color, key, part, mode));
}

weft_result weft_shrink(weft_comm comm, const int *exclude, size_t count, weft_comm *rest, weft_mode mode) {
  return GO(weftShrink(comm, for_go(exclude), count, rest, mode));
}

weft_result weft_abort(weft_comm comm, const char *cause) { return GO(weftAbort(comm, (char *)cause)); }
weft_result weft_close(weft_comm comm) { return GO(weftClose(comm)); }
int weft_rank(weft_comm comm) { return GO(weftRank(comm)); }
int weft_size(weft_comm comm) { return GO(weftSize(comm)); }

#define CALL(kind, dst, src, count, type, op, peer) \
  GO(weftCall(comm, kind, for_go(dst), for_go(src), count, type, op, peer, mode))

weft_result weft_all_reduce(weft_comm comm, void *dst, const void *src, size_t count, weft_type type, weft_op op, weft_mode mode) {
  return CALL(KIND_ALL_REDUCE, dst, src, count, type, op, 0);
}

weft_result weft_reduce_scatter(weft_comm comm, void *dst, const void *src, size_t count, weft_type type, weft_op op, weft_mode mode) {
  return CALL(KIND_REDUCE_SCATTER, dst, src, count, type, op, 0);
}

weft_result weft_reduce(weft_comm comm, void *dst, const void *src, size_t count, weft_type type, weft_op op, int root, weft_mode mode) {
  return CALL(KIND_REDUCE, dst, src, count, type, op, root);
}

weft_result weft_all_gather(weft_comm comm, void *dst, const void *src, size_t count, weft_type type, weft_mode mode) {
  return CALL(KIND_ALL_GATHER, dst, src, count, type, 0, 0);
}

weft_result weft_all_to_all(weft_comm comm, void *dst, const void *src, size_t count, weft_type type, weft_mode mode) {
  return CALL(KIND_ALL_TO_ALL, dst, src, count, type, 0, 0);
}

weft_result weft_all_to_all_v(weft_comm comm, const weft_block *dst, const weft_block *src, weft_type type, weft_mode mode) {
  return CALL(KIND_ALL_TO_ALL_V, dst, src, 0, type, 0, 0);
}

weft_result weft_gather(weft_comm comm, void *dst, const void *src, size_t count, weft_type type, int root, weft_mode mode) {
  return CALL(KIND_GATHER, dst, src, count, type, 0, root);
}

weft_result weft_scatter(weft_comm comm, void *dst, const void *src, size_t count, weft_type type, int root, weft_mode mode) {
  return CALL(KIND_SCATTER, dst, src, count, type, 0, root);
}

weft_result weft_broadcast(weft_comm comm, void *buf, size_t count, weft_type type, int root, weft_mode mode) {
  return CALL(KIND_BROADCAST, buf, NULL, count, type, 0, root);
}

weft_result weft_send(weft_comm comm, const void *buf, size_t count, weft_type type, int peer, weft_mode mode) {
  return CALL(KIND_SEND, NULL, buf, count, type, 0, peer);
}

weft_result weft_recv(weft_comm comm, void *buf, size_t count, weft_type type, int peer, weft_mode mode) {
  return CALL(KIND_RECV, buf, NULL, count, type, 0, peer);
}

weft_result weft_barrier(weft_comm comm, weft_mode mode) { return CALL(KIND_BARRIER, NULL, NULL, 0, 0, 0, 0); }
