// A net plugin for the tests, over Unix sockets. It aborts when its host breaks
// a rule, and uses every freedom that the rules leave it: it says "try again"
// at random, sends only once the receive is posted, moves bytes only in test,
// and from version 11 fills its table only in init. GPU memory is a shared mapping
// that the CPU may not touch, and what is received into it shows only after iflush.
#define _GNU_SOURCE
#include <errno.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "nccl_abi.h"

#ifndef VERSION
#define VERSION 12
#endif
#ifndef NAME
#define NAME strict
#endif
#ifndef DEVICES
#define DEVICES 1
#endif
#ifndef MAX_MESSAGE
#define MAX_MESSAGE (1 << 30)
#endif
#ifndef MEMORY_KINDS
#define MEMORY_KINDS NET_HOST_MEMORY
#endif
#ifndef FAIL  // INIT, LISTEN, CONNECT, LOOPBACK or GPU
#define FAIL NOTHING
#endif

#define PASTE(a, b) a##b
#define JOIN(a, b) PASTE(a, b)
#define QUOTE(x) #x
#define TEXT(x) QUOTE(x)
#define TABLE JOIN(ncclNetPlugin_v, VERSION)
#define RULE(holds) ((holds) ? (void)0 : (fprintf(stderr, "strict plugin: broken rule: %s\n", #holds), abort()))
#define LOG(level, ...) logger(level, NET_TOPIC_NET, __FILE__, __LINE__, __VA_ARGS__)

#if VERSION == 8
typedef int length;
#else
typedef size_t length;
#endif
#if VERSION >= 10
#define SINCE_V10(...) __VA_ARGS__,
#else
#define SINCE_V10(...)
#endif
#if VERSION >= 11
#define CONTEXT void *context,
#define CHECK_CONTEXT RULE(*(int *)context == CONTEXT_MARK)
#else
#define CONTEXT
#define CHECK_CONTEXT
#endif

enum { NOTHING, INIT, LISTEN, CONNECT, LOOPBACK, GPU };
enum { CONTEXT_MARK = 0x5701, LISTENER_MARK, SEND_MARK, RECV_MARK };

// What the tests read.
atomic_long strict_inits, strict_finalizes, strict_live_objects, strict_closes_with_open_requests, strict_dmabufs;

static net_logger logger;

struct handle {
  uint64_t id;
  struct handle *self;  // connect keeps its progress here, as real plugins do
};

struct listener {
  int mark, fd;
};

struct request {
  struct comm *comm;
  bool open;
  char *data;
  uint64_t capacity, size, moved;  // moved counts the size on the wire too
};

struct region {
  struct comm *comm;
  char *data;
  size_t size;
  char *gpu, *unflushed;  // NULL for host memory
};

struct comm {
  int mark, fd;
  atomic_bool busy;
  int regions;
  uint64_t posted, finished, credits;
  struct request requests[NET_MAX_REQUESTS], flush;
};

// A real plugin may keep an endpoint for each thread that sets connections up.
static bool on_one_thread(void) {
  static pid_t first;
  if (strict_live_objects == 0) first = gettid();
  return first == gettid();
}

static bool not_yet(void) { return random() % 4 == 0; }

static net_result failure(const char *what) {
  LOG(NET_LOG_WARN, "strict: %s", what);
  return NET_SYSTEM_ERROR;
}

static net_result devices(int *count) {
  *count = DEVICES;
  return NET_OK;
}

static net_result properties(int device, JOIN(net_properties_v, VERSION) * out) {
  static const char *names[] = {"strict0", "strict1", "strict2"};
  RULE(device >= 0 && device < DEVICES);
  memset(out, 0x7f, sizeof *out);
  out->name = names[device];
  out->pci_path = device == 0 ? "/sys/devices/pci0000:10/0000:10:00.0" : NULL;
  out->memory_kinds = MEMORY_KINDS;
  out->mbps = device == 0 ? 400000 : -1;
  out->port = device + 1;
  out->offload_kind = 0;
#if VERSION >= 9
  out->max_p2p_bytes = MAX_MESSAGE;
#endif
  return NET_OK;
}

