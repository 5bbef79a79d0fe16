// Softmax in three passes: the maximum, the exponentials with their sum, and the scaling.
#include "kernels/rows/row.h"
#include "native/math/exp.h"

// Exponentials are kept 2^32 times too large, so that those below the normal range survive to the last
// rounding.
enum { BOOST = 32, KEPT_WIDTH = 1 << 16 };

FC_INLINE vreal exponential(const row *r, fc_dtype dtype, int64_t at, int64_t count) {
    return exp_nonpositive(input(r, dtype, at, count) - r->shift, BOOST);
}

FC_INLINE vreal kept_exponential(const row *r, fc_dtype dtype, int64_t at, int64_t count) {
    fetch_ahead(r, dtype, r->x, at);
    __builtin_prefetch(element_at(dtype, r->out, at));
    vreal value = exponential(r, dtype, at, count);
    store(r->kept + at, value);
    return value;
}

FC_INLINE vreal scaled_kept(const row *r, fc_dtype dtype, int64_t at, int64_t count) {
    return load(r->kept + at) * r->scale;
}

FC_INLINE vreal scaled_exponential(const row *r, fc_dtype dtype, int64_t at, int64_t count) {
    return exponential(r, dtype, at, count) * r->scale;
}

FC_INLINE void softmax_rows_as(fc_dtype dtype, const fc_frame *frame, int64_t begin, int64_t end, real *kept) {
    const fc_softmax_params *p = frame->params;
    row r = {.kept = kept, .width = p->width, .ahead = p->width * dtype_size(dtype)};
    for (int64_t index = begin; index < end; index++) {
        r.x = row_of(frame, 0, dtype, index * r.width);
        r.out = row_of(frame, 1, dtype, index * r.width);
        r.shift = splat(row_max(input, &r, dtype));
        if (r.width <= KEPT_WIDTH) {
            r.scale = splat((real)(1 / row_sum(kept_exponential, &r, dtype)));
            row_store(scaled_kept, &r, dtype);
        } else {
            r.scale = splat((real)(1 / row_sum(exponential, &r, dtype)));
            row_store(scaled_exponential, &r, dtype);
        }
    }
}

static void softmax_rows(const void *job, int64_t begin, int64_t end, void *scratch) {
    const fc_softmax_params *p = ((const fc_frame *)job)->params;
    WITH_DTYPE(p->dtype, softmax_rows_as, job, begin, end, scratch);
}

fc_status FC_NAME(softmax)(const fc_frame *frame) {
    const fc_softmax_params *p = frame->params;
    int64_t kept_bytes = p->width <= KEPT_WIDTH ? (p->width + LANES) * REAL_BYTES : 0;
    return fc_parallel(softmax_rows, frame, p->rows, 60 + 10.0 * (double)p->width / LANES, kept_bytes);
}
