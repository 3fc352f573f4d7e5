// Calls one version of a plugin's table as NCCL does. Build with -DVERSION=N.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <sched.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "nccl_abi.h"

#define PASTE(a, b) a##b
#define JOIN(a, b) PASTE(a, b)
#define QUOTE(x) #x
#define TEXT(x) QUOTE(x)
#define CHECK(holds) ((holds) ? (void)0 : (fprintf(stderr, "%s:%d: not so: %s\n", __FILE__, __LINE__, #holds), _exit(1)))
#define OK(call) CHECK((call) == NET_OK)

static void *library;
static JOIN(net_table_v, VERSION) * net;

static void log_line(int level, unsigned long topics, const char *file, int line, const char *format, ...) {
  char text[4096];
  va_list args;
  va_start(args, format);
  vsnprintf(text, sizeof text, format, args);
  va_end(args);
  fprintf(stderr, "%s %s\n", level == NET_LOG_WARN ? "WARN" : "INFO", text);
}

static void load(const char *path) {
  CHECK(library = dlopen(path, RTLD_NOW | RTLD_LOCAL));
  CHECK(net = dlsym(library, "ncclNetPlugin_v" TEXT(VERSION)));
}

static net_result init(void **context) {
#if VERSION >= 11
  return net->init(context, 1, &(net_config){-1}, log_line, NULL);
#elif VERSION == 10
  return net->init(log_line, NULL);
#else
  return net->init(log_line);
#endif
}

static void finalize(void *context) {
#if VERSION >= 11
  OK(net->finalize(context));
#endif
}

static net_result start_listening(void *context, int device, void *handle, void **listener) {
#if VERSION >= 11
  return net->listen(context, device, handle, listener);
#else
  return net->listen(device, handle, listener);
#endif
}

static net_result try_connect(void *context, int device, void *handle, void **comm) {
  void *offload = NULL;
#if VERSION >= 11
  return net->connect(context, device, handle, comm, &offload);
#elif VERSION == 10
  return net->connect(device, &(net_config){-1}, handle, comm, &offload);
#else
  return net->connect(device, handle, comm, &offload);
#endif
}

// An end is a connection with one registered buffer.
struct end {
  void *comm, *region;
  char *buffer;
  size_t size;
};

static void equip(struct end *e, size_t size) {
  e->size = size;
  e->buffer = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  OK(net->register_memory(e->comm, e->buffer, size, NET_HOST_MEMORY, &e->region));
}

// The order is NCCL's: the buffer is gone before the connection closes.
static void dismantle(struct end *e, net_result (*close_comm)(void *)) {
  OK(net->deregister_memory(e->comm, e->region));
  munmap(e->buffer, e->size);
  OK(close_comm(e->comm));
}

enum { TAG = 3 };

static net_result try_send(struct end *e, size_t offset, size_t size, void **request) {
#if VERSION >= 10
  return net->isend(e->comm, e->buffer + offset, size, TAG, e->region, NULL, request);
#else
  return net->isend(e->comm, e->buffer + offset, size, TAG, e->region, request);
#endif
}

static net_result try_recv(struct end *e, int n, size_t offset, size_t size, void **request) {
  void *data[] = {e->buffer + offset, NULL};
  int tags[] = {TAG, 0};
#if VERSION == 8
  return net->irecv(e->comm, n, data, (int[]){size, 0}, tags, &e->region, request);
#elif VERSION == 9
  return net->irecv(e->comm, n, data, (size_t[]){size, 0}, tags, &e->region, request);
#else
  return net->irecv(e->comm, n, data, (size_t[]){size, 0}, tags, &e->region, (void *[]){NULL, NULL}, request);
#endif
}

static void *send_from(struct end *e, size_t offset, size_t size) {
  void *request = NULL;
  OK(try_send(e, offset, size, &request));
  CHECK(request != NULL);
  return request;
}

static void *recv_into(struct end *e, size_t offset, size_t size) {
  void *request = VERSION >= 9 ? (void *)1 : NULL;  // NCCL's hint that it may not need the completion
  OK(try_recv(e, 1, offset, size, &request));
  CHECK(request > (void *)1);
  return request;
}

// await returns the size of the message, or minus the error code.
static int await(void *request) {
  for (int done = 0, size = -99;; sched_yield()) {
    net_result result = net->test(request, &done, &size);
    if (result != NET_OK) return -(int)result;
    if (done) return size;
  }
}

// The bytes of a message depend on its number and on their place.
static char pattern(size_t number, size_t at) { return (number * 131 + at) % 251 + at / 4096; }

static void fill(char *data, size_t number, size_t size) {
  for (size_t i = 0; i < size; i++) data[i] = pattern(number, i);
}

static void verify(const char *data, size_t number, size_t size) {
  for (size_t i = 0; i < size; i++) CHECK(data[i] == pattern(number, i));
}
