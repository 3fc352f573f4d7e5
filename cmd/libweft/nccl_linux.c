// The tables that NCCL loads. Posting and testing a request stay in C, since
// NCCL calls them in a tight loop; the rest goes to nccl_linux.go.
#include <limits.h>
#include <sys/eventfd.h>

#include "_cgo_export.h"
#include "fork.h"
#include "nccl_queue.h"

#define LOAD(word) __atomic_load_n(&(word), __ATOMIC_SEQ_CST)

// transport/ncclnet knows this library by this symbol, and will not host it.
const char weftNetPlugin[] = "weft";

static net_logger logger;

void weft_net_log(int level, const char *text) {
  net_logger log = LOAD(logger);
  unsigned long topics = level == NET_LOG_WARN ? ~0UL : NET_TOPIC_INIT | NET_TOPIC_NET;
  if (log != NULL) log(level, topics, "weft", 0, "NET/weft: %s", text);
}

static net_result refuse(net_result result, const char *why) {
  weft_net_log(NET_LOG_WARN, why);
  return result;
}

#define REQUIRE(condition, result, why) \
  if (!(condition)) return refuse(result, why)
#define REQUIRE_PARENT() REQUIRE(!weft_forked, NET_INVALID_USAGE, WEFT_FORKED_MESSAGE)
#define REQUIRE_ARGUMENTS(condition) \
  REQUIRE_PARENT();                  \
  REQUIRE(condition, NET_INTERNAL_ERROR, "an argument is NULL")

static net_result post(struct weft_queue *q, bool sending, void *data, size_t size, void *region, void **request) {
  REQUIRE_ARGUMENTS(q && request && (data || size == 0));
  *request = NULL;
  REQUIRE(q->sending == sending, NET_INTERNAL_ERROR, "the connection goes the other way");
  REQUIRE(size <= INT_MAX || !sending, NET_INTERNAL_ERROR, "a message is longer than test can report");
  uint64_t posted = q->posted;
  for (int i = 0; i < NET_MAX_REQUESTS; i++) {
    uint8_t index = (posted + i) % NET_MAX_REQUESTS;
    struct weft_request *r = &q->requests[index];
    if (r->open) continue;
    r->data = data;
    r->size = size < INT_MAX ? size : INT_MAX;
    r->gpu = (uintptr_t)region & WEFT_GPU_REGION;
    r->result = WEFT_IN_PROGRESS;
    r->open = true;
    r->queue = q;
    q->order[posted % NET_MAX_REQUESTS] = index;
    __atomic_store_n(&q->posted, posted + 1, __ATOMIC_SEQ_CST);
    if (LOAD(q->asleep) && __atomic_exchange_n(&q->asleep, 0, __ATOMIC_SEQ_CST)) eventfd_write(q->wakeup, 1);
    *request = r;
    break;
  }
  return NET_OK;
}

static net_result test(void *request, int *done, int *size) {
  struct weft_request *r = request;
  REQUIRE_ARGUMENTS(r && done);
  *done = 0;
  REQUIRE(r->open, NET_INTERNAL_ERROR, "a request was tested after it was done");
  bool stopped = LOAD(r->queue->stopped);
  net_result result = LOAD(r->result);
  if ((int)result == WEFT_IN_PROGRESS) {
    REQUIRE(!stopped, NET_INTERNAL_ERROR, "a buffer was deregistered while a request used it");
    return NET_OK;
  }
  if (result == NET_OK) {
    *done = 1;
    r->open = false;
    if (size != NULL) *size = r->size;
  }
  return result;  // Go has logged the cause of any other
}

// Tags choose among the buffers of a grouped receive, and each group has one.
static net_result send_v9(void *comm, void *data, size_t size, int tag, void *region, void **request) {
  return post(comm, true, data, size, region, request);
}

static net_result send_v8(void *comm, void *data, int size, int tag, void *region, void **request) {
  return post(comm, true, data, size, region, request);
}

static net_result send_v10(void *comm, void *data, size_t size, int tag, void *region, void *profile, void **request) {
  return post(comm, true, data, size, region, request);
}

static net_result recv_v9(void *comm, int n, void **data, size_t *sizes, int *tags, void **regions, void **request) {
  REQUIRE_ARGUMENTS(data && sizes);
  REQUIRE(n == 1, NET_INTERNAL_ERROR, "a receive must have exactly one buffer");
  return post(comm, false, data[0], sizes[0], regions ? regions[0] : NULL, request);
}

static net_result recv_v8(void *comm, int n, void **data, int *sizes, int *tags, void **regions, void **request) {
  REQUIRE_ARGUMENTS(sizes);
  REQUIRE(n != 1 || sizes[0] >= 0, NET_INTERNAL_ERROR, "a receive has a negative size");
  return recv_v9(comm, n, data, &(size_t){n == 1 ? sizes[0] : 0}, tags, regions, request);
}

static net_result recv_v10(void *comm, int n, void **data, size_t *sizes, int *tags, void **regions, void **profiles,
                           void **request) {
  return recv_v9(comm, n, data, sizes, tags, regions, request);
}

// The transport has flushed a receive into GPU memory before test reports it done.
static net_result flush(void *comm, int n, void **data, int *sizes, void **regions, void **request) {
  REQUIRE_ARGUMENTS(request);
  *request = NULL;
  return NET_OK;
}

