// An operand as [outer][length][slice], where it may be a view.
#pragma once
#include "kernels/move/strided_copy.h"
#include "native/views.h"

typedef struct {
    const fc_buffer *buffer;
    int64_t length, step, slice_bytes, item_bytes;
    walk lines;     // of a slice, which has none if it is dense
    walk_axis line; // the innermost axis
} sliced;

FC_INLINE void slice_up(sliced *s, const fc_buffer *buffer, int64_t length, int64_t slice_bytes) {
    const fc_view *view = buffer->view;
    s->buffer = buffer, s->length = length, s->lines.rank = 0;
    s->step = s->slice_bytes = s->item_bytes = slice_bytes;
    s->line = (walk_axis){.size = 1};
    if (!view) return;
    int64_t axis = sliced_axis(view, length, slice_bytes);
    s->step = view->strides[axis];
    s->item_bytes = view->item_bytes;
    while (++axis < view->rank) walk_append(&s->lines, (walk_axis){view->shape[axis], {view->strides[axis]}});
    s->line = walk_pop(&s->lines);
}

FC_INLINE char *first_slice(const sliced *s, int64_t outer) {
    return viewed_at(s->buffer, outer * s->length * s->slice_bytes);
}

FC_INLINE bool has_dense_slices(const sliced *s) {
    return s->lines.rank == 0 && (s->line.size == 1 || s->line.stride[0] == s->item_bytes);
}

// Between the slice that starts at `own` and a dense copy of it.
FC_INLINE void move_slice(const sliced *s, char *own, char *dense, bool writes) {
    const int64_t line_bytes = s->line.size * s->item_bytes;
    walk_cursor cursor;
    walk_seek(&s->lines, &cursor, 0);
    for (int64_t at = 0; at < s->slice_bytes; at += line_bytes, walk_step(&s->lines, &cursor)) {
        const plane viewed = {own + cursor.offset[0], 0, s->line.stride[0]}, copy = {dense + at, 0, s->item_bytes};
        if (viewed.column == s->item_bytes)
            copy_run(writes ? viewed.data : copy.data, writes ? copy.data : viewed.data, line_bytes);
        else
            copy_plane(s->item_bytes, writes ? viewed : copy, writes ? copy : viewed, 1, s->line.size, false);
    }
}
