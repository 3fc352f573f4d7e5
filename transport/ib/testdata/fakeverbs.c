// A libibverbs whose adapters and fabric live in the calling process. It stands
// in for hardware that Soft-RoCE cannot imitate, and is stricter than Soft-RoCE:
// what a real adapter would refuse or drop fails here too.
//
// GPU memory is a shared mapping that the CPU may not touch. What an adapter writes
// to it shows only once that adapter has read from it.
//
// With -DOLD it is rdma-core 27: no active_speed_ex, ECE, ibv_query_port_speed,
// ibv_is_fork_initialized, ibv_reg_mr_iova2 or dma-buf. Tests steer it through the fake_ functions.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#undef ibv_query_port
#undef ibv_reg_mr

#define MAX 4096
#define INLINE 256

enum link { UP, CUT, DOWN, SMALL_PACKETS_ONLY };

// The test fills in the numbers, in this order.
struct spec {
	long ethernet, lid, mtu, width, speed, speed_ex, port_speed, max_message, flags, network, ece;
};

struct mr {
	struct ibv_mr mr;
	char *gpu; // the adapter's own mapping, or NULL for host memory
};

// A write to GPU memory that is still crossing PCIe.
struct crossing {
	struct crossing *next;
	char *to;
	size_t length;
	char data[];
};

struct port {
	struct ibv_device device;
	struct spec spec;
	enum link link;
	union ibv_gid gids[16];
	struct ibv_qp_attr last; // of the last queue pair to be connected
	long last_ece;
	struct crossing *crossing, *last_crossing;
};

struct context {
	struct port *port;
	int events;
	struct verbs_context verbs;
};

struct cq {
	struct ibv_cq cq;
	struct ibv_wc wcs[MAX];
	unsigned frees[MAX], head, tail; // frees: send queue places that a completion gives back
	int armed, unacked, users;
};

struct work {
	struct ibv_send_wr wr;
	struct ibv_sge sge;
	char data[INLINE];
};

