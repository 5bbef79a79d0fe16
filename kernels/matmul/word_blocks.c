// Products on instructions that multiply two or four neighbouring steps of k at once. Both operands are staged as
// 32-bit words that hold those steps, and then one micro-kernel serves them all.
#include "kernels/matmul/block.h"
#include "native/cpu.h"

typedef enum { I16_PAIRS, I8_QUADS, U8_QUADS, BF16_PAIRS } word_kind;

FC_INLINE int steps_in(word_kind kind) { return kind == I8_QUADS || kind == U8_QUADS ? 4 : 2; }

// The byte instructions take one signed and one unsigned operand. So a's bytes are staged with their top bit
// flipped, and what a row of zeros then sums to is taken off every row.
FC_INLINE vi32 dot_words(word_kind kind, vi32 sums, vi32 a, vi32 b) {
#if HAS_BF16_DOT
    if (kind == BF16_PAIRS) return (vi32)dot_bf16((vf32)sums, a, b);
#endif
#if HAS_MIXED_BYTE_DOT
    if (kind != I16_PAIRS) return kind == I8_QUADS ? dot_u8_i8(sums, a, b) : dot_u8_i8(sums, b, a);
#elif HAS_BYTE_DOT
    if (kind != I16_PAIRS) return kind == I8_QUADS ? dot_i8(sums, a, b) : dot_u8(sums, a, b);
#endif
    return dot_i16(sums, a, b);
}

FC_INLINE bool flips_a(word_kind kind) { return HAS_MIXED_BYTE_DOT && steps_in(kind) == 4; }

typedef struct {
    const int32_t *a, *b;
    int32_t *c;
    int64_t columns, depth, c_row; // `depth` counts words
    bool adds;
} word_product;

FC_INLINE void multiply_word_strip(word_kind kind, int rows, word_product p) {
    for (int64_t column = 0; column < p.columns; column += PANEL) {
        vi32 sums[TILE_ROWS][PANEL_VECTORS];
        UNROLL
        for (int at = 0; at < rows * PANEL_VECTORS; at++) sums[at / PANEL_VECTORS][at % PANEL_VECTORS] = (vi32){0};
        for (const int32_t *a = p.a; a < p.a + p.depth; a++, p.b += PANEL) {
            vi32 across[PANEL_VECTORS];
            __builtin_prefetch(p.b + 8 * PANEL);
            UNROLL
            for (int v = 0; v < PANEL_VECTORS; v++) across[v] = (vi32)load_vector(p.b + v * LANES);
            UNROLL
            for (int row = 0; row < rows; row++) {
                vi32 down = a[row * STAGED_STRIDE] + (vi32){0};
                UNROLL
                for (int v = 0; v < PANEL_VECTORS; v++) sums[row][v] = dot_words(kind, sums[row][v], down, across[v]);
            }
        }
        UNROLL
        for (int at = 0; at < rows * PANEL_VECTORS; at++) {
            int32_t *c = p.c + at / PANEL_VECTORS * p.c_row + column + at % PANEL_VECTORS * LANES;
            vi32 sum = sums[at / PANEL_VECTORS][at % PANEL_VECTORS], before = {0};
            if (p.adds) memcpy(&before, c, sizeof before);
            if (p.adds) sum = kind == BF16_PAIRS ? (vi32)((vf32)before + (vf32)sum) : before + sum;
            memcpy(c, &sum, sizeof sum);
        }
    }
}

FC_INLINE void multiply_words(word_kind kind, word_product p, int64_t rows) {
    for (int64_t done; rows > 0; rows -= done, p.a += done * STAGED_STRIDE, p.c += done * p.c_row) {
        if (rows >= TILE_ROWS)
            multiply_word_strip(kind, done = TILE_ROWS, p);
        else if (rows >= 4)
            multiply_word_strip(kind, done = 4, p);
        else if (rows >= 2)
            multiply_word_strip(kind, done = 2, p);
        else
            multiply_word_strip(kind, done = 1, p);
    }
}

