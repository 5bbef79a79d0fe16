// roll and concat, which are a few strided copies each, and the triangular mask.
#include "kernels/move/strided_copy.h"

static fc_status copy_rows(char *to, int64_t to_stride, const char *from, int64_t from_stride, int64_t rows,
                           int64_t bytes) {
    walk space = {0};
    walk_append(&space, (walk_axis){rows, {to_stride, from_stride}});
    walk_append(&space, (walk_axis){bytes, {1, 1}});
    return copy_strided(to, from, &space, 1);
}

fc_status FC_NAME(roll)(const fc_frame *frame) {
    const fc_roll_params *p = frame->params;
    int64_t slice = p->inner * p->item_bytes, row = p->length * slice;
    int64_t wrapped = (p->shift % p->length + p->length) % p->length * slice;
    const char *from = operand(frame, 0);
    char *to = operand(frame, 1);
    fc_status status = copy_rows(to + wrapped, row, from, row, p->outer, row - wrapped);
    return status ? status : copy_rows(to, row, from + row - wrapped, row, p->outer, wrapped);
}

fc_status FC_NAME(concat)(const fc_frame *frame) {
    const fc_concat_params *p = frame->params;
    const fc_buffer *out = &frame->buffers[frame->count - 1];
    char *to = out->data;
    fc_status status = FC_OK;
    for (const fc_buffer *input = frame->buffers; !status && input < out; input++) {
        int64_t row = input->bytes / p->outer;
        status = copy_rows(to, out->bytes / p->outer, input->data, row, p->outer, row);
        to += row;
    }
    return status;
}

static void mask_rows(const void *job, int64_t begin, int64_t end, void *scratch) {
    const fc_frame *frame = job;
    const fc_triangular_params *p = frame->params;
    const int64_t row_bytes = p->columns * p->item_bytes, diagonal = clamp_i64(p->diagonal, -p->rows, p->columns);
    for (int64_t index = begin, row = begin % p->rows; index < end; index++, row = row + 1 < p->rows ? row + 1 : 0) {
        int64_t split = clamp_i64(row + diagonal + !p->keep_upper, 0, p->columns) * p->item_bytes;
        int64_t kept_from = p->keep_upper ? split : 0, kept = p->keep_upper ? row_bytes - split : split;
        const char *from = (char *)operand(frame, 0) + index * row_bytes;
        char *to = (char *)operand(frame, 1) + index * row_bytes;
        if (to != from) copy_run(to + kept_from, from + kept_from, kept);
        memset(to + (p->keep_upper ? 0 : split), 0, (size_t)(row_bytes - kept));
    }
}

fc_status FC_NAME(triangular)(const fc_frame *frame) {
    const fc_triangular_params *p = frame->params;
    return fc_parallel(mask_rows, frame, p->batch * p->rows, 20 + traffic_cycles(2 * p->columns * p->item_bytes), 0);
}
