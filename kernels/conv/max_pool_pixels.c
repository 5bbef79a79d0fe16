// Max pooling of images whose pixels hold their channels together.
#include "kernels/conv/max_pool.h"

FC_INLINE void pool_pixel(fc_dtype dtype, const fc_max_pool_params *p, const void *corner, int64_t rows,
                          int64_t columns, void *out) {
    const int64_t channels = p->channels;
    const bool propagates = p->propagate_nan;
    for (int64_t at = 0; at < channels; at += LANES) {
        const int64_t lanes = min_i64(LANES, channels - at);
        vreal top = splat(-INFINITY);
        for (int64_t row = 0; row < rows; row++) {
            for (int64_t column = 0; column < columns; column++) {
                const vreal x = load_some(dtype, corner, (row * p->size[1] + column) * channels + at, lanes);
                top = propagates ? greater_keeping_nan(x, top) : greater_of(x, top);
            }
        }
        store_some(dtype, out, at, lanes, with_plain_nan(top));
    }
}

static void pool_rows(const void *frame, int64_t begin, int64_t end, void *scratch) {
    const fc_max_pool_params *p = ((const fc_frame *)frame)->params;
    for (int64_t item = begin; item < end; item++) {
        for (int64_t column = 0; column < p->pooled[1]; column++) {
            const int64_t place[] = {item % p->pooled[0], column};
            int64_t first[2], count[2];
            for (int axis = 0; axis < 2; axis++) {
                const int64_t start = place[axis] * p->stride[axis] - p->padding[axis];
                first[axis] = clamp_i64(start, 0, p->size[axis]);
                count[axis] = clamp_i64(start + p->kernel[axis], 0, p->size[axis]) - first[axis];
            }
            const int64_t corner = (item / p->pooled[0] * p->size[0] + first[0]) * p->size[1] + first[1];
            WITH_DTYPE(p->dtype, pool_pixel, p, element_at(p->dtype, operand(frame, 0), corner * p->channels), count[0],
                       count[1], element_at(p->dtype, operand(frame, 1), (item * p->pooled[1] + column) * p->channels));
        }
    }
}

fc_status max_pool_pixels(const fc_frame *frame) {
    const fc_max_pool_params *p = frame->params;
    const double taps = (double)(min_i64(p->kernel[0], p->size[0]) * min_i64(p->kernel[1], p->size[1]));
    return fc_parallel(pool_rows, frame, p->planes / p->channels * p->pooled[0],
                       (double)(p->pooled[1] * ceil_div(p->channels, LANES)) * (2 * taps + 4), 0);
}
