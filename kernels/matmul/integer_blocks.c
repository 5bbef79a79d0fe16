// Products of bytes, on instructions that multiply two or four neighbouring steps of k at once. Both operands are
// staged as 32-bit words that hold those steps.
#include "kernels/matmul/block.h"

enum { GATHERED_ROWS = 48, WORD_STRIDE = DEPTH_BLOCK + ROW_PADDING };

FC_INLINE int steps_in(step_kind kind) { return kind == I16_WORDS ? 2 : 4; }

// The byte instructions take one signed and one unsigned operand. So a's bytes are staged with their top bit
// flipped, and what a row of zeros then sums to is taken off every row.
FC_INLINE bool flips_a(step_kind kind) { return HAS_MIXED_BYTE_DOT && steps_in(kind) == 4; }

// Up to LANES elements, each in the low half of a word.
FC_INLINE vu32 load_codes(const void *from, int64_t count) {
    vu8 raw;
    if (count < LANES) raw = load_bytes(from, count), from = &raw;
    return widen_u16(load_i8_as_i16(from));
}

#define DEALT_TO_BLOCKS(lane) lane % 4 * (LANES / 4) + lane / 4

// Four steps of a vector's worth of columns, as four vectors of words.
FC_INLINE void zip_steps(const char *from, int64_t stride, real *panels, int64_t panel_items) {
    vu8 steps[4];
    UNROLL
    for (int step = 0; step < 4; step++) {
        const vu32 raw = (vu32)load_vector(from + step * stride);
        fetch_lines(from + step * stride, 2 * STAGED_COLUMNS - 1, 1);
        steps[step] = (vu8)__builtin_shufflevector(raw, raw, LANE_LIST(DEALT_TO_BLOCKS));
    }
    const vu8 early[] = {zip_low(1, steps[0], steps[1]), zip_high(1, steps[0], steps[1])};
    const vu8 late[] = {zip_low(1, steps[2], steps[3]), zip_high(1, steps[2], steps[3])};
    UNROLL
    for (int v = 0; v < 4; v++)
        store_vector(panels + v / PANEL_VECTORS * panel_items + v % PANEL_VECTORS * LANES,
                     v % 2 ? zip_high(2, early[v / 2], late[v / 2]) : zip_low(2, early[v / 2], late[v / 2]));
}

FC_INLINE void stage_word_panels(step_kind kind, fc_dtype dtype, real *panels, matrix b, int64_t depth,
                                 int64_t columns) {
    const int steps = steps_in(kind), bits = 32 / steps;
    const uint32_t mask = steps == 4 || dtype == FC_U8 ? 0xFF : 0xFFFF;
    const int64_t words = ceil_div(depth, steps), padded = round_up(columns, PANEL);
    _Alignas(CACHE_LINE) char gathered[4 * DEPTH_BLOCK * STAGED_COLUMNS];
    if (b.column != 1) {
        gather_block(gathered, STAGED_COLUMNS, b, depth, columns);
        b = (matrix){gathered, dtype, false, STAGED_COLUMNS, 1};
    }
    for (int64_t word = 0; word < words; word++) {
        int64_t column = 0;
        for (; steps == 4 && 4 * word + 4 <= depth && column + VECTOR_BYTES <= columns; column += VECTOR_BYTES)
            zip_steps((const char *)b.data + 4 * word * b.row + column, b.row,
                      panels + column / PANEL * panel_stride(words) + word * PANEL, panel_stride(words));
        for (; column < padded; column += LANES) {
            vu32 joined = {0};
            UNROLL
            for (int step = 0; step < steps; step++) {
                if (word * steps + step >= depth || column >= columns) break;
                const char *from = (const char *)b.data + (word * steps + step) * b.row + column;
                if (column == 0) fetch_lines(from, 2 * STAGED_COLUMNS - 1, 1);
                joined |= (load_codes(from, columns - column) & mask) << bits * step;
            }
            store(panels + column / PANEL * panel_stride(words) + word * PANEL + column % PANEL, (vreal)joined);
        }
    }
}