struct qp {
	struct ibv_qp qp;
	struct ibv_qp_cap cap;
	struct ibv_qp_attr attr;
	struct work *work;
	unsigned posted, executed, completed, freed, receives;
	uint64_t receive_id;
	uint32_t asked_ece, ece; // options: set for the next transition, and in force
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t posted = PTHREAD_COND_INITIALIZER;
static struct port ports[64];
static struct context *contexts[MAX];
static struct qp *qps[MAX];
static struct ibv_mr *mrs[MAX];
static unsigned port_count, serial, seed;

// What fake_count reports.
static struct {
	long objects, misuses, sends, polls, other_calls, writes, signaled, inlined, plain, relaxed, longest, routes, registrations;
	long dmabufs, reads;
} count;

// What fake_system sets.
static struct system {
	long needs_fork_init, too_late, huge_pages; // huge_pages: the size of those behind callers' buffers
	long route_error, route_failures;           // the next transitions to RTR fail so
	long dmabuf_error;
} sys;

static int fork_safe;

static void unlock(pthread_mutex_t **held) { pthread_mutex_unlock(*held); }
#define LOCKED \
	pthread_mutex_lock(&lock); \
	__attribute__((cleanup(unlock))) pthread_mutex_t *held = &lock

static int misuse(const char *what) {
	fprintf(stderr, "fakeverbs: %s\n", what);
	count.misuses++;
	return EINVAL;
}

static void *make(size_t size) { return count.objects++, calloc(1, size); }
static int destroy(void *object) { return count.objects--, free(object), 0; }

// enter puts object in a table, and returns a number that no other has had.
static unsigned enter(void *table, void *object) {
	void **slots = table;
	unsigned slot = 0;
	while (slots[slot]) slot++;
	slots[slot] = object;
	return ++serial % 4000 * MAX + MAX + slot;
}

static struct context *context_of(struct ibv_context *c) {
	return (void *)((char *)c - offsetof(struct context, verbs.context));
}

static struct port *port_of(struct qp *q) { return context_of(q->qp.context)->port; }

static struct qp *find_qp(uint32_t number) {
	struct qp *q = qps[number % MAX];
	return q && q->qp.qp_num == number ? q : NULL;
}

static int covers(uint32_t key, struct ibv_pd *pd, uint64_t addr, size_t length) {
	struct ibv_mr *mr = mrs[key % MAX];
	return mr && mr->lkey == key && mr->pd == pd && addr >= (uintptr_t)mr->addr &&
	       addr + length <= (uintptr_t)mr->addr + mr->length;
}

// bytes_at is where the adapter finds an address that the key covers.
static char *bytes_at(uint32_t key, uint64_t addr) {
	struct mr *m = (void *)mrs[key % MAX];
	return m->gpu ? m->gpu + (addr - (uintptr_t)m->mr.addr) : (char *)addr;
}

static void store(struct port *p, uint32_t key, uint64_t addr, const char *data, size_t length) {
	char *to = bytes_at(key, addr);
	if (to == (char *)addr) return (void)memcpy(to, data, length);
	struct crossing *c = malloc(sizeof *c + length);
	*c = (struct crossing){.to = to, .length = length};
	memcpy(c->data, data, length);
	*(p->crossing ? &p->last_crossing->next : &p->crossing) = c;
	p->last_crossing = c;
}

static void flush(struct port *p) {
	for (struct crossing *c; (c = p->crossing); free(c)) {
		memcpy(c->to, c->data, c->length);
		p->crossing = c->next;
	}
}

// The fabric.

static void complete(struct qp *q, struct ibv_wc wc, unsigned frees) {
	struct cq *c = (void *)q->qp.send_cq;
	if (c->head - c->tail >= (unsigned)c->cq.cqe) {
		misuse("completion queue overrun");
		return;
	}
	wc.qp_num = q->qp.qp_num;
	c->frees[c->head % MAX] = frees;
	c->wcs[c->head++ % MAX] = wc;
	if (c->armed) eventfd_write(c->cq.channel->fd, 1);
	c->armed = 0;
}

static int reaches(struct qp *from, struct qp *to, size_t length) {
	struct port *a = port_of(from), *b = port_of(to);
	struct ibv_ah_attr *ah = &from->attr.ah_attr;
	if (to->qp.state < IBV_QPS_RTR || to->qp.state == IBV_QPS_ERR || to->attr.dest_qp_num != from->qp.qp_num ||
	    to->attr.rq_psn != from->attr.sq_psn || to->attr.path_mtu != from->attr.path_mtu ||
	    a->spec.ethernet != b->spec.ethernet || a->spec.network != b->spec.network || from->ece != to->ece ||
	    (length > 1024 && (a->link == SMALL_PACKETS_ONLY || b->link == SMALL_PACKETS_ONLY)))
		return 0;
	union ibv_gid *source = &a->gids[ah->grh.sgid_index % 16], *target = &b->gids[to->attr.ah_attr.grh.sgid_index % 16];
	int addressed = ah->is_global && ah->grh.hop_limit > 1 && source->global.interface_id && !memcmp(&ah->grh.dgid, target, 16);
	if (a->spec.ethernet) return addressed;
	if (memcmp(source->raw + 6, target->raw + 6, 2)) return addressed && ah->dlid == (target->raw[4] << 8 | target->raw[5]);
	return ah->dlid == b->spec.lid && (addressed || !(a->spec.flags | b->spec.flags));
}

static enum ibv_wc_status deliver(struct qp *q, struct work *w) {
	struct qp *to = find_qp(q->attr.dest_qp_num);
	size_t length = w->wr.num_sge ? w->sge.length : 0;
	int inlined = w->wr.send_flags & IBV_SEND_INLINE;
	if (q->qp.state == IBV_QPS_ERR) return IBV_WC_WR_FLUSH_ERR;
	if (length > (size_t)port_of(q)->spec.max_message) return IBV_WC_LOC_LEN_ERR;
	if (length && !inlined && !covers(w->sge.lkey, q->qp.pd, w->sge.addr, length)) return IBV_WC_LOC_PROT_ERR;
	if (!to || !reaches(q, to, length) || port_of(to)->link == DOWN) return IBV_WC_RETRY_EXC_ERR;
	// A cut loses the data or, half of the time, only its acknowledgement.
	int cut = port_of(q)->link == CUT || port_of(to)->link == CUT;
	if (cut && q->executed % 2) return IBV_WC_RETRY_EXC_ERR;
	if (length && !covers(w->wr.wr.rdma.rkey, to->qp.pd, w->wr.wr.rdma.remote_addr, length)) return IBV_WC_REM_ACCESS_ERR;
	uint32_t rkey = w->wr.wr.rdma.rkey;
	uint64_t remote = w->wr.wr.rdma.remote_addr;
	if (w->wr.opcode == IBV_WR_RDMA_READ) {
		int readable = to->attr.qp_access_flags & IBV_ACCESS_REMOTE_READ && length && bytes_at(rkey, remote) != (char *)remote;
		if (!readable || inlined) return misuse("bad read"), IBV_WC_REM_ACCESS_ERR;
		count.reads++;
		flush(port_of(to));
		memcpy(bytes_at(w->sge.lkey, w->sge.addr), bytes_at(rkey, remote), length);
	} else if (length) {
		store(port_of(to), rkey, remote, inlined ? w->data : bytes_at(w->sge.lkey, w->sge.addr), length);
	}
	if (w->wr.opcode == IBV_WR_RDMA_WRITE_WITH_IMM) {
		if (!to->receives) return misuse("no receive is posted"), IBV_WC_RNR_RETRY_EXC_ERR;
		to->receives--;
		complete(to, (struct ibv_wc){.wr_id = to->receive_id, .opcode = IBV_WC_RECV_RDMA_WITH_IMM, .imm_data = w->wr.imm_data}, 0);
	}
	return cut ? IBV_WC_RETRY_EXC_ERR : IBV_WC_SUCCESS;
}

// step runs a queue pair's next write. On a port that is down, none completes.
static int step(struct qp *q) {
	if (q->executed == q->posted || port_of(q)->link == DOWN) return 0;
	struct work *w = &q->work[q->executed++ % q->cap.max_send_wr];
	enum ibv_wc_status status = deliver(q, w);
	if (status || w->wr.send_flags & IBV_SEND_SIGNALED) {
		complete(q, (struct ibv_wc){.wr_id = w->wr.wr_id, .status = status, .opcode = IBV_WC_RDMA_WRITE}, q->executed - q->completed);
		q->completed = q->executed;
	}
	if (status) q->qp.state = IBV_QPS_ERR;
	for (; status && q->receives; q->receives--)
		complete(q, (struct ibv_wc){.wr_id = q->receive_id, .status = IBV_WC_WR_FLUSH_ERR}, 0);
	return 1;
}

// With a seed, this thread runs the writes: late, and queue pairs out of step.
static void *lag(void *unused) {
	for (;; usleep(20)) {
		LOCKED;
		int waiting = 0;
		for (int i = 0; i < 256; i++) {
			if (!qps[i]) continue;
			for (int n = rand_r(&seed) % 6; n > 0 && step(qps[i]); n--) {}
			waiting |= qps[i]->executed != qps[i]->posted;
		}
		if (!waiting) pthread_cond_wait(&posted, &lock);
	}
	return unused;
}

static int lagging;

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad) {
	LOCKED;
	struct qp *q = (void *)qp;
	count.sends++;
	for (; (*bad = wr); wr = wr->next) {
		long length = wr->num_sge ? wr->sg_list->length : 0;
		if (qp->state < IBV_QPS_RTS) return misuse("a send before RTS");
		if (q->posted - q->freed == q->cap.max_send_wr) return misuse("send queue overrun");
		if (wr->num_sge && !length) return misuse("an element of length 0");
		struct work *w = &q->work[q->posted % q->cap.max_send_wr];
		w->wr = *wr;
		if (length) w->sge = *wr->sg_list;
		if (wr->send_flags & IBV_SEND_INLINE) {
			if (length > q->cap.max_inline_data) return misuse("too much inline data");
			memcpy(w->data, (void *)w->sge.addr, length);
			count.inlined++;
		}
		q->posted++;
		count.writes++;
		count.signaled += !!(wr->send_flags & IBV_SEND_SIGNALED);
		count.plain += wr->opcode == IBV_WR_RDMA_WRITE;
		if (length > count.longest) count.longest = length;
	}
	if (lagging) return pthread_cond_signal(&posted);
	while (step(q)) {}
	return 0;
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad) {
	LOCKED;
	struct qp *q = (void *)qp;
	count.other_calls++;
	for (; (*bad = wr); wr = wr->next) {
		if (q->receives == q->cap.max_recv_wr) return misuse("receive queue overrun");
		q->receives++;
		q->receive_id = wr->wr_id;
	}
	return 0;
}

