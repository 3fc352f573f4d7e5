// Go's first thread is made as the library loads, and all its others inherit that
// one's mode. These run before and after Go's constructor, which has no priority
// and is linked first.
#include "fpmode.h"

static uint64_t loader_mode;

__attribute__((constructor(101))) static void before_go(void) { loader_mode = fp_default(); }
__attribute__((constructor)) static void after_go(void) { fp_restore(loader_mode); }