FC_INLINE void stage_word_rows(step_kind kind, fc_dtype dtype, real *to, matrix a, int64_t rows, int64_t depth) {
    _Alignas(CACHE_LINE) char gathered[4 * DEPTH_BLOCK * GATHERED_ROWS];
    const int64_t taken = kind == I16_WORDS ? VECTOR_BYTES / 2 : VECTOR_BYTES;
    for (int64_t row = 0; row < rows; row++, to += WORD_STRIDE) {
        if (a.column != 1 && row % GATHERED_ROWS == 0)
            gather_block(gathered, depth, corner(a, row, 0), min_i64(GATHERED_ROWS, rows - row), depth);
        const char *from = a.column != 1 ? gathered + row % GATHERED_ROWS * depth : corner(a, row, 0).data;
        for (int64_t at = 0; at < depth; at += taken) {
            vu8 raw = depth - at >= VECTOR_BYTES ? load_vector(from + at) : load_bytes(from + at, depth - at);
            real *words = to + at / taken * LANES;
            if (kind != I16_WORDS) store_vector(words, flips_a(kind) ? raw ^ 0x80 : raw);
            for (int half = 0; kind == I16_WORDS && half < 2; half++)
                store_halves(words + half * LANES / 2,
                             load_i8_as_i16((char *)&raw + half * LANES) & (uint16_t)(dtype == FC_U8 ? 0xFF : 0xFFFF));
        }
    }
}

// Leaves the sums of steps [first, last) in i32, and in the spare row what must be taken off them.
FC_INLINE void sum_integers(step_kind kind, fc_dtype dtype, const block *work, int64_t first, int64_t last) {
    panel_product p = {kind, work->staging, .rows = work->rows + flips_a(kind), .columns = PANEL};
    p.a_row = WORD_STRIDE, p.c_row = work->sums_row;
    memset(work->sums + work->rows * p.c_row, 0, (size_t)p.c_row * REAL_BYTES);
    if (flips_a(kind)) memset(work->staging + work->rows * WORD_STRIDE, 0x80, WORD_STRIDE * REAL_BYTES);
    for (int64_t step = first, depth; step < last && !fc_interrupted(); step += depth) {
        depth = min_i64(DEPTH_BLOCK * steps_in(kind), last - step);
        p.depth = ceil_div(depth, steps_in(kind));
        p.adds = step > first;
        stage_word_rows(kind, dtype, work->staging, corner(work->a, 0, step), work->rows, depth);
        for (int64_t column = 0; column < work->columns; column += PANEL) {
            if (column % STAGED_COLUMNS == 0)
                stage_word_panels(kind, dtype, staged_b(work), corner(work->b, step, column), depth,
                                  min_i64(STAGED_COLUMNS, work->columns - column));
            p.b = staged_b(work) + column % STAGED_COLUMNS / PANEL * panel_stride(p.depth);
            p.c = work->sums + column;
            multiply_panel(&p);
        }
    }
}

FC_NOINLINE void sum_pairs(const block *work, int64_t first, int64_t last) {
    sum_integers(I16_WORDS, work->a.dtype == FC_I8 ? FC_I8 : FC_U8, work, first, last);
}

static void sum_any_integers(const block *work, int64_t first, int64_t last) {
    if (!has_byte_dot())
        sum_pairs(work, first, last);
    else if (work->a.dtype == FC_I8)
        sum_integers(I8_WORDS, FC_I8, work, first, last);
    else
        sum_integers(U8_WORDS, FC_U8, work, first, last);
}

void compute_integers(const block *work) {
    const int64_t stride = work->sums_row, columns = work->columns;
    const int32_t low = work->a.dtype == FC_I8 ? INT8_MIN : 0, high = low + UINT8_MAX;
    const uint32_t *sums = (uint32_t *)work->sums, *excess = sums + work->rows * stride;
    int64_t *totals = (int64_t *)(excess + stride);
    if (work->k == 0) memset(work->sums, 0, (size_t)((work->rows + 1) * stride) * sizeof *sums);
    for (int64_t first = 0; first < work->k; first += INTEGER_DEPTH) {
        sum_any_integers(work, first, min_i64(first + INTEGER_DEPTH, work->k));
        for (int64_t row = 0; work->k > INTEGER_DEPTH && row < work->rows; row++)
            for (int64_t at = row * stride, column = 0; column < columns; at++, column++)
                totals[at] = (first ? totals[at] : 0) + (int32_t)(sums[at] - excess[column]);
    }
    for (int64_t row = 0; row < work->rows; row++) {
        uint8_t *restrict out = (uint8_t *)work->out + row * work->out_row;
        if (work->k > INTEGER_DEPTH) {
            for (int64_t at = 0; at < columns; at++) out[at] = (uint8_t)clamp_i64(totals[row * stride + at], low, high);
            continue;
        }
        for (int64_t at = 0; at < columns; at++) {
            int32_t sum = (int32_t)(sums[row * stride + at] - excess[at]), raised = sum < low ? low : sum;
            out[at] = (uint8_t)(raised > high ? high : raised);
        }
    }
}