static int poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *wcs) {
	LOCKED;
	struct cq *c = (void *)cq;
	int n = 0;
	count.polls++;
	for (; n < room && c->tail != c->head; n++, c->tail++) {
		wcs[n] = c->wcs[c->tail % MAX];
		struct qp *q = find_qp(wcs[n].qp_num);
		if (q) q->freed += c->frees[c->tail % MAX];
	}
	return n;
}

static int req_notify_cq(struct ibv_cq *cq, int solicited_only) {
	LOCKED;
	count.other_calls++;
	((struct cq *)cq)->armed = !solicited_only;
	return 0;
}

// Devices.

static int query_port(struct ibv_context *c, uint8_t number, struct ibv_port_attr *out, size_t size) {
	LOCKED;
	struct port *p = context_of(c)->port;
	union {
		struct ibv_port_attr attr;
		uint32_t words[14];
	} full = {{
		.state = p->link == DOWN ? IBV_PORT_DOWN : IBV_PORT_ACTIVE, .active_mtu = p->spec.mtu,
		.max_msg_sz = p->spec.max_message, .pkey_tbl_len = 8, .lid = p->spec.lid, .active_width = p->spec.width,
		.active_speed = p->spec.speed, .flags = p->spec.flags,
		.link_layer = p->spec.ethernet ? IBV_LINK_LAYER_ETHERNET : IBV_LINK_LAYER_INFINIBAND,
	}};
	full.words[13] = p->spec.speed_ex; // the headers may be too old to name it
	memcpy(out, &full, size);
	return number == 1 ? 0 : EINVAL;
}

