// The gradient for x of both norms: r (g - mean(g) - y mean(g y)), where y is the normalised row and r its scale.
// An RMS norm leaves out mean(g).
#include "kernels/rows/moments.h"

FC_INLINE vreal distance(const row *r, fc_dtype dtype, int64_t at, int64_t count) {
    return shifted(r, dtype, at, count, false);
}

FC_INLINE vreal square(const row *r, fc_dtype dtype, int64_t at, int64_t count) {
    __builtin_prefetch(element_at(dtype, r->other, at));
    vreal x = distance(r, dtype, at, count);
    return x * x;
}

FC_INLINE vreal size(const row *r, fc_dtype dtype, int64_t at, int64_t count) {
    return magnitude(r, dtype, at, count, false);
}

FC_INLINE vreal normalised(const row *r, fc_dtype dtype, int64_t at, int64_t count) {
    return mul_add(distance(r, dtype, at, count), r->scale, r->offset);
}

FC_INLINE vreal projection(const row *r, fc_dtype dtype, int64_t at, int64_t count) {
    __builtin_prefetch(element_at(dtype, r->out, at));
    return normalised(r, dtype, at, count) * other(r, dtype, at, count);
}

FC_INLINE vreal gradient(const row *r, fc_dtype dtype, int64_t at, int64_t count) {
    fetch_ahead(r, dtype, r->x, at);
    return mul_add(normalised(r, dtype, at, count), r->slope, other(r, dtype, at, count) - r->mean_gradient) *
           (r->scale * r->prescale);
}

enum { SQUARES, VALUES, PRODUCTS, GRADIENTS };

FC_INLINE void add_plain_terms(const row *r, fc_dtype dtype, int64_t at, int64_t count, vreal *sums) {
    const vreal x = pad_tail(input(r, dtype, at, count), count, 0), g = pad_tail(other(r, dtype, at, count), count, 0);
    sums[SQUARES] = mul_add(x, x, sums[SQUARES]);
    sums[VALUES] += x;
    sums[PRODUCTS] = mul_add(x, g, sums[PRODUCTS]);
    sums[GRADIENTS] += g;
}

FC_INLINE void add_projections(const row *r, fc_dtype dtype, int64_t at, int64_t count, vreal *sums) {
    sums[0] += pad_tail(other(r, dtype, at, count), count, 0);
    sums[1] += pad_tail(projection(r, dtype, at, count), count, 0);
}

// A larger mean of the gradients, or of their projections, is near overflow, if their sum has not overflowed already.
#define LARGEST_MEAN BY_TYPE(0x1p100f, 0x1p900)
#define SHRINKING BY_TYPE(0x1p-64f, 0x1p-128)

FC_INLINE vint has_large_means(const row *r) {
    return ~(absolute(r->mean_gradient) < LARGEST_MEAN) | ~(absolute(r->slope) < LARGEST_MEAN);
}

FC_INLINE void add_shrunk_projections(const row *r, fc_dtype dtype, int64_t at, int64_t count, vreal *sums) {
    const vreal g = other(r, dtype, at, count) * SHRINKING;
    sums[0] += pad_tail(g, count, 0);
    sums[1] += pad_tail(normalised(r, dtype, at, count) * g, count, 0);
}

FC_INLINE vreal shrunk_gradient(const row *r, fc_dtype dtype, int64_t at, int64_t count) {
    const vreal centred = other(r, dtype, at, count) * SHRINKING - r->mean_gradient;
    return mul_add(normalised(r, dtype, at, count), r->slope, centred) * (r->scale * r->prescale) / SHRINKING;
}

FC_INLINE void take_means(row_terms add, row *r, fc_dtype dtype, bool centred) {
    double sums[2];
    row_sums(add, 2, r, dtype, sums);
    r->mean_gradient = splat(centred ? (real)(sums[0] / (double)r->width) : 0);
    r->slope = splat((real)(-sums[1] / (double)r->width));
}

FC_COLD void store_large_gradient(row r, fc_dtype dtype, bool centred) {
    take_means(add_shrunk_projections, &r, dtype, centred);
    row_store(shrunk_gradient, &r, dtype);
}

// The same gradient for a row whose mean is small, as a function of x itself.
FC_INLINE vreal plain_gradient(const row *r, fc_dtype dtype, int64_t at, int64_t count) {
    fetch_ahead(r, dtype, r->x, at);
    fetch_ahead(r, dtype, r->other, at);
    return mul_add(input(r, dtype, at, count), r->slope, other(r, dtype, at, count) - r->offset) * r->scale;
}

