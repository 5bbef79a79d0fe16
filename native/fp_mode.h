// Kernels run with rounding to nearest, subnormals on and traps off, whatever mode the host program chose.
// Otherwise a result would depend on which thread computed it.
#pragma once
#include "native/base.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
enum { FP_DEFAULT_MODE = 0x1F80, FP_STATUS_BITS = 0x3F };
FC_INLINE uint64_t read_fp_mode(void) { return _mm_getcsr(); }
FC_INLINE void write_fp_mode(uint64_t mode) { _mm_setcsr((unsigned)mode); }
#elif defined(__aarch64__)
enum { FP_DEFAULT_MODE = 0, FP_STATUS_BITS = 0 };
FC_INLINE uint64_t read_fp_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
FC_INLINE void write_fp_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
#else
#include <fenv.h>
enum { FP_DEFAULT_MODE = FE_TONEAREST, FP_STATUS_BITS = 0 };
FC_INLINE uint64_t read_fp_mode(void) { return (uint64_t)fegetround(); }
FC_INLINE void write_fp_mode(uint64_t mode) { fesetround((int)mode); }
#endif

FC_INLINE bool is_default_fp_mode(uint64_t mode) { return (mode & ~(uint64_t)FP_STATUS_BITS) == FP_DEFAULT_MODE; }
