// Walks the operands in the order in which most of them lie. Long rows are read in place. Short rows would cost a call
// each, so several are taken as one span, and an operand that is not dense across them is first spread over a small
// tile. Where some operand is not dense along the rows either, the walk goes by rectangles, through tiles.
#include "kernels/elementwise/broadcast.h"

#include <stdlib.h>

#include "native/cpu.h"
#include "native/views.h"
#define WALK_OPERANDS (SPAN_INPUTS + 1)
#include "kernels/move/strided_copy.h"

enum { GRAIN = 1024, SHORT_ROW = 96, TILE_BYTES = 8192, TILE_STRIDE = TILE_BYTES + CACHE_LINE };
enum { PLANE_STRIDE = PLANE_BYTES + CACHE_LINE };

// The output is operand number `inputs`.
typedef struct {
    const fc_frame *frame;
    const elementwise *call;
    int inputs;
    walk outer;
    walk_axis rows, columns; // strides are in bytes
    int64_t item_bytes[WALK_OPERANDS], total, tile_rows, tile_columns;
    bool streaming;
} plan;

FC_INLINE vu8 repeat_item(int64_t size, const void *item) {
    uint64_t bits = 0;
    copy_item(&bits, item, size);
    bits *= size == 1 ? 0x0101010101010101 : size == 2 ? 0x0001000100010001 : size == 4 ? 0x100000001 : 1;
    return (vu8)(bits + (vu64){0});
}

// Writes whole vectors, so it may run up to a vector past `bytes`.
FC_INLINE void fill(int64_t size, char *to, const void *item, int64_t bytes) {
    vu8 repeated = repeat_item(size, item);
    for (int64_t at = 0; at < bytes; at += VECTOR_BYTES) store_vector(to + at, repeated);
}

FC_INLINE void spread(int64_t size, const plan *p, int input, char *tile, const char *from, int64_t rows) {
    int64_t row_bytes = p->columns.size * size;
    for (int64_t row = 0; row < rows; row++, tile += row_bytes, from += p->rows.stride[input]) {
        if (p->columns.stride[input])
            copy_run(tile, from, row_bytes);
        else
            fill(size, tile, from, row_bytes);
    }
}

FC_INLINE char *corner(const plan *p, int slot, const walk_cursor *cursor, int64_t row, int64_t column) {
    return (char *)operand(p->frame, slot) +
           (cursor->offset[slot] + row * p->rows.stride[slot] + column * p->columns.stride[slot]);
}

static void run_spans(const void *job, int64_t begin, int64_t end, void *scratch) {
    const plan *p = job;
    char (*tiles)[TILE_STRIDE] = scratch;
    const char *tiled_from[SPAN_INPUTS] = {0};
    int64_t tiled_rows[SPAN_INPUTS] = {0}, width = p->columns.size;
    int64_t at = begin * GRAIN, stop = min_i64(end * GRAIN, p->total);
    int64_t column = at % width, row = at / width % p->rows.size;
    walk_cursor cursor;
    walk_seek(&p->outer, &cursor, at / width / p->rows.size);

    span piece = {.params = p->call->params, .scratch = tiles + p->inputs, .streaming = p->streaming};
    for (; at < stop; at += piece.count) {
        int64_t rows = column || p->tile_rows == 1 ? 1 : min_i64(p->tile_rows, p->rows.size - row);
        piece.count = min_i64(rows * width - column, stop - at);
        piece.out = corner(p, p->inputs, &cursor, row, column);
        for (int input = 0; input < p->inputs; input++) {
            int64_t size = p->item_bytes[input], step = p->columns.stride[input];
            const char *from = corner(p, input, &cursor, row, column);
            bool flat = rows == 1 || p->rows.stride[input] == step * width;
            piece.advance[input] = flat && !step ? 0 : -1;
            piece.in[input] = flat && step ? from : tiles[input];
            if (flat && !step) {
                fill(size, tiles[input], from, SPAN_UNROLL_BYTES);
                tiled_rows[input] = 0;
            } else if (!flat && (tiled_from[input] != from || tiled_rows[input] < rows)) {
                WITH_ITEM_SIZE(size, spread, p, input, tiles[input], from, rows);
                tiled_from[input] = from;
                tiled_rows[input] = rows;
            }
        }
        p->call->apply(&piece);
        column = 0;
        if ((row += rows) == p->rows.size) {
            row = 0;
            walk_step(&p->outer, &cursor);
        }
    }
    if (p->streaming) finish_streaming();
}

