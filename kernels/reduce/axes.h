// How a reduction over any set of axes is cut into work.
//
// If the innermost axis is reduced, each output folds runs of neighbouring elements. If it is kept, a tile of
// columns folds whole rows. When that gives few tiles, the reduced range is cut into pieces, by its size alone,
// and their results are merged in order.
#pragma once
#include "kernels/routine.h"
#include "native/views.h"
#include "native/walk.h"

enum { TILE_COLUMNS = 1024, MOST_PIECES = 64, PIECE_ITEMS = 1 << 17 };

typedef struct {
    const fc_frame *frame;
    walk kept, reduced; // the outer axes of each kind
    int64_t run;        // the size of the innermost axis if it is reduced, or else 1
    int64_t columns;    // the size of the innermost axis if it is kept, or else 1
    int64_t outputs, tile_columns, tiles, items;
    int64_t steps, piece_steps, pieces; // a step is one element of a run, or one row
    double *partial;                    // [pieces][outputs], if there are several
} axes_plan;

// One piece of one tile.
typedef struct {
    int64_t offset, output, columns, piece, begin, end;
} axes_item;

// For an input that is not empty. The last axis of a view that is longer than 1 must be dense.
FC_INLINE void split_axes(axes_plan *plan, const fc_frame *frame, const fc_reduce_params *p) {
    plan->frame = frame;
    plan->kept.rank = plan->reduced.rank = 0;
    bool ends_reduced = false;
    int64_t strides[FC_MAX_RANK];
    strides_along(&frame->buffers[0], p->shape, p->rank, 0, dtype_size(p->dtype), strides);
    for (int64_t axis = 0; axis < p->rank; axis++) {
        bool reduced = p->reduced >> axis & 1;
        walk_append(reduced ? &plan->reduced : &plan->kept,
                    (walk_axis){p->shape[axis], {strides[axis] / dtype_size(p->dtype)}});
        if (p->shape[axis] > 1) ends_reduced = reduced;
    }
    plan->outputs = walk_size(&plan->kept);
    plan->run = ends_reduced ? walk_pop(&plan->reduced).size : 1;
    plan->columns = ends_reduced ? 1 : walk_pop(&plan->kept).size;
    plan->tile_columns = min_i64(plan->columns, TILE_COLUMNS);
    plan->steps = walk_size(&plan->reduced) * plan->run;
}

// Each piece leaves `values` numbers for each output.
FC_INLINE fc_status cut_pieces(axes_plan *plan, int64_t step_items, int64_t values) {
    plan->tiles = ceil_div(plan->columns, plan->tile_columns);
    int64_t tiles = walk_size(&plan->kept) * plan->tiles;
    int64_t pieces = clamp_i64(plan->steps * step_items / PIECE_ITEMS, 1, max_i64(MOST_PIECES / tiles, 1));
    plan->piece_steps = round_up(ceil_div(plan->steps, pieces), 64);
    plan->pieces = ceil_div(plan->steps, plan->piece_steps);
    plan->items = tiles * plan->pieces;
    plan->partial = plan->pieces > 1 ? fc_scratch(SCRATCH_SHARED, values * plan->pieces * plan->outputs * 8) : NULL;
    return plan->pieces > 1 && !plan->partial ? FC_NO_MEMORY : FC_OK;
}

FC_INLINE axes_item axes_item_at(const axes_plan *plan, int64_t index) {
    int64_t piece = index % plan->pieces, tile = index / plan->pieces, outer = tile / plan->tiles;
    int64_t column = tile % plan->tiles * plan->tile_columns, begin = piece * plan->piece_steps;
    walk_cursor cursor;
    walk_seek(&plan->kept, &cursor, outer);
    return (axes_item){cursor.offset[0] + column,
                       outer * plan->columns + column,
                       min_i64(plan->tile_columns, plan->columns - column),
                       piece,
                       begin,
                       min_i64(begin + plan->piece_steps, plan->steps)};
}

// Yields an item's dense stretches in order: parts of runs, or rows.
typedef struct {
    walk_cursor cursor;
    int64_t left, skipped;
    int64_t offset, steps; // the current stretch
} stretches;

FC_INLINE void first_stretch(const axes_plan *plan, const axes_item *item, stretches *s) {
    walk_seek(&plan->reduced, &s->cursor, item->begin / plan->run);
    s->left = item->end - item->begin;
    s->skipped = item->begin % plan->run;
}

FC_INLINE bool next_stretch(const axes_plan *plan, const axes_item *item, stretches *s) {
    if (s->left == 0) return false;
    s->offset = item->offset + s->cursor.offset[0] + s->skipped;
    s->steps = min_i64(plan->run - s->skipped, s->left);
    s->left -= s->steps;
    s->skipped = 0;
    walk_step(&plan->reduced, &s->cursor);
    return true;
}
