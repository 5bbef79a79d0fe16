// Rows are transposed 16 bytes at a time. Where that would run over the end of a buffer, they go by way of a tile.
#include "kernels/move/lanes.h"

#include "kernels/convert.h"
#include "native/transpose.h"

enum { SIDE = 16 / REAL_BYTES, TILE_ITEMS = SET_ROWS * LONGEST_LANE_ROW + SIDE, BYTES_AHEAD = 2048 };

void rows_to_lanes(fc_dtype dtype, lane_set *to, const void *from, int64_t stride, int64_t left, int64_t length) {
    if (length == 1 && stride == 1 && left >= SET_ROWS) {
        widen(dtype, (real *)to, from, SET_ROWS);
        return;
    }
    _Alignas(CACHE_LINE) real tile[TILE_ITEMS];
    const real *source = from;
    if (dtype != REAL_DTYPE || left < SET_ROWS || (length % SIDE && (left - SET_ROWS) * stride < SIDE)) {
        const int64_t rows = min_i64(left, SET_ROWS);
        const int64_t runs = stride == length ? 1 : rows, run = stride == length ? rows * length : length;
        for (int64_t at = 0; at < runs; at++) widen(dtype, tile + at * run, element_at(dtype, from, at * stride), run);
        memset(tile + SET_ROWS * length, 0, 16);
        if (rows < SET_ROWS) memset(tile + rows * length, 0, (size_t)((SET_ROWS - rows) * length) * REAL_BYTES);
        source = tile, stride = length;
    }
    // The loads jump from row to row, which the hardware's prefetcher does not follow.
    int64_t ahead = BYTES_AHEAD + LANES * stride * REAL_BYTES;
    for (int v = 0; v < SET_VECTORS; v++) {
        for (int64_t at = 0; at < length; at += SIDE, ahead += 16 * LANES) {
            vu8 columns[16];
            if (source == from) fetch_lines(from, ahead, 16 * LANES);
            load_columns(REAL_BYTES, (const char *)(source + v * LANES * stride + at), stride * REAL_BYTES, columns);
            UNROLL
            for (int column = 0; column < SIDE; column++) to[at + column][v] = (vreal)columns[column];
        }
    }
}

void lanes_to_rows(fc_dtype dtype, void *to, lane_set *from, int64_t rows, int64_t length) {
    if (length == 1) {
        narrow(dtype, to, (const real *)from, rows);
        return;
    }
    _Alignas(CACHE_LINE) real tile[TILE_ITEMS];
    real *target = dtype != REAL_DTYPE || rows < SET_ROWS || length % SIDE ? tile : to;
    for (int64_t at = length; at % SIDE; at++) memset(from[at], 0, sizeof *from);
    for (int v = 0; v * LANES < rows; v++) {
        // A row's end goes first, since it spills into the next row's start.
        for (int64_t at = (length - 1) / SIDE * SIDE; at >= 0; at -= SIDE) {
            vu8 blocks[SIDE], zipped[SIDE];
            UNROLL
            for (int column = 0; column < SIDE; column++) blocks[column] = (vu8)from[at + column][v];
            UNROLL
            for (int round = 1; round < SIDE; round *= 2) {
                UNROLL
                for (int pair = 0; pair < SIDE / 2; pair++) {
                    zipped[2 * pair] = zip_low(REAL_BYTES, blocks[pair], blocks[pair + SIDE / 2]);
                    zipped[2 * pair + 1] = zip_high(REAL_BYTES, blocks[pair], blocks[pair + SIDE / 2]);
                }
                UNROLL
                for (int column = 0; column < SIDE; column++) blocks[column] = zipped[column];
            }
            real *next = target + v * LANES * length + at;
            UNROLL
            for (int row = 0; row < LANES; row++, next += length) {
                const vu64 words = (vu64)blocks[row % SIDE];
                const VECTOR(uint64_t, 16) block = {words[row / SIDE * 2], words[row / SIDE * 2 + 1]};
                memcpy(next, &block, 16);
            }
        }
    }
    if (target == tile) narrow(dtype, to, tile, rows * length);
}