static void run_rectangles(const void *job, int64_t begin, int64_t end, void *scratch) {
    const plan *p = job;
    char (*tiles)[PLANE_STRIDE] = scratch;
    const int64_t across = ceil_div(p->columns.size, p->tile_columns), down = ceil_div(p->rows.size, p->tile_rows);
    span piece = {.params = p->call->params, .scratch = tiles + p->inputs + 1};
    for (int64_t item = begin; item < end; item++) {
        const int64_t row = item / across % down * p->tile_rows, column = item % across * p->tile_columns;
        const int64_t rows = min_i64(p->tile_rows, p->rows.size - row),
                      columns = min_i64(p->tile_columns, p->columns.size - column);
        walk_cursor cursor;
        walk_seek(&p->outer, &cursor, item / across / down);
        piece.count = rows * columns;
        for (int slot = 0; slot <= p->inputs; slot++) {
            const int64_t size = p->item_bytes[slot];
            const plane own = {corner(p, slot, &cursor, row, column), p->rows.stride[slot], p->columns.stride[slot]},
                        tile = {tiles[slot], columns * size, size};
            const bool flat = own.column == size && (rows == 1 || own.row == tile.row);
            if (slot == p->inputs) {
                piece.out = flat ? own.data : tile.data;
                p->call->apply(&piece);
                if (!flat) copy_plane(size, own, tile, rows, columns, p->streaming);
                continue;
            }
            piece.in[slot] = flat ? own.data : tile.data;
            piece.advance[slot] = own.row || own.column ? -1 : 0;
            if (!piece.advance[slot])
                fill(size, tile.data, own.data, SPAN_UNROLL_BYTES);
            else if (!flat)
                copy_plane(size, tile, own, rows, columns, false);
        }
    }
    if (p->streaming) finish_streaming();
}

// Whether most operands have the shorter steps along `a`. The output decides a tie.
static bool lies_inside(const plan *p, const walk_axis *a, const walk_axis *b) {
    int votes = 0;
    for (int slot = 0; slot <= p->inputs; slot++) {
        const int64_t ours = llabs(a->stride[slot]), theirs = llabs(b->stride[slot]);
        if (ours && theirs) votes += ((ours < theirs) - (ours > theirs)) * (slot == p->inputs ? 3 : 2);
    }
    return votes > 0;
}

static void lay_out(plan *p) {
    const elementwise *call = p->call;
    walk_axis axes[WALK_AXES];
    const int64_t rank = call->rank + 1;
    bool views = false;
    for (int axis = 0; axis < rank; axis++)
        axes[axis] = (walk_axis){axis < call->rank ? call->shape[axis] : max_i64(call->words, 1)};
    for (int slot = 0; slot <= p->inputs; slot++) {
        const int64_t size = p->item_bytes[slot], words = slot == 0 && call->words ? 1 : axes[call->rank].size;
        int64_t strides[FC_MAX_RANK];
        strides_along(&p->frame->buffers[slot], call->shape, call->rank, slot < p->inputs ? call->broadcast[slot] : 0,
                      size * words, strides);
        for (int axis = 0; axis < call->rank; axis++) axes[axis].stride[slot] = strides[axis];
        axes[call->rank].stride[slot] = words > 1 ? size : 0;
        views |= p->frame->buffers[slot].view != NULL;
    }
    int kept = 0;
    for (int axis = 0; axis < rank; axis++) {
        const walk_axis next = axes[axis];
        if (next.size == 1) continue;
        int at = kept++;
        for (; views && at > 0 && lies_inside(p, &axes[at - 1], &next); at--) axes[at] = axes[at - 1];
        axes[at] = next;
    }
    p->outer.rank = 0;
    for (int axis = 0; axis < kept; axis++) walk_append(&p->outer, axes[axis]);
    p->columns = walk_pop(&p->outer);
}

