// The axes of a padded array, with neighbouring unpadded ones merged.
#pragma once
#include "kernels/routine.h"

typedef struct {
    int64_t size, before, after;
} padded_axis;

typedef struct {
    int rank; // at least 1
    padded_axis axes[FC_MAX_RANK + 1];
} padded_shape;

FC_INLINE int64_t padded_size(padded_axis axis) { return axis.before + axis.size + axis.after; }
FC_INLINE bool is_padded(padded_axis axis) { return axis.before || axis.after; }

FC_INLINE void merge_padded_axes(padded_shape *shape, const fc_pad_params *p) {
    shape->rank = 1;
    shape->axes[0] = (padded_axis){1, 0, 0};
    for (int axis = 0; axis < p->rank; axis++) {
        padded_axis next = {p->shape[axis], p->before[axis], p->after[axis]}, *last = &shape->axes[shape->rank - 1];
        if (is_padded(next) || is_padded(*last))
            shape->axes[shape->rank++] = next;
        else
            last->size *= next.size;
    }
}
