// Finds the elements of an operand that may be a view. A kernel thinks of it as dense, and these translate.
#pragma once
#include "native/base.h"
#include "native/types.h"

// Where the byte lies that a dense copy would have at `offset`, which is that of an element. What follows it is in
// order as far as the end of the last axis, if that is dense.
FC_INLINE char *viewed_at(const fc_buffer *buffer, int64_t offset) {
    const fc_view *view = buffer->view;
    char *at = buffer->data;
    if (!view) return at + offset;
    uint64_t index = (uint64_t)offset / (uint64_t)view->item_bytes;
    for (int64_t axis = view->rank - 1; axis > 0; index /= (uint64_t)view->shape[axis--])
        at += (int64_t)(index % (uint64_t)view->shape[axis]) * view->strides[axis];
    return at + (int64_t)index * view->strides[0];
}

// The bytes from the lowest that it holds to the highest.
FC_INLINE fc_buffer span_of_buffer(const fc_buffer *buffer) {
    const fc_view *view = buffer->view;
    if (!view) return *buffer;
    fc_buffer span = {buffer->data, view->item_bytes};
    for (int64_t axis = 0; axis < view->rank; axis++) {
        int64_t travel = (view->shape[axis] - 1) * view->strides[axis];
        span.bytes += travel < 0 ? -travel : travel;
        if (travel < 0) span.data = (char *)span.data + travel;
    }
    return span;
}

// The stride in bytes on each axis of `shape`, for an operand that repeats along the axes in `broadcast`.
FC_INLINE void strides_along(const fc_buffer *buffer, const int64_t *shape, int64_t rank, int64_t broadcast,
                             int64_t item_bytes, int64_t *strides) {
    const fc_view *view = buffer->view;
    for (int64_t axis = rank - 1, dense = item_bytes; axis >= 0; axis--) {
        const int64_t own = view ? axis - (rank - view->rank) : 0;
        const bool repeats = broadcast >> axis & 1 || own < 0;
        strides[axis] = repeats ? 0 : view ? view->strides[own] : dense;
        if (!repeats) dense *= shape[axis];
    }
}

// The axis of a view that has `length` slices, each of `slice_bytes` within one step of the axes before it. -1 if none.
FC_INLINE int64_t sliced_axis(const fc_view *view, int64_t length, int64_t slice_bytes) {
    for (int64_t axis = view->rank - 1, bytes = view->item_bytes; axis >= 0; bytes *= view->shape[axis--])
        if (bytes == slice_bytes && view->shape[axis] == length) return axis;
    return -1;
}
