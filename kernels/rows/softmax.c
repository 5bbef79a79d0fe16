// Softmax and log-softmax in three passes (the maximum, the exponentials with their sum, the result), and their
// gradients.
#include "kernels/rows/exponentials.h"

FC_INLINE vreal log_probability(const row *r, fc_dtype dtype, int64_t at, int64_t count) {
    return input(r, dtype, at, count) - r->shift - r->offset;
}

FC_INLINE void softmax_rows_as(fc_dtype dtype, const fc_frame *frame, int64_t begin, int64_t end, real *kept) {
    const fc_softmax_params *p = frame->params;
    row r = {.kept = kept, .width = p->width, .ahead = p->width * dtype_size(dtype)};
    for (int64_t index = begin; index < end; index++) {
        r.x = row_of(frame, 0, dtype, index * r.width);
        r.out = row_of(frame, 1, dtype, index * r.width);
        r.shift = splat(row_max(input, &r, dtype));
        if (p->log) {
            r.offset = splat((real)log(row_sum(boosted_before_store, &r, dtype) * UNBOOST));
            row_store(log_probability, &r, dtype);
        } else {
            store_softmax(&r, dtype, 1);
        }
    }
}

static void softmax_rows(const void *job, int64_t begin, int64_t end, void *scratch) {
    const fc_softmax_params *p = ((const fc_frame *)job)->params;
    WITH_DTYPE(p->dtype, softmax_rows_as, job, begin, end, scratch);
}

fc_status FC_NAME(softmax)(const fc_frame *frame) {
    const fc_softmax_params *p = frame->params;
    return fc_parallel(softmax_rows, frame, p->rows, row_cycles(p->width), p->log ? 0 : kept_bytes(p->width));
}

// In the gradients, x is the forward output and `other` is the upstream gradient.
FC_INLINE vreal weighted_gradient(const row *r, fc_dtype dtype, int64_t at, int64_t count) {
    return input(r, dtype, at, count) * other(r, dtype, at, count);
}

FC_INLINE vreal softmax_gradient(const row *r, fc_dtype dtype, int64_t at, int64_t count) {
    return input(r, dtype, at, count) * (other(r, dtype, at, count) - r->offset);
}

FC_INLINE vreal log_softmax_gradient(const row *r, fc_dtype dtype, int64_t at, int64_t count) {
    return mul_add(exponential(input(r, dtype, at, count)), -r->offset, other(r, dtype, at, count));
}

FC_INLINE void gradient_rows_as(fc_dtype dtype, const fc_frame *frame, int64_t begin, int64_t end) {
    const fc_softmax_params *p = frame->params;
    row r = {.width = p->width};
    for (int64_t index = begin; index < end; index++) {
        r.x = row_of(frame, 0, dtype, index * r.width);
        r.other = row_of(frame, 1, dtype, index * r.width);
        r.out = row_of(frame, 2, dtype, index * r.width);
        r.offset = splat((real)(p->log ? row_sum(other, &r, dtype) : row_sum(weighted_gradient, &r, dtype)));
        if (p->log)
            row_store(log_softmax_gradient, &r, dtype);
        else
            row_store(softmax_gradient, &r, dtype);
    }
}

static void gradient_rows(const void *job, int64_t begin, int64_t end, void *scratch) {
    const fc_softmax_params *p = ((const fc_frame *)job)->params;
    WITH_DTYPE(p->dtype, gradient_rows_as, job, begin, end);
}

fc_status FC_NAME(softmax_backward)(const fc_frame *frame) {
    const fc_softmax_params *p = frame->params;
    return fc_parallel(gradient_rows, frame, p->rows, row_cycles(p->width) / 2, 0);
}
