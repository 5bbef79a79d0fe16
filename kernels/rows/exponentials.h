// The passes that softmax and cross-entropy share. `shift` is the row's maximum.
#pragma once
#include "kernels/rows/row.h"
#include "native/math/exp.h"

// Exponentials are kept 2^32 times too large, so that those below the normal range survive to the last rounding.
enum { BOOST = 32, KEPT_WIDTH = 1 << 16 };
#define UNBOOST 0x1p-32

FC_INLINE vreal boosted(const row *r, fc_dtype dtype, int64_t at, int64_t count) {
    fetch_ahead(r, dtype, r->x, at);
    return exp_nonpositive(input(r, dtype, at, count) - r->shift, BOOST);
}

FC_INLINE vreal boosted_before_store(const row *r, fc_dtype dtype, int64_t at, int64_t count) {
    __builtin_prefetch(element_at(dtype, r->out, at));
    return boosted(r, dtype, at, count);
}

FC_INLINE vreal boosted_and_kept(const row *r, fc_dtype dtype, int64_t at, int64_t count) {
    vreal value = boosted_before_store(r, dtype, at, count);
    store(r->kept + at, value);
    return value;
}

FC_INLINE vreal scaled_kept(const row *r, fc_dtype dtype, int64_t at, int64_t count) {
    return load(r->kept + at) * r->scale;
}
FC_INLINE vreal scaled_anew(const row *r, fc_dtype dtype, int64_t at, int64_t count) {
    return boosted(r, dtype, at, count) * r->scale;
}

// Writes factor * softmax(x), and leaves the scale that it used.
FC_INLINE void store_softmax(row *r, fc_dtype dtype, double factor) {
    if (r->width <= KEPT_WIDTH) {
        r->scale = splat((real)(factor / row_sum(boosted_and_kept, r, dtype)));
        row_store(scaled_kept, r, dtype);
    } else {
        r->scale = splat((real)(factor / row_sum(boosted, r, dtype)));
        row_store(scaled_anew, r, dtype);
    }
}

FC_INLINE double row_cycles(int64_t width) { return 60 + 10.0 * (double)width / LANES; }
FC_INLINE int64_t kept_bytes(int64_t width) { return width <= KEPT_WIDTH ? (width + LANES) * REAL_BYTES : 0; }