int ibv_query_port(struct ibv_context *c, uint8_t number, struct _compat_ibv_port_attr *out) {
	return query_port(c, number, (void *)out, 48);
}

int ibv_query_gid(struct ibv_context *c, uint8_t number, int index, union ibv_gid *gid) {
	if (number != 1 || index >= 16) return -1;
	*gid = context_of(c)->port->gids[index];
	return 0;
}

struct ibv_device **ibv_get_device_list(int *n) {
	LOCKED;
	struct ibv_device **list = make(sizeof *list * (port_count + 1));
	for (*n = 0; *n < (int)port_count; ++*n) list[*n] = &ports[*n].device;
	return list;
}

void ibv_free_device_list(struct ibv_device **list) { LOCKED; destroy(list); }
const char *ibv_get_device_name(struct ibv_device *device) { return device->name; }

struct ibv_context *ibv_open_device(struct ibv_device *device) {
	LOCKED;
	int ends[2];
	if (pipe2(ends, O_CLOEXEC)) return NULL;
	struct context *c = make(sizeof *c);
	*c = (struct context){.port = (void *)device, .events = ends[1], .verbs.sz = sizeof c->verbs};
#ifndef OLD
	c->verbs.query_port = query_port;
#endif
	c->verbs.context = (struct ibv_context){
		.async_fd = ends[0], .abi_compat = __VERBS_ABI_IS_EXTENDED, .cmd_fd = enter(contexts, c),
		.ops = {.poll_cq = poll_cq, .req_notify_cq = req_notify_cq, .post_send = post_send, .post_recv = post_recv},
	};
	return &c->verbs.context;
}

