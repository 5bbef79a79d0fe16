// Turns an [n, k] weight into panels of [k][PANEL] in the same storage type, or back. The last panel is
// padded with zeros.
#include "kernels/matmul/panels.h"
#include "kernels/move/strided_copy.h"
#include "native/indices.h"

static void pack_panels(const void *job, int64_t begin, int64_t end, void *scratch) {
    const fc_frame *frame = job;
    const fc_pack_params *p = frame->params;
    const int64_t size = dtype_size(p->dtype), row_bytes = p->k * size, step_bytes = PANEL * size;
    const matrix weight = {operand(frame, 0), p->dtype, false, p->column, p->row};
    for (int64_t index = begin; index < end; index++) {
        const char *from = (char *)operand(frame, 0) + index * PANEL * row_bytes;
        char *to = (char *)operand(frame, 1) + index * PANEL * row_bytes;
        int64_t rows = min_i64(PANEL, p->n - index * PANEL);
        if (!p->unpack && rows < PANEL) memset(to, 0, (size_t)(PANEL * row_bytes));
        for (int64_t step = 0; step < p->k; step += DEPTH_BLOCK) {
            int64_t depth = min_i64(DEPTH_BLOCK, p->k - step);
            if (p->unpack)
                transpose(size, to + step * size, row_bytes, from + step * step_bytes, step_bytes, depth, rows);
            else
                gather_block(to + step * step_bytes, PANEL, corner(weight, step, index * PANEL), depth, rows);
        }
    }
}

fc_status FC_NAME(pack)(const fc_frame *frame) {
    const fc_pack_params *p = frame->params;
    return fc_parallel(pack_panels, frame, ceil_div(p->n, PANEL),
                       traffic_cycles(4 * PANEL * p->k * dtype_size(p->dtype)), 0);
}

static void read_rows(const void *job, int64_t begin, int64_t end, void *scratch) {
    const fc_frame *frame = job;
    const fc_packed_rows_params *p = frame->params;
    for (int64_t at = begin; at < end; at++) {
        int64_t row = index_at(p->index_dtype, operand(frame, 1), at);
        const void *first = element_at(p->dtype, operand(frame, 0), row / PANEL * PANEL * p->k + row % PANEL);
        stage_rows((real *)operand(frame, 2) + at * p->k, p->k, (matrix){first, p->dtype, .column = PANEL}, 1, p->k);
    }
}

fc_status FC_NAME(packed_rows)(const fc_frame *frame) {
    const fc_packed_rows_params *p = frame->params;
    return fc_parallel(read_rows, frame, p->indices, 4.0 * (double)p->k, 0);
}
