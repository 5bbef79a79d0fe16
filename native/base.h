// Attributes and integer helpers that every C file uses.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define FC_INLINE static inline __attribute__((always_inline))
#define FC_NOINLINE static __attribute__((noinline, unused))
#define FC_COLD static __attribute__((noinline, cold, unused))
#define FC_UNLIKELY(condition) __builtin_expect(!!(condition), 0)

// Fully unrolls a loop whose bound is a constant once inlined, so that arrays stay in registers.
#ifdef __clang__
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 32")
#endif

#define UNROLL_BY_4 _Pragma("GCC unroll 4")

#define FC_PASTE_(a, b, c) a##_##b##_##c
#define FC_PASTE(a, b, c) FC_PASTE_(a, b, c)

enum { CACHE_LINE = 64 };

FC_INLINE int64_t min_i64(int64_t a, int64_t b) { return a < b ? a : b; }
FC_INLINE int64_t max_i64(int64_t a, int64_t b) { return a > b ? a : b; }
FC_INLINE int64_t clamp_i64(int64_t x, int64_t low, int64_t high) { return min_i64(max_i64(x, low), high); }
FC_INLINE int64_t ceil_div(int64_t a, int64_t b) { return a / b + (a % b != 0); }
FC_INLINE int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// The size of equal parts of at most `limit` that cover `total` and divide among `ways` threads, in multiples of
// `unit`.
FC_INLINE int64_t shared_part(int64_t total, int64_t limit, int64_t unit, int64_t ways) {
    return round_up(ceil_div(total, round_up(ceil_div(total, limit), ways)), unit);
}

// Where part `index` starts, if `total` is dealt into `parts` as evenly as multiples of `unit` allow.
FC_INLINE int64_t part_start(int64_t total, int64_t parts, int64_t unit, int64_t index) {
    if (index == 0 || index == parts) return index ? total : 0;
    const int64_t units = ceil_div(total, unit);
    return (units / parts * index + units % parts * index / parts) * unit;
}

FC_INLINE int64_t even_part(int64_t total, int64_t limit, int64_t unit) { return shared_part(total, limit, unit, 1); }
