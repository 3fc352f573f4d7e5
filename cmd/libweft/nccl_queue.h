// What NCCL's threads share with the goroutines that move the bytes. The Go
// side of these is in internal/ncclexport.
#ifndef WEFT_NCCL_QUEUE_H
#define WEFT_NCCL_QUEUE_H

#include <stdbool.h>

#include "nccl_abi.h"

enum { WEFT_IN_PROGRESS = 7, WEFT_GPU_REGION = 1 };

struct weft_request {
  void *data;
  uint64_t size;
  int32_t result;  // atomic
  bool gpu;
  // Only NCCL's thread uses the rest.
  bool open;
  struct weft_queue *queue;
  char padding[32];
};

struct weft_queue {
  uint64_t posted;   // atomic
  uint32_t asleep;   // atomic
  uint32_t stopped;  // atomic
  int32_t wakeup;  // an eventfd
  uint32_t sending;
  uint8_t order[NET_MAX_REQUESTS];
  char padding[8];
  struct weft_request requests[NET_MAX_REQUESTS];
};

struct weft_device {
  const char *name, *pci_path;
  int mbps, port, memory_kinds;
};

__attribute__((visibility("hidden"))) void weft_net_log(int level, const char *text);

#endif
