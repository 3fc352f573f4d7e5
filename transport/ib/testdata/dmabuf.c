// A libibverbs that is the real one, but that takes any file for a dma-buf that starts
// at the file's position, since Soft-RoCE has none.
// It registers a mapping of its own under the caller's address.
// Load it in place of the library, or preload it. It needs no headers, which are
// slow to read in an emulated machine.
void *mmap(void *addr, unsigned long length, int protection, int flags, int fd, long offset);
long lseek(int fd, long offset, int whence);
int munmap(void *addr, unsigned long length);
void *ibv_reg_mr_iova2(void *pd, void *addr, unsigned long length, unsigned long iova, unsigned access);
void *dlsym(void *library, const char *name);
int dladdr(void *addr, const char *info[4]);
int strcmp(const char *a, const char *b);

enum { READ_WRITE = 3, SHARED = 1, CURRENT = 1 };
#define NEXT ((void *)-1)

void *ibv_reg_dmabuf_mr(void *pd, long offset, unsigned long length, unsigned long iova, int fd, int access) {
	void *pages = mmap(0, length, READ_WRITE, SHARED, fd, lseek(fd, 0, CURRENT) + offset);
	if (pages == (void *)-1) return 0;
	void *mr = ibv_reg_mr_iova2(pd, pages, length, iova, access);
	munmap(pages, length); // the kernel holds them now
	return mr;
}

void *dlopen(const char *name, int flags) {
	void *(*real)(const char *, int) = dlsym(NEXT, "dlopen");
	const char *self[4];
	return real(name && !strcmp(name, "libibverbs.so.1") && dladdr(ibv_reg_dmabuf_mr, self) ? self[0] : name, flags);
}
