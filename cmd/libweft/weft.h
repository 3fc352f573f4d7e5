// The C interface of weft. docs/c-api.md explains it, with an example.
//
// Every function may be called from any thread. Ranks must issue the
// collectives of one communicator in the same order.
#ifndef WEFT_H
#define WEFT_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// Changes only when a program built with an earlier header would break.
#define WEFT_ABI_VERSION 1
int weft_abi_version(void);

// A communicator. Handles are never reused, and 0 is none.
typedef int64_t weft_comm;

// WEFT_OK, an error below 0, or above 0 a request to pass to weft_wait.
typedef int64_t weft_result;

enum {
  WEFT_OK = 0,
  WEFT_ERR_FAILED = -1,   // anything not listed here
  WEFT_ERR_ARGUMENT = -2, // a bad handle, buffer, count, rank, enumerator or order; nothing was sent
  WEFT_ERR_MISMATCH = -3, // ranks made different calls
  WEFT_ERR_RANK = -4,     // another rank is at fault: see weft_last_error_rank
  WEFT_ERR_FORKED = -5,   // this process was forked after the library was loaded
};

// The text of this thread's last error, valid until its next one.
const char *weft_last_error(void);
// The rank at fault if that error was WEFT_ERR_RANK, and otherwise -1.
int weft_last_error_rank(void);
// That rank's member id, or -1.
int weft_last_error_member(void);

typedef enum {
  WEFT_BLOCK, // return when finished, or on CUDA memory when enqueued
  WEFT_START, // return a request at once
} weft_mode;

typedef enum {
  WEFT_INT8, WEFT_UINT8, WEFT_INT16, WEFT_UINT16,
  WEFT_INT32, WEFT_UINT32, WEFT_INT64, WEFT_UINT64,
  WEFT_FLOAT16, WEFT_BFLOAT16, WEFT_FLOAT32, WEFT_FLOAT64,
  WEFT_FLOAT8_E4M3, WEFT_FLOAT8_E5M2, WEFT_COMPLEX64, WEFT_COMPLEX128,
  WEFT_BOOL, // one byte, 0 or 1
  // Plus a number up to 126: a byte of a type that weft lacks. It can be moved but not
  // reduced, and ranks must agree on the number.
  WEFT_OPAQUE = 128,
} weft_type;

typedef enum { WEFT_SUM, WEFT_PROD, WEFT_MIN, WEFT_MAX, WEFT_AVG, WEFT_AND, WEFT_OR, WEFT_XOR } weft_op;

// Waits up to that many seconds, or without limit if they are negative. Returns
// the request if it is still running. Otherwise it returns the outcome, and
// the request is used up. Until then, the memory given to the call is weft's.
// Given WEFT_OK or an error, it returns that.
weft_result weft_wait(weft_result request, double seconds);

// Makes a request end soon; it must still be waited for. A receive into host memory
// that has not matched, or a batch of only such, ends with WEFT_ERR_FAILED and harms
// nothing. Cancelling any other unfinished transfer breaks its communicator, as weft_abort does.
weft_result weft_cancel(weft_result request);

// Waits in the background, in place of weft_wait: the request is used up when done
// is called, once, on one of weft's threads. done may call weft, and
// weft_last_error explains its outcome. Given WEFT_OK or an error, this calls
// done itself.
weft_result weft_on_done(weft_result request, void (*done)(void *user, weft_result outcome), void *user);

// Your runtime's key-value store, through which the ranks find each other. The
// functions are called one at a time, on weft's threads, only during the join.
typedef struct {
  void *user;
  // Returns 0, or WEFT_STORE_FAILED.
  int64_t (*set)(void *user, const char *key, const void *value, size_t size);
  // Returns the value's size and copies it if it fits. For a key that is not
  // there yet it returns WEFT_STORE_MISSING, without waiting.
  int64_t (*get)(void *user, const char *key, void *value, size_t capacity);
} weft_store;

enum { WEFT_STORE_MISSING = -1, WEFT_STORE_FAILED = -2 };

typedef struct {
  // With a size of 0, rank, size, address and store come from the launcher.
  int rank, size;
  // host:port for rank 0 to listen on. Beside a store it may be NULL, and only
  // shows which network the job is on.
  const char *address;
  const weft_store *store;
  // NULL, or "WEFT_NAME=value" strings ended by NULL. They override the environment.
  const char *const *settings;
} weft_config;

