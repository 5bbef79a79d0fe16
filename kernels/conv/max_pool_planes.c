// Max pooling of planes as they lie, with neighbouring columns in the lanes. A band of the result first takes the
// maxima down the windows' columns, into padded rows, and then those along the rows.
#include "kernels/conv/max_pool.h"
#include "kernels/conv/windows.h"

enum { MOST_ACROSS = 64, MOST_COLUMNS = 8192, BAND_ITEMS = 2048 };

typedef struct {
    const fc_frame *frame;
    int64_t band_rows, pitch; // of the padded rows. A band runs on from one plane to the next
} plan;

FC_INLINE vreal column_maxima(fc_dtype dtype, combiner greater, const void *x, int64_t width, int64_t rows,
                              int64_t lanes) {
    vreal top = splat(-INFINITY);
    for (int64_t row = 0; row < rows; row++) top = greater(load_some(dtype, x, row * width, lanes), top);
    return pad_tail(top, lanes, -INFINITY);
}

FC_INLINE void pool_row_down(fc_dtype dtype, combiner greater, const void *x, int64_t width, int64_t rows, real *to) {
    int64_t at = 0;
    for (; at + LANES <= width; at += LANES)
        store(to + at, column_maxima(dtype, greater, element_at(dtype, x, at), width, rows, LANES));
    if (at < width) store(to + at, column_maxima(dtype, greater, element_at(dtype, x, at), width, rows, width - at));
}

FC_INLINE void pool_down(fc_dtype dtype, combiner greater, const plan *job, int64_t first, int64_t count, real *to) {
    const fc_max_pool_params p = *(const fc_max_pool_params *)job->frame->params;
    const int64_t height = p.size[HEIGHT], width = p.size[WIDTH], pitch = job->pitch;
    const void *plane = element_at(dtype, operand(job->frame, 0), first / p.pooled[HEIGHT] * height * width);
    for (int64_t row = first % p.pooled[HEIGHT]; count > 0; count--, to += pitch) {
        const int64_t start = row * p.stride[HEIGHT] - p.padding[HEIGHT], top = clamp_i64(start, 0, height);
        const int64_t rows = min_i64(start + p.kernel[HEIGHT], height) - top;
        const void *x = element_at(dtype, plane, top * width);
        if (rows == 2)
            pool_row_down(dtype, greater, x, width, 2, to);
        else if (rows == 3)
            pool_row_down(dtype, greater, x, width, 3, to);
        else
            pool_row_down(dtype, greater, x, width, rows, to);
        if (++row == p.pooled[HEIGHT]) row = 0, plane = element_at(dtype, plane, height * width);
    }
}

FC_INLINE vreal row_maxima(combiner greater, const real *from, int64_t taps) {
    vreal top = load(from);
    for (int64_t tap = 1; tap < taps; tap++) top = greater(load(from + tap), top);
    return top;
}

FC_INLINE void pool_across(fc_dtype dtype, combiner greater, int64_t taps, const plan *job, int64_t first,
                           int64_t count, const real *from) {
    const fc_max_pool_params *p = job->frame->params;
    const int64_t columns = p->pooled[WIDTH], stride = p->stride[WIDTH], pitch = job->pitch;
    void *out = element_at(dtype, operand(job->frame, 1), first * columns);
    for (int64_t left = count * columns; left > 0;
         left -= columns, from += pitch, out = element_at(dtype, out, columns)) {
        for (int64_t at = 0; at < columns; at += LANES) {
            vreal top = row_maxima(greater, from + at * stride, taps);
            if (stride == 2) top = even_lanes(top, row_maxima(greater, from + 2 * at + LANES, taps));
            if (greater != greater_of) top = with_plain_nan(top);
            // What spills into the band's later rows is overwritten there.
            if (left - at >= LANES)
                store_some(dtype, out, at, LANES, top);
            else
                store_some(dtype, out, at, min_i64(LANES, columns - at), top);
        }
    }
}

FC_INLINE void pool_bands_by(fc_dtype dtype, combiner greater, const plan *job, int64_t begin, int64_t end,
                             real *rows) {
    const fc_max_pool_params *p = job->frame->params;
    for (int64_t at = 0; at < job->band_rows * job->pitch; at += LANES) store(rows + at, splat(-INFINITY));
    for (int64_t first = begin * job->band_rows; first < end * job->band_rows; first += job->band_rows) {
        const int64_t count = min_i64(job->band_rows, p->planes * p->pooled[HEIGHT] - first);
        real *inside = rows + round_up(p->padding[WIDTH], LANES);
        pool_down(dtype, greater, job, first, count, inside);
        if (p->kernel[WIDTH] == 2)
            pool_across(dtype, greater, 2, job, first, count, inside - p->padding[WIDTH]);
        else if (p->kernel[WIDTH] == 3)
            pool_across(dtype, greater, 3, job, first, count, inside - p->padding[WIDTH]);
        else
            pool_across(dtype, greater, p->kernel[WIDTH], job, first, count, inside - p->padding[WIDTH]);
    }
}

static void pool_bands(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    const fc_max_pool_params *p = job->frame->params;
    if (p->propagate_nan)
        WITH_DTYPE(p->dtype, pool_bands_by, greater_keeping_nan, job, begin, end, scratch);
    else
        WITH_DTYPE(p->dtype, pool_bands_by, greater_of, job, begin, end, scratch);
}

bool max_pool_planes(const fc_frame *frame, fc_status *status) {
    const fc_max_pool_params *p = frame->params;
    const int64_t width = p->size[WIDTH], padding = p->padding[WIDTH], rows = p->planes * p->pooled[HEIGHT];
    if (p->stride[WIDTH] > 2 || max_i64(p->kernel[WIDTH], padding) > MOST_ACROSS || width > MOST_COLUMNS ||
        4 * p->pooled[WIDTH] < LANES)
        return false;
    // The last vectors of a row read on past its padding.
    plan job = {frame, .pitch = round_up(padding, LANES) + round_up(width + padding, LANES) + 2 * LANES};
    job.band_rows = min_i64(ceil_div(BAND_ITEMS, job.pitch), rows);
    const int64_t taps = min_i64(p->kernel[HEIGHT], p->size[HEIGHT]) + p->kernel[WIDTH];
    *status = fc_parallel(pool_bands, &job, ceil_div(rows, job.band_rows),
                          (double)(job.band_rows * (10 + 2 * taps * ceil_div(width, LANES))),
                          job.band_rows * job.pitch * REAL_BYTES);
    return true;
}
