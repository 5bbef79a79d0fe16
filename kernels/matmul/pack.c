// Turns an [n, k] weight into panels in the same storage type, as steps.h describes them, or back. The last panel is
// padded with zeros.
#include <stdatomic.h>

#include "kernels/matmul/pairs.h"
#include "kernels/move/strided_copy.h"

enum { FROM_SLOT, TO_SLOT, ORDINARY_SLOT };

typedef struct {
    const fc_frame *frame;
    atomic_bool *unusual;
} plan;

static void unpack_piece(fc_dtype dtype, char *to, int64_t row_bytes, const char *from, int64_t depth, int64_t rows) {
    const int64_t size = dtype_size(dtype);
    _Alignas(CACHE_LINE) char plain[2 * DEPTH_BLOCK * PANEL];
    if (is_paired(dtype)) unpair_steps(dtype, plain, from, depth);
    transpose(size, to, row_bytes, is_paired(dtype) ? plain : from, PANEL * size, depth, rows);
}

static void pack_panels(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    const fc_pack_params *p = job->frame->params;
    const int64_t size = dtype_size(p->dtype), row_bytes = p->k * size, bytes = PANEL * size;
    const matrix weight = {operand(job->frame, FROM_SLOT), p->dtype, false, p->column, p->row};
    for (int64_t index = begin; index < end; index++) {
        const char *from = (char *)operand(job->frame, FROM_SLOT) + index * PANEL * row_bytes;
        char *to = (char *)operand(job->frame, TO_SLOT) + index * PANEL * row_bytes;
        const int64_t rows = min_i64(PANEL, p->n - index * PANEL);
        if (!p->unpack && rows < PANEL) memset(to, 0, (size_t)(PANEL * row_bytes));
        for (int64_t step = 0; step < p->k; step += DEPTH_BLOCK) {
            const int64_t depth = min_i64(DEPTH_BLOCK, p->k - step);
            if (p->unpack) {
                unpack_piece(p->dtype, to + step * size, row_bytes, from + step * bytes, depth, rows);
            } else if (is_paired(p->dtype)) {
                pair_steps(to + step * bytes, corner(weight, step, index * PANEL), depth, rows);
                if (!are_ordinary(p->dtype, to + step * bytes, depth * PANEL)) *job->unusual = true;
            } else {
                gather_block(to + step * bytes, PANEL, corner(weight, step, index * PANEL), depth, rows);
            }
        }
    }
}

fc_status FC_NAME(pack)(const fc_frame *frame) {
    const fc_pack_params *p = frame->params;
    atomic_bool unusual = false;
    fc_status status = fc_parallel(pack_panels, &(plan){frame, &unusual}, p->k ? ceil_div(p->n, PANEL) : 0,
                                   traffic_cycles(4 * PANEL * p->k * dtype_size(p->dtype)), 0);
    if (frame->count > ORDINARY_SLOT) *(uint8_t *)operand(frame, ORDINARY_SLOT) = !unusual;
    return status;
}