static net_result init_v11(void **context, uint64_t id, net_config *config, net_logger log, net_profiler profiler) {
  __atomic_store_n(&logger, log, __ATOMIC_SEQ_CST);
  REQUIRE_ARGUMENTS(context);
  return weftNetInit((uintptr_t *)context);
}

static net_result init_v10(net_logger log, net_profiler profiler) { return init_v11(&(void *){NULL}, 0, NULL, log, profiler); }

static net_result init_v8(net_logger log) { return init_v10(log, NULL); }

static net_result finalize(void *context) {
  REQUIRE_PARENT();
  return weftNetFinalize((uintptr_t)context);
}

static net_result devices(int *count) {
  REQUIRE_ARGUMENTS(count);
  return weftNetDevices(count);
}

#define DEFINE_PROPERTIES(version, ...)                                                                         \
  static net_result properties_##version(int device, net_properties_##version *out) {                           \
    REQUIRE_ARGUMENTS(out);                                                                                     \
    struct weft_device d = {0};                                                                                 \
    net_result result = weftNetDevice(device, &d);                                                              \
    *out = (net_properties_##version){.name = d.name, .pci_path = d.pci_path, .guid = device, .mbps = d.mbps,   \
                                      .port = d.port, .memory_kinds = d.memory_kinds, .max_comms = 1 << 16,     \
                                      .max_grouped_receives = 1, __VA_ARGS__};                                  \
    return result;                                                                                              \
  }
#define SINCE_V9 .member_count = 1, .members = {device}, .max_p2p_bytes = 1 << 30, .max_collective_bytes = 1 << 30

DEFINE_PROPERTIES(v8)
DEFINE_PROPERTIES(v9, SINCE_V9)
DEFINE_PROPERTIES(v11, SINCE_V9, .max_grouped_requests = 1)
DEFINE_PROPERTIES(v12, SINCE_V9, .max_grouped_requests = 1, .rail = -1, .plane = -1)

static net_result listen_v8(int device, void *handle, void **listener) {
  REQUIRE_ARGUMENTS(handle && listener);
  return weftNetListen(device, handle, (uintptr_t *)listener);
}

static net_result listen_v11(void *context, int device, void *handle, void **listener) {
  return listen_v8(device, handle, listener);
}

static net_result connect_v8(int device, void *handle, void **comm, void **offload) {
  REQUIRE_ARGUMENTS(handle && comm);
  return weftNetConnect(device, handle, (uintptr_t *)comm);
}

static net_result connect_v10(int device, net_config *config, void *handle, void **comm, void **offload) {
  return connect_v8(device, handle, comm, offload);
}

static net_result connect_v11(void *context, int device, void *handle, void **comm, void **offload) {
  return connect_v8(device, handle, comm, offload);
}

static net_result accept_peer(void *listener, void **comm, void **offload) {
  REQUIRE_ARGUMENTS(comm);
  return weftNetAccept((uintptr_t)listener, (uintptr_t *)comm);
}

static net_result register_dmabuf(void *comm, void *data, size_t size, int kind, uint64_t offset, int fd, void **region) {
  REQUIRE_ARGUMENTS(region && (data || size == 0));
  if (kind == NET_HOST_MEMORY) return weftNetRegister(comm, data, size, (uintptr_t *)region);
  REQUIRE(kind == NET_GPU_MEMORY, NET_INTERNAL_ERROR, "only host and GPU memory can be registered");
  return weftNetRegisterGPU(comm, data, size, offset, fd, (uintptr_t *)region);
}

static net_result register_memory(void *comm, void *data, size_t size, int kind, void **region) {
  return register_dmabuf(comm, data, size, kind, 0, -1, region);
}

static net_result deregister_memory(void *comm, void *region) {
  REQUIRE_PARENT();
  return weftNetDeregister(comm, (uintptr_t)region);
}

static net_result close_comm(void *comm) {
  REQUIRE_PARENT();
  return weftNetClose(comm);
}

static net_result close_listen(void *listener) {
  REQUIRE_PARENT();
  return weftNetCloseListen((uintptr_t)listener);
}

#define COMMON                                                                                          \
  .name = weftNetPlugin, .devices = devices, .accept = accept_peer, .register_memory = register_memory, \
  .deregister_memory = deregister_memory, .iflush = flush, .test = test, .close_send = close_comm,      \
  .close_recv = close_comm, .close_listen = close_listen, .register_dmabuf = register_dmabuf
#define SINCE_V11 \
  .init = init_v11, .listen = listen_v11, .connect = connect_v11, .isend = send_v10, .irecv = recv_v10, .finalize = finalize

net_table_v8 ncclNetPlugin_v8 = {COMMON, .init = init_v8, .properties = properties_v8, .listen = listen_v8,
                                 .connect = connect_v8, .isend = send_v8, .irecv = recv_v8};
net_table_v9 ncclNetPlugin_v9 = {COMMON, .init = init_v8, .properties = properties_v9, .listen = listen_v8,
                                 .connect = connect_v8, .isend = send_v9, .irecv = recv_v9};
net_table_v10 ncclNetPlugin_v10 = {COMMON, .init = init_v10, .properties = properties_v9, .listen = listen_v8,
                                   .connect = connect_v10, .isend = send_v10, .irecv = recv_v10};
net_table_v11 ncclNetPlugin_v11 = {COMMON, SINCE_V11, .properties = properties_v11};
net_table_v12 ncclNetPlugin_v12 = {COMMON, SINCE_V11, .properties = properties_v12};