// Up to LANES elements, each in the low half of a word.
FC_INLINE vu32 load_codes(fc_dtype dtype, const void *from, int64_t count) {
    vu8 raw;
    if (count < LANES) raw = load_bytes(from, count * dtype_size(dtype)), from = &raw;
    return widen_u16(dtype == FC_BF16 ? load_halves(from) : load_i8_as_i16(from));
}

// The dot instruction flushes subnormals. Sums of products of numbers above 2^-50 never come near them.
FC_INLINE vi32 has_tiny_bf16(vu32 words) { return (vi32)(((vu16)words & 0x7FFF) - 1 < (77 << 7)); }

// Returns false if it met a bf16 that is too small.
FC_INLINE bool stage_word_panels(word_kind kind, fc_dtype dtype, int32_t *panels, matrix b, int64_t depth,
                                 int64_t columns) {
    const int steps = steps_in(kind), bits = 32 / steps;
    const uint32_t mask = steps == 4 || dtype == FC_U8 ? 0xFF : 0xFFFF;
    const int64_t words = ceil_div(depth, steps), group = b.packed || b.column != 1 ? PANEL : columns;
    _Alignas(CACHE_LINE) char gathered[4 * DEPTH_BLOCK * PANEL];
    vi32 tiny = {0};
    for (int64_t first = 0; first < columns; first += group) {
        matrix part = corner(b, 0, first);
        int64_t width = min_i64(group, columns - first);
        if (!b.packed && b.column != 1) {
            gather_block(gathered, PANEL, part, depth, width);
            part = (matrix){gathered, dtype, false, PANEL, 1};
        }
        for (int64_t word = 0; word < words; word++) {
            for (int64_t column = 0; column < round_up(width, PANEL); column += LANES) {
                vu32 joined = {0};
                UNROLL
                for (int step = 0; step < steps; step++) {
                    if (word * steps + step >= depth || column >= width) break;
                    const void *from = element_at(dtype, part.data, (word * steps + step) * part.row + column);
                    // The bf16 instruction takes the upper half first.
                    joined |= (load_codes(dtype, from, width - column) & mask)
                              << bits * (kind == BF16_PAIRS ? 1 - step : step);
                }
                if (kind == BF16_PAIRS) tiny |= has_tiny_bf16(joined);
                store_vector(panels + (first + column) / PANEL * words * PANEL + word * PANEL + column % PANEL,
                             (vu8)joined);
            }
        }
    }
    return !any_set(tiny);
}

FC_INLINE bool stage_word_rows(word_kind kind, fc_dtype dtype, int32_t *to, matrix a, int64_t rows, int64_t depth) {
    _Alignas(CACHE_LINE) char gathered[4 * DEPTH_BLOCK * STAGED_ROWS];
    const int64_t bytes = depth * dtype_size(dtype), taken = kind == I16_PAIRS ? VECTOR_BYTES / 2 : VECTOR_BYTES;
    if (a.column != 1) {
        gather_block(gathered, depth, a, rows, depth);
        a = (matrix){gathered, dtype, false, depth, 1};
    }
    vi32 tiny = {0};
    for (int64_t row = 0; row < rows; row++, to += STAGED_STRIDE) {
        const char *from = element_at(dtype, a.data, row * a.row);
        for (int64_t at = 0; at < bytes; at += taken) {
            vu8 raw = bytes - at >= VECTOR_BYTES ? load_vector(from + at) : load_bytes(from + at, bytes - at);
            int32_t *words = to + at / taken * LANES;
            if (kind == BF16_PAIRS) tiny |= has_tiny_bf16((vu32)raw);
            if (kind == BF16_PAIRS)
                store_vector(words, (vu8)((vu32)raw << 16 | (vu32)raw >> 16));
            else if (kind != I16_PAIRS)
                store_vector(words, flips_a(kind) ? raw ^ 0x80 : raw);
            for (int half = 0; kind == I16_PAIRS && half < 2; half++)
                store_halves(words + half * LANES / 2,
                             load_i8_as_i16((char *)&raw + half * LANES) & (uint16_t)(dtype == FC_U8 ? 0xFF : 0xFFFF));
        }
    }
    return !any_set(tiny);
}