static struct sockaddr_un address_of(uint64_t id) {
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "weft-strict-%016lx", id);
  return address;
}

static int new_socket(void) { return socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); }

static net_result start_listening(CONTEXT int device, void *opaque, void **out) {
  CHECK_CONTEXT;
  RULE(device >= 0 && device < DEVICES && on_one_thread());
  if (FAIL == LISTEN || (FAIL == LOOPBACK && strict_live_objects > 2)) return failure("no queue is free");
  struct handle *handle = memset(opaque, 0, NET_HANDLE_SIZE);
  RULE(getrandom(&handle->id, sizeof handle->id, 0) > 0);
  struct sockaddr_un address = address_of(handle->id);
  struct listener *l = malloc(sizeof *l);
  *l = (struct listener){LISTENER_MARK, new_socket()};
  RULE(bind(l->fd, (struct sockaddr *)&address, sizeof address) == 0 && listen(l->fd, 1) == 0);
  strict_live_objects++;
  *out = l;
  return NET_OK;
}

static struct comm *new_comm(int mark, int fd) {
  struct comm *c = calloc(1, sizeof *c);
  c->mark = mark, c->fd = fd;
  strict_live_objects++;
  return c;
}

static net_result dial(CONTEXT int device,
#if VERSION == 10
                       net_config *config,
#endif
                       void *opaque, void **out, void **offload) {
  CHECK_CONTEXT;
#if VERSION == 10
  RULE(config->traffic_class == -1);
#endif
  RULE(device >= 0 && device < DEVICES && *offload == NULL && on_one_thread());
  if (FAIL == CONNECT) return failure("no route");
  struct handle *handle = opaque;
  *out = NULL;
  if (handle->self == NULL) {
    handle->self = handle;
    return NET_OK;
  }
  RULE(handle->self == handle);
  if (not_yet()) return NET_OK;
  handle->self = handle + 1;  // a further call is a mistake
  struct sockaddr_un address = address_of(handle->id);
  int fd = new_socket();
  if (connect(fd, (struct sockaddr *)&address, sizeof address) != 0) {
    close(fd);
    return failure("nobody listens");
  }
  *out = new_comm(SEND_MARK, fd);
  return NET_OK;
}

