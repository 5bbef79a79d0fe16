// Short rows, LANES at a time. One by one, each would wait for its own sum, root and division. A group is a `row` whose
// vectors have a lane for each of its rows, and whose data has the working type. The lanes do not affect each other.
#pragma once
#include "kernels/convert.h"
#include "kernels/rows/row.h"

enum { SHORT_ROW = 16 * LANES, GROUP_ITEMS = LANES * SHORT_ROW };

FC_INLINE row member(const row *group, int64_t index) {
    const int64_t first = index * group->width;
    row r = *group;
    r.x = (const real *)r.x + first;
    r.other = r.other ? (const real *)r.other + first : NULL;
    r.out = (real *)r.out + first;
    r.kept = r.kept ? r.kept + index * SHORT_ROW : NULL;
    r.shift = splat(group->shift[index]);
    r.scale = splat(group->scale[index]);
    r.offset = splat(group->offset[index]);
    r.prescale = splat(group->prescale[index]);
    r.slope = splat(group->slope[index]);
    r.mean_gradient = splat(group->mean_gradient[index]);
    return r;
}

FC_INLINE vreal fold_members(combiner combine, real identity, row_term term, const row *group, int64_t rows) {
    const int64_t whole = group->width / LANES * LANES, rest = group->width % LANES;
    vreal parts[LANES];
    UNROLL
    for (int index = 0; index < LANES; index++) parts[index] = splat(1);
    for (int64_t index = 0; index < rows; index++) {
        const row r = member(group, index);
        vreal part = splat(identity);
        if (rest) part = combine(pad_tail(term(&r, REAL_DTYPE, whole, rest), rest, identity), part);
        for (int64_t at = 0; at < whole; at += LANES) part = combine(term(&r, REAL_DTYPE, at, LANES), part);
        parts[index] = part;
    }
    return fold_each(combine, parts);
}

// Which of two NaNs comes out of the fold depends on the lane.
FC_INLINE vreal group_sum(row_term term, const row *group, int64_t rows) {
    return with_plain_nan(fold_members(sum_of, 0, term, group, rows));
}

FC_INLINE void group_store(row_term term, const row *group, int64_t rows) {
    const int64_t whole = group->width / LANES * LANES, rest = group->width % LANES;
    for (int64_t index = 0; index < rows; index++) {
        const row r = member(group, index);
        // The tail is read first, since a masked load would wait for stores near it.
        const vreal tail = rest ? term(&r, REAL_DTYPE, whole, rest) : splat(0);
        for (int64_t at = 0; at < whole; at += LANES) store((real *)r.out + at, term(&r, REAL_DTYPE, at, LANES));
        if (rest) store_some(REAL_DTYPE, r.out, whole, rest, tail);
    }
}

typedef void (*group_kernel)(const void *params, row *group, int64_t rows);

FC_INLINE const real *widened_rows(fc_dtype dtype, const fc_buffer *from, int64_t first, int64_t count, int64_t width,
                                   real *tile) {
    if (!from->view) return widened(dtype, element_at(dtype, from->data, first), count, tile);
    for (int64_t at = 0; at < count; at += width)
        widen(dtype, tile + at, viewed_at(from, (first + at) * dtype_size(dtype)), width);
    return tile;
}

// The frame's first buffer is x, and its last is the output. With `paired`, its second is `other`.
FC_INLINE void for_each_group(group_kernel kernel, const void *params, fc_dtype dtype, const fc_frame *frame,
                              bool paired, row group, int64_t begin, int64_t end) {
    _Alignas(CACHE_LINE) real tiles[3][GROUP_ITEMS];
    const fc_buffer *out = &frame->buffers[frame->count - 1];
    const bool direct = dtype == REAL_DTYPE && !out->view;
    const int64_t width = group.width;
    for (int64_t index = begin; index < end; index += LANES) {
        const int64_t rows = min_i64(LANES, end - index), first = index * width, count = rows * width;
        group.x = widened_rows(dtype, &frame->buffers[0], first, count, width, tiles[0]);
        if (paired) group.other = widened_rows(dtype, &frame->buffers[1], first, count, width, tiles[1]);
        group.out = direct ? element_at(dtype, out->data, first) : tiles[2];
        group.ahead = dtype == REAL_DTYPE ? count * REAL_BYTES : 0;
        kernel(params, &group, rows);
        for (int64_t at = 0, run = out->view ? width : count; !direct && at < count; at += run)
            narrow(dtype, viewed_at(out, (first + at) * dtype_size(dtype)), tiles[2] + at, run);
    }
}

FC_INLINE double short_row_cycles(int64_t width, double per_vector) { return 8 + per_vector * (double)width / LANES; }
