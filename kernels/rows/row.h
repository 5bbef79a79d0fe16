// The passes that row kernels are made of. A kernel says what each vector of a pass is worth with a
// `row_term`; these drivers add the unrolling, the tail and the blocked sums.
#pragma once
#include "kernels/routine.h"
#include "native/views.h"

typedef struct {
    const void *x, *other;
    const real *weight, *bias;
    void *out;
    real *kept;           // values saved by one pass for the next
    int64_t width, ahead; // `ahead` is how many bytes on the next row lies, for prefetching
    vreal shift, scale, offset, slope, mean_gradient;
    vreal prescale; // a power of two that keeps a norm's squares in range
} row;

// The value of elements [at, at + count). Lanes beyond `count` are ignored.
typedef vreal (*row_term)(const row *r, fc_dtype dtype, int64_t at, int64_t count);

// Each accumulator takes this many terms before it is emptied into an f64 total.
enum { SUM_BLOCK = 32 * 4 * LANES };

FC_INLINE vreal input(const row *r, fc_dtype dtype, int64_t at, int64_t count) {
    return load_some(dtype, r->x, at, count);
}

FC_INLINE vreal other(const row *r, fc_dtype dtype, int64_t at, int64_t count) {
    return load_some(dtype, r->other, at, count);
}

// A row's passes alternate between waiting for memory and computing. Fetching the next row during the
// computing pass lets the two overlap.
FC_INLINE void fetch_ahead(const row *r, fc_dtype dtype, const void *base, int64_t at) {
    __builtin_prefetch((const char *)element_at(dtype, base, at) + r->ahead);
}

FC_INLINE real fold_terms(combiner combine, real identity, row_term term, const row *r, fc_dtype dtype, int64_t at,
                          int64_t end) {
    vreal parts[4] = {splat(identity), splat(identity), splat(identity), splat(identity)};
    for (; at + 4 * LANES <= end; at += 4 * LANES) {
        UNROLL
        for (int part = 0; part < 4; part++)
            parts[part] = combine(term(r, dtype, at + part * LANES, LANES), parts[part]);
    }
    for (; at < end; at += LANES) {
        int64_t count = min_i64(LANES, end - at);
        parts[0] = combine(pad_tail(term(r, dtype, at, count), count, identity), parts[0]);
    }
    return fold_lanes(combine, combine(combine(parts[0], parts[1]), combine(parts[2], parts[3])));
}

FC_INLINE double row_sum(row_term term, const row *r, fc_dtype dtype) {
    double total = 0;
    for (int64_t at = 0; at < r->width; at += SUM_BLOCK)
        total += fold_terms(sum_of, 0, term, r, dtype, at, min_i64(at + SUM_BLOCK, r->width));
    return total;
}

enum { MOST_SUMS = 4 };

// Up to MOST_SUMS sums in one pass. `add` adds the terms of some elements to each, with zeros for the missing lanes.
typedef void (*row_terms)(const row *r, fc_dtype dtype, int64_t at, int64_t count, vreal *sums);

FC_INLINE void row_sums(row_terms add, int count, const row *r, fc_dtype dtype, double *totals) {
    const int ways = count > 2 ? 2 : 4;
    for (int sum = 0; sum < count; sum++) totals[sum] = 0;
    for (int64_t block = 0; block < r->width; block += SUM_BLOCK / 4 * ways) {
        const int64_t end = min_i64(block + SUM_BLOCK / 4 * ways, r->width);
        vreal parts[4][MOST_SUMS] = {0};
        int64_t at = block;
        for (; at + ways * LANES <= end; at += ways * LANES) {
            UNROLL
            for (int part = 0; part < ways; part++) add(r, dtype, at + part * LANES, LANES, parts[part]);
        }
        for (; at < end; at += LANES) add(r, dtype, at, min_i64(LANES, end - at), parts[0]);
        UNROLL
        for (int sum = 0; sum < count; sum++)
            totals[sum] += sum_lanes(ways > 2 ? (parts[0][sum] + parts[1][sum]) + (parts[2][sum] + parts[3][sum])
                                              : parts[0][sum] + parts[1][sum]);
    }
}

// Skips NaN.
FC_INLINE real row_max(row_term term, const row *r, fc_dtype dtype) {
    return fold_terms(greater_of, -INFINITY, term, r, dtype, 0, r->width);
}

FC_INLINE void row_store(row_term term, const row *r, fc_dtype dtype) {
    int64_t at = 0;
    for (; at + 2 * LANES <= r->width; at += 2 * LANES) {
        vreal low = term(r, dtype, at, LANES), high = term(r, dtype, at + LANES, LANES);
        store_some(dtype, r->out, at, LANES, low);
        store_some(dtype, r->out, at + LANES, LANES, high);
    }
    for (; at < r->width; at += LANES) {
        int64_t count = min_i64(LANES, r->width - at);
        store_some(dtype, r->out, at, count, term(r, dtype, at, count));
    }
}

// The row of an operand that may be absent.
FC_INLINE void *row_of(const fc_frame *frame, int64_t slot, fc_dtype dtype, int64_t first_element) {
    return operand(frame, slot) ? viewed_at(&frame->buffers[slot], first_element * dtype_size(dtype)) : NULL;
}
