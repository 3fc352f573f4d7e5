// Usage: nccl_host LIBRARY SCENARIO [ARGUMENT...]
#include "nccl_host.h"

#include <dirent.h>
#include <net/ethernet.h>
#include <netinet/in.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>

enum { MIB = 1 << 20, SLOT = 2 * MIB, WINDOW = 8 };

static char **arguments;

struct pair {
  struct end out, in;
};

// Both ends are made on one thread, which would hang if either call blocked.
static struct pair connect_pair(void *context, size_t size) {
  struct pair p = {0};
  char handle[NET_HANDLE_SIZE + 1] = {[NET_HANDLE_SIZE] = 'x'};
  void *listener = NULL;
  OK(start_listening(context, 0, handle, &listener));
  CHECK(listener != NULL && handle[NET_HANDLE_SIZE] == 'x');
  OK(net->accept(listener, &p.in.comm, &(void *){NULL}));
  CHECK(p.in.comm == NULL);
  for (; p.out.comm == NULL || p.in.comm == NULL; usleep(100)) {
    if (p.out.comm == NULL) OK(try_connect(context, 0, handle, &p.out.comm));
    if (p.in.comm == NULL) {
      OK(net->accept(listener, &p.in.comm, &(void *){NULL}));
      if (p.in.comm != NULL) OK(net->close_listen(listener));
    }
  }
  equip(&p.out, size);
  equip(&p.in, size);
  return p;
}

static void close_pair(struct pair *p) {
  dismantle(&p->out, net->close_send);
  dismantle(&p->in, net->close_recv);
}

static size_t size_of(size_t number) {
  static const size_t sizes[] = {0, 1, SLOT - 1, 4096, 70001, MIB / 2, 8, MIB + 13, MIB / 2 - 1, 300000, 4097};
  return sizes[number % (sizeof sizes / sizeof *sizes)];
}

// Every receive is longer than its message, and the rest of it must stay as it was.
static void exchange(struct pair *p, size_t count) {
  void *sends[WINDOW], *recvs[WINDOW];
  for (size_t n = 0; n < count + WINDOW; n++) {
    size_t i = n % WINDOW, at = i * SLOT;
    if (n >= WINDOW) {
      size_t size = size_of(n - WINDOW);
      CHECK(await(recvs[i]) == (int)size && await(sends[i]) == (int)size);
      verify(p->in.buffer + at, n - WINDOW, size);
      CHECK(p->in.buffer[at + size] == 'x');
    }
    if (n < count) {
      fill(p->out.buffer + at, n, size_of(n));
      p->in.buffer[at + size_of(n)] = 'x';
      sends[i] = send_from(&p->out, at, size_of(n));
      recvs[i] = recv_into(&p->in, at, SLOT);
    }
  }
}

static void *exchange_once(void *context) {
  struct pair p = connect_pair(context, WINDOW * SLOT);
  exchange(&p, 45);
  close_pair(&p);
  return NULL;
}

static void print_devices(void *context) {
  int count = 0;
  OK(net->devices(&count));
  for (int i = 0; i < count; i++) {
    JOIN(net_properties_v, VERSION) p;
    memset(&p, 0x7f, sizeof p);
    OK(net->properties(i, &p));
    CHECK(p.memory_kinds == NET_HOST_MEMORY && p.max_grouped_receives == 1 && p.offload_kind == 0);
    CHECK(p.guid == (uint64_t)i && p.max_comms > 1000 && p.global_registration == 0);
#if VERSION >= 9
    CHECK(p.member_count == 1 && p.members[0] == i && p.max_p2p_bytes == 1 << 30 && p.force_flush == 0);
#endif
#if VERSION >= 12
    CHECK(p.rail == -1 && p.plane == -1 && p.max_grouped_requests == 1);
#endif
    printf("%s %s %d %s\n", net->name, p.name, p.mbps, p.pci_path ? p.pci_path : "virtual");
  }
}

