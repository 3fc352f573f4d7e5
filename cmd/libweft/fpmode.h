// Go's runtime needs the default floating-point mode: an exception that the
// caller has unmasked would end the process.
#ifndef WEFT_FPMODE_H
#define WEFT_FPMODE_H

#include <stdint.h>

#if defined(__x86_64__)
enum { FP_STANDARD = 0x1f80, FP_FLAGS = 0x3f };
static inline uint64_t fp_get(void) { return __builtin_ia32_stmxcsr(); }
static inline void fp_set(uint64_t mode) { __builtin_ia32_ldmxcsr(mode); }
#elif defined(__aarch64__)
enum { FP_STANDARD = 0, FP_FLAGS = 0 };
static inline uint64_t fp_get(void) {
  uint64_t mode;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
static inline void fp_set(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
#else
enum { FP_STANDARD = 0, FP_FLAGS = 0 };
static inline uint64_t fp_get(void) { return FP_STANDARD; }
static inline void fp_set(uint64_t mode) { (void)mode; }
#endif

// Gives this thread the default mode, and returns the one to restore.
static inline uint64_t fp_default(void) {
  uint64_t mode = fp_get();
  if ((mode & ~FP_FLAGS) != FP_STANDARD) fp_set(FP_STANDARD);
  return mode;
}

static inline void fp_restore(uint64_t mode) {
  if ((mode & ~FP_FLAGS) != FP_STANDARD) fp_set(mode);
}

#endif
