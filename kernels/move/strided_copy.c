// The innermost axis and one other make a plane, which is cut into tiles. When the source is dense along that
// other axis the plane is a transpose, and tiles go through a buffer so that both sides move whole cache
// lines.
#include "kernels/move/strided_copy.h"

#include <stdlib.h>

#include "native/cpu.h"
#include "native/transpose.h"

enum { CACHE_WAYS = 8, WAY_BYTES = 4096 };

typedef struct {
    char *to;
    const char *from;
    int64_t item_bytes, tile_rows, tile_columns, row_tiles, column_tiles;
    walk outer;
    walk_axis rows, columns;
    bool streaming;
} plan;

void transpose(int64_t item_bytes, void *to, int64_t to_stride, const void *from, int64_t from_stride, int64_t rows,
               int64_t columns) {
    WITH_ITEM_SIZE(item_bytes, transpose_items, to, to_stride, from, from_stride, rows, columns);
}

static void stream_run(char *to, const char *from, int64_t bytes) {
    int64_t at = min_i64(bytes, (int64_t)(-(uintptr_t)to % CACHE_LINE));
    copy_run(to, from, at);
    for (; at + CACHE_LINE <= bytes; at += CACHE_LINE) {
        UNROLL
        for (int part = 0; part < CACHE_LINE; part += VECTOR_BYTES)
            stream(to + at + part, load_vector(from + at + part));
    }
    copy_run(to + at, from + at, bytes - at);
}

static void transpose_tile(int64_t item_bytes, char *to, int64_t to_stride, const char *from, int64_t from_stride,
                           int64_t rows, int64_t columns, bool streaming) {
    _Alignas(CACHE_LINE) char tile[PLANE_BYTES], source[PLANE_BYTES];
    int64_t row_bytes = columns * item_bytes;
    // A vector takes one element from each of many source rows, which a round stride crowds into few cache sets.
    const int64_t rows_per_set = VECTOR_BYTES / item_bytes * min_i64(from_stride & -from_stride, WAY_BYTES) / WAY_BYTES;
    const int64_t source_bytes = rows * item_bytes;
    if (rows_per_set > CACHE_WAYS && source_bytes >= CACHE_LINE) {
        for (int64_t column = 0; column < columns; column++)
            copy_run(source + column * source_bytes, from + column * from_stride, source_bytes);
        from = source, from_stride = source_bytes;
    }
    if (row_bytes == to_stride) {
        transpose(item_bytes, to, row_bytes, from, from_stride, columns, rows);
        return;
    }
    transpose(item_bytes, tile, row_bytes, from, from_stride, columns, rows);
    for (int64_t row = 0; row < rows; row++) {
        if (streaming)
            stream_run(to + row * to_stride, tile + row * row_bytes, row_bytes);
        else
            copy_run(to + row * to_stride, tile + row * row_bytes, row_bytes);
    }
}

// With constant steps the compiler vectorises this into shuffles.
FC_INLINE void copy_line(int64_t size, char *restrict to, int64_t to_step, const char *restrict from, int64_t from_step,
                         int64_t count) {
    for (int64_t at = 0; at < count; at++) {
        if (__builtin_constant_p(size))
            copy_item(to + at * to_step, from + at * from_step, size);
        else
            copy_run(to + at * to_step, from + at * from_step, size);
    }
}

// It reads nothing after the last element.
FC_INLINE void copy_every_other(real *to, const real *from, int64_t count) {
    int64_t at = 0;
    for (; at + LANES < count; at += LANES)
        store(to + at, even_lanes(load(from + 2 * at), load(from + 2 * at + LANES)));
    for (; at < count; at++) memcpy(to + at, from + 2 * at, REAL_BYTES);
}

FC_INLINE void copy_tile(int64_t size, plane target, plane source, int64_t rows, int64_t columns) {
    const int64_t to_step = target.column, from_step = source.column;
    const bool dense = to_step == size, small = __builtin_constant_p(size);
    for (int64_t row = 0; row < rows; row++) {
        char *to = target.data + row * target.row;
        const char *from = source.data + row * source.row;
        if (dense && from_step == size)
            copy_run(to, from, columns * size);
        else if (small && dense && from_step == -size)
            copy_line(size, to, size, from, -size, columns);
        else if (small && size == REAL_BYTES && dense && from_step == 2 * size)
            copy_every_other((real *)to, (const real *)from, columns);
        else if (small && dense && from_step == 0)
            copy_line(size, to, size, from, 0, columns);
        else
            copy_line(size, to, to_step, from, from_step, columns);
    }
}

