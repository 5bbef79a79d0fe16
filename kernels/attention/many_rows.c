// Online-softmax attention for prompts: each tile of keys meets bands of one panel, which stay in the L1 cache.
//
// Scores of bf16 take the dot instruction, whose products are exact, and get their scale afterwards. The weights are
// f32, so their product with the values cannot.
#include "kernels/attention/band.h"
#include "kernels/matmul/pairs.h"
#include "kernels/move/strided_copy.h"

enum { BANDS = QUERY_TILE / PANEL, TRANSPOSED_STRIDE = KEY_TILE + CACHE_LINE / REAL_BYTES };

typedef struct {
    _Alignas(CACHE_LINE) real scores[KEY_TILE * PANEL], weights[KEY_TILE * PANEL], mask[MASK_ITEMS];
    band bands[BANDS];
} workspace;

// A tile of keys and values in the working type. `left` holds the values as the micro-kernel's a.
typedef struct {
    range keys;
    const real *k, *v, *key_words; // the first or the last
    matrix left;
    enum { UNCHECKED, FINITE, NOT_FINITE } values;
} staged_tile;

static void attend(workspace *w, band *b, staged_tile *tile, real *result) {
    const int64_t d = b->h->call->p->head_dim, dv = b->h->call->p->value_dim;
    const range seen = overlap(tile->keys, b->keys);
    const int64_t skipped = seen.begin - tile->keys.begin, count = length_of(seen);
    if (count <= 0) return;
    const score_tile out = {w->scores, NULL, PANEL, w->mask, tile->k ? NULL : tile->key_words + skipped * word_row(d)};
    hiding hides = score_band(b, tile->k ? tile->k + skipped * d : NULL, seen, out);
    if (hides == HIDES_ALL) return;
    real decay[PANEL];
    weigh_band(b, w->scores, w->weights, PANEL, count, decay);

    product p = {corner(tile->left, 0, skipped).data, w->weights, result, REAL_DTYPE, SUM_ADD, dv, b->columns, count};
    p.a_row = tile->left.row, p.a_step = tile->left.column, p.b_step = p.c_row = PANEL, p.decay = decay;
    if (hides && tile->values == UNCHECKED)
        tile->values = all_finite(tile->v, length_of(tile->keys) * dv) ? FINITE : NOT_FINITE;
    if (hides && tile->values == NOT_FINITE)
        multiply_visible(&p, w->scores, false);
    else
        multiply_cached(&p);
}

// Rows that lie among other heads' are too far apart for the hardware to prefetch.
static void fetch_cache(const kv_head *h, range keys) {
    const int64_t size = dtype_size(h->call->p->kv_dtype);
    for (const kv_cache *cache = &h->call->k; cache <= &h->call->v; cache++) {
        for (int64_t key = keys.begin; cache->key != cache->width && key < keys.end; key++)
            fetch_run(run_from(h, cache, key, keys.end).first, 0, cache->width * size);
    }
}

// Part `at` of `parts`.
FC_INLINE range part_of(range all, int64_t at, int64_t parts) {
    return (range){all.begin + length_of(all) * at / parts, all.begin + length_of(all) * (at + 1) / parts};
}

int64_t bands_scratch(int64_t width) {
    int64_t rows = 2 * QUERY_TILE + 2 * KEY_TILE + TRANSPOSED_STRIDE;
    const int64_t words = HAS_BF16_DOT ? (QUERY_TILE + KEY_TILE) * word_row(width) : 0;
    return (int64_t)sizeof(workspace) + (rows * width + words) * REAL_BYTES + 6 * CACHE_LINE;
}

void attend_in_bands(const kv_head *h, range rows, range keys, partial state, char *scratch) {
    const int64_t d = h->call->p->head_dim, dv = h->call->p->value_dim, row_bytes = max_i64(d, dv) * REAL_BYTES;
    const int64_t bands = ceil_div(length_of(rows), PANEL);
    workspace *w = carve(&scratch, sizeof *w);
    real *q = carve(&scratch, bands * PANEL * row_bytes), *results = carve(&scratch, bands * PANEL * row_bytes);
    real *k = carve(&scratch, KEY_TILE * row_bytes), *v = carve(&scratch, KEY_TILE * row_bytes);
    real *transposed = carve(&scratch, TRANSPOSED_STRIDE * row_bytes), *words = (real *)scratch;
    const fc_attention_params *p = h->call->p;
    const bool takes_dots =
        HAS_BF16_DOT && p->dtype == FC_BF16 && p->kv_dtype == FC_BF16 && d % 2 == 0 && has_bf16_dot();
    bool are_paired = takes_dots;

    memset(results, 0, (size_t)(bands * PANEL * row_bytes));
    for (int64_t at = 0; at < bands; at++) {
        int64_t first = rows.begin + at * PANEL;
        w->bands[at].q = q + at * PANEL * d;
        open_band(&w->bands[at], h, (range){first, min_i64(first + PANEL, rows.end)}, takes_dots, k);
        if (!are_paired) continue;
        w->bands[at].words = words + (KEY_TILE + at * PANEL) * word_row(d);
        pair_queries(&w->bands[at], k, words);
        are_paired = w->bands[at].words;
    }
    EACH_TILE (some, keys) {
        staged_tile tile = {some, NULL, stage_cache(h, &h->call->v, some, v), words};
        if (!are_paired || !pair_keys(h, some, words)) tile.k = stage_cache(h, &h->call->k, some, k);
        tile.left = (matrix){tile.v, REAL_DTYPE, false, 1, dv};
        if (bands > 2) {
            transpose(REAL_BYTES, transposed, TRANSPOSED_STRIDE * REAL_BYTES, tile.v, dv * REAL_BYTES, length_of(some),
                      dv);
            tile.left = (matrix){transposed, REAL_DTYPE, false, TRANSPOSED_STRIDE, 1};
        }
        for (int64_t at = 0; at < bands; at++) {
            fetch_cache(h, part_of(tile_from(some.end, keys), at, bands));
            attend(w, &w->bands[at], &tile, results + at * PANEL * dv);
        }
    }
    for (int64_t at = 0; at < bands; at++) {
        const band *b = &w->bands[at];
        from_panels(b, state.results + at * PANEL * dv, results + at * PANEL * dv, b->rows);
        memcpy(state.maxima + at * PANEL, b->maxima, (size_t)b->rows * REAL_BYTES);
        memcpy(state.sums + at * PANEL, b->sums, (size_t)b->rows * REAL_BYTES);
    }
}
