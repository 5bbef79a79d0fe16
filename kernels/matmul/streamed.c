// The tiles for few rows, which read a packed weight once, in its own type.
#include "kernels/matmul/tile.h"

#define DEFINE_KIND(kind)                                                                                              \
    DEFINE_TILE(kind##_2, false, kind, 2, PANEL_VECTORS, false, true)                                                  \
    DEFINE_TILE(kind##_3, true, kind, 3, PANEL_VECTORS, false, true)                                                   \
    DEFINE_TILE(kind##_4, true, kind, 4, PANEL_VECTORS, false, true)                                                   \
    DEFINE_TILE(kind##_5, true, kind, 5, PANEL_VECTORS, false, true)                                                   \
    DEFINE_TILE(kind##_6, true, kind, 6, PANEL_VECTORS, false, true)                                                   \
    DEFINE_TILE(kind##_wide_1, true, kind, 1, STREAMED_VECTORS, false, true)                                           \
    DEFINE_TILE(kind##_wide_2, true, kind, 2, STREAMED_VECTORS / 2, false, true)
#define LIST_KIND(kind)                                                                                                \
    [kind] = {{kind##_2, kind##_2, kind##_3, kind##_4, kind##_5, kind##_6}, {kind##_wide_1, kind##_wide_2}},

#if FC_WIDE
#define EACH_KIND(X) X(REAL_STEPS)
#elif HAS_BF16_DOT
#define EACH_KIND(X) X(REAL_STEPS) X(F16_STEPS) X(BF16_STEPS) X(F8_STEPS) X(BF16_WORDS) X(U8_WORDS) X(SMALL_U8_WORDS)
#elif HAS_BYTE_DOT
#define EACH_KIND(X) X(REAL_STEPS) X(F16_STEPS) X(BF16_STEPS) X(F8_STEPS) X(I8_WORDS)
#else
#define EACH_KIND(X) X(REAL_STEPS) X(F16_STEPS) X(BF16_STEPS) X(F8_STEPS) X(SMALL_U8_WORDS)
#endif

EACH_KIND(DEFINE_KIND)
static tile_function *const tiles[STEP_KINDS][2][TILE_ROWS] = {EACH_KIND(LIST_KIND)};

void stream_panels(const panel_product *p) {
    pass_strips(p, tiles[p->kind][p->columns > PANEL], max_i64(p->columns, PANEL));
}
