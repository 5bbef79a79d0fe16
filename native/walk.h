// Walks an N-dimensional index space in row-major order, keeping an offset for each of a few operands.
#pragma once
#include "native/base.h"
#include "native/types.h"

#ifndef WALK_OPERANDS
#define WALK_OPERANDS 3
#endif

enum { WALK_AXES = FC_MAX_RANK + 1 };

typedef struct {
    int64_t size, stride[WALK_OPERANDS];
} walk_axis;

typedef struct {
    int rank;
    walk_axis axes[WALK_AXES];
} walk;

typedef struct {
    int64_t offset[WALK_OPERANDS], index[WALK_AXES];
} walk_cursor;

// Appends an inner axis. It is dropped if its size is 1, and merged into the last one if their strides allow.
FC_INLINE void walk_append(walk *space, walk_axis axis) {
    if (axis.size == 1) return;
    bool merges = space->rank > 0;
    for (int operand = 0; merges && operand < WALK_OPERANDS; operand++)
        merges = space->axes[space->rank - 1].stride[operand] == axis.size * axis.stride[operand];
    if (merges) axis.size *= space->axes[--space->rank].size;
    space->axes[space->rank++] = axis;
}

// Removes one axis and returns it.
FC_INLINE walk_axis walk_remove(walk *space, int position) {
    walk_axis axis = space->axes[position];
    for (space->rank--; position < space->rank; position++) space->axes[position] = space->axes[position + 1];
    return axis;
}

// Removes the innermost axis and returns it. An empty walk gives an axis of size 1.
FC_INLINE walk_axis walk_pop(walk *space) { return space->rank ? space->axes[--space->rank] : (walk_axis){.size = 1}; }

FC_INLINE int64_t walk_size(const walk *space) {
    int64_t size = 1;
    for (int axis = 0; axis < space->rank; axis++) size *= space->axes[axis].size;
    return size;
}

FC_INLINE void walk_seek(const walk *space, walk_cursor *cursor, int64_t position) {
    memset(cursor->offset, 0, sizeof cursor->offset);
    for (int axis = space->rank - 1; axis >= 0; axis--) {
        const walk_axis *along = &space->axes[axis];
        cursor->index[axis] = position % along->size;
        position /= along->size;
        for (int operand = 0; operand < WALK_OPERANDS; operand++)
            cursor->offset[operand] += cursor->index[axis] * along->stride[operand];
    }
}

// Moves to the next position, or from the last back to the first.
FC_INLINE void walk_step(const walk *space, walk_cursor *cursor) {
    for (int axis = space->rank - 1; axis >= 0; axis--) {
        const walk_axis *along = &space->axes[axis];
        if (++cursor->index[axis] < along->size) {
            for (int operand = 0; operand < WALK_OPERANDS; operand++) cursor->offset[operand] += along->stride[operand];
            return;
        }
        cursor->index[axis] = 0;
        for (int operand = 0; operand < WALK_OPERANDS; operand++)
            cursor->offset[operand] -= (along->size - 1) * along->stride[operand];
    }
}
