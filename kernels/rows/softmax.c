// Softmax and log-softmax in three passes (the maximum, the exponentials with their sum, the result), and their
// gradients.
#include "kernels/rows/exponentials.h"
#include "kernels/rows/short_rows.h"
#include "native/math/log.h"

FC_INLINE vreal log_probability(const row *r, fc_dtype dtype, int64_t at, int64_t count) {
    return input(r, dtype, at, count) - r->shift - r->offset;
}

// bf16 widens and narrows fastest as even and odd elements apart, and a softmax does not mind the order.
FC_INLINE void softmax_by_pairs(row *r) {
    const int64_t paired = r->width / (2 * LANES) * (2 * LANES);
    row rest = *r;
    rest.x = element_at(FC_BF16, r->x, paired), rest.out = element_at(FC_BF16, r->out, paired);
    rest.kept += paired, rest.width -= paired;
    vreal even = splat(row_max(input, &rest, FC_BF16)), odd = even;
    for (int64_t at = 0; at < paired; at += 2 * LANES) {
        const vpair x = load_pair(FC_BF16, r->x, at, true);
        even = greater_of(x.halves[0], even), odd = greater_of(x.halves[1], odd);
    }
    const vreal shift = rest.shift = splat(max_lanes(greater_of(even, odd)));
    double sum = row_sum(boosted_and_kept, &rest, FC_BF16);
    for (int64_t block = 0; block < paired; block += SUM_BLOCK / 2) {
        even = odd = splat(0);
        for (int64_t at = block; at < min_i64(block + SUM_BLOCK / 2, paired); at += 2 * LANES) {
            fetch_ahead(r, FC_BF16, r->x, at);
            const vpair x = load_pair(FC_BF16, r->x, at, true);
            const vreal low = exp_nonpositive(x.halves[0] - shift, BOOST),
                        high = exp_nonpositive(x.halves[1] - shift, BOOST);
            store(r->kept + at, low), store(r->kept + at + LANES, high);
            even += low, odd += high;
        }
        sum += sum_lanes(even + odd);
    }
    const vreal scale = rest.scale = splat((real)(1 / sum));
    for (int64_t at = 0; at < paired; at += 2 * LANES)
        store_shuffled_pair(FC_BF16, r->out, at,
                            (vpair){{load(r->kept + at) * scale, load(r->kept + at + LANES) * scale}});
    row_store(scaled_kept, &rest, FC_BF16);
}

FC_INLINE void softmax_rows_as(fc_dtype dtype, const fc_frame *frame, int64_t begin, int64_t end, real *kept) {
    const fc_softmax_params *p = frame->params;
    row r = {.kept = kept, .width = p->width, .ahead = p->width * dtype_size(dtype)};
    for (int64_t index = begin; index < end; index++) {
        r.x = row_of(frame, 0, dtype, index * r.width);
        r.out = row_of(frame, 1, dtype, index * r.width);
        if (dtype == FC_BF16 && !p->log && r.width <= KEPT_WIDTH) {
            softmax_by_pairs(&r);
            continue;
        }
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

FC_INLINE void softmax_group(const void *params, row *group, int64_t rows) {
    group->shift = fold_members(greater_of, -INFINITY, input, group, rows);
    const vreal sums = group_sum(boosted_and_kept, group, rows);
    if (((const fc_softmax_params *)params)->log) {
        group->offset = logarithm(sums * (real)UNBOOST);
        group_store(log_probability, group, rows);
    } else {
        group->scale = 1 / sums;
        group_store(scaled_kept, group, rows);
    }
}

static void softmax_short_rows(const void *job, int64_t begin, int64_t end, void *scratch) {
    const fc_softmax_params *p = ((const fc_frame *)job)->params;
    _Alignas(CACHE_LINE) real kept[GROUP_ITEMS];
    for_each_group(softmax_group, p, p->dtype, job, false, (row){.kept = kept, .width = p->width}, begin, end);
}

fc_status FC_NAME(softmax)(const fc_frame *frame) {
    const fc_softmax_params *p = frame->params;
    if (p->width <= SHORT_ROW)
        return fc_parallel(softmax_short_rows, frame, p->rows, short_row_cycles(p->width, 10), 0);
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

FC_INLINE void gradient_group(const void *params, row *group, int64_t rows) {
    if (((const fc_softmax_params *)params)->log) {
        group->offset = group_sum(other, group, rows);
        group_store(log_softmax_gradient, group, rows);
    } else {
        group->offset = group_sum(weighted_gradient, group, rows);
        group_store(softmax_gradient, group, rows);
    }
}

static void gradient_short_rows(const void *job, int64_t begin, int64_t end, void *scratch) {
    const fc_softmax_params *p = ((const fc_frame *)job)->params;
    for_each_group(gradient_group, p, p->dtype, job, true, (row){.width = p->width}, begin, end);
}

fc_status FC_NAME(softmax_backward)(const fc_frame *frame) {
    const fc_softmax_params *p = frame->params;
    if (p->width <= SHORT_ROW)
        return fc_parallel(gradient_short_rows, frame, p->rows, short_row_cycles(p->width, 5), 0);
    return fc_parallel(gradient_rows, frame, p->rows, row_cycles(p->width) / 2, 0);
}