// Leaves the sums of steps [first, last) in i32, and in the spare row what must be taken off them.
FC_INLINE void sum_integers(word_kind kind, fc_dtype dtype, const block *work, int64_t first, int64_t last) {
    int32_t *panels = (int32_t *)work->staging, *staged = panels + STAGED_PANELS_ITEMS, *sums = (int32_t *)work->sums;
    word_product p = {staged, panels, .columns = work->columns, .c_row = work->sums_row};
    memset(sums + work->rows * p.c_row, 0, (size_t)p.c_row * sizeof *sums);
    for (int64_t step = first, depth; step < last && !fc_interrupted(); step += depth) {
        depth = min_i64(DEPTH_BLOCK * steps_in(kind), last - step);
        p.depth = ceil_div(depth, steps_in(kind));
        p.adds = step > first;
        stage_word_panels(kind, dtype, panels, corner(work->b, step, 0), depth, work->columns);
        for (int64_t row = 0, rows; row < work->rows + flips_a(kind); row += rows) {
            rows = row < work->rows ? row_group(work, work->rows - row) : 1;
            if (row < work->rows)
                stage_word_rows(kind, dtype, staged, corner(work->a, row, step), rows, depth);
            else
                memset(staged, 0x80, (size_t)p.depth * sizeof *staged);
            p.c = sums + row * p.c_row;
            multiply_words(kind, p, rows);
        }
    }
}

FC_NOINLINE void sum_pairs(const block *work, int64_t first, int64_t last) {
    sum_integers(I16_PAIRS, work->a.dtype == FC_I8 ? FC_I8 : FC_U8, work, first, last);
}

static void sum_any_integers(const block *work, int64_t first, int64_t last) {
    if (!HAS_BYTE_DOT || (HAS_MIXED_BYTE_DOT && !(fc_enabled_features() & FC_HAS_VNNI)))
        sum_pairs(work, first, last);
    else if (work->a.dtype == FC_I8)
        sum_integers(I8_QUADS, FC_I8, work, first, last);
    else
        sum_integers(U8_QUADS, FC_U8, work, first, last);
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

// The instruction is documented as two FMAs in a row, which is the order of every other path. Since a row's bits
// depend on that, the CPU is asked to show it: the other order fails the first sum, and one rounding fails both.
bool has_bf16_pairs(void) {
#if HAS_BF16_DOT
    const int32_t one_and_one = 0x3F803F80, one_and_two = 0x3F804000, three_and_minus_one = 0x4040BF80;
    return fc_enabled_features() & FC_HAS_BF16_DOT &&
           dot_bf16(splat(0x1p24f), one_and_two + (vi32){0}, one_and_one + (vi32){0})[0] == 0x1p24f + 2 &&
           dot_bf16(splat(0x1p24f), three_and_minus_one + (vi32){0}, one_and_one + (vi32){0})[0] == 0x1p24f + 4;
#else
    return false;
#endif
}

// Where an operand holds a tiny value, that part falls back to FMAs, so the bits are always theirs.
void compute_bf16_pairs(const block *work) {
    int32_t *panels = (int32_t *)work->staging, *staged = panels + STAGED_PANELS_ITEMS;
    word_product p = {staged, panels, .columns = work->columns, .c_row = work->sums_row};
    for (int64_t step = 0; HAS_BF16_DOT && step < work->k && !fc_interrupted(); step += DEPTH_BLOCK) {
        int64_t depth = min_i64(DEPTH_BLOCK, work->k - step), row = 0;
        p.depth = ceil_div(depth, 2);
        p.adds = step > 0;
        bool safe = stage_word_panels(BF16_PAIRS, FC_BF16, panels, corner(work->b, step, 0), depth, work->columns);
        for (int64_t rows; safe && row < work->rows; row += rows) {
            rows = row_group(work, work->rows - row);
            if (!stage_word_rows(BF16_PAIRS, FC_BF16, staged, corner(work->a, row, step), rows, depth)) break;
            p.c = (int32_t *)work->sums + row * p.c_row;
            multiply_words(BF16_PAIRS, p, rows);
            if (step + depth == work->k) finish_rows(work, row, row + rows);
        }
        if (row < work->rows) staged_step(work, step, row, work->rows);
    }
}