static void open_requests(void *context) {
  enum { SIZE = 100 };
  struct pair p = connect_pair(context, MIB);
  void *sends[NET_MAX_REQUESTS], *recvs[NET_MAX_REQUESTS], *extra = &extra;
  for (int i = 0; i < NET_MAX_REQUESTS; i++) {
    fill(p.out.buffer + i * SIZE, i, SIZE);
    recvs[i] = recv_into(&p.in, i * SIZE, SIZE);
  }
  OK(try_recv(&p.in, 1, 0, SIZE, &extra));
  CHECK(extra == NULL);
  for (int i = 0; i < NET_MAX_REQUESTS; i++) sends[i] = send_from(&p.out, i * SIZE, SIZE);
  // Tested from the newest, and each frees a place while older ones stay open.
  for (int i = NET_MAX_REQUESTS - 1; i >= 0; i--) {
    CHECK(await(sends[i]) == SIZE && await(recvs[i]) == SIZE);
    verify(p.in.buffer + i * SIZE, i, SIZE);
    extra = send_from(&p.out, 0, 0);
    CHECK(await(recv_into(&p.in, 0, 0)) == 0);
    for (int done = 0; !done;) OK(net->test(extra, &done, NULL));
  }
  OK(net->iflush(p.in.comm, 1, (void **)&p.in.buffer, &(int){SIZE}, &p.in.region, &extra));
  CHECK(extra == NULL);
  close_pair(&p);
}

