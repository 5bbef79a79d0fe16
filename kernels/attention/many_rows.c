// Online-softmax attention for prompts: each tile of keys meets bands of one panel, which stay in the L1 cache.
//
// Scores of bf16 take the dot instruction, whose products are exact, and get their scale afterwards. The weights are
// f32, so their product with the values cannot, unless the call lets all four factors be rounded.
#include "kernels/attention/band.h"
#include "kernels/matmul/int16.h"
#include "kernels/matmul/pairs.h"
#include "kernels/move/strided_copy.h"

enum { FEWEST_INT16_ROWS = 48 }; // which repay the coding of keys and values
enum { BANDS = QUERY_TILE / PANEL, TRANSPOSED_STRIDE = KEY_TILE + CACHE_LINE / REAL_BYTES };

typedef struct {
    _Alignas(CACHE_LINE) real scores[KEY_TILE * PANEL], weights[KEY_TILE * PANEL], mask[MASK_ITEMS],
        magnitudes[KEY_TILE];
    band bands[BANDS];
    const char *starts[2][KEY_TILE];
} workspace;

// A tile of keys and values in the working type. `left` holds the values as the micro-kernel's a.
typedef struct {
    range keys;
    const real *k, *v, *key_words; // the first or the last
    matrix left;
    const real *value_words; // if given, the weights are rounded to meet them
    int64_t k_row;
    enum { UNCHECKED, FINITE, NOT_FINITE } values;
} staged_tile;

static bool are_finite_words(const real *words, int64_t count) {
    vi32 found = {0};
    for (int64_t at = 0; at < count; at += LANES)
        found |= (vi32)(((vu16)load_some(REAL_DTYPE, words, at, min_i64(LANES, count - at)) & 0x7F80) == 0x7F80);
    return !any_set((vint)found);
}

// As multiply_visible, for the weights of `keys` keys in words.
static void multiply_visible_words(const product *p, const real *scores, int64_t keys) {
    for (int64_t row = 0; row < p->rows; row++) {
        for (int64_t column = 0; column < PANEL; column += LANES) {
            vreal sum = splat(0);
            for (int64_t key = 0; key < keys; key += 2) {
                vbits kept = (vbits)(load(scores + key * PANEL + column) != -INFINITY) & 0xFFFF0000;
                if (key + 1 < keys) kept |= (vbits)(load(scores + (key + 1) * PANEL + column) != -INFINITY) & 0xFFFF;
                const vbits values = (vbits)splat_step(BF16_WORDS, p->a + row + key / 2 * p->a_step) & kept;
                sum = add_step_product(BF16_WORDS, sum, (vreal)values,
                                       load((const real *)p->b + key / 2 * PANEL + column));
            }
            real *c = p->c + row * PANEL + column;
            store(c, mul_add(load(c), load(p->decay + column), sum));
        }
    }
}

static void attend(workspace *w, band *b, staged_tile *tile, real *result, fetch_queue *queue) {
    const int64_t d = b->h->call->p->head_dim, dv = b->h->call->p->value_dim;
    range seen = overlap(tile->keys, b->keys);
    if (length_of(seen) <= 0) return;
    if (tile->value_words) {
        seen.begin -= (seen.begin - tile->keys.begin) % 2;
        seen.end = min_i64(seen.end + length_of(seen) % 2, tile->keys.end);
    }
    const int64_t skipped = seen.begin - tile->keys.begin, count = length_of(seen);
    const score_tile out = {
        w->scores, NULL, PANEL, w->mask, tile->k ? NULL : tile->key_words + skipped * word_row(d), queue, tile->k_row};
    hiding hides = score_band(b, tile->k ? tile->k + skipped * tile->k_row : NULL, seen, out);
    if (hides == HIDES_ALL) return;
    if (hides && tile->values == UNCHECKED) {
        const int64_t keys = length_of(tile->keys);
        const bool is_finite =
            tile->v ? all_finite(tile->v, keys * dv) : are_finite_words(tile->value_words, ceil_div(keys, 2) * dv);
        tile->values = is_finite ? FINITE : NOT_FINITE;
    }
    // The weights take the scores' place in the L1 cache, unless those must say which keys are hidden.
    const bool may_leak = hides && tile->values == NOT_FINITE;
    real decay[PANEL], *weights = may_leak ? w->weights : w->scores;
    product p = {NULL, weights, result, REAL_DTYPE, SUM_ADD, dv, b->columns, count};
    p.a_row = tile->left.row, p.a_step = tile->left.column, p.b_step = p.c_row = PANEL;
    p.decay = decay, p.queue = queue, p.words = tile->value_words ? b->rounding : FC_EXACT;
    if (CAN_ROUND && p.words == FC_TO_BF16)
        weigh_band_in_words(b, w->scores, weights, count, decay);
    else
        weigh_band(b, w->scores, weights, PANEL, count, decay);
    if (INT16_PAYS && p.words == FC_TO_INT16) {
        for (int64_t column = b->columns; column < PANEL; column += LANES) {
            store(decay + column, splat(0));
            for (int64_t key = 0; key < count; key++) store(weights + key * PANEL + column, splat(0));
        }
        code_band_weights(weights, w->magnitudes + skipped, count, may_leak ? w->scores : NULL);
    }
    if (p.words)
        p.a = tile->value_words + skipped / 2 * dv, p.columns = PANEL, p.depth = ceil_div(count, 2);
    else
        p.a = corner(tile->left, 0, skipped).data;
    if (!may_leak || p.words == FC_TO_INT16)
        multiply_cached(&p);
    else if (p.words)
        multiply_visible_words(&p, w->scores, count);
    else
        multiply_visible(&p, w->scores, false);
}

