// Copies from a strided view into a dense buffer, and from any into a box of another.
#include "kernels/move/strided_copy.h"
#include "native/views.h"

fc_status FC_NAME(contiguize)(const fc_frame *frame) {
    const fc_contiguize_params *p = frame->params;
    walk space = {0};
    for (int64_t axis = 0, dense = frame->buffers[1].bytes; axis < p->rank; axis++)
        walk_append(&space, (walk_axis){p->shape[axis], {dense /= p->shape[axis], p->stride_bytes[axis]}});
    return copy_strided(operand(frame, 1), (char *)operand(frame, 0) + p->offset_bytes, &space, p->item_bytes);
}

// Writes source slices [first, first + count) of the ring axis from `position` on. With no ring, the whole
// box.
static fc_status write_box(const fc_frame *frame, int64_t first, int64_t count, int64_t position) {
    const fc_write_slice_params *p = frame->params;
    const char *from = operand(frame, 0);
    char *to = operand(frame, 1);
    walk space = {0};
    int64_t source_strides[FC_MAX_RANK];
    strides_along(&frame->buffers[0], p->extent, p->rank, 0, p->item_bytes, source_strides);
    for (int64_t axis = 0; axis < p->rank; axis++) {
        int64_t stride = p->stride_bytes[axis];
        bool ring = axis == p->ring_axis;
        to += ((ring ? position : p->start[axis]) - (stride < 0 ? p->shape[axis] - 1 : 0)) * stride;
        from += ring ? first * source_strides[axis] : 0;
        walk_append(&space, (walk_axis){ring ? count : p->extent[axis], {stride, source_strides[axis]}});
    }
    return copy_strided(to, from, &space, p->item_bytes);
}

fc_status FC_NAME(write_slice)(const fc_frame *frame) {
    const fc_write_slice_params *p = frame->params;
    if (frame->buffers[0].bytes == 0) return FC_OK;
    if (p->ring_axis < 0) return write_box(frame, 0, 0, 0);
    int64_t position = p->start[p->ring_axis] % p->modulus, slices = p->extent[p->ring_axis];
    int64_t before_wrap = min_i64(slices, p->modulus - position);
    fc_status status = write_box(frame, 0, before_wrap, position);
    return status || slices == before_wrap ? status : write_box(frame, before_wrap, slices - before_wrap, 0);
}
