// Uses all of weft.h, with a thread for each rank and a store of its own.
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "weft.h"

#define CHECK(condition)                                                                           \
  do {                                                                                             \
    if (!(condition)) {                                                                            \
      fprintf(stderr, "line %d: %s (last error: %s)\n", __LINE__, #condition, weft_last_error());  \
      exit(1);                                                                                     \
    }                                                                                              \
  } while (0)
#define OK(call) CHECK(weft_wait(call, -1) == WEFT_OK)
#define FAILS(call, code, text) CHECK(weft_wait(call, -1) == (code) && strstr(weft_last_error(), text))

enum { N = 3 };

static pthread_barrier_t together;
static pthread_mutex_t store_lock = PTHREAD_MUTEX_INITIALIZER;
static struct entry {
  char *key, *value;
  size_t size;
  struct entry *next;
} *entries;

static int64_t set(void *user, const char *key, const void *value, size_t size) {
  struct entry *e = malloc(sizeof *e);
  pthread_mutex_lock(user);
  *e = (struct entry){strdup(key), memcpy(malloc(size), value, size), size, entries};
  entries = e;
  pthread_mutex_unlock(user);
  return 0;
}

static int64_t get(void *user, const char *key, void *value, size_t capacity) {
  pthread_mutex_lock(user);
  struct entry *e = entries;
  pthread_mutex_unlock(user);
  while (e && strcmp(e->key, key)) e = e->next;
  if (!e) return WEFT_STORE_MISSING;
  if (e->size <= capacity) memcpy(value, e->value, e->size);
  return e->size;
}

static const weft_store store = {&store_lock, set, get};
static const char *const settings[] = {"WEFT_SOCKET_IFNAME=lo", "WEFT_TIMEOUT=60s", NULL};

static void tagged(weft_comm c, int rank, weft_mode mode) {
  _Static_assert(sizeof(weft_call) == 120, "programs hold arrays of it");
  int next = (rank + 1) % N, previous = (rank + N - 1) % N;
  int32_t sent[2] = {rank, 7}, got[3] = {-1, -1, -1};
  weft_status status = {0};
  weft_result unwanted = weft_recv_tagged(c, got, 3, WEFT_INT32, WEFT_ANY_RANK, 9, NULL, WEFT_START);
  CHECK(weft_wait(unwanted, 0.001) == unwanted);
  OK(weft_cancel(unwanted));
  FAILS(unwanted, WEFT_ERR_FAILED, "cancelled");
  FAILS(weft_send_tagged(c, sent, 1, WEFT_INT32, next, WEFT_ANY_TAG, mode), WEFT_ERR_ARGUMENT, "the tag is -1");

  OK(weft_send_tagged(c, sent, 1, WEFT_INT32, next, 4, mode));
  OK(weft_send_tagged(c, sent, 2, WEFT_INT32, next, 5, mode));
  OK(weft_recv_tagged(c, got, 3, WEFT_INT32, WEFT_ANY_RANK, 5, &status, mode));
  CHECK(status.rank == previous && status.tag == 5 && status.count == 2 && got[0] == previous && got[1] == 7 && got[2] == -1);
  weft_call calls[] = {
      {.kind = WEFT_RECV_TAGGED, .type = WEFT_INT32, .root = previous, .tag = WEFT_ANY_TAG, .dst = got, .count = 3, .status = &status},
      {.kind = WEFT_BARRIER},
  };
  OK(weft_batch(c, calls, 2, mode));
  CHECK(status.rank == previous && status.tag == 4 && status.count == 1);
}

static void transfers(weft_comm c, int rank, weft_mode mode) {
  int32_t one = rank + 1, got = 0, all[N] = {0}, each[N] = {10 * rank, 10 * rank + 1, 10 * rank + 2};
  tagged(c, rank, mode);
  OK(weft_all_reduce(c, &got, &one, 1, WEFT_INT32, WEFT_PROD, mode));
  CHECK(got == 6);
  OK(weft_reduce(c, rank == 1 ? &got : NULL, &one, 1, WEFT_INT32, WEFT_MAX, 1, mode));
  CHECK(got == (rank == 1 ? 3 : 6));
  OK(weft_reduce_scatter(c, &got, each, 1, WEFT_INT32, WEFT_SUM, mode));
  CHECK(got == 30 + 3 * rank);
  OK(weft_all_gather(c, all, &one, 1, WEFT_INT32, mode));
  CHECK(all[0] == 1 && all[2] == 3);
  OK(weft_all_to_all(c, all, each, 1, WEFT_INT32, mode));
  CHECK(all[0] == rank && all[2] == 20 + rank);
  OK(weft_gather(c, rank == 2 ? all : NULL, &one, 1, WEFT_INT32, 2, mode));
  OK(weft_scatter(c, &got, rank == 2 ? all : NULL, 1, WEFT_INT32, 2, mode));
  CHECK(got == one);
  OK(weft_broadcast(c, &got, 1, WEFT_INT32, 1, mode));
  CHECK(got == 2);

  int32_t rows[N][N];
  weft_block dst[N], src[N];
  for (int peer = 0; peer < N; peer++) {
    dst[peer] = (weft_block){rows[peer], rank + 1};
    src[peer] = (weft_block){each, peer + 1};
  }
  OK(weft_all_to_all_v(c, dst, src, WEFT_INT32, mode));
  CHECK(rows[2][rank] == 20 + rank);

  // Rank r's block has r elements.
  int32_t own[N];
  for (int peer = 0; peer < N; peer++) {
    own[peer] = rank;
    dst[peer] = (weft_block){rows[peer], peer};
  }
  OK(weft_all_gather_v(c, dst, own, rank, WEFT_INT32, mode));
  CHECK(rows[1][0] == 1 && rows[2][1] == 2);
  OK(weft_reduce_scatter_v(c, own, dst, rank, WEFT_INT32, WEFT_SUM, mode));
  CHECK(own[0] == N * rank);
  OK(weft_gather_v(c, rank == 1 ? dst : NULL, own, rank, WEFT_INT32, 1, mode));
  CHECK(rows[2][1] == (rank == 1 ? 2 * N : 2));
  OK(weft_scatter_v(c, own, rank == 0 ? dst : NULL, rank, WEFT_INT32, 0, mode));
  CHECK(own[0] == rank);

  weft_result sending = weft_send(c, &one, 1, WEFT_INT32, (rank + 1) % N, WEFT_START);
  OK(weft_recv(c, &got, 1, WEFT_INT32, (rank + N - 1) % N, mode));
  OK(sending);
  CHECK(got == (rank + N - 1) % N + 1);
  FAILS(sending, WEFT_ERR_ARGUMENT, "not an open request");
  if (rank == 0) OK(weft_send(c, NULL, 0, WEFT_INT8, 1, mode));
  if (rank == 1) OK(weft_recv(c, NULL, 0, WEFT_INT8, 0, mode));

  double x = rank;
  OK(weft_all_reduce(c, &x, &x, 1, WEFT_FLOAT64, WEFT_AVG, mode));
  CHECK(x == 1);
  OK(weft_barrier(c, mode));

  void *empty = (void *)4; // as Rust has it
  for (int peer = 0; peer < N; peer++) dst[peer] = (weft_block){empty, 0};
  OK(weft_all_reduce(c, empty, empty, 0, WEFT_INT32, WEFT_SUM, mode));
  OK(weft_all_to_all_v(c, dst, dst, WEFT_INT32, mode));
}

static void batches(weft_comm c, int rank, weft_mode mode) {
  uint8_t bits = 1 << rank;
  float x = 8, y = 1;
  weft_call calls[] = {
      {.kind = WEFT_ALL_REDUCE, .type = WEFT_FLOAT32, .dst = &x, .src = &x, .count = 1, .scale = &(double){0.25}},
      {.kind = WEFT_ALL_REDUCE, .type = WEFT_UINT8, .op = WEFT_XOR, .dst = &bits, .src = &bits, .count = 1},
      {.kind = WEFT_ALL_REDUCE, .type = WEFT_FLOAT32, .dst = &y, .src = &y, .count = 1, .timeout = 90},
  };
  OK(weft_batch(c, calls, 3, mode));
  CHECK(x == 6 && y == 3 && bits == 7);
  OK(weft_batch(c, NULL, 0, mode));
  calls[2].reserved[3] = 1;
  FAILS(weft_batch(c, calls, 3, mode), WEFT_ERR_ARGUMENT, "call 2 of the batch");
}

struct ending {
  sem_t called;
  weft_result outcome;
  char text[200];
};

static void note_ending(void *user, weft_result outcome) {
  struct ending *e = user;
  e->outcome = outcome;
  snprintf(e->text, sizeof e->text, "%s", weft_last_error());
  sem_post(&e->called);
}

static struct ending ending_of(weft_result request) {
  struct ending e;
  sem_init(&e.called, 0, 0);
  OK(weft_on_done(request, note_ending, &e));
  if (request > 0) CHECK(weft_wait(request, 0) == WEFT_ERR_ARGUMENT);
  while (sem_wait(&e.called)) {}
  return e;
}

static void memory_stats_and_callbacks(weft_comm c) {
  enum { COUNT = 1 << 18 };
  weft_memory allocated, registered;
  int32_t *shared, own[4];
  OK(weft_alloc(c, 4 * COUNT, (void **)&shared, &allocated));
  OK(weft_register(c, own, sizeof own, &registered));
  shared[COUNT - 1] = 2;
  CHECK(ending_of(weft_all_reduce(c, shared, shared, COUNT, WEFT_INT32, WEFT_SUM, WEFT_START)).outcome == WEFT_OK);
  CHECK(shared[0] == 0 && shared[COUNT - 1] == 2 * N);
  struct ending refused = ending_of(weft_broadcast(c, own, 1, WEFT_INT8, N, WEFT_START));
  CHECK(refused.outcome == WEFT_ERR_ARGUMENT && strstr(refused.text, "root 3"));
  CHECK(ending_of(WEFT_OK).outcome == WEFT_OK);
  OK(weft_release(allocated));
  OK(weft_release(registered));
  FAILS(weft_release(allocated), WEFT_ERR_ARGUMENT, "not an open allocation");

  char json[8192] = "";
  CHECK(weft_stats(c, NULL, 0) > 10 && weft_stats(c, json, 10) > 10 && !*json);
  weft_result length = weft_stats(c, json, sizeof json);
  CHECK(length == (weft_result)strlen(json) && strstr(json, "\"mapped\":1"));
}

static void bad_arguments(weft_comm c) {
  float x;
  FAILS(weft_barrier(0, WEFT_BLOCK), WEFT_ERR_ARGUMENT, "not an open communicator");
  FAILS(weft_barrier(c, (weft_mode)-1), WEFT_ERR_ARGUMENT, "mode -1");
  FAILS(weft_broadcast(c, NULL, 1, WEFT_INT8, 0, WEFT_BLOCK), WEFT_ERR_ARGUMENT, "NULL");
  FAILS(weft_all_reduce(c, (void *)4, &x, 1, WEFT_FLOAT32, WEFT_SUM, WEFT_BLOCK), WEFT_ERR_ARGUMENT, "NULL");
  FAILS(weft_broadcast(c, &x, -1, WEFT_INT8, 0, WEFT_BLOCK), WEFT_ERR_ARGUMENT, "negative");
  FAILS(weft_broadcast(c, &x, 1, (weft_type)99, 0, WEFT_BLOCK), WEFT_ERR_ARGUMENT, "weft_type");
  FAILS(weft_broadcast(c, &x, 1, WEFT_INT8, N, WEFT_START), WEFT_ERR_ARGUMENT, "root 3");
  FAILS(weft_all_reduce(c, &x, &x, 1, WEFT_FLOAT32, (weft_op)99, WEFT_BLOCK), WEFT_ERR_ARGUMENT, "weft_op");
  FAILS(weft_all_to_all_v(c, NULL, NULL, WEFT_INT8, WEFT_BLOCK), WEFT_ERR_ARGUMENT, "NULL");
  FAILS(weft_split(c, 0, 0, NULL, WEFT_BLOCK), WEFT_ERR_ARGUMENT, "NULL");
  FAILS(weft_shrink(c, NULL, 1, &c, WEFT_BLOCK), WEFT_ERR_ARGUMENT, "NULL");
  FAILS(weft_shrink(c, (int[]){N}, 1, &(weft_comm){0}, WEFT_BLOCK), WEFT_ERR_ARGUMENT, "rank 3");
  FAILS(weft_all_reduce(c, &x, &x, 1, WEFT_FLOAT32, WEFT_XOR, WEFT_BLOCK), WEFT_ERR_ARGUMENT, "needs integers");
  FAILS(weft_alloc(c, -1, &(void *){0}, &(weft_memory){0}), WEFT_ERR_ARGUMENT, "memory");
  FAILS(weft_register(c, NULL, 1, &(weft_memory){0}), WEFT_ERR_ARGUMENT, "NULL");
  FAILS(weft_on_done(WEFT_OK, NULL, NULL), WEFT_ERR_ARGUMENT, "NULL");
  FAILS(weft_batch(c, &(weft_call){.kind = (weft_kind)256}, 1, WEFT_BLOCK), WEFT_ERR_ARGUMENT, "weft_kind");
  FAILS(c, WEFT_ERR_ARGUMENT, "not an open request");
  CHECK(weft_last_error_rank() == -1);
}

// Rank 0 comes in again as a newcomer, in place of its first self.
static void growing(int rank) {
  weft_comm first, c, larger;
  weft_member_info member;
  OK(weft_join(&(weft_config){.rank = rank, .size = N, .store = &store, .settings = settings}, &first, WEFT_BLOCK));
  FAILS(weft_grow(first, -1, &larger, WEFT_BLOCK), WEFT_ERR_ARGUMENT, "newcomers");
  FAILS(weft_member(first, N, &member), WEFT_ERR_ARGUMENT, "no rank 3");
  FAILS(weft_member(first, 0, NULL), WEFT_ERR_ARGUMENT, "NULL");
  weft_result in_vain = weft_grow(first, 1, &larger, WEFT_START);
  FAILS(weft_barrier(first, WEFT_START), WEFT_ERR_ARGUMENT, "or a grow");
  pthread_barrier_wait(&together);
  if (rank == 2) OK(weft_cancel(in_vain));
  FAILS(in_vain, WEFT_ERR_FAILED, "gave up waiting");
  CHECK(weft_waiting(first) == 0);
  double timeout;
  CHECK(weft_timeout(first, &timeout) == WEFT_OK && timeout == 60);
  OK(weft_split(first, rank ? 0 : -1, 0, &c, WEFT_BLOCK));
  OK(weft_close(first));
  if (rank == 0) {
    OK(weft_join_running(&(weft_config){.store = &store, .settings = settings}, &larger, WEFT_BLOCK));
  } else {
    while (weft_waiting(c) != 1) usleep(1000);
    OK(weft_grow(c, 1, &larger, WEFT_BLOCK));
    OK(weft_close(c));
  }
  CHECK(weft_rank(larger) == (rank + 2) % N);
  transfers(larger, weft_rank(larger), WEFT_BLOCK);
  OK(weft_member(larger, 2, &member));
  CHECK(member.id == 3 && member.local_rank == 2 && *member.host && strstr(member.address, "127.0.0.1:"));
  pthread_barrier_wait(&together);
  if (rank == 0) OK(weft_abort(larger, "out of milk"));
  FAILS(weft_barrier(larger, WEFT_BLOCK), WEFT_ERR_RANK, "out of milk");
  CHECK(weft_last_error_rank() == 2 && weft_last_error_member() == 3);
  OK(weft_close(larger));
}

static void *run_rank(void *argument) {
  int rank = (int)(intptr_t)argument;
  weft_comm c, part, rest;
  OK(weft_join(&(weft_config){.rank = rank, .size = N, .store = &store, .settings = settings}, &c, WEFT_BLOCK));
  CHECK(weft_rank(c) == rank && weft_size(c) == N);
  bad_arguments(c);
  transfers(c, rank, WEFT_BLOCK);
  transfers(c, rank, WEFT_START);
  batches(c, rank, WEFT_BLOCK);
  batches(c, rank, WEFT_START);
  memory_stats_and_callbacks(c);

  weft_result splitting = weft_split(c, rank == 1 ? -1 : 0, -rank, &part, WEFT_START);
  FAILS(weft_barrier(c, WEFT_START), WEFT_ERR_ARGUMENT, "is a split");
  FAILS(weft_split(c, 0, 0, &rest, WEFT_START), WEFT_ERR_ARGUMENT, "is a split");
  OK(splitting);
  CHECK(rank == 1 ? part == 0 : weft_rank(part) == (rank == 0));
  if (part) {
    int32_t x = 0;
    FAILS(weft_all_reduce(part, &x, &x, 1, WEFT_INT32, rank ? WEFT_MIN : WEFT_SUM, WEFT_BLOCK), WEFT_ERR_MISMATCH, "AllReduce");
  }
  pthread_barrier_wait(&together);
  if (part) OK(weft_close(part));

  weft_result waiting = rank == 1 ? WEFT_OK : weft_barrier(c, WEFT_START);
  CHECK(weft_wait(waiting, 0.01) == waiting);
  pthread_barrier_wait(&together);
  if (rank == 1) {
    OK(weft_abort(c, "out of tea"));
  } else {
    FAILS(waiting, WEFT_ERR_RANK, "out of tea");
    CHECK(weft_last_error_rank() == 1);
    OK(weft_shrink(c, (int[]){1}, 1, &rest, WEFT_BLOCK));
    CHECK(weft_size(rest) == 2);
    OK(weft_barrier(rest, WEFT_BLOCK));
  }
  pthread_barrier_wait(&together);
  if (rank == 0) {
    waiting = weft_barrier(rest, WEFT_START);
    OK(weft_cancel(waiting));
    FAILS(waiting, WEFT_ERR_RANK, "cancelled");
  }
  pthread_barrier_wait(&together);
  if (rank != 1) OK(weft_close(rest));
  OK(weft_close(c));
  FAILS(weft_close(c), WEFT_ERR_ARGUMENT, "not an open communicator");
  growing(rank);
  return NULL;
}

int main(void) {
  CHECK(weft_abi_version() == WEFT_ABI_VERSION && !*weft_last_error());
  weft_comm c;
  weft_result lonely = weft_join(&(weft_config){.rank = 1, .size = N, .store = &store, .settings = settings}, &c, WEFT_START);
  OK(weft_cancel(lonely));
  FAILS(lonely, WEFT_ERR_FAILED, "cancel");
  FAILS(weft_join(&(weft_config){.size = 1, .settings = (const char *[]){"WEFT_LOG", NULL}}, &c, WEFT_BLOCK), WEFT_ERR_ARGUMENT, "NAME=value");
  FAILS(weft_join(&(weft_config){.size = 2, .store = &(weft_store){0}}, &c, WEFT_BLOCK), WEFT_ERR_ARGUMENT, "set and get");
  FAILS(weft_join(&(weft_config){.rank = 2, .size = 2, .address = "127.0.0.1:1"}, &c, WEFT_BLOCK), WEFT_ERR_ARGUMENT, "Rank is 2");
  FAILS(weft_join(&(weft_config){.size = -1}, &c, WEFT_BLOCK), WEFT_ERR_ARGUMENT, "Size is -1");
  FAILS(weft_join(&(weft_config){.size = 2, .address = "127.0.0.1"}, &c, WEFT_START), WEFT_ERR_ARGUMENT, "not host:port");
  FAILS(weft_join_running(&(weft_config){.address = "127.0.0.1"}, &c, WEFT_BLOCK), WEFT_ERR_ARGUMENT, "host:port");
  setenv("WEFT_TIMEOUT", "soon", 1); // after the library was loaded; the ranks override it
  FAILS(weft_join(NULL, &c, WEFT_BLOCK), WEFT_ERR_FAILED, "WEFT_TIMEOUT=\"soon\"");

  pthread_t threads[N];
  pthread_barrier_init(&together, NULL, N);
  for (intptr_t rank = 0; rank < N; rank++) pthread_create(&threads[rank], NULL, run_rank, (void *)rank);
  for (int rank = 0; rank < N; rank++) pthread_join(threads[rank], NULL);
  CHECK(strstr(weft_last_error(), "soon")); // the other threads' errors were their own

  if (fork() == 0) _exit(weft_join(NULL, &c, WEFT_BLOCK) != WEFT_ERR_FORKED);
  int status;
  CHECK(wait(&status) > 0 && status == 0);
  return 0;
}