int64_t bands_scratch(int64_t width) {
    int64_t rows = 2 * QUERY_TILE + 2 * KEY_TILE + TRANSPOSED_STRIDE;
    const int64_t words = (QUERY_TILE + KEY_TILE) * word_row(width);
    return (int64_t)sizeof(workspace) + (rows * width + words) * REAL_BYTES + 6 * CACHE_LINE;
}

// The call's rounding, or a finer one, where that is faster.
static fc_rounding rounding_for(const kv_head *h) {
    const fc_attention_params *p = h->call->p;
    if (!p->rounding || h->call->shrinks || p->head_dim % 2) return FC_EXACT;
    // A band of under half a panel would waste what the dot gains.
    if (h->rows <= PANEL / 2) return FC_EXACT;
    if (p->rounding == FC_TO_BF16 && (p->kv_dtype == FC_F32 || p->kv_dtype == FC_BF16) && rounding_pays())
        return FC_TO_BF16;
    return INT16_PAYS && h->rows >= FEWEST_INT16_ROWS && p->head_dim <= FC_INT16_BLOCK ? FC_TO_INT16 : FC_EXACT;
}

void attend_in_bands(const kv_head *h, range rows, range keys, partial state, fetch_queue *queue, char *scratch) {
    const int64_t d = h->call->p->head_dim, dv = h->call->p->value_dim, row_bytes = max_i64(d, dv) * REAL_BYTES;
    const int64_t bands = ceil_div(length_of(rows), PANEL);
    workspace *w = carve(&scratch, sizeof *w);
    real *q = carve(&scratch, bands * PANEL * row_bytes), *results = carve(&scratch, bands * PANEL * row_bytes);
    real *k = carve(&scratch, KEY_TILE * row_bytes), *v = carve(&scratch, KEY_TILE * row_bytes);
    real *transposed = carve(&scratch, TRANSPOSED_STRIDE * row_bytes), *words = (real *)scratch;
    const fc_attention_params *p = h->call->p;
    const bool rounds = rounding_for(h) == FC_TO_BF16, codes = INT16_PAYS && rounding_for(h) == FC_TO_INT16;
    const bool takes_dots =
        HAS_BF16_DOT && !codes && p->dtype == FC_BF16 && p->kv_dtype == FC_BF16 && d % 2 == 0 && has_bf16_dot();
    bool are_paired = takes_dots || rounds || codes;

    memset(results, 0, (size_t)(bands * PANEL * row_bytes));
    for (int64_t at = 0; at < bands; at++) {
        int64_t first = rows.begin + at * PANEL;
        w->bands[at].q = q + at * PANEL * d;
        open_band(&w->bands[at], h, (range){first, min_i64(first + PANEL, rows.end)}, takes_dots, k);
        if (!are_paired) continue;
        w->bands[at].words = words + (KEY_TILE + at * PANEL) * word_row(d);
        w->bands[at].rounding = codes ? FC_TO_INT16 : FC_TO_BF16;
        if (codes)
            code_queries(&w->bands[at], k, words);
        else
            pair_queries(&w->bands[at], rounds, k, words);
        are_paired = w->bands[at].words;
    }
    EACH_TILE (some, keys) {
        staged_tile tile = {some, NULL, rounds || codes ? NULL : stage_cache(h, &h->call->v, some, v), words};
        const key_run run = run_from(h, &h->call->k, some.begin, some.end);
        const bool in_place = p->kv_dtype == REAL_DTYPE && run.count == length_of(some);
        tile.k_row = in_place ? run.stride : d;
        if (codes)
            code_keys(h, some, words);
        else if (!are_paired || !pair_keys(h, some, words))
            tile.k = in_place ? run.first : stage_cache(h, &h->call->k, some, k);
        tile.left = (matrix){tile.v, REAL_DTYPE, false, 1, dv};
        tile.value_words = rounds || codes ? transposed : NULL;
        if (codes) {
            tile.values = code_values(h, some, transposed, w->magnitudes, v) ? FINITE : NOT_FINITE;
        } else if (rounds) {
            pair_values(h, some, transposed);
        } else if (bands > 2 && VECTOR_BYTES < 64) {
            transpose(REAL_BYTES, transposed, TRANSPOSED_STRIDE * REAL_BYTES, tile.v, dv * REAL_BYTES, length_of(some),
                      dv);
            tile.left = (matrix){transposed, REAL_DTYPE, false, TRANSPOSED_STRIDE, 1};
        }
        queue->runs[0] = keys_to_fetch(h, &h->call->k, tile_from(some.end, keys), w->starts[0]);
        queue->runs[1] = keys_to_fetch(h, &h->call->v, tile_from(some.end, keys), w->starts[1]);
        for (int64_t at = 0; at < bands; at++) attend(w, &w->bands[at], &tile, results + at * PANEL * dv, queue);
    }
    for (int64_t at = 0; at < bands; at++) {
        const band *b = &w->bands[at];
        from_panels(b, state.results + at * PANEL * dv, results + at * PANEL * dv, b->rows);
        memcpy(state.maxima + at * PANEL, b->maxima, (size_t)b->rows * REAL_BYTES);
        memcpy(state.sums + at * PANEL, b->sums, (size_t)b->rows * REAL_BYTES);
    }
}
