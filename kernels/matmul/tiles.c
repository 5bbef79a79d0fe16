// The tiles for many rows.
#include "kernels/matmul/tile.h"

// A tile stores whole vectors, so one at the edge works on a copy.
FC_NOINLINE void multiply_at_edge(tile_function *tile, const panel_product *given, int64_t first, int64_t rows,
                                  const char *fetch, int64_t fetch_step) {
    _Alignas(CACHE_LINE) real sums[TILE_ROWS][PANEL], bias[PANEL];
    panel_product p = *given;
    real *c = p.c + first * p.c_row;
    for (int64_t at = 0; at < PANEL; at += LANES) {
        const int64_t lanes = clamp_i64(p.columns - at, 0, LANES);
        if (p.bias) store(bias + at, lanes ? load_some(REAL_DTYPE, given->bias, at, lanes) : splat(0));
        for (int64_t row = 0; p.adds && row < rows; row++)
            store(sums[row] + at, lanes ? load_some(REAL_DTYPE, c, row * p.c_row + at, lanes) : splat(0));
    }
    if (p.bias) p.bias = bias;
    tile(&p, first, rows, sums[0], PANEL, fetch, fetch_step);
    for (int64_t row = 0; row < rows; row++)
        for (int64_t at = 0; at < p.columns; at += LANES)
            store_some(REAL_DTYPE, c, row * p.c_row + at, min_i64(LANES, p.columns - at), load(sums[row] + at));
}

void pass_strips(const panel_product *p, tile_function *const by_height[TILE_ROWS], int64_t width) {
    for (int64_t first = 0, strip = 0, rows; first < p->rows; first += rows, strip++) {
        // The last strips are evened out, since one of under four rows cannot keep the FMA units busy.
        const int64_t left = p->rows - first;
        rows = left > 3 * TILE_ROWS   ? TILE_ROWS
               : left > 2 * TILE_ROWS ? (left + 2) / 3
               : left > TILE_ROWS     ? (left + 1) / 2
                                      : left;
        const bool fetches = strip < p->fetch.strips;
        const char *fetch =
            fetches ? (const char *)((uintptr_t)p->fetch.from + (uintptr_t)(strip * p->fetch.strip)) : p->b;
        if (p->columns == width)
            by_height[rows - 1](p, first, rows, p->c + first * p->c_row, p->c_row, fetch, fetches * p->fetch.step);
        else
            multiply_at_edge(by_height[rows - 1], p, first, rows, fetch, fetches * p->fetch.step);
    }
}

#define DEFINE_WHOLE(name, kind, gathers)                                                                              \
    DEFINE_TILE(name##_2, false, kind, 2, PANEL_VECTORS, gathers)                                                      \
    DEFINE_TILE(name##_4, false, kind, 4, PANEL_VECTORS, gathers)                                                      \
    DEFINE_TILE(name##_5, true, kind, 5, PANEL_VECTORS, gathers)                                                       \
    DEFINE_TILE(name##_6, true, kind, 6, PANEL_VECTORS, gathers)                                                       \
    static tile_function *const name[] = {name##_2, name##_2, name##_4, name##_4, name##_5, name##_6};

#define DEFINE_NARROW(name, kind, vectors, gathers)                                                                    \
    DEFINE_TILE(name##_6, false, kind, 6, vectors, gathers)                                                            \
    static tile_function *const name[] = {name##_6, name##_6, name##_6, name##_6, name##_6, name##_6};

// These are indexed by the number of vectors, from 1.
#if VECTOR_REGISTERS == 16
#define DEFINE_WIDTHS(name, gathers)                                                                                   \
    DEFINE_NARROW(name##_one, REAL_STEPS, 1, gathers)                                                                  \
    DEFINE_WHOLE(name##_two, REAL_STEPS, gathers)                                                                      \
    static tile_function *const *const name[] = {name##_one, name##_two};
#else
#define DEFINE_WIDTHS(name, gathers)                                                                                   \
    DEFINE_NARROW(name##_one, REAL_STEPS, 1, gathers)                                                                  \
    DEFINE_NARROW(name##_two, REAL_STEPS, 2, gathers)                                                                  \
    DEFINE_NARROW(name##_three, REAL_STEPS, 3, gathers)                                                                \
    DEFINE_WHOLE(name##_four, REAL_STEPS, gathers)                                                                     \
    static tile_function *const *const name[] = {name##_one, name##_two, name##_three, name##_four};
#endif

DEFINE_WIDTHS(dense, false)
DEFINE_WIDTHS(gathered, true)
#if !FC_WIDE
DEFINE_WHOLE(i16_words, I16_WORDS, false)
DEFINE_WHOLE(i16_block, I16_BLOCK, false)
DEFINE_NARROW(half_i16_block, I16_BLOCK, PANEL_VECTORS / 2, false)
#if HAS_MIXED_BYTE_DOT
DEFINE_WHOLE(vnni_block, VNNI_BLOCK, false)
DEFINE_NARROW(half_vnni_block, VNNI_BLOCK, PANEL_VECTORS / 2, false)
#endif
#if HAS_MIXED_BYTE_DOT || !HAS_BYTE_DOT
DEFINE_WHOLE(small_u8_words, SMALL_U8_WORDS, false)
#endif
#if HAS_BYTE_DOT
DEFINE_WHOLE(i8_words, I8_WORDS, false)
DEFINE_WHOLE(u8_words, U8_WORDS, false)
#endif
#if HAS_BYTE_MATRICES
DEFINE_MATRIX_TILES(i8_matrices, I8_WORDS, false)
DEFINE_MATRIX_TILES(u8_matrices, U8_WORDS, false)
#endif
#if HAS_BF16_DOT
DEFINE_WHOLE(bf16_words, BF16_WORDS, false)
DEFINE_WHOLE(gathered_bf16_words, BF16_WORDS, true)
#endif
#endif

void multiply_panel(const panel_product *p) {
    const int64_t vectors = (p->columns + LANES - 1) / LANES;
#if HAS_BYTE_MATRICES && !FC_WIDE
    if ((p->kind == I8_WORDS || p->kind == U8_WORDS) && p->rows > 3 && has_byte_matrices()) {
        pass_strips(p, p->kind == I8_WORDS ? i8_matrices : u8_matrices, PANEL);
        return;
    }
#endif
#if !FC_WIDE
    const bool is_half = 2 * vectors <= PANEL_VECTORS;
#endif
    switch (p->kind) {
#if !FC_WIDE
    case I16_WORDS: pass_strips(p, i16_words, PANEL); break;
    case I16_BLOCK: pass_strips(p, is_half ? half_i16_block : i16_block, PANEL >> is_half); break;
#if HAS_MIXED_BYTE_DOT
    case VNNI_BLOCK: pass_strips(p, is_half ? half_vnni_block : vnni_block, PANEL >> is_half); break;
#endif
#if HAS_MIXED_BYTE_DOT || !HAS_BYTE_DOT
    case SMALL_U8_WORDS: pass_strips(p, small_u8_words, PANEL); break;
#endif
#if HAS_BYTE_DOT
    case I8_WORDS: pass_strips(p, i8_words, PANEL); break;
    case U8_WORDS: pass_strips(p, u8_words, PANEL); break;
#endif
#if HAS_BF16_DOT
    case BF16_WORDS: pass_strips(p, p->offsets ? gathered_bf16_words : bf16_words, PANEL); break;
#endif
#endif
    default: pass_strips(p, p->offsets ? gathered[vectors - 1] : dense[vectors - 1], vectors * LANES);
    }
}
