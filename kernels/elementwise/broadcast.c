// Long rows are read in place. Short rows would cost a call each, so several are taken as one span, and an
// operand that is not dense across them is first spread over a small tile.
#include "kernels/elementwise/broadcast.h"

#include "native/cpu.h"
#define WALK_OPERANDS SPAN_INPUTS
#include "native/walk.h"

enum { GRAIN = 1024, SHORT_ROW = 96, TILE_BYTES = 8192, TILE_STRIDE = TILE_BYTES + CACHE_LINE };

typedef struct {
    const fc_frame *frame;
    const elementwise *call;
    int inputs;
    walk outer;
    walk_axis rows, columns; // strides are in bytes
    int64_t total, rows_per_tile;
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
            memcpy(tile, from, (size_t)row_bytes);
        else
            fill(size, tile, from, row_bytes);
    }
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
        int64_t rows = column || p->rows_per_tile == 1 ? 1 : min_i64(p->rows_per_tile, p->rows.size - row);
        piece.count = min_i64(rows * width - column, stop - at);
        piece.out = (char *)operand(p->frame, p->inputs) + at * p->call->out_item_bytes;
        for (int input = 0; input < p->inputs; input++) {
            int64_t size = p->call->item_bytes[input], step = p->columns.stride[input],
                    row_step = p->rows.stride[input];
            const char *from = (char *)operand(p->frame, input) + cursor.offset[input] + row * row_step + column * step;
            bool flat = rows == 1 || row_step == step * width;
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

fc_status for_each_span(const fc_frame *frame, const elementwise *call) {
    plan p;
    p.frame = frame;
    p.call = call;
    p.inputs = (int)frame->count - 1;
    const fc_buffer *out = &frame->buffers[p.inputs];
    p.total = out->bytes / call->out_item_bytes;
    p.streaming = out->bytes > fc_streaming_bytes();

    int64_t strides[SPAN_INPUTS], largest_item = 1;
    for (int input = 0; input < p.inputs; input++) {
        strides[input] = frame->buffers[input].bytes;
        largest_item = max_i64(largest_item, call->item_bytes[input]);
        p.streaming &= operand(frame, input) != out->data;
    }
    p.outer.rank = 0;
    for (int axis = 0; axis < call->rank; axis++) {
        walk_axis along = {.size = call->shape[axis]};
        for (int input = 0; input < p.inputs; input++)
            if (!(call->broadcast[input] >> axis & 1)) along.stride[input] = strides[input] /= along.size;
        walk_append(&p.outer, along);
    }
    p.columns = walk_pop(&p.outer);
    p.rows = walk_pop(&p.outer);
    p.rows_per_tile = p.columns.size < SHORT_ROW ? TILE_BYTES / largest_item / p.columns.size : 1;
    return fc_parallel(run_spans, &p, ceil_div(p.total, GRAIN), GRAIN * call->cycles_per_item,
                       p.inputs * TILE_STRIDE + call->scratch_bytes);
}