// Joins a job. A NULL config is one of all zeros. The config is copied, and
// *comm is written when the join succeeds.
weft_result weft_join(const weft_config *config, weft_comm *comm, weft_mode mode);
// Makes a communicator for each color, with its ranks in the order of key.
// A negative color gives the handle 0. Once it is started, comm takes no other
// collective until weft_wait has given the outcome.
weft_result weft_split(weft_comm comm, int color, int key, weft_comm *part, weft_mode mode);
// Makes a communicator of the ranks listed, in that order. Only they call it, with the
// same list. It is no collective of comm, and works on a broken one.
weft_result weft_subgroup(weft_comm comm, const int *ranks, size_t count, weft_comm *part, weft_mode mode);
// Makes a communicator without the ranks that failed and those listed. It works on a broken one.
weft_result weft_shrink(weft_comm comm, const int *exclude, size_t count, weft_comm *rest, weft_mode mode);
// Waits until a running job lets this process in with weft_grow. It ignores rank
// and size. With neither an address nor a store, they come from the launcher.
weft_result weft_join_running(const weft_config *config, weft_comm *comm, weft_mode mode);
// Makes a communicator of the members and then count processes that wait in
// weft_join_running. Like weft_split it is a collective; like weft_shrink it leaves
// out members that are lost. Cancelling it on any rank leaves comm sound, if all
// have called it within 3 s of that.
weft_result weft_grow(weft_comm comm, int count, weft_comm *larger, weft_mode mode);
// Fails every open and later call, here and on the peers, with this cause.
weft_result weft_abort(weft_comm comm, const char *cause);
// Frees a communicator, broken or not. Open requests fail.
weft_result weft_close(weft_comm comm);

// These return a number from 0, or an error.
int weft_rank(weft_comm comm);
int weft_size(weft_comm comm);
int weft_waiting(weft_comm comm); // in weft_join_running; it does not block
int weft_shares_gpu(weft_comm comm); // 1 once a long call has found ranks that take turns on one GPU
weft_result weft_timeout(weft_comm comm, double *seconds); // of the calls that have none of their own

// The process behind a rank. Texts that are too long are cut.
typedef struct {
  int id;         // its rank at the join, or the next unused number; it never changes
  int local_rank; // among this communicator's ranks on its host
  char host[256];
  char address[128]; // for weft_join_running, while it runs
} weft_member_info;

weft_result weft_member(weft_comm comm, int rank, weft_member_info *member);

// Returns the length of the communicator's Stats as JSON, or an error. It writes
// the text and a NUL only if both fit.
weft_result weft_stats(weft_comm comm, char *json, size_t capacity);

// Memory that is allocated or registered, until weft_release.
typedef int64_t weft_memory;

// Gives zeroed memory that adapters and this host's other ranks reach without a
// copy. It outlives the communicator.
weft_result weft_alloc(weft_comm comm, size_t bytes, void **data, weft_memory *memory);
// Lets RDMA adapters use your own memory without a copy.
weft_result weft_register(weft_comm comm, void *data, size_t bytes, weft_memory *memory);
// No call may be using the memory.
weft_result weft_release(weft_memory memory);

// Counts are in elements. Where a buffer has a block for each rank, count is
// the length of one block. A buffer that only the root needs is ignored elsewhere.
weft_result weft_all_reduce(weft_comm comm, void *dst, const void *src, size_t count, weft_type type, weft_op op, weft_mode mode);
weft_result weft_reduce_scatter(weft_comm comm, void *dst, const void *src, size_t count, weft_type type, weft_op op, weft_mode mode);
weft_result weft_reduce(weft_comm comm, void *dst, const void *src, size_t count, weft_type type, weft_op op, int root, weft_mode mode);
weft_result weft_all_gather(weft_comm comm, void *dst, const void *src, size_t count, weft_type type, weft_mode mode);
weft_result weft_all_to_all(weft_comm comm, void *dst, const void *src, size_t count, weft_type type, weft_mode mode);
weft_result weft_gather(weft_comm comm, void *dst, const void *src, size_t count, weft_type type, int root, weft_mode mode);
weft_result weft_scatter(weft_comm comm, void *dst, const void *src, size_t count, weft_type type, int root, weft_mode mode);
weft_result weft_broadcast(weft_comm comm, void *buf, size_t count, weft_type type, int root, weft_mode mode);
weft_result weft_send(weft_comm comm, const void *buf, size_t count, weft_type type, int peer, weft_mode mode);
weft_result weft_recv(weft_comm comm, void *buf, size_t count, weft_type type, int peer, weft_mode mode);
weft_result weft_barrier(weft_comm comm, weft_mode mode);

