// Online-softmax attention for prompts: each tile of keys meets bands of one panel, which stay in the L1 cache.
#include "kernels/attention/band.h"
#include "kernels/move/strided_copy.h"

enum { BANDS = QUERY_TILE / PANEL, TRANSPOSED_STRIDE = KEY_TILE + CACHE_LINE / REAL_BYTES };

typedef struct {
    _Alignas(CACHE_LINE) real scores[KEY_TILE * PANEL], weights[KEY_TILE * PANEL], mask[MASK_ITEMS];
    band bands[BANDS];
} workspace;

// A tile of keys and values in the working type. `left` holds the values as the micro-kernel's a.
typedef struct {
    range keys;
    const real *k, *v;
    matrix left;
    enum { UNCHECKED, FINITE, NOT_FINITE } values;
} staged_tile;

static void attend(workspace *w, band *b, staged_tile *tile, real *result) {
    const int64_t d = b->h->call->p->head_dim;
    const range seen = overlap(tile->keys, b->keys);
    const int64_t skipped = seen.begin - tile->keys.begin, count = length_of(seen);
    if (count <= 0) return;
    hiding hides = score_band(b, tile->k + skipped * d, seen, (score_tile){w->scores, NULL, PANEL, w->mask});
    if (hides == HIDES_ALL) return;
    real decay[PANEL];
    weigh_band(b, w->scores, w->weights, PANEL, count, decay);

    product p = {corner(tile->left, 0, skipped).data, w->weights, result, REAL_DTYPE, SUM_ADD, d, b->columns, count};
    p.a_row = tile->left.row, p.a_step = tile->left.column, p.b_step = p.c_row = PANEL, p.decay = decay;
    if (hides && tile->values == UNCHECKED)
        tile->values = all_finite(tile->v, length_of(tile->keys) * d) ? FINITE : NOT_FINITE;
    if (hides && tile->values == NOT_FINITE)
        multiply_visible(&p, w->scores, false);
    else
        multiply_cached(&p);
}

int64_t bands_scratch(int64_t head_dim) {
    int64_t rows = 2 * QUERY_TILE + 2 * KEY_TILE + TRANSPOSED_STRIDE;
    return (int64_t)sizeof(workspace) + rows * head_dim * REAL_BYTES + 6 * CACHE_LINE;
}

void attend_in_bands(const kv_head *h, range rows, range keys, partial state, char *scratch) {
    const int64_t d = h->call->p->head_dim, row_bytes = d * REAL_BYTES, bands = ceil_div(length_of(rows), PANEL);
    workspace *w = carve(&scratch, sizeof *w);
    real *q = carve(&scratch, bands * PANEL * row_bytes), *results = carve(&scratch, bands * PANEL * row_bytes);
    real *k = carve(&scratch, KEY_TILE * row_bytes), *v = carve(&scratch, KEY_TILE * row_bytes);
    real *transposed = carve(&scratch, TRANSPOSED_STRIDE * row_bytes);

    memset(results, 0, (size_t)(bands * PANEL * row_bytes));
    for (int64_t at = 0; at < bands; at++) {
        int64_t first = rows.begin + at * PANEL;
        w->bands[at].q = q + at * PANEL * d;
        open_band(&w->bands[at], h, (range){first, min_i64(first + PANEL, rows.end)}, k);
    }
    EACH_TILE (some, keys) {
        staged_tile tile = {some, stage_cache(h, &h->call->k, some, k), stage_cache(h, &h->call->v, some, v)};
        tile.left = (matrix){tile.v, REAL_DTYPE, false, 1, d};
        if (bands > 2) {
            transpose(REAL_BYTES, transposed, TRANSPOSED_STRIDE * REAL_BYTES, tile.v, row_bytes, length_of(some), d);
            tile.left = (matrix){transposed, REAL_DTYPE, false, TRANSPOSED_STRIDE, 1};
        }
        for (int64_t at = 0; at < bands; at++) attend(w, &w->bands[at], &tile, results + at * PANEL * d);
    }
    for (int64_t at = 0; at < bands; at++) {
        const band *b = &w->bands[at];
        from_panels(b, state.results + at * PANEL * d, results + at * PANEL * d, b->rows);
        memcpy(state.maxima + at * PANEL, b->maxima, (size_t)b->rows * REAL_BYTES);
        memcpy(state.sums + at * PANEL, b->sums, (size_t)b->rows * REAL_BYTES);
    }
}