int ibv_close_device(struct ibv_context *c) {
	LOCKED;
	close(c->async_fd);
	close(context_of(c)->events);
	contexts[c->cmd_fd % MAX] = NULL;
	return destroy(context_of(c));
}

int ibv_get_async_event(struct ibv_context *c, struct ibv_async_event *event) {
	return read(c->async_fd, event, sizeof *event) == sizeof *event ? 0 : -1;
}

void ibv_ack_async_event(struct ibv_async_event *event) { (void)event; }
const char *ibv_event_type_str(enum ibv_event_type type) { return type == IBV_EVENT_PORT_ERR ? "port error" : "event"; }
const char *ibv_wc_status_str(enum ibv_wc_status status) { return status == IBV_WC_RETRY_EXC_ERR ? "retry counter exceeded" : "failed"; }

// Memory. A domain's handle counts what has been made from it.

struct ibv_pd *ibv_alloc_pd(struct ibv_context *c) {
	LOCKED;
	struct ibv_pd *pd = make(sizeof *pd);
	pd->context = c;
	return pd;
}

int ibv_dealloc_pd(struct ibv_pd *pd) { LOCKED; return pd->handle ? misuse("the domain is in use") : destroy(pd); }

int ibv_fork_init(void) {
	LOCKED;
	fork_safe = !sys.too_late;
	return fork_safe ? 0 : EINVAL;
}

static void advise(void *addr, size_t length, int advice) {
	size_t offset = (uintptr_t)addr % getpagesize();
	if (fork_safe) madvise((char *)addr - offset, length + offset, advice);
}

enum { HOST_ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE, GPU_ACCESS = HOST_ACCESS | IBV_ACCESS_REMOTE_READ };

static struct ibv_mr *new_mr(struct ibv_pd *pd, void *addr, size_t length, char *gpu) {
	count.registrations++;
	struct mr *m = make(sizeof *m);
	*m = (struct mr){{.pd = pd, .addr = addr, .length = length}, gpu};
	m->mr.lkey = m->mr.rkey = enter(mrs, m);
	pd->handle++;
	return &m->mr;
}

// gpu_mr maps a file, or else the pages behind addr, as a peer-memory module finds them.
static struct ibv_mr *gpu_mr(struct ibv_pd *pd, void *addr, size_t length, int access, int fd, uint64_t offset) {
	if (access != GPU_ACCESS || ((uintptr_t)addr | length | offset) % getpagesize()) return errno = misuse("bad GPU registration"), NULL;
	char *gpu = fd < 0 ? mremap(addr, 0, length, MREMAP_MAYMOVE) : mmap(NULL, length, PROT_NONE, MAP_SHARED, fd, offset);
	return gpu == MAP_FAILED || mprotect(gpu, length, PROT_READ | PROT_WRITE) ? NULL : new_mr(pd, addr, length, gpu);
}

static int on_gpu(void *addr) { return process_vm_readv(getpid(), &(struct iovec){&(char){0}, 1}, 1, &(struct iovec){addr, 1}, 1, 0) < 0 && errno == EFAULT; }

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *addr, size_t length, int access) {
	LOCKED;
	if (length && on_gpu(addr)) return gpu_mr(pd, addr, length, access, -1, 0);
	if (!length || access != HOST_ACCESS) return errno = misuse("bad registration"), NULL;
	if (fork_safe && sys.huge_pages && ((uintptr_t)addr | length) % sys.huge_pages) return errno = EINVAL, NULL;
	advise(addr, length, MADV_DONTFORK);
	return new_mr(pd, addr, length, NULL);
}