enum {
  WEFT_ANY_RANK = -1,
  WEFT_ANY_TAG = -1,
  // A send of up to this size does not wait for its receive, if the peer has received the earlier ones.
  WEFT_BUFFERED_BYTES = 1 << 20,
};

// The message that a tagged receive took. count is in elements.
typedef struct {
  int64_t rank, tag, count;
} weft_status;

// Tags are not negative. Messages to one peer with one tag keep their order, and others
// may pass them. A receive takes WEFT_ANY_RANK, WEFT_ANY_TAG and a shorter message, but
// none from weft_send. *status, unless it is NULL, is written when the receive succeeds.
weft_result weft_send_tagged(weft_comm comm, const void *buf, size_t count, weft_type type, int peer, int tag, weft_mode mode);
weft_result weft_recv_tagged(weft_comm comm, void *buf, size_t count, weft_type type, int peer, int tag, weft_status *status, weft_mode mode);

typedef struct {
  void *data;
  size_t count;
} weft_block;

// dst and src each list a block for every rank. The lists are copied.
weft_result weft_all_to_all_v(weft_comm comm, const weft_block *dst, const weft_block *src, weft_type type, weft_mode mode);

// One side is such a list, and the other is this rank's own block, of count elements.
// Only the root of a gather or a scatter needs the list.
weft_result weft_all_gather_v(weft_comm comm, const weft_block *dst, const void *src, size_t count, weft_type type, weft_mode mode);
weft_result weft_reduce_scatter_v(weft_comm comm, void *dst, const weft_block *src, size_t count, weft_type type, weft_op op, weft_mode mode);
weft_result weft_gather_v(weft_comm comm, const weft_block *dst, const void *src, size_t count, weft_type type, int root, weft_mode mode);
weft_result weft_scatter_v(weft_comm comm, void *dst, const weft_block *src, size_t count, weft_type type, int root, weft_mode mode);

typedef enum {
  WEFT_ALL_REDUCE, WEFT_REDUCE, WEFT_REDUCE_SCATTER, WEFT_ALL_GATHER, WEFT_ALL_TO_ALL, WEFT_BROADCAST,
  WEFT_GATHER, WEFT_SCATTER, WEFT_BARRIER, WEFT_ALL_TO_ALL_V, WEFT_ALL_GATHER_V, WEFT_REDUCE_SCATTER_V,
  WEFT_GATHER_V, WEFT_SCATTER_V, WEFT_SEND, WEFT_RECV, WEFT_SEND_TAGGED, WEFT_RECV_TAGGED,
} weft_kind;

// A call on CUDA memory returns once it is enqueued on its stream, and later work on that stream
// sees the result. With WEFT_START, its request ends when the stream has done it, or at once if
// the stream is being captured in a graph. docs/gpu.md has the rules.
typedef enum { WEFT_HOST_MEMORY, WEFT_CUDA_MEMORY } weft_memory_kind;

// The error of the first call on CUDA memory that failed, or WEFT_OK. It does not block. It is set
// before that call lets its stream go on, so ask once the stream is synchronized.
weft_result weft_error(weft_comm comm);

// Any of the transfers above, with its options. Fields that are not needed must be 0.
typedef struct {
  weft_kind kind;
  weft_type type;
  weft_op op;
  int root;  // or the peer
  void *dst; // a broadcast's only buffer; where blocks are uneven, a list of weft_block
  const void *src;
  size_t count;
  const double *scale; // multiplies this rank's src before a sum of floats
  double timeout;      // in seconds, in place of WEFT_TIMEOUT
  int64_t tag;
  weft_status *status;
  int64_t memory; // a weft_memory_kind
  void *stream;   // a CUstream or cudaStream_t; NULL is the legacy default stream
  int64_t reserved[4];
} weft_call;

// Runs one call, or a group of them as one: small collectives are then fused, and
// sends and receives run side by side. Every rank must batch the same collectives,
// and no call may use memory that another writes. All have the same memory and stream.
// The calls are copied.
weft_result weft_batch(weft_comm comm, const weft_call *calls, size_t count, weft_mode mode);

#ifdef __cplusplus
}
#endif

#endif
