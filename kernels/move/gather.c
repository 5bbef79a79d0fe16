// out[o, j, i] = source[o, indices[o, j, i], i]. There is an index for every element, so a pass of its own to
// check them would cost as much as the gather. They are checked as they are used.
#include <stdatomic.h>

#include "kernels/move/sliced.h"
#include "native/indices.h"

enum { GRAIN = 2048 };

typedef struct {
    const fc_frame *frame;
    int64_t total;
    atomic_bool *failed;
    sliced source;
} plan;

// Element `at` comes from `index * stride + at * step` bytes past `from`.
FC_INLINE bool gather_line(int64_t size, fc_dtype index_dtype, char *to, const char *from, const void *indices,
                           int64_t count, int64_t limit, int64_t stride, int64_t step) {
    // Along a row the indices jump about, so the next row is fetched in order meanwhile.
    int64_t at = 0;
    for (; at + 8 <= count; at += 8) {
        if (step == 0 && at < limit) fetch_lines(from, (limit + at) * size, 1);
        UNROLL
        for (int64_t part = at; part < at + 8; part++) {
            int64_t index = index_at(index_dtype, indices, part);
            if (FC_UNLIKELY((uint64_t)index >= (uint64_t)limit)) return false;
            copy_item(to + part * size, from + (index * stride + part * step), size);
        }
    }
    for (; at < count; at++) {
        int64_t index = index_at(index_dtype, indices, at);
        if ((uint64_t)index >= (uint64_t)limit) return false;
        copy_item(to + at * size, from + (index * stride + at * step), size);
    }
    return true;
}

FC_INLINE bool gather_range(int64_t size, fc_dtype index_dtype, const plan *job, int64_t at, int64_t end) {
    const fc_frame *frame = job->frame;
    const fc_gather_params *p = frame->params;
    const int64_t line = p->inner > 1 ? p->inner : p->indices, lines = p->inner > 1 ? p->indices : 1;
    bool valid = true;
    for (int64_t column = at % line, row = at / line % lines, outer = at / line / lines, count; valid && at < end;
         at += count, column = 0) {
        count = min_i64(line - column, end - at);
        const char *from = (char *)operand(frame, 0) + outer * p->length * p->inner * size;
        const void *indices = element_at(index_dtype, operand(frame, 1), at);
        char *to = (char *)operand(frame, 2) + at * size;
        valid = p->inner > 1 ? gather_line(size, index_dtype, to, from + column * size, indices, count, p->length,
                                           p->inner * size, size)
                             : gather_line(size, index_dtype, to, from, indices, count, p->length, size, 0);
        if (++row == lines) row = 0, outer++;
    }
    return valid;
}

FC_INLINE bool gather_from_view(int64_t size, fc_dtype index_dtype, const plan *job, int64_t at, int64_t end) {
    const fc_gather_params *p = job->frame->params;
    const sliced *s = &job->source;
    const int64_t line = p->inner > 1 ? s->line.size : p->indices;
    bool valid = true;
    for (int64_t count; valid && at < end; at += count) {
        count = min_i64(line - at % line, end - at);
        const char *from =
            viewed_at(s->buffer, (at / p->inner / p->indices * p->length * p->inner + at % p->inner) * size);
        valid = gather_line(size, index_dtype, (char *)operand(job->frame, 2) + at * size, from,
                            element_at(index_dtype, operand(job->frame, 1), at), count, p->length, s->step,
                            s->line.stride[0]);
    }
    return valid;
}

FC_INLINE bool gather_range_by(fc_dtype index_dtype, const plan *job, int64_t at, int64_t end) {
    const int64_t size = ((const fc_gather_params *)job->frame->params)->item_bytes;
    if (job->source.buffer->view) return WITH_ITEM_SIZE(size, gather_from_view, index_dtype, job, at, end);
    return WITH_ITEM_SIZE(size, gather_range, index_dtype, job, at, end);
}

static void gather_grains(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    const fc_gather_params *p = job->frame->params;
    if (!WITH_INDEX_DTYPE(p->index_dtype, gather_range_by, job, begin * GRAIN, min_i64(end * GRAIN, job->total)))
        *job->failed = true;
}

fc_status FC_NAME(gather)(const fc_frame *frame) {
    const fc_gather_params *p = frame->params;
    atomic_bool failed = false;
    plan job = {frame, p->outer * p->indices * p->inner, &failed};
    slice_up(&job.source, &frame->buffers[0], p->length, p->inner * p->item_bytes);
    fc_status status = fc_parallel(gather_grains, &job, ceil_div(job.total, GRAIN), 2 * GRAIN, 0);
    return failed ? fc_check_indices(frame, 1, p->index_dtype, p->length, NULL) : status;
}
