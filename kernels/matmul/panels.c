#include "kernels/matmul/panels.h"

#include "kernels/convert.h"
#include "kernels/matmul/pairs.h"
#include "kernels/move/strided_copy.h"

enum { GATHERED_ITEMS = DEPTH_BLOCK * PANEL, ROWS_AHEAD = 4 };

FC_INLINE void gather_row(int64_t size, char *to, const char *from, int64_t step, int64_t count) {
    UNROLL_BY_4
    for (int64_t at = 0; at < count; at++) copy_item(to + at * size, from + at * step * size, size);
}

void gather_block(char *to, int64_t stride, matrix x, int64_t rows, int64_t columns) {
    const int64_t size = dtype_size(x.dtype);
    if (x.row == 1 && columns > 1) {
        transpose(size, to, stride * size, x.data, x.column * size, columns, rows);
        return;
    }
    for (int64_t row = 0; x.column == 1 && row < rows; row++)
        copy_run(to + row * stride * size, corner(x, row, 0).data, columns * size);
    for (int64_t row = 0; x.column != 1 && row < rows; row++)
        WITH_ITEM_SIZE(size, gather_row, to + row * stride * size, corner(x, row, 0).data, x.column, columns);
}

void stage_rows(real *to, int64_t stride, matrix x, int64_t rows, int64_t columns) {
    if (x.column == 1) {
        for (int64_t row = 0; row < rows; row++) widen(x.dtype, to + row * stride, corner(x, row, 0).data, columns);
    } else if (x.dtype == REAL_DTYPE) {
        gather_block((char *)to, stride, x, rows, columns);
    } else {
        _Alignas(CACHE_LINE) uint16_t gathered[GATHERED_ITEMS];
        const int64_t width = min_i64(columns, DEPTH_BLOCK), height = GATHERED_ITEMS / width;
        for (int64_t row = 0; row < rows; row += height) {
            for (int64_t column = 0; column < columns; column += width) {
                int64_t tall = min_i64(height, rows - row), wide = min_i64(width, columns - column);
                gather_block((char *)gathered, wide, corner(x, row, column), tall, wide);
                matrix dense = {gathered, x.dtype, false, wide, 1};
                if (wide == stride)
                    widen(x.dtype, to + row * stride, gathered, tall * wide);
                else
                    stage_rows(to + row * stride + column, stride, dense, tall, wide);
            }
        }
    }
}

// Reads along b's rows, so that each cache line is fetched once.
FC_INLINE void stage_row_major(fc_dtype dtype, real *panels, matrix b, int64_t depth, int64_t columns) {
    for (int64_t step = 0; step < depth; step++) {
        const void *from = element_at(dtype, b.data, step * b.row);
        real *to = panels + step * PANEL;
        int64_t column = 0;
        for (; column + PANEL <= columns; column += PANEL, to += panel_stride(depth)) {
            UNROLL
            for (int at = 0; at < PANEL; at += LANES) {
                if (at * dtype_size(dtype) % CACHE_LINE == 0)
                    __builtin_prefetch(element_at(dtype, from, ROWS_AHEAD * b.row + column + at));
                store(to + at, load_some(dtype, from, column + at, LANES));
            }
        }
        for (; column < columns; column += LANES, to += LANES)
            store(to, load_some(dtype, from, column, min_i64(LANES, columns - column)));
    }
}

void stage_panels(real *panels, matrix b, int64_t depth, int64_t columns) {
    if (b.column == 1) {
        WITH_DTYPE(b.dtype, stage_row_major, panels, b, depth, columns);
        return;
    }
    for (int64_t column = 0; column < columns; column += PANEL, panels += panel_stride(depth))
        stage_rows(panels, PANEL, corner(b, 0, column), depth, min_i64(PANEL, columns - column));
}

FC_INLINE void widen_pairs(step_kind kind, real *to, const char *from, int64_t depth) {
    for (; depth >= 2; depth -= 2, from += 2 * step_bytes(kind), to += 2 * PANEL) {
        vreal pair[2 * PANEL_VECTORS];
        UNROLL
        for (int at = 0; at < 2 * PANEL_VECTORS; at++)
            pair[at] = load_step(kind, from, at / PANEL_VECTORS, at % PANEL_VECTORS);
        UNROLL
        for (int at = 0; at < 2 * PANEL_VECTORS; at++) store(to + at * LANES, pair[at]);
    }
    for (int v = 0; depth && v < PANEL_VECTORS; v++) store(to + v * LANES, load_lone_step(kind, from, v));
}

void widen_panel(real *panel, matrix b, int64_t depth, bool no_specials) {
    if (!is_paired(b.dtype)) {
        widen(b.dtype, panel, b.data, depth * PANEL);
    } else if (b.dtype == FC_BF16) {
        widen_pairs(BF16_STEPS, panel, b.data, depth);
    } else if (no_specials) {
        widen_pairs(F8_STEPS, panel, b.data, depth);
    } else {
        _Alignas(CACHE_LINE) uint8_t plain[DEPTH_BLOCK * PANEL];
        unpair_steps(b.dtype, plain, b.data, depth);
        widen(b.dtype, panel, plain, depth * PANEL);
    }
}
