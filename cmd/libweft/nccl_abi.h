// The binary interface between NCCL and a network plugin, versions 8 to 12.
// A plugin exports one table for each version, named ncclNetPlugin_vN.
#ifndef WEFT_NCCL_ABI_H
#define WEFT_NCCL_ABI_H

#include <stddef.h>
#include <stdint.h>

typedef enum {
  NET_OK = 0,
  NET_SYSTEM_ERROR = 2,
  NET_INTERNAL_ERROR = 3,  // NCCL broke a rule
  NET_INVALID_ARGUMENT = 4,
  NET_INVALID_USAGE = 5,  // the user did
  NET_REMOTE_ERROR = 6,
} net_result;

enum {
  NET_HANDLE_SIZE = 128,
  NET_MAX_REQUESTS = 32,  // open on one connection
  NET_HOST_MEMORY = 1,
  NET_GPU_MEMORY = 2,
  NET_DMABUF = 4,  // only among a device's memory_kinds
};

enum { NET_LOG_WARN = 2, NET_LOG_INFO = 3, NET_LOG_TRACE = 5 };
enum { NET_TOPIC_INIT = 0x1, NET_TOPIC_NET = 0x10 };

typedef void (*net_logger)(int level, unsigned long topics, const char *file, int line, const char *format, ...);
typedef net_result (*net_profiler)(void **event, int kind, void *parent, int64_t plugin, void *details);

typedef struct {
  int traffic_class;  // -1 if not set
} net_config;

// Every version's properties are made of these two runs of fields.
#define NET_DEVICE_IDENTITY                           \
  const char *name;                                   \
  const char *pci_path; /* NULL for a virtual one */  \
  uint64_t guid;        /* equal for a shared port */ \
  int memory_kinds;                                   \
  int global_registration;

#define NET_DEVICE_LIMITS                      \
  int mbps;                                    \
  int port;                                    \
  float latency_us;                            \
  int max_comms;                               \
  int max_grouped_receives;                    \
  int offload_kind; /* 0: the CPU drives it */ \
  int offload_version;

#define NET_PROPERTIES_SINCE_V9(max_members) \
  NET_DEVICE_IDENTITY                        \
  int force_flush;                           \
  NET_DEVICE_LIMITS                          \
  int member_count;                          \
  int members[max_members];                  \
  size_t max_p2p_bytes;                      \
  size_t max_collective_bytes;

typedef struct {
  NET_DEVICE_IDENTITY
  NET_DEVICE_LIMITS
} net_properties_v8;

typedef struct {
  NET_PROPERTIES_SINCE_V9(4)
} net_properties_v9, net_properties_v10;

typedef struct {
  NET_PROPERTIES_SINCE_V9(4)
  int max_grouped_requests;
} net_properties_v11;

typedef struct {
  NET_PROPERTIES_SINCE_V9(8)
  int max_grouped_requests;
  int16_t rail, plane;  // -1 if not known
} net_properties_v12;

// Connections go one way: from the end that connects to the end that accepts.
// connect, accept, isend and irecv never block; a NULL result means "call again".
// Sends match receives in posting order, and may be shorter than them.
typedef net_result net_send_v8(void *comm, void *data, int size, int tag, void *region, void **request);
typedef net_result net_send_v9(void *comm, void *data, size_t size, int tag, void *region, void **request);
typedef net_result net_send_v10(void *comm, void *data, size_t size, int tag, void *region, void *profile,
                                void **request);
typedef net_result net_recv_v8(void *comm, int n, void **data, int *sizes, int *tags, void **regions, void **request);
typedef net_result net_recv_v9(void *comm, int n, void **data, size_t *sizes, int *tags, void **regions,
                               void **request);
typedef net_result net_recv_v10(void *comm, int n, void **data, size_t *sizes, int *tags, void **regions,
                                void **profiles, void **request);

// offset is that of the page in which data starts. The caller closes fd at once.
typedef net_result net_register_dmabuf(void *comm, void *data, size_t size, int kind, uint64_t offset, int fd,
                                       void **region);

