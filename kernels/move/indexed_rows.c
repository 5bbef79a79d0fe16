// Reads or writes whole rows by index: out[o, j, :] = source[o, indices[j], :], and dest[indices[j], :] = source[j, :].
#include <stdlib.h>

#include "kernels/move/sliced.h"
#include "native/indices.h"

// Rows lie anywhere, so the hardware cannot guess the next one.
enum { ROWS_AHEAD = 4, FETCHED_BYTES = 512 };
enum { ROW_OWNERS = 16 };

typedef struct {
    const fc_frame *frame;
    sliced rows;
} plan;

FC_INLINE void select_items(int64_t size, fc_dtype index_dtype, char *to, const char *from, int64_t step,
                            const void *indices, int64_t first, int64_t last) {
    for (int64_t at = first; at < last; at++, to += size) {
        const char *row = from + index_at(index_dtype, indices, at) * step;
        if (__builtin_constant_p(size)) {
            copy_item(to, row, size);
            continue;
        }
        const char *later = from + index_at(index_dtype, indices, min_i64(at + ROWS_AHEAD, last - 1)) * step;
        for (int64_t line = 0; line < min_i64(size, FETCHED_BYTES); line += CACHE_LINE)
            __builtin_prefetch(later + line);
        copy_run(to, row, size);
    }
}

FC_INLINE void select_rows_as(fc_dtype index_dtype, const plan *job, int64_t begin, int64_t end) {
    const fc_frame *frame = job->frame;
    const fc_index_select_params *p = frame->params;
    const int64_t row_bytes = p->inner * p->item_bytes;
    for (int64_t outer = begin / p->indices, first = begin % p->indices; begin < end; outer++, first = 0) {
        int64_t last = min_i64(p->indices, first + end - begin);
        char *from = first_slice(&job->rows, outer);
        char *to = (char *)operand(frame, 2) + begin * row_bytes;
        if (has_dense_slices(&job->rows))
            WITH_ITEM_SIZE(row_bytes, select_items, index_dtype, to, from, job->rows.step, operand(frame, 1), first,
                           last);
        else
            for (int64_t at = first; at < last; at++, to += row_bytes)
                move_slice(&job->rows, from + index_at(index_dtype, operand(frame, 1), at) * job->rows.step, to, false);
        begin += last - first;
    }
}

static void select_rows(const void *job, int64_t begin, int64_t end, void *scratch) {
    const fc_index_select_params *p = ((const plan *)job)->frame->params;
    WITH_INDEX_DTYPE(p->index_dtype, select_rows_as, job, begin, end);
}

// Each element of a transposed row lies in another cache line, so taking most rows costs more than a copy does.
static fc_status select_from_copy(const fc_frame *frame) {
    const fc_buffer *source = &frame->buffers[0];
    const fc_view *view = source->view;
    fc_buffer buffers[] = {{malloc((size_t)source->bytes), source->bytes}, frame->buffers[1], frame->buffers[2]};
    if (!buffers[0].data) return FC_NO_MEMORY;
    walk space = {0};
    for (int64_t axis = 0, dense = source->bytes; axis < view->rank; axis++)
        walk_append(&space, (walk_axis){view->shape[axis], {dense /= view->shape[axis], view->strides[axis]}});
    fc_status status = copy_strided(buffers[0].data, source->data, &space, view->item_bytes);
    if (!status) status = FC_NAME(index_select)(&(fc_frame){buffers, 3, frame->params, frame->error});
    free(buffers[0].data);
    return status;
}

fc_status FC_NAME(index_select)(const fc_frame *frame) {
    const fc_index_select_params *p = frame->params;
    plan job;
    job.frame = frame;
    slice_up(&job.rows, &frame->buffers[0], p->length, p->inner * p->item_bytes);
    if (job.rows.line.size > 1 && job.rows.step == job.rows.item_bytes && 2 * p->indices >= p->length)
        return select_from_copy(frame);
    return fc_parallel(select_rows, &job, p->outer * p->indices, 2 + traffic_cycles(2 * p->inner * p->item_bytes), 0);
}

// Each task owns the destination rows of one residue and takes the indices in order, so the last write wins.
static void write_owned_rows(const void *job, int64_t begin, int64_t end, void *scratch) {
    const fc_frame *frame = ((const plan *)job)->frame;
    const sliced *rows = &((const plan *)job)->rows;
    const bool dense = has_dense_slices(rows);
    const fc_write_rows_params *p = frame->params;
    for (int64_t at = 0; at < p->indices; at++) {
        int64_t row = index_at(p->index_dtype, operand(frame, 1), at);
        if (row % ROW_OWNERS < begin || row % ROW_OWNERS >= end) continue;
        char *to = (char *)operand(frame, 2) + row * rows->step, *from = (char *)operand(frame, 0) + at * p->row_bytes;
        if (dense)
            copy_run(to, from, p->row_bytes);
        else
            move_slice(rows, to, from, true);
    }
}

fc_status FC_NAME(write_rows)(const fc_frame *frame) {
    const fc_write_rows_params *p = frame->params;
    // Short rows cost less to copy than to sort among the owners.
    double cycles = p->row_bytes < 1024 ? 0 : traffic_cycles(2 * p->indices * p->row_bytes) / ROW_OWNERS;
    plan job;
    job.frame = frame;
    slice_up(&job.rows, &frame->buffers[2], p->length, p->row_bytes);
    return fc_parallel(write_owned_rows, &job, ROW_OWNERS, cycles, 0);
}

static void read_panel_rows(const void *job, int64_t begin, int64_t end, void *scratch) {
    const fc_frame *frame = job;
    const fc_panel_rows_params *p = frame->params;
    const int64_t size = p->item_bytes, step = p->width * size;
    for (int64_t at = begin; at < end; at++) {
        const int64_t row = index_at(p->index_dtype, operand(frame, 1), at);
        const char *from = (char *)operand(frame, 0) + row / p->width * p->k * step + row % p->width * size;
        char *to = (char *)operand(frame, 2) + at * p->k * size;
        for (int64_t item = 0; item < p->k; item++) copy_item(to + item * size, from + item * step, size);
    }
}

fc_status FC_NAME(panel_rows)(const fc_frame *frame) {
    const fc_panel_rows_params *p = frame->params;
    return fc_parallel(read_panel_rows, frame, p->indices, 3.0 * (double)p->k, 0);
}
