// The entry points of weft.h. Each checks for a fork and calls into Go.
#include "api.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "_cgo_export.h"
#include "fork.h"
#include "fpmode.h"

struct error {
  int rank, member;
  char text[];
};

// A key, unlike a thread-local variable, frees the text when its thread ends.
static pthread_key_t error_key;

__attribute__((constructor)) static void make_error_key(void) { pthread_key_create(&error_key, free); }

void weft_set_error(const char *text, size_t size, int rank, int member) {
  struct error *error = calloc(1, sizeof *error + size + 1);
  if (error) {
    error->rank = rank;
    error->member = member;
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

int weft_last_error_member(void) {
  const struct error *error = pthread_getspecific(error_key);
  return error ? error->member : -1;
}

int64_t weft_store_set(const weft_store *store, const char *key, const void *value, size_t size) {
  return store->set(store->user, key, value, size);
}

int64_t weft_store_get(const weft_store *store, const char *key, void *value, size_t capacity) {
  return store->get(store->user, key, value, capacity);
}

void weft_call_back(weft_callback done, uintptr_t user, weft_result outcome) { done((void *)user, outcome); }

static weft_result refuse_forked(void) {
  weft_set_error(WEFT_FORKED_MESSAGE, strlen(WEFT_FORKED_MESSAGE), -1, -1);
  return WEFT_ERR_FORKED;
}

#define GO(call)                                                 \
  ({                                                             \
    uint64_t callers = fp_default();                             \
    weft_result result = weft_forked ? refuse_forked() : (call); \
    fp_restore(callers);                                         \
    result;                                                      \
  })

// See address in api_call.go.
static void *for_go(const void *address) { return (uintptr_t)address < 4096 ? NULL : (void *)address; }

int weft_abi_version(void) { return WEFT_ABI_VERSION; }

weft_result weft_wait(weft_result request, double seconds) {
  return request <= 0 ? request : GO(weftWait(request, seconds));
}

weft_result weft_cancel(weft_result request) { return GO(weftCancel(request)); }

weft_result weft_on_done(weft_result request, weft_callback done, void *user) {
  if (request > 0 || !done) return GO(weftOnDone(request, done, (uintptr_t)user));
  done(user, request);
  return WEFT_OK;
}

weft_result weft_join(const weft_config *config, weft_comm *comm, weft_mode mode) {
  weft_config copy = config ? *config : (weft_config){0};
  return GO(weftJoin(&copy, comm, mode));
}

weft_result weft_join_running(const weft_config *config, weft_comm *comm, weft_mode mode) {
  weft_config copy = config ? *config : (weft_config){0};
  return GO(weftJoinRunning(&copy, comm, mode));
}

weft_result weft_grow(weft_comm comm, int count, weft_comm *larger, weft_mode mode) {
  return GO(weftGrow(comm, count, larger, mode));
}

weft_result weft_split(weft_comm comm, int color, int key, weft_comm *part, weft_mode mode) {
  return GO(weftSplit(comm, color, key, part, mode));
}

weft_result weft_subgroup(weft_comm comm, const int *ranks, size_t count, weft_comm *part, weft_mode mode) {
  return GO(weftSubgroup(comm, for_go(ranks), count, part, mode));
}

weft_result weft_shrink(weft_comm comm, const int *exclude, size_t count, weft_comm *rest, weft_mode mode) {
  return GO(weftShrink(comm, for_go(exclude), count, rest, mode));
}

weft_result weft_abort(weft_comm comm, const char *cause) { return GO(weftAbort(comm, (char *)cause)); }
weft_result weft_close(weft_comm comm) { return GO(weftClose(comm)); }
int weft_rank(weft_comm comm) { return GO(weftRank(comm)); }
int weft_size(weft_comm comm) { return GO(weftSize(comm)); }
weft_result weft_error(weft_comm comm) { return GO(weftError(comm)); }
int weft_waiting(weft_comm comm) { return GO(weftWaiting(comm)); }
int weft_shares_gpu(weft_comm comm) { return GO(weftSharesGPU(comm)); }
weft_result weft_timeout(weft_comm comm, double *seconds) { return GO(weftTimeout(comm, for_go(seconds))); }
weft_result weft_member(weft_comm comm, int rank, weft_member_info *member) { return GO(weftMember(comm, rank, for_go(member))); }
weft_result weft_stats(weft_comm comm, char *json, size_t capacity) { return GO(weftStats(comm, for_go(json), capacity)); }

weft_result weft_alloc(weft_comm comm, size_t bytes, void **data, weft_memory *memory) {
  return GO(weftAlloc(comm, bytes, (uintptr_t *)data, memory));
}

weft_result weft_register(weft_comm comm, void *data, size_t bytes, weft_memory *memory) {
  return GO(weftRegister(comm, for_go(data), bytes, memory));
}

weft_result weft_release(weft_memory memory) { return GO(weftRelease(memory)); }

weft_result weft_batch(weft_comm comm, const weft_call *calls, size_t count, weft_mode mode) {
  return GO(weftBatch(comm, for_go(calls), count, mode));
}

#define CALL(kind_, dst_, src_, count_, type_, op_, peer) \
  weft_batch(comm, &(weft_call){.kind = kind_, .dst = dst_, .src = src_, .count = count_, .type = type_, .op = op_, .root = peer}, 1, mode)

weft_result weft_all_reduce(weft_comm comm, void *dst, const void *src, size_t count, weft_type type, weft_op op, weft_mode mode) {
  return CALL(WEFT_ALL_REDUCE, dst, src, count, type, op, 0);
}

weft_result weft_reduce_scatter(weft_comm comm, void *dst, const void *src, size_t count, weft_type type, weft_op op, weft_mode mode) {
  return CALL(WEFT_REDUCE_SCATTER, dst, src, count, type, op, 0);
}

weft_result weft_reduce(weft_comm comm, void *dst, const void *src, size_t count, weft_type type, weft_op op, int root, weft_mode mode) {
  return CALL(WEFT_REDUCE, dst, src, count, type, op, root);
}

weft_result weft_all_gather(weft_comm comm, void *dst, const void *src, size_t count, weft_type type, weft_mode mode) {
  return CALL(WEFT_ALL_GATHER, dst, src, count, type, 0, 0);
}

weft_result weft_all_to_all(weft_comm comm, void *dst, const void *src, size_t count, weft_type type, weft_mode mode) {
  return CALL(WEFT_ALL_TO_ALL, dst, src, count, type, 0, 0);
}

weft_result weft_all_to_all_v(weft_comm comm, const weft_block *dst, const weft_block *src, weft_type type, weft_mode mode) {
  return CALL(WEFT_ALL_TO_ALL_V, (void *)dst, src, 0, type, 0, 0);
}

weft_result weft_all_gather_v(weft_comm comm, const weft_block *dst, const void *src, size_t count, weft_type type, weft_mode mode) {
  return CALL(WEFT_ALL_GATHER_V, (void *)dst, src, count, type, 0, 0);
}

weft_result weft_reduce_scatter_v(weft_comm comm, void *dst, const weft_block *src, size_t count, weft_type type, weft_op op, weft_mode mode) {
  return CALL(WEFT_REDUCE_SCATTER_V, dst, src, count, type, op, 0);
}

weft_result weft_gather_v(weft_comm comm, const weft_block *dst, const void *src, size_t count, weft_type type, int root, weft_mode mode) {
  return CALL(WEFT_GATHER_V, (void *)dst, src, count, type, 0, root);
}

weft_result weft_scatter_v(weft_comm comm, void *dst, const weft_block *src, size_t count, weft_type type, int root, weft_mode mode) {
  return CALL(WEFT_SCATTER_V, dst, src, count, type, 0, root);
}

weft_result weft_gather(weft_comm comm, void *dst, const void *src, size_t count, weft_type type, int root, weft_mode mode) {
  return CALL(WEFT_GATHER, dst, src, count, type, 0, root);
}

weft_result weft_scatter(weft_comm comm, void *dst, const void *src, size_t count, weft_type type, int root, weft_mode mode) {
  return CALL(WEFT_SCATTER, dst, src, count, type, 0, root);
}

weft_result weft_broadcast(weft_comm comm, void *buf, size_t count, weft_type type, int root, weft_mode mode) {
  return CALL(WEFT_BROADCAST, buf, NULL, count, type, 0, root);
}

weft_result weft_send(weft_comm comm, const void *buf, size_t count, weft_type type, int peer, weft_mode mode) {
  return CALL(WEFT_SEND, NULL, buf, count, type, 0, peer);
}

weft_result weft_recv(weft_comm comm, void *buf, size_t count, weft_type type, int peer, weft_mode mode) {
  return CALL(WEFT_RECV, buf, NULL, count, type, 0, peer);
}

weft_result weft_barrier(weft_comm comm, weft_mode mode) { return CALL(WEFT_BARRIER, NULL, NULL, 0, 0, 0, 0); }

weft_result weft_send_tagged(weft_comm comm, const void *buf, size_t count, weft_type type, int peer, int tag, weft_mode mode) {
  weft_call call = {.kind = WEFT_SEND_TAGGED, .src = buf, .count = count, .type = type, .root = peer, .tag = tag};
  return weft_batch(comm, &call, 1, mode);
}

weft_result weft_recv_tagged(weft_comm comm, void *buf, size_t count, weft_type type, int peer, int tag, weft_status *status, weft_mode mode) {
  weft_call call = {.kind = WEFT_RECV_TAGGED, .dst = buf, .count = count, .type = type, .root = peer, .tag = tag, .status = status};
  return weft_batch(comm, &call, 1, mode);
}
