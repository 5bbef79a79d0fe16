// Turns an [n, k] weight into panels in the same storage type, as steps.h describes them, or back. The last panel is
// padded with zeros.
#include <stdatomic.h>

#include "kernels/matmul/pairs.h"
#include "kernels/move/strided_copy.h"

enum { FROM_SLOT, TO_SLOT, NO_SPECIALS_SLOT };

// Of a b that is dense along its rows, neighbouring panels are packed together, so that each page is read in long runs.
enum { ROW_MAJOR_BYTES = 1024, ROW_MAJOR_STEPS = 32 };

typedef struct {
    char *panels;
    matrix b;
    int64_t depth, columns, width;
    atomic_bool *unusual;
} plan;

void pack_piece(void *to, matrix b, int64_t depth, int64_t columns) {
    if (is_paired(b.dtype)) {
        pair_steps(to, b, depth, columns);
    } else if (b.column == 1 && columns == PANEL && b.dtype == REAL_DTYPE) {
        for (int64_t at = 0; at < depth; at++)
            memcpy((real *)to + at * PANEL, corner(b, at, 0).data, PANEL * REAL_BYTES);
    } else {
        if (columns < PANEL) memset(to, 0, (size_t)(depth * PANEL * dtype_size(b.dtype)));
        gather_block(to, PANEL, b, depth, columns);
    }
}

static void pack_columns(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    const fc_dtype dtype = job->b.dtype;
    const int64_t size = dtype_size(dtype), steps = job->width > PANEL ? ROW_MAJOR_STEPS : DEPTH_BLOCK;
    for (int64_t first = begin * job->width; first < end * job->width; first += job->width) {
        const int64_t last = min_i64(first + job->width, job->columns);
        for (int64_t step = 0; step < job->depth; step += steps) {
            for (int64_t column = first; column < last; column += PANEL) {
                const int64_t depth = min_i64(steps, job->depth - step), live = min_i64(PANEL, last - column);
                const matrix from = corner(job->b, step, column);
                char *to = job->panels + (column * job->depth + step * PANEL) * size;
                pack_piece(to, from, depth, live);
                if (is_paired(dtype) && !has_no_specials(dtype, to, depth * PANEL) && !*job->unusual)
                    *job->unusual = true;
            }
        }
    }
}

fc_status pack_matrix(void *panels, matrix b, int64_t depth, int64_t columns, bool *no_specials) {
    const int64_t size = dtype_size(b.dtype);
    const int64_t width =
        b.column == 1 ? shared_part(max_i64(columns, 1), ROW_MAJOR_BYTES / size, PANEL, fc_get_num_threads()) : PANEL;
    atomic_bool unusual = false;
    const fc_status status =
        fc_parallel(pack_columns, &(plan){panels, b, depth, columns, width, &unusual},
                    depth ? ceil_div(columns, width) : 0, traffic_cycles(4 * width * depth * size), 0);
    *no_specials = !unusual;
    return status;
}

static void unpack_panels(const void *frame, int64_t begin, int64_t end, void *scratch) {
    const fc_pack_params *p = ((const fc_frame *)frame)->params;
    const int64_t size = dtype_size(p->dtype);
    _Alignas(CACHE_LINE) char plain[2 * DEPTH_BLOCK * PANEL];
    for (int64_t row = begin * PANEL; row < end * PANEL; row += PANEL) {
        for (int64_t step = 0; step < p->k; step += DEPTH_BLOCK) {
            const int64_t depth = min_i64(DEPTH_BLOCK, p->k - step);
            const void *from = element_at(p->dtype, operand(frame, FROM_SLOT), row * p->k + step * PANEL);
            if (is_paired(p->dtype)) unpair_steps(p->dtype, plain, from, depth);
            transpose(size, element_at(p->dtype, operand(frame, TO_SLOT), row * p->k + step), p->k * size,
                      is_paired(p->dtype) ? plain : from, PANEL * size, depth, min_i64(PANEL, p->n - row));
        }
    }
}

fc_status FC_NAME(pack)(const fc_frame *frame) {
    const fc_pack_params *p = frame->params;
    const matrix weight = {operand(frame, FROM_SLOT), p->dtype, false, p->column, p->row};
    bool no_specials = false;
    const fc_status status = p->unpack ? fc_parallel(unpack_panels, frame, p->k ? ceil_div(p->n, PANEL) : 0,
                                                     traffic_cycles(4 * PANEL * p->k * dtype_size(p->dtype)), 0)
                                       : pack_matrix(operand(frame, TO_SLOT), weight, p->k, p->n, &no_specials);
    if (frame->count > NO_SPECIALS_SLOT) *(uint8_t *)operand(frame, NO_SPECIALS_SLOT) = no_specials;
    return status;
}
