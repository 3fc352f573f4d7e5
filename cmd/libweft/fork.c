#include "fork.h"

#include <pthread.h>
#include <stddef.h>

bool weft_forked;

static void mark_forked(void) { weft_forked = true; }

__attribute__((constructor)) static void watch_for_fork(void) { pthread_atfork(NULL, NULL, mark_forked); }
