// index_add, scatter_add and scatter_reduce. A task owns a block of the destination and takes the indices in order, so
// sums need no atomics and do not depend on threads. A narrow type's block is held in f32 until the end.
#include "kernels/move/index_add.h"

#include "kernels/convert.h"
#include "kernels/move/strided_copy.h"
#include "native/indices.h"
#include "native/views.h"

enum { BLOCK_BYTES = 1 << 17, MOST_STAGED_BYTES = 1 << 22, SMALL_PLANE = 2048 };

typedef struct {
    const fc_frame *frame;
    int64_t block_rows, block_columns, row_blocks, column_blocks;
    int64_t planes; // a block that is all of a small plane takes this many of them
    bool staged;
    int64_t staged_bytes;
} plan;

typedef struct {
    int64_t outer, planes, row, rows, column, columns;
    real *sums;
    int64_t sums_row;
} block;

FC_INLINE void add_source(fc_dtype dtype, fc_dtype index_dtype, const fc_frame *frame, block b) {
    const fc_index_add_params *p = frame->params;
    const int64_t count = p->indices, inner = p->inner, first = b.outer * count * inner + b.column;
    const void *source = element_at(dtype, operand(frame, SOURCE), first);
    const void *indices = element_at(index_dtype, operand(frame, INDICES), p->per_element ? first : 0);
    if (inner == 1) {
        UNROLL_BY_4
        for (int64_t at = 0; at < count; at++) {
            int64_t row = index_at(index_dtype, indices, at) - b.row;
            if ((uint64_t)row < (uint64_t)b.rows) b.sums[row] += load_one(dtype, source, at);
        }
    } else if (p->per_element) {
        for (int64_t start = 0; start < count * inner; start += inner)
            for (int64_t at = 0; at < b.columns; at++)
                b.sums[index_at(index_dtype, indices, start + at) * b.sums_row + at] +=
                    load_one(dtype, source, start + at);
    } else {
        for (int64_t from = 0; from < count; from++) {
            int64_t row = index_at(index_dtype, indices, from) - b.row;
            for (int64_t at = 0; (uint64_t)row < (uint64_t)b.rows && at < b.columns; at += LANES) {
                int64_t some = min_i64(LANES, b.columns - at), to = row * b.sums_row + at;
                store_some(REAL_DTYPE, b.sums, to, some,
                           load_some(REAL_DTYPE, b.sums, to, some) + load_some(dtype, source, from * inner + at, some));
            }
        }
    }
}

FC_INLINE bool only_adds(const fc_index_add_params *p) { return p->reduction == FC_SUM && !p->skips_base; }

FC_INLINE vreal combined(const fc_index_add_params *p, vreal so_far, vreal x, int64_t count) {
    if (p->skips_base && count == 0) return x;
    if (p->reduction != FC_MAX && p->reduction != FC_MIN) return so_far + x;
    return choose(x != x, x, p->reduction == FC_MAX ? greater_of(x, so_far) : lesser_of(x, so_far));
}

// `counts` has room for a count of each index's target: an element, or else a row.
FC_INLINE void reduce_source_as(fc_dtype dtype, fc_dtype index_dtype, const fc_frame *frame, block b, int64_t *counts) {
    const fc_index_add_params copy = *(const fc_index_add_params *)frame->params, *p = &copy;
    const void *indices = operand(frame, INDICES), *source = operand(frame, SOURCE);
    const int64_t run = p->per_element ? 1 : b.columns, runs = b.columns / run;
    for (; b.planes > 0; b.planes--, b.outer++, b.sums += b.rows * b.sums_row) {
        memset(counts, 0, (size_t)(b.rows * runs) * sizeof *counts);
        for (int64_t from = 0; from < p->indices; from++) {
            for (int64_t column = 0; column < runs; column++) {
                const int64_t first = (b.outer * p->indices + from) * p->inner + b.column + column;
                const int64_t row = index_at(index_dtype, indices, p->per_element ? first : from) - b.row;
                if ((uint64_t)row >= (uint64_t)b.rows) continue;
                real *sums = b.sums + row * b.sums_row + column;
                const int64_t count = counts[row * runs + column]++;
                if (run == 1) *sums = combined(p, splat(*sums), splat(load_one(dtype, source, first)), count)[0];
                for (int64_t at = 0, some; run > 1 && (some = min_i64(LANES, run - at)) > 0; at += LANES)
                    store_some(REAL_DTYPE, sums, at, some,
                               combined(p, load_some(REAL_DTYPE, sums, at, some),
                                        load_some(dtype, source, first + at, some), count));
            }
        }
        for (int64_t row = 0; p->reduction == FC_MEAN && row < b.rows; row++) {
            for (int64_t column = 0; column < runs; column++) {
                const real divisor = (real)max_i64(counts[row * runs + column] + !p->skips_base, 1);
                for (int64_t at = 0; at < run; at++) b.sums[row * b.sums_row + column + at] /= divisor;
            }
        }
    }
}

static void reduce_source(const fc_frame *frame, block b, int64_t *counts) {
    const fc_index_add_params *p = frame->params;
    if (p->dtype == REAL_DTYPE && p->index_dtype == FC_I64 && p->inner == 1)
        reduce_source_as(REAL_DTYPE, FC_I64, frame, (block){b.outer, b.planes, b.row, b.rows, 0, 1, b.sums, 1}, counts);
    else if (p->dtype == REAL_DTYPE && p->index_dtype == FC_I64)
        reduce_source_as(REAL_DTYPE, FC_I64, frame, b, counts);
    else
        reduce_source_as(p->dtype, p->index_dtype, frame, b, counts);
}

FC_INLINE void add_planes(fc_dtype dtype, fc_dtype index_dtype, const fc_frame *frame, block b) {
    for (; b.planes > 0; b.planes--, b.outer++, b.sums += b.rows * b.sums_row) add_source(dtype, index_dtype, frame, b);
}