// In two passes, unless the row's mean is large or its sums leave the range.
FC_INLINE bool store_plain_gradient(row *r, fc_dtype dtype, const fc_norm_params *p) {
    const double count = (double)r->width;
    double sums[MOST_SUMS];
    moments m;
    row_sums(add_plain_terms, MOST_SUMS, r, dtype, sums);
    if (!moments_from_sums(count, p->centred ? sums[VALUES] : 0, sums[SQUARES], &m)) return false;
    const double variance = m.squares / count + (real)p->eps, mean_gradient = p->centred ? sums[GRADIENTS] / count : 0;
    const double slope = (m.mean * mean_gradient - sums[PRODUCTS] / count) / variance;
    if (!(variance > 0x1p-40 && variance < 0x1p40 && fabs(slope) < LARGEST_MEAN && fabs(mean_gradient) < LARGEST_MEAN))
        return false;
    r->slope = splat((real)slope), r->offset = splat((real)(mean_gradient + m.mean * slope));
    r->scale = splat((real)(1 / sqrt(variance)));
    row_store(plain_gradient, r, dtype);
    return true;
}

FC_INLINE void gradient_rows_as(fc_dtype dtype, const fc_frame *frame, int64_t begin, int64_t end) {
    const fc_norm_params *p = frame->params;
    row r = {.width = p->width, .ahead = p->width * dtype_size(dtype)};
    for (int64_t index = begin; index < end; index++) {
        r.x = row_of(frame, 0, dtype, index * r.width);
        r.other = row_of(frame, 1, dtype, index * r.width);
        r.out = row_of(frame, 2, dtype, index * r.width);
        if (store_plain_gradient(&r, dtype, p)) continue;
        moments m;
        r.prescale = splat(1);
        for (bool scaled = false;; scaled = true) {
            m = measure(distance, square, &r, dtype, p->centred);
            if (scaled || !FC_UNLIKELY(is_out_of_range(m.squares / m.count, (real)p->eps))) break;
            r.prescale = splat(prescale_for(row_max(size, &r, dtype), (real)p->eps));
        }
        prepare_normalising(&r, m, p->eps);
        take_means(add_projections, &r, dtype, p->centred);
        if (FC_UNLIKELY(any_set(has_large_means(&r))))
            store_large_gradient(r, dtype, p->centred);
        else
            row_store(gradient, &r, dtype);
    }
}

static void gradient_rows(const void *job, int64_t begin, int64_t end, void *scratch) {
    const fc_norm_params *p = ((const fc_frame *)job)->params;
    WITH_DTYPE(p->dtype, gradient_rows_as, job, begin, end);
}

FC_COLD void store_group_by_rows(const row *group, int64_t rows, bool centred) {
    for (int64_t index = 0; index < rows; index++) {
        const row r = member(group, index);
        if (any_set(has_large_means(&r)))
            store_large_gradient(r, REAL_DTYPE, centred);
        else
            row_store(gradient, &r, REAL_DTYPE);
    }
}

FC_INLINE void gradient_group(const void *params, row *group, int64_t rows) {
    const fc_norm_params *p = params;
    prepare_group(distance, square, size, group, rows, p);
    if (p->centred) group->mean_gradient = group_sum(other, group, rows) / (real)p->width;
    group->slope = -group_sum(projection, group, rows) / (real)p->width;
    if (FC_UNLIKELY(any_set(has_large_means(group))))
        store_group_by_rows(group, rows, p->centred);
    else
        group_store(gradient, group, rows);
}

static void gradient_short_rows(const void *job, int64_t begin, int64_t end, void *scratch) {
    const fc_norm_params *p = ((const fc_frame *)job)->params;
    for_each_group(gradient_group, p, p->dtype, job, true, (row){.width = p->width}, begin, end);
}

fc_status FC_NAME(norm_backward)(const fc_frame *frame) {
    const fc_norm_params *p = frame->params;
    if (p->width <= SHORT_ROW)
        return fc_parallel(gradient_short_rows, frame, p->rows, short_row_cycles(p->width, 8), 0);
    return fc_parallel(gradient_rows, frame, p->rows, 120 + traffic_cycles(4 * p->width * REAL_BYTES), 0);
}
