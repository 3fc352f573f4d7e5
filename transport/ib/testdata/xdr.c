// Preloaded, this edits the kernel's answer about every port so that a real
// libibverbs sees 4X XDR, as a kernel that knows active_speed_ex reports it.
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/ib_user_ioctl_verbs.h>
#include <rdma/rdma_user_ioctl_cmds.h>

long syscall(long number, ...);
#include <asm/unistd.h>

int ioctl(int fd, unsigned long request, struct ib_uverbs_ioctl_hdr *call) {
	int result = syscall(__NR_ioctl, fd, request, call);
	if (result || request != RDMA_VERBS_IOCTL || call->object_id != UVERBS_OBJECT_DEVICE ||
	    call->method_id != UVERBS_METHOD_QUERY_PORT)
		return result;
	for (int i = 0; i < call->num_attrs; i++) {
		if (call->attrs[i].attr_id != UVERBS_ATTR_QUERY_PORT_RESP) continue;
		struct ib_uverbs_query_port_resp_ex *port = (void *)call->attrs[i].data;
		port->legacy_resp.active_width = 2;
		port->legacy_resp.active_speed = 128;
		((__u32 *)port)[11] = 256; // the headers may be too old to name it
	}
	return 0;
}