int ibv_dereg_mr(struct ibv_mr *mr) {
	LOCKED;
	char *gpu = ((struct mr *)mr)->gpu;
	if (gpu) flush(context_of(mr->pd->context)->port), munmap(gpu, mr->length);
	advise(mr->addr, mr->length, MADV_DOFORK);
	mrs[mr->lkey % MAX] = NULL;
	mr->pd->handle--;
	return destroy(mr);
}

#ifndef OLD
struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova, unsigned access) {
	if (access & IBV_ACCESS_RELAXED_ORDERING) __atomic_add_fetch(&count.relaxed, 1, __ATOMIC_RELAXED);
	return ibv_reg_mr(pd, addr, iova == (uintptr_t)addr ? length : 0, access & ~IBV_ACCESS_RELAXED_ORDERING);
}

struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova, int fd, int access) {
	LOCKED;
	if (sys.dmabuf_error || fd < 0) return errno = sys.dmabuf_error ?: EBADF, NULL;
	count.dmabufs++;
	return gpu_mr(pd, (void *)iova, length, access & ~IBV_ACCESS_RELAXED_ORDERING, fd, offset);
}

int ibv_query_port_speed(struct ibv_context *c, uint32_t number, uint64_t *speed) {
	*speed = context_of(c)->port->spec.port_speed;
	return number == 1 && *speed ? 0 : EOPNOTSUPP;
}

enum ibv_fork_status ibv_is_fork_initialized(void) {
	LOCKED;
	return !sys.needs_fork_init ? IBV_FORK_UNNEEDED : fork_safe ? IBV_FORK_ENABLED : IBV_FORK_DISABLED;
}

// A port's ece is its vendor, shifted by 8, and its options.
int ibv_query_ece(struct ibv_qp *qp, struct ibv_ece *ece) {
	LOCKED;
	struct qp *q = (void *)qp;
	long offered = port_of(q)->spec.ece;
	*ece = (struct ibv_ece){.vendor_id = offered >> 8, .options = qp->state < IBV_QPS_RTR ? offered & 0xff : q->ece};
	return offered ? 0 : EOPNOTSUPP;
}

int ibv_set_ece(struct ibv_qp *qp, struct ibv_ece *ece) {
	LOCKED;
	struct qp *q = (void *)qp;
	if (qp->state != IBV_QPS_INIT || ece->comp_mask || ece->vendor_id != port_of(q)->spec.ece >> 8) return misuse("bad options");
	q->asked_ece = ece->options;
	return 0;
}
#endif

// Queues.

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *c) {
	LOCKED;
	struct ibv_comp_channel *channel = make(sizeof *channel);
	*channel = (struct ibv_comp_channel){.context = c, .fd = eventfd(0, EFD_SEMAPHORE | EFD_CLOEXEC)};
	return channel;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel) { LOCKED; return close(channel->fd), destroy(channel); }

struct ibv_cq *ibv_create_cq(struct ibv_context *c, int depth, void *user, struct ibv_comp_channel *channel, int vector) {
	LOCKED;
	if (depth > MAX || vector) return errno = EINVAL, NULL;
	struct cq *cq = make(sizeof *cq);
	cq->cq = (struct ibv_cq){.context = c, .channel = channel, .cq_context = user, .cqe = depth};
	channel->context = (void *)cq; // each channel serves one queue here
	return &cq->cq;
}

