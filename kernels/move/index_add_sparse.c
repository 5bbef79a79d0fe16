// index_add and scatter_add into a destination that holds the base already, and may be a view. Only the elements that
// an index names are read or written. Each is summed in the working type, at the place of the first index to name it.
#include "kernels/move/index_add.h"
#include "kernels/move/sliced.h"
#include "native/indices.h"

enum { MOST_SUMS = 1 << 16 };

typedef struct {
    const fc_frame *frame;
    int64_t step, line, width, strips; // an item is a strip of `width` columns, out of a dense line of them
} plan;

FC_INLINE void add_strip(fc_dtype dtype, const plan *job, int64_t item, int64_t *first, real *sums) {
    const fc_index_add_params *p = job->frame->params;
    const int64_t lines = item / job->strips, column = lines * job->line % p->inner + item % job->strips * job->width;
    const int64_t outer = lines * job->line / p->inner, width = min_i64(job->width, job->line - column % job->line);
    const int64_t start = outer * p->indices * p->inner + column, index_step = p->per_element ? p->inner : 1;
    const void *indices = element_at(p->index_dtype, operand(job->frame, INDICES), p->per_element ? start : 0);
    char *out = viewed_at(&job->frame->buffers[OUT], (outer * p->length * p->inner + column) * dtype_size(dtype));
    for (int64_t at = p->indices - 1; at >= 0; at--) first[index_at(p->index_dtype, indices, at * index_step)] = at;
    for (int writes = 0; writes < 2; writes++) {
        for (int64_t at = 0; at < p->indices; at++) {
            const int64_t row = index_at(p->index_dtype, indices, at * index_step);
            real *sum = sums + first[row] * job->width;
            char *target = out + row * job->step;
            for (int64_t lane = 0, some; lane < width && (!writes || first[row] == at); lane += some) {
                some = min_i64(LANES, width - lane);
                const vreal so_far = !writes && first[row] == at ? load_some(dtype, target, lane, some)
                                                                 : load_some(REAL_DTYPE, sum, lane, some);
                if (writes)
                    store_some(dtype, target, lane, some, so_far);
                else
                    store_some(REAL_DTYPE, sum, lane, some,
                               so_far +
                                   load_some(dtype, operand(job->frame, SOURCE), start + at * p->inner + lane, some));
            }
        }
    }
}

static void add_strips(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    const fc_index_add_params *p = job->frame->params;
    for (int64_t item = begin; item < end; item++)
        WITH_DTYPE(p->dtype, add_strip, job, item, scratch, (real *)((int64_t *)scratch + p->length));
}

fc_status add_sparsely(const fc_frame *frame) {
    const fc_index_add_params *p = frame->params;
    const int64_t size = dtype_size(p->dtype);
    if (p->indices == 0) return FC_OK;
    sliced out;
    slice_up(&out, &frame->buffers[OUT], p->length, p->inner * size);
    const int64_t dense = !out.buffer->view ? p->inner : out.line.stride[0] == size ? out.line.size : 1;
    plan job = {frame, out.step, p->per_element ? 1 : dense};
    job.width = min_i64(job.line, round_up(ceil_div(MOST_SUMS, p->indices), LANES));
    job.strips = ceil_div(job.line, job.width);
    return fc_parallel(add_strips, &job, p->outer * p->inner / job.line * job.strips,
                       (double)p->indices * (20 + (double)job.width / 2),
                       8 * p->length + p->indices * job.width * REAL_BYTES);
}