static net_result take(void *listener, void **out, void **offload) {
  struct listener *l = listener;
  RULE(l->mark == LISTENER_MARK && *offload == NULL && on_one_thread());
  int fd = not_yet() ? -1 : accept4(l->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
  *out = fd < 0 ? NULL : new_comm(RECV_MARK, fd);
  return NET_OK;
}

static net_result new_region(struct comm *c, char *data, size_t size, char *gpu, void **out) {
  RULE((c->mark == SEND_MARK || c->mark == RECV_MARK) && gpu != MAP_FAILED);
  RULE(gpu == NULL || mprotect(gpu, size, PROT_READ | PROT_WRITE) == 0);
  struct region *r = *out = malloc(sizeof *r);
  *r = (struct region){c, data, size, gpu, gpu ? malloc(size) : NULL};
  c->regions++;
  return NET_OK;
}

static net_result register_memory(void *comm, void *data, size_t size, int kind, void **out) {
  RULE(kind == NET_HOST_MEMORY || kind == ((MEMORY_KINDS) & NET_GPU_MEMORY));
  if (FAIL == GPU && kind == NET_GPU_MEMORY) return failure("no room in BAR1");
  return new_region(comm, data, size, kind == NET_GPU_MEMORY ? mremap(data, 0, size, MREMAP_MAYMOVE) : NULL, out);
}

static net_result register_dmabuf(void *comm, void *data, size_t size, int kind, uint64_t offset, int fd, void **out) {
  RULE((MEMORY_KINDS) & NET_DMABUF && kind == NET_GPU_MEMORY);
  strict_dmabufs++;
  return new_region(comm, data, size, mmap(NULL, size, PROT_NONE, MAP_SHARED, fd, offset), out);
}

static net_result deregister_memory(void *comm, void *region) {
  struct region *r = region;
  RULE(r->comm == comm);
  r->comm->regions--;
  if (r->gpu) munmap(r->gpu, r->size);
  free(r->unflushed);
  free(memset(r, 0, sizeof *r));
  return NET_OK;
}

// bytes_at is where the plugin finds a request's data.
static char *bytes_at(struct region *r, char *data) {
  return r->gpu == NULL ? data : (r->comm->mark == SEND_MARK ? r->gpu : r->unflushed) + (data - r->data);
}

static bool may_post(struct comm *c, int mark, char *data, size_t size, struct region *r) {
  RULE(c->mark == mark && r->comm == c && size <= MAX_MESSAGE);
  RULE(data >= r->data && data + size <= r->data + r->size);
  RULE(!c->requests[c->posted % NET_MAX_REQUESTS].open);
  return !not_yet();
}

static net_result iflush(void *comm, int n, void **data, int *sizes, void **regions, void **out) {
  struct comm *c = comm;
  struct region *r = regions[0];
  RULE(n == 1 && c->mark == RECV_MARK && r->comm == c && r->gpu && !c->flush.open);
  memcpy(r->gpu + ((char *)data[0] - r->data), bytes_at(r, data[0]), sizes[0]);
  c->flush = (struct request){.comm = c, .open = not_yet(), .moved = sizeof c->flush.size};
  *out = c->flush.open ? &c->flush : NULL;
  return NET_OK;
}

static void *post(struct comm *c, char *data, size_t size) {
  struct request *r = &c->requests[c->posted++ % NET_MAX_REQUESTS];
  *r = (struct request){.comm = c, .open = true, .data = data, .capacity = size, .size = size};
  return r;
}

static net_result isend(void *comm, void *data, length size, int tag, void *region, SINCE_V10(void *profile) void **out) {
  struct comm *c = comm;
  RULE(tag == 0);
#if VERSION >= 10
  RULE(profile == NULL);
#endif
  *out = NULL;
  if (!may_post(c, SEND_MARK, data, size, region)) return NET_OK;
  char credits[NET_MAX_REQUESTS];
  ssize_t n = recv(c->fd, credits, sizeof credits, 0);
  if (n == 0 || (n < 0 && errno != EAGAIN)) return failure("the peer is gone");
  if (n > 0) c->credits += n;
  if (c->posted < c->credits) *out = post(c, bytes_at(region, data), size);
  return NET_OK;
}

static net_result irecv(void *comm, int n, void **data, length *sizes, int *tags, void **regions,
                        SINCE_V10(void **profiles) void **out) {
  struct comm *c = comm;
  RULE(n == 1 && tags[0] == 0 && *out == NULL);
#if VERSION >= 10
  RULE(profiles[0] == NULL);
#endif
  if (!may_post(c, RECV_MARK, data[0], sizes[0], regions[0])) return NET_OK;
  send(c->fd, "", 1, MSG_NOSIGNAL);  // a credit; test notices a peer that is gone
  *out = post(c, bytes_at(regions[0], data[0]), sizes[0]);
  return NET_OK;
}

// move advances the oldest request: first its size, then its bytes.
static net_result move(struct comm *c) {
  struct request *r = &c->requests[c->finished % NET_MAX_REQUESTS];
  while (r->moved < sizeof r->size + r->size) {
    bool in_size = r->moved < sizeof r->size;
    RULE(in_size || r->size <= r->capacity);
    char *at = in_size ? (char *)&r->size + r->moved : r->data + r->moved - sizeof r->size;
    size_t left = sizeof r->size + (in_size ? 0 : r->size) - r->moved;
    ssize_t n = c->mark == SEND_MARK ? send(c->fd, at, left, MSG_NOSIGNAL) : recv(c->fd, at, left, 0);
    if (n < 0 && errno == EAGAIN) return NET_OK;
    if (n <= 0) return failure("the peer is gone");
    r->moved += n;
  }
  c->finished++;
  return NET_OK;
}

static net_result test(void *request, int *done, int *size) {
  struct request *r = request;
  struct comm *c = r->comm;
  RULE(r->open && !atomic_exchange(&c->busy, true));
  net_result result = NET_OK;
  if (r->moved < sizeof r->size + r->size) result = move(c);
  *done = r->moved == sizeof r->size + r->size && !not_yet();
  if (*done) *size = r->size, r->open = false;
  c->busy = false;
  return result;
}

static net_result close_comm(struct comm *c, int mark) {
  RULE(c->mark == mark && c->regions == 0);
  strict_closes_with_open_requests += c->finished != c->posted;
  strict_live_objects--;
  close(c->fd);
  free(memset(c, 0, sizeof *c));
  return NET_OK;
}

static net_result close_send(void *comm) { return close_comm(comm, SEND_MARK); }
static net_result close_recv(void *comm) { return close_comm(comm, RECV_MARK); }

static net_result close_listen(void *listener) {
  struct listener *l = listener;
  RULE(l->mark == LISTENER_MARK);
  strict_live_objects--;
  close(l->fd);
  free(l);
  return NET_OK;
}

static net_result start(net_logger log) {
  RULE(FAIL != INIT || logger == NULL);
  logger = log;
  if (FAIL == INIT) return failure("no adapter answers");
  strict_inits++;
  // More of each kind of argument than there are registers for.
  LOG(NET_LOG_INFO, "ints %d %ld %s %#x %c %zu %*d floats %.1f %.1f %.1f %.1f %.1f %.1f %.1f %.1f %.1f %s %.2f 100%%", -1,
      1L << 40, "text", 255, 'c', (size_t)7, 4, 2, 1.5, 2.5, 3.5, 4.5, 5.5, 6.5, 7.5, 8.5, 9.5, "between", 10.25);
  return NET_OK;
}

#define ENTRIES                                                                                             \
  .name = TEXT(NAME), .init = init, .devices = devices, .properties = properties, .listen = start_listening, \
  .connect = dial, .accept = take, .register_memory = register_memory, .register_dmabuf = register_dmabuf,  \
  .deregister_memory = deregister_memory, .isend = isend, .irecv = irecv, .test = test, .iflush = iflush,   \
  .close_send = close_send, .close_recv = close_recv, .close_listen = close_listen

extern JOIN(net_table_v, VERSION) TABLE;

#if VERSION >= 11
static net_result finalize(void *context) {
  CHECK_CONTEXT;
  free(memset(context, 0, sizeof(int)));
  strict_finalizes++;
  return NET_OK;
}

static net_result init(void **context, uint64_t id, net_config *config, net_logger log, net_profiler profiler) {
  RULE(id != 0 && config->traffic_class == -1 && profiler(NULL, 0, NULL, 0, NULL) == NET_OK);
  TABLE = (JOIN(net_table_v, VERSION)){ENTRIES, .finalize = finalize};
  net_result result = start(log);
  if (result == NET_OK) *(int *)(*context = malloc(sizeof(int))) = CONTEXT_MARK;
  return result;
}

JOIN(net_table_v, VERSION) TABLE = {.name = "not ready", .init = init};
#else
static net_result init(net_logger log
#if VERSION == 10
                       , net_profiler profiler
#endif
) {
  RULE(logger == NULL);
#if VERSION == 10
  RULE(profiler(NULL, 0, NULL, 0, NULL) == NET_OK);
#endif
  return start(log);
}

JOIN(net_table_v, VERSION) TABLE = {ENTRIES};
#endif