int ibv_destroy_cq(struct ibv_cq *cq) {
	LOCKED;
	struct cq *c = (void *)cq;
	return c->users || c->unacked ? misuse("the completion queue is in use") : destroy(c);
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **user) {
	eventfd_t one;
	int result = eventfd_read(channel->fd, &one);
	LOCKED;
	count.other_calls++;
	*cq = (void *)channel->context;
	*user = (*cq)->cq_context;
	((struct cq *)*cq)->unacked += !result;
	return result;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned n) { LOCKED; ((struct cq *)cq)->unacked -= n; }

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *init) {
	LOCKED;
	if (init->qp_type != IBV_QPT_RC || init->cap.max_inline_data > INLINE) return errno = EINVAL, NULL;
	struct qp *q = make(sizeof *q);
	q->qp = (struct ibv_qp){.context = pd->context, .pd = pd, .send_cq = init->send_cq, .qp_num = enter(qps, q)};
	q->cap = init->cap;
	q->work = calloc(q->cap.max_send_wr, sizeof *q->work);
	((struct cq *)init->send_cq)->users++;
	pd->handle++;
	return &q->qp;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask) {
	static const int required[] = {
		[IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
		[IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
		[IBV_QPS_RTS] = IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC,
	};
	LOCKED;
	struct qp *q = (void *)qp;
	if (attr->qp_state != qp->state + 1 || mask != (required[attr->qp_state] | IBV_QP_STATE)) return misuse("bad transition");
	if (attr->qp_state == IBV_QPS_RTR) {
		if (attr->path_mtu > port_of(q)->spec.mtu || attr->ah_attr.port_num != 1) return misuse("bad path");
		count.routes++;
		if (sys.route_failures > 0) return sys.route_failures--, sys.route_error;
		attr->pkey_index = q->attr.pkey_index;
		attr->qp_access_flags = q->attr.qp_access_flags;
		port_of(q)->last_ece = q->ece = q->asked_ece & port_of(q)->spec.ece;
	}
	if (attr->qp_state == IBV_QPS_RTS) {
		q->attr.sq_psn = attr->sq_psn, q->attr.timeout = attr->timeout, q->attr.retry_cnt = attr->retry_cnt;
		port_of(q)->last = q->attr;
	} else {
		q->attr = *attr;
	}
	qp->state = attr->qp_state;
	return 0;
}

int ibv_destroy_qp(struct ibv_qp *qp) {
	LOCKED;
	flush(port_of((void *)qp));
	qps[qp->qp_num % MAX] = NULL;
	((struct cq *)qp->send_cq)->users--;
	qp->pd->handle--;
	free(((struct qp *)qp)->work);
	return destroy(qp);
}

// What tests call.

void fake_reset(unsigned lag_seed) {
	static pthread_t thread;
	LOCKED;
	port_count = fork_safe = 0;
	sys = (struct system){0};
	memset(&count, 0, sizeof count);
	if ((lagging = seed = lag_seed) && !thread) pthread_create(&thread, NULL, lag, NULL);
}

int fake_add(const char *name, struct spec *spec, union ibv_gid gids[16]) {
	LOCKED;
	struct port *p = &ports[port_count];
	*p = (struct port){.spec = *spec};
	snprintf(p->device.name, sizeof p->device.name, "%s", name);
	memcpy(p->gids, gids, sizeof p->gids);
	return port_count++;
}

void fake_link(int port, enum link link) {
	LOCKED;
	struct ibv_async_event event = {.element.port_num = 1, .event_type = link == DOWN ? IBV_EVENT_PORT_ERR : IBV_EVENT_PORT_ACTIVE};
	for (int i = 0; i < MAX && (link == DOWN) != (ports[port].link == DOWN); i++)
		if (contexts[i] && contexts[i]->port == &ports[port] && write(contexts[i]->events, &event, sizeof event) < 0) abort();
	ports[port].link = link;
}

void fake_system(struct system *s) { LOCKED; sys = *s; }

void fake_count(void *out) { LOCKED; memcpy(out, &count, sizeof count); }

void fake_last(int port, long *out) {
	LOCKED;
	struct ibv_qp_attr *a = &ports[port].last;
	long values[] = {a->path_mtu, a->ah_attr.is_global, a->ah_attr.dlid, a->ah_attr.grh.sgid_index, a->ah_attr.sl,
	                 a->ah_attr.grh.traffic_class, a->pkey_index, a->timeout, a->retry_cnt, ports[port].last_ece};
	memcpy(out, values, sizeof values);
}
