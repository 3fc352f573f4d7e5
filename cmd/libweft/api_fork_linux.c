// Closes weft's sockets in a forked child, so that the peers see this rank die
// even if its data loaders outlive it. Package forkfd marks them.
#define _GNU_SOURCE
#include <dirent.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { MARK = 61 }; // forkfd.Signal

// Another thread may have held malloc's lock at the fork, hence no opendir.
static void close_marked(void) {
  int dir = open("/proc/self/fd", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (dir < 0) return;
  _Alignas(struct dirent64) char entries[4096];
  for (long size; (size = syscall(SYS_getdents64, dir, entries, sizeof entries)) > 0;) {
    for (long at = 0; at < size;) {
      const struct dirent64 *entry = (const void *)(entries + at);
      at += entry->d_reclen;
      if (entry->d_name[0] == '.') continue;
      int fd = 0;
      for (const char *digit = entry->d_name; *digit; digit++) fd = 10 * fd + (*digit - '0');
      if (fcntl(fd, F_GETSIG) == MARK) close(fd);
    }
  }
  close(dir);
}

__attribute__((constructor)) static void close_marked_after_fork(void) { pthread_atfork(NULL, NULL, close_marked); }