FC_INLINE void add_source_by(fc_dtype index_dtype, const fc_frame *frame, block b) {
    WITH_DTYPE(((const fc_index_add_params *)frame->params)->dtype, add_planes, index_dtype, frame, b);
}

static void add_blocks(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    const fc_index_add_params *p = job->frame->params;
    const bool in_place = !job->staged;
    for (int64_t item = begin; item < end; item++) {
        block b = {.outer = item / job->column_blocks / job->row_blocks * job->planes,
                   .row = item / job->column_blocks % job->row_blocks * job->block_rows,
                   .column = item % job->column_blocks * job->block_columns};
        b.planes = min_i64(job->planes, p->outer - b.outer);
        b.rows = min_i64(job->block_rows, p->length - b.row);
        b.columns = min_i64(job->block_columns, p->inner - b.column);
        int64_t corner = (b.outer * p->length + b.row) * p->inner + b.column;
        void *base = element_at(p->dtype, operand(job->frame, BASE), corner),
             *out = element_at(p->dtype, operand(job->frame, OUT), corner);
        b.sums = in_place ? out : scratch;
        b.sums_row = in_place ? p->inner : b.columns;

        int64_t runs = b.columns == p->inner ? 1 : b.rows, run = b.planes * b.rows * b.columns / runs;
        for (int64_t at = 0; b.sums != base && at < runs; at++)
            widen(p->dtype, b.sums + at * b.sums_row, element_at(p->dtype, base, at * p->inner), run);
        if (only_adds(p))
            WITH_INDEX_DTYPE(p->index_dtype, add_source_by, job->frame, b);
        else
            reduce_source(job->frame, b, (int64_t *)((char *)scratch + job->staged_bytes));
        for (int64_t at = 0; !in_place && at < runs; at++)
            narrow(p->dtype, element_at(p->dtype, out, at * p->inner), b.sums + at * b.sums_row, run);
    }
}

static fc_status add_densely(const fc_frame *frame) {
    const fc_index_add_params *p = frame->params;
    int64_t wanted = max_i64(p->length * p->inner * REAL_BYTES / BLOCK_BYTES, ceil_div(fc_get_num_threads(), p->outer));
    plan job = {frame, p->length, p->inner, .staged = p->dtype != REAL_DTYPE};
    if (p->per_element && p->inner > 1) {
        job.block_columns = min_i64(round_up(ceil_div(p->inner, wanted), 64), p->inner);
        // Where they lie, the rows of a narrow block may all fall in a few sets of the cache.
        job.staged |= job.block_columns < p->inner && 4 * p->indices >= p->length &&
                      p->length * job.block_columns * REAL_BYTES <= MOST_STAGED_BYTES &&
                      operand(frame, BASE) != operand(frame, OUT);
    } else {
        // Every block of rows reads all the indices, which must stay a small part of the work.
        int64_t affordable = (p->length + p->indices) * p->inner / 32 / max_i64(p->indices, 1);
        job.block_rows = ceil_div(p->length, clamp_i64(affordable, 1, wanted));
    }
    job.row_blocks = ceil_div(p->length, job.block_rows);
    job.column_blocks = ceil_div(p->inner, job.block_columns);
    job.planes =
        job.row_blocks * job.column_blocks > 1 ? 1 : ceil_div(SMALL_PLANE, (p->length + p->indices) * p->inner);
    int64_t held = job.planes * job.block_rows * job.block_columns,
            added = job.planes * p->indices * job.block_columns / job.row_blocks;
    double cycles =
        40 + traffic_cycles(2 * held * REAL_BYTES) + (double)added * (p->per_element || p->inner == 1 ? 2 : 0.3);
    job.staged_bytes = job.staged ? round_up(held * REAL_BYTES, CACHE_LINE) : 0;
    const int64_t counts = only_adds(p) ? 0 : job.block_rows * (p->per_element ? job.block_columns : 1);
    return fc_parallel(add_blocks, &job, ceil_div(p->outer, job.planes) * job.row_blocks * job.column_blocks, cycles,
                       job.staged_bytes + 8 * counts);
}

fc_status FC_NAME(scatter_reduce)(const fc_frame *frame) { return add_densely(frame); }

static fc_status copy_base(const fc_frame *frame, const fc_view *like) {
    int64_t from[FC_MAX_RANK], to[FC_MAX_RANK];
    strides_along(&frame->buffers[BASE], like->shape, like->rank, 0, like->item_bytes, from);
    strides_along(&frame->buffers[OUT], like->shape, like->rank, 0, like->item_bytes, to);
    walk space = {0};
    for (int64_t axis = 0; axis < like->rank; axis++)
        walk_append(&space, (walk_axis){like->shape[axis], {to[axis], from[axis]}});
    return copy_strided(operand(frame, OUT), operand(frame, BASE), &space, like->item_bytes);
}

fc_status FC_NAME(index_add)(const fc_frame *frame) {
    const fc_index_add_params *p = frame->params;
    const fc_buffer *base = &frame->buffers[BASE], *out = &frame->buffers[OUT];
    const bool in_place = base->data == out->data;
    if (!in_place && (base->view || out->view)) {
        const fc_status status = copy_base(frame, base->view ? base->view : out->view);
        if (status) return status;
        if (!out->view)
            return add_densely(&(fc_frame){(fc_buffer[]){*out, frame->buffers[INDICES], frame->buffers[SOURCE], *out},
                                           4, p, frame->error});
    }
    // A narrow type's blocks are written whole, which would undo another thread's writes to other rows.
    return out->view || (in_place && p->dtype != REAL_DTYPE) ? add_sparsely(frame) : add_densely(frame);
}
