// Sums, means and maxima of bags of a table's rows, and the gradients of those rows. A task takes whole bags, and goes
// through each in order.
#include "kernels/convert.h"
#include "kernels/routine.h"
#include "native/indices.h"

enum { TABLE, INDICES, OFFSETS, WEIGHTS, GRAD, OUT };
enum { STRIP_VECTORS = 8, STRIP = STRIP_VECTORS * LANES, ROWS_AHEAD = 12 };

static int64_t start_of(const fc_frame *frame, int64_t bag) {
    const fc_embedding_bag_params *p = frame->params;
    if (!operand(frame, OFFSETS)) return bag * (p->indices / p->bags);
    return bag < p->offsets ? index_at(p->offsets_dtype, operand(frame, OFFSETS), bag) : p->indices;
}

// NULL for padding.
FC_INLINE const void *row_at(fc_dtype dtype, const fc_frame *frame, int64_t at) {
    const fc_embedding_bag_params *p = frame->params;
    const int64_t index = index_at(p->index_dtype, operand(frame, INDICES), at);
    return index == p->padding ? NULL : element_at(dtype, operand(frame, TABLE), (p->gathered ? at : index) * p->width);
}

FC_INLINE vreal weight_at(fc_dtype dtype, const fc_frame *frame, int64_t at) {
    return splat(operand(frame, WEIGHTS) ? load_one(dtype, operand(frame, WEIGHTS), at) : 1);
}

#define EACH_VECTOR                                                                                                    \
    UNROLL                                                                                                             \
    for (int v = 0; v < STRIP_VECTORS; v++)                                                                            \
        for (int64_t some = min_i64(LANES, columns - v * LANES), lane = column + v * LANES; some > 0; some = 0)

// Gives the number of rows that count.
FC_INLINE int64_t reduce_strip(fc_dtype dtype, bool is_max, const fc_frame *frame, int64_t begin, int64_t end,
                               int64_t column, int64_t columns, vreal *results) {
    const fc_embedding_bag_params *p = frame->params;
    int64_t count = 0;
    UNROLL
    for (int v = 0; v < STRIP_VECTORS; v++) results[v] = splat(0);
    for (int64_t at = begin; at < end; at++) {
        if (at + ROWS_AHEAD < p->indices)
            fetch_run(row_at(dtype, frame, at + ROWS_AHEAD), column * dtype_size(dtype), columns * dtype_size(dtype));
        const void *row = row_at(dtype, frame, at);
        if (!row) continue;
        const vreal weight = weight_at(dtype, frame, at);
        EACH_VECTOR {
            const vreal x = load_some(dtype, row, lane, some);
            results[v] = !is_max ? mul_add(x, weight, results[v]) : count ? greater_of(x, results[v]) : x;
        }
        count++;
    }
    return count;
}

// A maximum's gradient goes to the first row that has it.
static void spread_strip(const fc_frame *frame, int64_t bag, int64_t column, int64_t columns, const vreal *maxima,
                         int64_t count) {
    const fc_embedding_bag_params *p = frame->params;
    vreal grads[STRIP_VECTORS];
    EACH_VECTOR {
        grads[v] = load_some(p->dtype, operand(frame, GRAD), bag * p->width + lane, some);
        if (p->reduction == FC_MEAN) grads[v] /= (real)max_i64(count, 1);
    }
    for (int64_t at = start_of(frame, bag), end = start_of(frame, bag + 1); at < end; at++) {
        const void *row = row_at(p->dtype, frame, at);
        const vreal weight = weight_at(p->dtype, frame, at);
        for (int64_t v = 0, some; (some = min_i64(LANES, columns - v * LANES)) > 0; v++) {
            vreal grad = row ? grads[v] * weight : splat(0);
            if (row && p->reduction == FC_MAX) {
                const vreal x = load_some(p->dtype, row, column + v * LANES, some);
                const vint takes = (x == maxima[v]) | (maxima[v] != maxima[v]);
                grad = keep_where(takes, grad), grads[v] = keep_where(~takes, grads[v]);
            }
            store_some(REAL_DTYPE, operand(frame, OUT), at * p->width + column + v * LANES, some, grad);
        }
    }
}

FC_INLINE void reduce_bag(fc_dtype dtype, const fc_frame *frame, int64_t bag) {
    const fc_embedding_bag_params *p = frame->params;
    const int64_t begin = start_of(frame, bag), end = start_of(frame, bag + 1);
    for (int64_t column = 0; column < p->width; column += STRIP) {
        const int64_t columns = min_i64(STRIP, p->width - column);
        vreal results[STRIP_VECTORS];
        const bool is_max = p->reduction == FC_MAX;
        const int64_t count =
            operand(frame, GRAD) && !is_max ? reduce_strip(dtype, false, frame, begin, end, 0, 0, results)
            : columns == STRIP && !is_max   ? reduce_strip(dtype, false, frame, begin, end, column, STRIP, results)
                                            : reduce_strip(dtype, is_max, frame, begin, end, column, columns, results);
        if (operand(frame, GRAD)) {
            spread_strip(frame, bag, column, columns, results, count);
            continue;
        }
        const real divisor = p->reduction == FC_MEAN ? (real)max_i64(count, 1) : 1;
        for (int64_t v = 0; v * LANES < columns; v++)
            store_some(dtype, operand(frame, OUT), bag * p->width + column + v * LANES,
                       min_i64(LANES, columns - v * LANES), results[v] / divisor);
    }
}

static void reduce_bags(const void *frame, int64_t begin, int64_t end, void *scratch) {
    const fc_embedding_bag_params *p = ((const fc_frame *)frame)->params;
    for (int64_t bag = begin; bag < end; bag++) {
        if (p->dtype == REAL_DTYPE)
            reduce_bag(REAL_DTYPE, frame, bag);
        else
            reduce_bag(p->dtype, frame, bag);
    }
}

fc_status FC_NAME(embedding_bag)(const fc_frame *frame) {
    const fc_embedding_bag_params *p = frame->params;
    if (operand(frame, GRAD)) { // The indices after the last bag get none.
        const int64_t covered = p->bags ? start_of(frame, p->bags) : 0;
        memset((real *)operand(frame, OUT) + covered * p->width, 0,
               (size_t)((p->indices - covered) * p->width) * REAL_BYTES);
    }
    const double rows = 1 + (double)p->indices / (double)max_i64(p->bags, 1);
    return fc_parallel(reduce_bags, frame, p->bags, rows * (20 + traffic_cycles(3 * p->width * REAL_BYTES)), 0);
}
