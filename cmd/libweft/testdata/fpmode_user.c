// One of two ranks. It loads the library and reduces, in a mode that flushes
// subnormals, rounds up and traps on everything.
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <fenv.h>

#include "fpmode.h"
#include "weft.h"

#ifdef __x86_64__
enum { FLUSH = 1 << 15 | 1 << 6 };
#else
enum { FLUSH = 1 << 24 };
#endif

#define CALL(name, ...) ((__typeof__(name) *)dlsym(library, #name))(__VA_ARGS__)

int main(int argc, char **argv) {
  assert(argc == 2);
  fesetround(FE_UPWARD);
  feenableexcept(FE_ALL_EXCEPT);
  fp_set(fp_get() | FLUSH);
  const uint64_t mine = fp_get() & ~FP_FLAGS;
  void *library = dlopen(argv[1], RTLD_NOW);
  assert(library);

  weft_comm comm;
  assert(CALL(weft_join, NULL, &comm, WEFT_BLOCK) == WEFT_OK);
  int rank = CALL(weft_rank, comm);
  // The bits of floats: subnormals, 1 + 2^-30, an overflow, and infinity less itself.
  const uint32_t given[2][4] = {{1, 0x3f800000, 0x7f7fffff, 0x7f800000}, {2, 0x30800000, 0x7f7fffff, 0xff800000}};
  const uint32_t want[4] = {3, 0x3f800000, 0x7f800000, 0x7fffffff};
  // Enough calls that Go collects garbage, which it paces in floats.
  for (int i = 0; i < 2000; i++) {
    uint32_t got[4];
    weft_result request = CALL(weft_all_reduce, comm, got, given[rank], 4, WEFT_FLOAT32, WEFT_SUM, i % 2 ? WEFT_START : WEFT_BLOCK);
    assert(CALL(weft_wait, request, 60) == WEFT_OK);
    for (int j = 0; j < 4; j++) assert(got[j] == want[j]);
  }
  assert(CALL(weft_close, comm) == WEFT_OK);
  assert((fp_get() & ~FP_FLAGS) == mine);
}