// The run of entries that every table has after connect.
#define NET_DATA_ENTRIES(send_type, recv_type)                                                        \
  net_result (*accept)(void *listener, void **comm, void **offload);                                  \
  net_result (*register_memory)(void *comm, void *data, size_t size, int kind, void **region);        \
  net_register_dmabuf *register_dmabuf; /* optional */                                                \
  net_result (*deregister_memory)(void *comm, void *region);                                          \
  send_type *isend;                                                                                   \
  recv_type *irecv;                                                                                   \
  net_result (*iflush)(void *comm, int n, void **data, int *sizes, void **regions, void **request);   \
  net_result (*test)(void *request, int *done, int *sizes); /* frees a request that it reports done */ \
  net_result (*close_send)(void *comm);                                                               \
  net_result (*close_recv)(void *comm);                                                               \
  net_result (*close_listen)(void *listener);                                                         \
  void *offload_region, *offload_consumed; /* optional */

// Up to version 10, init runs once and nothing undoes it.
#define NET_TABLE_UP_TO_V9(properties_type, send_type, recv_type)               \
  const char *name;                                                             \
  net_result (*init)(net_logger log);                                           \
  net_result (*devices)(int *count);                                            \
  net_result (*properties)(int device, properties_type *out);                   \
  net_result (*listen)(int device, void *handle, void **listener);              \
  net_result (*connect)(int device, void *handle, void **comm, void **offload); \
  NET_DATA_ENTRIES(send_type, recv_type)

typedef struct {
  NET_TABLE_UP_TO_V9(net_properties_v8, net_send_v8, net_recv_v8)
} net_table_v8;

typedef struct {
  NET_TABLE_UP_TO_V9(net_properties_v9, net_send_v9, net_recv_v9)
  void *merge_devices;  // optional
} net_table_v9;

typedef struct {
  const char *name;
  net_result (*init)(net_logger log, net_profiler profiler);
  net_result (*devices)(int *count);
  net_result (*properties)(int device, net_properties_v10 *out);
  net_result (*listen)(int device, void *handle, void **listener);
  net_result (*connect)(int device, net_config *config, void *handle, void **comm, void **offload);
  NET_DATA_ENTRIES(net_send_v10, net_recv_v10)
  void *merge_devices;
} net_table_v10;

// From version 11, each communicator has a context, from init to finalize.
#define NET_TABLE_SINCE_V11(properties_type)                                                                  \
  const char *name;                                                                                           \
  net_result (*init)(void **context, uint64_t id, net_config *config, net_logger log, net_profiler profiler); \
  net_result (*devices)(int *count);                                                                          \
  net_result (*properties)(int device, properties_type *out);                                                 \
  net_result (*listen)(void *context, int device, void *handle, void **listener);                             \
  net_result (*connect)(void *context, int device, void *handle, void **comm, void **offload);                \
  NET_DATA_ENTRIES(net_send_v10, net_recv_v10)                                                                \
  void *merge_devices;                                                                                        \
  net_result (*finalize)(void *context);                                                                      \
  void *set_hints; /* optional */

typedef struct {
  NET_TABLE_SINCE_V11(net_properties_v11)
} net_table_v11;

typedef struct {
  NET_TABLE_SINCE_V11(net_properties_v12)
} net_table_v12;

// These figures are those of NCCL 2.30's headers.
#define NET_LAYOUT(type, size, field, offset) \
  _Static_assert(sizeof(type) == size && offsetof(type, field) == offset, #type)
NET_LAYOUT(net_properties_v8, 64, mbps, 32);
NET_LAYOUT(net_properties_v9, 104, max_p2p_bytes, 88);
NET_LAYOUT(net_properties_v11, 112, max_grouped_requests, 104);
NET_LAYOUT(net_properties_v12, 128, rail, 124);
NET_LAYOUT(net_table_v8, 152, test, 104);
NET_LAYOUT(net_table_v9, 160, close_listen, 128);
NET_LAYOUT(net_table_v10, 160, isend, 80);
NET_LAYOUT(net_table_v11, 176, finalize, 160);
NET_LAYOUT(net_table_v12, 176, finalize, 160);

#endif