void copy_plane(int64_t item_bytes, plane to, plane from, int64_t rows, int64_t columns, bool streaming) {
    const bool may_transpose = rows > 1 && item_bytes <= 8 && to.column != from.column && from.column;
    if (may_transpose && to.column == item_bytes && from.row == item_bytes)
        transpose_tile(item_bytes, to.data, to.row, from.data, from.column, rows, columns, streaming);
    else if (may_transpose && to.row == item_bytes && from.column == item_bytes)
        transpose_tile(item_bytes, to.data, to.column, from.data, from.row, columns, rows, streaming);
    else
        WITH_ITEM_SIZE(item_bytes, copy_tile, to, from, rows, columns);
}

static void copy_tiles(const void *job, int64_t begin, int64_t end, void *scratch) {
    const plan *p = job;
    int64_t column_tile = begin % p->column_tiles, row_tile = begin / p->column_tiles % p->row_tiles;
    walk_cursor cursor;
    walk_seek(&p->outer, &cursor, begin / p->column_tiles / p->row_tiles);
    for (int64_t item = begin; item < end; item++) {
        int64_t row = row_tile * p->tile_rows, column = column_tile * p->tile_columns;
        int64_t rows = min_i64(p->tile_rows, p->rows.size - row),
                columns = min_i64(p->tile_columns, p->columns.size - column);
        char *to = p->to + cursor.offset[TO] + row * p->rows.stride[TO] + column * p->columns.stride[TO];
        const char *from =
            p->from + cursor.offset[FROM] + row * p->rows.stride[FROM] + column * p->columns.stride[FROM];
        copy_plane(p->item_bytes, (plane){to, p->rows.stride[TO], p->columns.stride[TO]},
                   (plane){(char *)from, p->rows.stride[FROM], p->columns.stride[FROM]}, rows, columns, p->streaming);
        if (++column_tile < p->column_tiles) continue;
        column_tile = 0;
        if (++row_tile < p->row_tiles) continue;
        row_tile = 0;
        walk_step(&p->outer, &cursor);
    }
    if (p->streaming) finish_streaming();
}

static walk in_order_of_target(walk space) {
    walk ordered = {0};
    while (space.rank > 0) {
        int outermost = 0;
        for (int axis = 1; axis < space.rank; axis++)
            if (llabs(space.axes[axis].stride[TO]) > llabs(space.axes[outermost].stride[TO])) outermost = axis;
        walk_append(&ordered, walk_remove(&space, outermost));
    }
    return ordered;
}

fc_status copy_strided(char *to, const char *from, const walk *space, int64_t item_bytes) {
    plan p = {.to = to, .from = from, .item_bytes = item_bytes, .outer = in_order_of_target(*space)};
    int64_t total_bytes = walk_size(space) * item_bytes;
    if (total_bytes == 0) return FC_OK;
    p.columns = walk_pop(&p.outer);
    // A short dense run is better handled as one larger element.
    if (p.columns.stride[TO] == item_bytes && p.columns.stride[FROM] == item_bytes &&
        p.columns.size * item_bytes <= 1024) {
        p.item_bytes *= p.columns.size;
        p.columns = walk_pop(&p.outer);
    }

    int dense_axis = p.outer.rank - 1;
    while (dense_axis >= 0 && p.outer.axes[dense_axis].stride[FROM] != p.item_bytes) dense_axis--;
    // Items of a few cache lines gain nothing from tiles, and are written in order.
    bool crosses = p.item_bytes < 2 * CACHE_LINE && dense_axis >= 0 && p.columns.stride[TO] == p.item_bytes &&
                   p.columns.stride[FROM] != 0;
    const bool transposes = crosses && p.item_bytes <= 8;
    p.rows = crosses ? walk_remove(&p.outer, dense_axis) : walk_pop(&p.outer);
    p.streaming = transposes && total_bytes > fc_streaming_bytes();

    int64_t tile_items = max_i64(PLANE_BYTES / p.item_bytes, 1);
    int64_t side = transposes ? PLANE_SIDE_BYTES / p.item_bytes : 16;
    p.tile_columns = min_i64(p.columns.size, crosses ? max_i64(side, tile_items / p.rows.size) : tile_items);
    p.tile_rows = clamp_i64(tile_items / p.tile_columns, 1, p.rows.size);
    p.row_tiles = ceil_div(p.rows.size, p.tile_rows);
    p.column_tiles = ceil_div(p.columns.size, p.tile_columns);
    double cycles = 20 + traffic_cycles(2 * p.tile_rows * p.tile_columns * p.item_bytes);
    return fc_parallel(copy_tiles, &p, walk_size(&p.outer) * p.row_tiles * p.column_tiles, cycles, 0);
}
