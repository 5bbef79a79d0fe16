// The tiles for few rows, which read a packed weight once, in its own type.
#include "kernels/matmul/tile.h"

#define DEFINE_KIND(kind)                                                                                              \
    DEFINE_TILE(kind##_2, false, kind, 2, PANEL_VECTORS, false, true)                                                  \
    DEFINE_TILE(kind##_3, true, kind, 3, PANEL_VECTORS, false, true)                                                   \
    DEFINE_TILE(kind##_4, true, kind, 4, PANEL_VECTORS, false, true)                                                   \
    DEFINE_TILE(kind##_5, true, kind, 5, PANEL_VECTORS, false, true)                                                   \
    DEFINE_TILE(kind##_6, true, kind, 6, PANEL_VECTORS, false, true)                                                   \
    DEFINE_TILE(kind##_wide_1, true, kind, 1, STREAMED_VECTORS, false, true)                                           \
    DEFINE_TILE(kind##_wide_2, true, kind, 2, WIDE_VECTORS(2), false, true)                                            \
    DEFINE_TILE(kind##_wide_3, true, kind, WIDE_ROWS, WIDE_VECTORS(WIDE_ROWS), false, true)
#define LIST_KIND(kind)                                                                                                \
    [kind] = {{kind##_2, kind##_2, kind##_3, kind##_4, kind##_5, kind##_6},                                            \
              {kind##_wide_1, kind##_wide_2, WIDE_ROWS > 2 ? kind##_wide_3 : NULL}},

#if HAS_BF16_DOT
#define EACH_BF16_KIND(X) X(BF16_STEPS) X(BF16_WORDS)
#else
#define EACH_BF16_KIND(X) X(BF16_STEPS)
#endif

#if HAS_MIXED_BYTE_DOT
#define EACH_INTEGER_KIND(X) X(U8_WORDS) X(SMALL_U8_WORDS) X(VNNI_BLOCK)
#elif HAS_BYTE_DOT
#define EACH_INTEGER_KIND(X) X(I8_WORDS)
#else
#define EACH_INTEGER_KIND(X) X(SMALL_U8_WORDS)
#endif

#if FC_WIDE
#define EACH_KIND(X) X(REAL_STEPS)
#else
#define EACH_KIND(X) X(REAL_STEPS) X(F16_STEPS) X(F8_STEPS) EACH_BF16_KIND(X) X(I16_BLOCK) EACH_INTEGER_KIND(X)
#endif

EACH_KIND(DEFINE_KIND)
static tile_function *const tiles[STEP_KINDS][2][TILE_ROWS] = {EACH_KIND(LIST_KIND)};

#if HAS_BYTE_MATRICES && !FC_WIDE
DEFINE_MATRIX_TILES(i8_matrices, I8_WORDS, true)
#endif

void stream_panels(const panel_product *p) {
    tile_function *const *by_height = tiles[p->kind][p->columns > PANEL];
#if HAS_BYTE_MATRICES && !FC_WIDE
    if (p->kind == I8_WORDS && p->rows > 3 && has_byte_matrices()) by_height = i8_matrices;
#endif
    pass_strips(p, by_height, max_i64(p->columns, PANEL));
}