// An operand that is neither dense nor the same along the columns, or -1.
static int crossing_operand(const plan *p) {
    for (int slot = p->inputs; slot >= 0; slot--)
        if (p->columns.stride[slot] && p->columns.stride[slot] != p->item_bytes[slot]) return slot;
    return -1;
}

// A small call on dense operands of one shape is one span, and costs less than a plan would.
static bool runs_at_once(const fc_frame *frame, const elementwise *call) {
    const int64_t inputs = frame->count - 1;
    const fc_buffer *out = &frame->buffers[inputs];
    if (out->view || out->bytes > GRAIN || call->scratch_bytes || call->words > 1) return false;
    span whole = {out->data, .count = (int32_t)out->bytes / (int32_t)call->out_item_bytes, .params = call->params};
    for (int input = 0; input < inputs; input++) {
        if (frame->buffers[input].view || frame->buffers[input].bytes != whole.count * call->item_bytes[input])
            return false;
        whole.in[input] = operand(frame, input), whole.advance[input] = -1;
    }
    call->apply(&whole);
    return true;
}

fc_status for_each_span(const fc_frame *frame, const elementwise *call) {
    if (runs_at_once(frame, call)) return FC_OK;
    plan p;
    p.frame = frame;
    p.call = call;
    p.inputs = (int)frame->count - 1;
    const fc_buffer *out = &frame->buffers[p.inputs];
    p.total = out->bytes / call->out_item_bytes;
    p.streaming = out->bytes > fc_streaming_bytes();
    int64_t largest_item = p.item_bytes[p.inputs] = call->out_item_bytes;
    for (int input = 0; input < p.inputs; input++) {
        largest_item = max_i64(largest_item, p.item_bytes[input] = call->item_bytes[input]);
        p.streaming &= operand(frame, input) != out->data;
    }
    lay_out(&p);

    const int crossing = crossing_operand(&p);
    int dense_axis = crossing < 0 ? -1 : p.outer.rank - 1;
    while (dense_axis >= 0 && p.outer.axes[dense_axis].stride[crossing] != p.item_bytes[crossing]) dense_axis--;
    p.rows = dense_axis < 0 ? walk_pop(&p.outer) : walk_remove(&p.outer, dense_axis);
    const bool is_short = p.columns.size < SHORT_ROW,
               has_gaps = p.rows.size > 1 && p.rows.stride[p.inputs] != p.columns.size * call->out_item_bytes;
    if (crossing < 0 && !(is_short && has_gaps)) {
        p.tile_rows = is_short ? TILE_BYTES / largest_item / p.columns.size : 1;
        p.streaming &= !has_gaps;
        return fc_parallel(run_spans, &p, ceil_div(p.total, GRAIN), GRAIN * call->cycles_per_item,
                           p.inputs * TILE_STRIDE + call->scratch_bytes);
    }
    const int64_t tile_items = PLANE_BYTES / largest_item, side = PLANE_SIDE_BYTES / largest_item;
    p.tile_columns = min_i64(p.columns.size, dense_axis < 0 ? tile_items : max_i64(side, tile_items / p.rows.size));
    p.tile_rows = min_i64(tile_items / p.tile_columns, p.rows.size);
    const int64_t items =
        walk_size(&p.outer) * ceil_div(p.rows.size, p.tile_rows) * ceil_div(p.columns.size, p.tile_columns);
    return fc_parallel(run_rectangles, &p, items,
                       (double)(p.tile_rows * p.tile_columns) * (call->cycles_per_item + 0.5),
                       (p.inputs + 1) * PLANE_STRIDE + call->scratch_bytes);
}
