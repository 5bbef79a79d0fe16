// What every routine's file includes: the vocabulary, the pool, and the declarations of the entry points.
// A routine runs only after its check has passed, and only when it has something to write.
#pragma once
#include "kernels/params.h"
#include "native/cpu.h"
#include "native/formats.h"
#include "native/pool.h"
#include "native/scratch.h"

#define DECLARE_ROUTINE(name) fc_status FC_NAME(name)(const fc_frame *frame);
FC_ROUTINES(DECLARE_ROUTINE)
#undef DECLARE_ROUTINE

FC_INLINE void *operand(const fc_frame *frame, int64_t slot) { return frame->buffers[slot].data; }

// Rough cycles to read or write this many bytes, for fc_parallel.
FC_INLINE double traffic_cycles(int64_t bytes) { return (double)bytes / 24; }

// At least `items`, and an odd number of cache lines, which keeps rows out of each other's cache sets.
FC_INLINE int64_t padded_stride(int64_t items) {
    return (ceil_div(items, CACHE_LINE / REAL_BYTES) | 1) * (CACHE_LINE / REAL_BYTES);
}

// Prefetches `bytes` that lie `ahead` bytes on. They need not exist.
FC_INLINE void fetch_lines(const void *address, int64_t ahead, int64_t bytes) {
    UNROLL
    for (int64_t line = 0; line < bytes; line += CACHE_LINE)
        __builtin_prefetch((const void *)((uintptr_t)address + (uintptr_t)(ahead + line)));
}

// The same for lines that will be written, which another core may hold.
FC_INLINE void claim_lines(const void *address, int64_t ahead, int64_t bytes) {
    UNROLL
    for (int64_t line = 0; line < bytes; line += CACHE_LINE)
        __builtin_prefetch((const void *)((uintptr_t)address + (uintptr_t)(ahead + line)), 1);
}

FC_INLINE void fetch_to_l2(const char *address, int64_t ahead) {
    __builtin_prefetch((const void *)((uintptr_t)address + (uintptr_t)ahead), 0, 2);
}

// fetch_lines for a length that is not a constant.
FC_INLINE void fetch_run(const void *address, int64_t ahead, int64_t bytes) {
    for (int64_t line = 0; line < bytes; line += CACHE_LINE) {
        fetch_lines(address, ahead + line, CACHE_LINE);
        __asm__ volatile(""); // or gcc deletes a function that does nothing else
    }
}

// Whether the instruction set in use has these extensions.
FC_INLINE bool has_byte_dot(void) {
    return HAS_BYTE_DOT && (!HAS_MIXED_BYTE_DOT || fc_enabled_features() & (FC_HAS_VNNI | FC_HAS_AVX_VNNI));
}
FC_INLINE bool has_byte_matrices(void) { return HAS_BYTE_MATRICES && fc_enabled_features() & FC_HAS_BYTE_MATRICES; }