// to_gpu moves an end to memory that the CPU cannot touch, and returns a view of it.
static char *to_gpu(struct end *e) {
  OK(net->deregister_memory(e->comm, e->region));
  int fd = memfd_create("gpu", 0);
  CHECK(ftruncate(fd, e->size) == 0 && mmap(e->buffer, e->size, PROT_NONE, MAP_SHARED | MAP_FIXED, fd, 0) == e->buffer);
  char *view = mmap(NULL, e->size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  OK(net->register_dmabuf(e->comm, e->buffer, e->size, NET_GPU_MEMORY, 0, fd, &e->region));
  close(fd);
  return view;
}

// Host to GPU, as under NCCL's LL protocol, and then GPU to GPU.
static void gpu(void *context) {
  JOIN(net_properties_v, VERSION) properties;
  OK(net->properties(0, &properties));
  CHECK(properties.memory_kinds == (NET_HOST_MEMORY | NET_DMABUF));
  struct pair p = connect_pair(context, MIB / 4);
  char *from = p.out.buffer, *to = to_gpu(&p.in);
  static const size_t sizes[] = {0, 1, 128, 4096, 200000};
  for (size_t n = 0; n < 10; n++) {
    if (n == 5) from = to_gpu(&p.out);
    int size = sizes[n % 5];
    fill(from, n, size);
    void *send = send_from(&p.out, 0, size), *flush = &flush;
    CHECK(await(recv_into(&p.in, 0, p.in.size)) == size && await(send) == size);
    OK(net->iflush(p.in.comm, 1, (void **)&p.in.buffer, &size, &p.in.region, &flush));
    CHECK(flush == NULL);
    verify(to, n, size);
  }
  recv_into(&p.in, 0, p.in.size);  // left open, as by an abort
  close_pair(&p);
}

static void threads(void *context) {
  pthread_t ids[3];
  for (int i = 0; i < 3; i++) CHECK(pthread_create(&ids[i], NULL, exchange_once, context) == 0);
  for (int i = 0; i < 3; i++) pthread_join(ids[i], NULL);
}

static void errors(void *context) {
  char handle[NET_HANDLE_SIZE] = "something else";
  void *out = NULL;
  CHECK(start_listening(context, 99, handle, &out) == NET_INTERNAL_ERROR);
  CHECK(try_connect(context, 0, handle, &out) == NET_SYSTEM_ERROR);
  CHECK(net->close_send(handle) == NET_INTERNAL_ERROR && net->test(NULL, &(int){0}, NULL) == NET_INTERNAL_ERROR);

  OK(start_listening(context, 0, handle, &out));
  OK(net->close_listen(out));
  net_result result;
  while ((result = try_connect(context, 0, handle, &out)) == NET_OK) CHECK(out == NULL);
  CHECK(result == NET_SYSTEM_ERROR);

  struct pair p = connect_pair(context, WINDOW * SLOT);
  exchange(&p, 45);
  CHECK(net->register_memory(p.in.comm, handle, 8, NET_GPU_MEMORY, &out) == NET_SYSTEM_ERROR);
  CHECK(net->register_memory(p.in.comm, handle, 8, 8, &out) == NET_INTERNAL_ERROR);
  CHECK(try_recv(&p.in, 2, 0, 8, &out) == NET_INTERNAL_ERROR && try_send(&p.in, 0, 8, &out) == NET_INTERNAL_ERROR);
  for (size_t size = 8; size <= SLOT; size *= 64) {
    p.in.buffer[size - 1] = 'x';
    void *send = send_from(&p.out, 0, size);
    CHECK(await(recv_into(&p.in, 0, size - 1)) == -NET_INVALID_USAGE && p.in.buffer[size - 1] == 'x');
    CHECK(await(send) == (int)size);
  }
  void *orphan = recv_into(&p.in, 0, 8);
  dismantle(&p.out, net->close_send);
  CHECK(await(orphan) == -NET_REMOTE_ERROR);
  dismantle(&p.in, net->close_recv);
}

// An abort unmaps the buffers under requests that are on their way.
static void aborts(void *context) {
  for (int round = 0; round < 6; round++) {
    struct pair p = connect_pair(context, WINDOW * SLOT);
    exchange(&p, 4 * round);
    for (int i = 0; i < NET_MAX_REQUESTS; i++) {
      recv_into(&p.in, 0, SLOT);
      send_from(&p.out, 0, size_of(i));
    }
    if (round % 2) dismantle(&p.in, net->close_recv);
    dismantle(&p.out, net->close_send);
    if (round % 2 == 0) dismantle(&p.in, net->close_recv);
  }
}

static int count_descriptors(void) {
  int count = 0;
  DIR *dir = opendir("/proc/self/fd");
  while (readdir(dir) != NULL) count++;
  closedir(dir);
  return count;
}

// Each communicator has a context, and the last one takes everything with it.
static void contexts(void *unused) {
  for (int round = 0, descriptors = 0; round < 4; round++) {
    void *first = NULL, *second = NULL, *comm = NULL, *listener = NULL;
    OK(init(&first));
    OK(init(&second));
    CHECK(first != second);
    struct pair p = connect_pair(second, WINDOW * SLOT);
    char handle[NET_HANDLE_SIZE];
    OK(start_listening(first, 0, handle, &listener));
    OK(try_connect(first, 0, handle, &comm));  // and abandoned
    usleep(round * 5000);
    OK(net->close_listen(listener));
    finalize(first);
    exchange(&p, 22);
    close_pair(&p);
    finalize(second);
    if (round == 0) descriptors = count_descriptors();
    CHECK(count_descriptors() == descriptors);
  }
}

static void unload(void *unused) {
  for (int round = 0; round < 2; round++) {
    void *context = NULL;
    OK(init(&context));
    exchange_once(context);
    finalize(context);
    CHECK(dlclose(library) == 0 && dlopen(arguments[-2], RTLD_NOW | RTLD_NOLOAD) == library);
  }
}

static void forks(void *context) {
  struct pair p = connect_pair(context, WINDOW * SLOT);
  void *request = recv_into(&p.in, 0, 8), *out = NULL;
  if (fork() == 0) {
    char handle[NET_HANDLE_SIZE];
    CHECK(init(&out) == NET_INVALID_USAGE && start_listening(context, 0, handle, &out) == NET_INVALID_USAGE);
    CHECK(try_send(&p.out, 0, 8, &out) == NET_INVALID_USAGE && await(request) == -NET_INVALID_USAGE);
    CHECK(net->close_send(p.out.comm) == NET_INVALID_USAGE);
    exit(0);
  }
  int status;
  CHECK(wait(&status) > 0 && status == 0);
  CHECK(await(send_from(&p.out, 0, 8)) == 8 && await(request) == 8);
  exchange(&p, 22);
  close_pair(&p);
}

// The arguments are a variable and a value that is wrong for it.
static void late_setting(void *unused) {
  void *context = NULL;
  setenv(arguments[0], arguments[1], 1);
  CHECK(init(&context) == NET_INVALID_USAGE);
  unsetenv(arguments[0]);
  OK(init(&context));
  finalize(context);
}

static atomic_int resets;

// Connecting a TCP socket to no address resets it.
static void *reset_at_random(void *unused) {
  for (;; usleep(random() % 4000)) {
    struct sockaddr peer;
    int fd = dup(random() % count_descriptors());
    if (getpeername(fd, &peer, &(socklen_t){sizeof peer}) == 0 && peer.sa_family != AF_UNIX)
      resets += connect(fd, &(struct sockaddr){AF_UNSPEC}, sizeof peer) == 0;
    close(fd);
  }
  return NULL;
}

static void survive_resets(void *context) {
  CHECK(pthread_create(&(pthread_t){0}, NULL, reset_at_random, NULL) == 0);
  while (resets < atoi(arguments[0])) {
    struct pair p = connect_pair(context, WINDOW * SLOT);
    exchange(&p, random() % 2 ? 2 : 22);
    close_pair(&p);
  }
}

// The receiving half of a stream between processes. It prints its handle, and
// then a line for every 50 messages, until one of 2 bytes ends the stream.
static void sink(void *context) {
  unsigned char handle[NET_HANDLE_SIZE];
  void *listener;
  struct end in = {0};
  OK(start_listening(context, atoi(arguments[0]), handle, &listener));
  for (int i = 0; i < NET_HANDLE_SIZE; i++) printf("%02x", handle[i]);
  puts("");
  for (; in.comm == NULL; usleep(100)) OK(net->accept(listener, &in.comm, &(void *){NULL}));
  OK(net->close_listen(listener));
  equip(&in, SLOT);
  for (int n = 0, size; (size = await(recv_into(&in, 0, SLOT))) != 2; n++) {
    if (size < 0) exit(-size);
    CHECK(size == (int)size_of(n));
    verify(in.buffer, n, size);
    if (n % 50 == 49) puts("received");
  }
  dismantle(&in, net->close_recv);
}

// The sending half. It stops when its standard input closes.
static void source(void *context) {
  unsigned char handle[NET_HANDLE_SIZE];
  struct end out = {0};
  for (int i = 0; i < NET_HANDLE_SIZE; i++) CHECK(sscanf(arguments[1] + 2 * i, "%2hhx", &handle[i]) == 1);
  for (; out.comm == NULL; usleep(100)) {
    net_result result = try_connect(context, atoi(arguments[0]), handle, &out.comm);
    if (result != NET_OK) exit(result);
  }
  equip(&out, SLOT);
  for (size_t n = 0; poll(&(struct pollfd){.events = POLLIN}, 1, 0) == 0; n++) {
    fill(out.buffer, n, size_of(n));
    int size = await(send_from(&out, 0, size_of(n)));
    if (size < 0) exit(-size);
  }
  CHECK(await(send_from(&out, 0, 2)) == 2);
  dismantle(&out, net->close_send);
}

// Reads this host's frames until its standard input closes. Prints their bytes, and
// how many of those continue a run that counts up, as a message's do.
static void capture(void *context) {
  static unsigned char frame[1 << 17];
  size_t all = 0, readable = 0;
  struct pollfd ready[] = {{.fd = socket(AF_PACKET, SOCK_RAW, htons(ETH_P_ALL)), .events = POLLIN}, {.events = POLLIN}};
  CHECK(ready[0].fd >= 0);
  puts("capturing");
  while (poll(ready, 2, -1) < 0 || ready[0].revents || !ready[1].revents) {
    ssize_t size = recv(ready[0].fd, frame, sizeof frame, MSG_DONTWAIT);
    for (ssize_t i = 1, run = 0; i < size; i++, all++) {
      run = frame[i] == (unsigned char)(frame[i - 1] + 1) ? run + 1 : 0;
      readable += run >= 16;
    }
  }
  printf("%zu %zu\n", all, readable);
}

static double now(clockid_t clock) {
  struct timespec t;
  clock_gettime(clock, &t);
  return t.tv_sec * 1e9 + t.tv_nsec;
}

// Prints what a call of test costs, and the share of a core that the library's
// own threads take, while a receive waits.
static void waiting(void *context) {
  struct pair p = connect_pair(context, WINDOW * SLOT);
  exchange(&p, 45);
  void *request = recv_into(&p.in, 0, SLOT);
  long calls = atol(arguments[0]);
  double start = now(CLOCK_MONOTONIC), others = now(CLOCK_PROCESS_CPUTIME_ID) - now(CLOCK_THREAD_CPUTIME_ID);
  for (long i = 0; i < calls; i++) net->test(request, &(int){0}, NULL);
  double elapsed = now(CLOCK_MONOTONIC) - start;
  printf("%f %f\n", elapsed / calls, (now(CLOCK_PROCESS_CPUTIME_ID) - now(CLOCK_THREAD_CPUTIME_ID) - others) / elapsed);
  close_pair(&p);
}

int main(int argc, char **argv) {
  static const struct {
    const char *name;
    void (*run)(void *context);
    bool calls_init;
  } scenarios[] = {
      {"devices", print_devices},   {"open-requests", open_requests},
      {"threads", threads},         {"errors", errors},
      {"aborts", aborts},           {"forks", forks},
      {"resets", survive_resets},   {"sink", sink},
      {"source", source},           {"waiting", waiting},
      {"gpu", gpu},
      {"contexts", contexts, true}, {"late-setting", late_setting, true},
      {"unload", unload, true},     {"capture", capture, true},
  };
  CHECK(argc >= 3);
  arguments = argv + 3;
  setlinebuf(stdout);
  load(argv[1]);
  for (size_t i = 0; i < sizeof scenarios / sizeof *scenarios; i++) {
    if (strcmp(scenarios[i].name, argv[2]) != 0) continue;
    void *context = NULL;
    if (!scenarios[i].calls_init) OK(init(&context));
    scenarios[i].run(context);
    if (!scenarios[i].calls_init) finalize(context);
    return 0;
  }
  CHECK(!"a known scenario");
}
