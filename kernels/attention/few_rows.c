// Attention for decoding, which is bound by the traffic of keys and values. A KV head is read once, in place and in
// its storage type, for all its rows. In a paged cache the heads of a key lie together, so several heads go through
// each block side by side, which reads it in order.
#include "kernels/attention/attention.h"

// Shorter blocks of a paged cache are gathered, since a product for each would cost more.
enum { SHORTEST_RUN = 8 };

typedef struct {
    kv_head h;
    partial state;
    query queries[FEW_QUERY_ROWS];
    real *q, *tile;
    _Alignas(CACHE_LINE) real scores[FEW_QUERY_ROWS * KEY_TILE], weights[FEW_QUERY_ROWS * KEY_TILE];
} workspace;

// Applies the cap, the slope and the mask, which waits in the row's weights. It gives the row's new maximum.
static real adjust(workspace *w, int64_t row, range tile) {
    const attention *call = w->h.call;
    const real cap = (real)call->p->softcap, slope = slope_of(call, w->queries[row].head);
    real *scores = w->scores + row * KEY_TILE;
    vreal top = splat(w->state.maxima[row]);
    for (int64_t key = 0; key < length_of(tile); key += LANES) {
        const int64_t lanes = min_i64(LANES, length_of(tile) - key);
        vreal score = pad_tail(load(scores + key), lanes, 0);
        if (cap) score = cap * hyperbolic_tangent(score / cap);
        if (call->slopes)
            score = mul_add(splat(slope), lane_numbers() + (real)(tile.begin + key - w->queries[row].position), score);
        if (call->mask) score = with_mask(score, load(w->weights + row * KEY_TILE + key));
        score = pad_tail(score, lanes, -INFINITY);
        store(scores + key, score);
        top = greater_of(score, top);
    }
    return max_lanes(top);
}

// Folds one row's scores into its maximum and sum, turns them into weights, and shrinks its result to match.
static void weigh(workspace *w, int64_t row, range tile) {
    const int64_t d = w->h.call->p->value_dim;
    const real grown = adjust(w, row, tile);
    vreal shift = softmax_shift(splat(grown)), total = splat(0);
    for (int64_t at = row * KEY_TILE; at < row * KEY_TILE + length_of(tile); at += LANES) {
        vreal weight = exp_weight(load(w->scores + at) - shift);
        store(w->weights + at, weight);
        total += weight;
    }
    if (grown != w->state.maxima[row]) {
        vreal shrink = exp_weight(w->state.maxima[row] - shift);
        real *result = w->state.results + row * d;
        for (int64_t at = 0; at < d; at += LANES) {
            int64_t lanes = min_i64(LANES, d - at);
            store_some(REAL_DTYPE, result, at, lanes, load_some(REAL_DTYPE, result, at, lanes) * shrink);
        }
        w->state.sums[row] *= shrink[0];
        w->state.maxima[row] = grown;
    }
    w->state.sums[row] += sum_lanes(total);
}

// Points the product's b at the keys from `first` on that it can take in one go, and says how many they are.
static int64_t use_cache(const workspace *w, product *p, const kv_cache *cache, int64_t first, int64_t end,
                         bool staged) {
    const fc_attention_params *params = w->h.call->p;
    if (staged || (params->block_size && params->block_size < SHORTEST_RUN)) {
        p->b = stage_cache(&w->h, cache, (range){first, end}, w->tile);
        p->b_dtype = REAL_DTYPE;
        p->b_step = cache->width;
        return end - first;
    }
    key_run run = run_from(&w->h, cache, first, end);
    p->b = run.first;
    p->b_dtype = params->kv_dtype;
    p->b_step = run.stride;
    return run.count;
}

// Each head prefetches its share of the keys from `first` on, in the order of their addresses. Memory is far too slow
// to wait for, and the hardware cannot foresee where a paged cache goes on.
static const char *share_to_fetch(const workspace *heads, int64_t count, int64_t at, const kv_cache *cache,
                                  int64_t first) {
    const kv_head *h = &heads->h;
    const fc_attention_params *p = h->call->p;
    if (first >= h->live_keys || cache->key != count * cache->width) return NULL;
    key_run run = run_from(h, cache, first, min_i64(first + KEY_TILE, h->live_keys));
    return element_at(p->kv_dtype, run.first, at * run.count * cache->width);
}

static void attend(workspace *heads, int64_t count, range rows, range tile) {
    const attention *call = heads->h.call;
    const int64_t d = call->p->head_dim, dv = call->p->value_dim, top = rows.begin * KEY_TILE;
    hiding masked = HIDES_NONE;
    if (call->mask)
        masked = stage_mask(&heads->h, heads->queries + rows.begin, length_of(rows), tile, heads->weights + top);
    if (masked == HIDES_ALL) return;

    product p = {.rows = length_of(rows), .depth = d, .a_row = d, .c_row = KEY_TILE};
    for (int64_t key = tile.begin; key < tile.end; key += p.columns) {
        for (workspace *w = heads; w < heads + count; w++) {
            p.a = w->q + rows.begin * d;
            p.c = w->scores + top + key - tile.begin;
            p.columns = use_cache(w, &p, &call->k, key, tile.end, false);
            bool last = key + p.columns == tile.end;
            p.fetch = share_to_fetch(heads, count, w - heads, last ? &call->v : &call->k,
                                     last ? tile.begin : key + p.columns);
            multiply_dots(&p);
        }
    }
    for (workspace *w = heads; w < heads + count; w++)
        for (int64_t row = rows.begin; row < rows.end; row++) weigh(w, row, tile);

    p = (product){.mode = SUM_RESUME, .rows = length_of(rows), .columns = dv};
    p.a_row = KEY_TILE, p.a_step = 1, p.b_panel = PANEL, p.c_row = dv;
    for (int64_t key = tile.begin; key < tile.end; key += p.depth) {
        for (workspace *w = heads; w < heads + count; w++) {
            p.a = w->weights + top + key - tile.begin;
            p.c = w->state.results + rows.begin * dv;
            p.depth = use_cache(w, &p, &call->v, key, tile.end, masked == HIDES_SOME || call->shrinks);
            p.fetch =
                share_to_fetch(heads, count, w - heads, key + p.depth == tile.end ? &call->k : &call->v, key + p.depth);
            p.fetch_panel = p.depth * PANEL * dtype_size(p.b_dtype);
            if (masked == HIDES_SOME && !all_finite(p.b, p.depth * dv))
                multiply_visible(&p, w->scores + top, true);
            else
                multiply(&p);
        }
    }
}

int64_t few_rows_scratch(int64_t width, int64_t heads) {
    return heads * ((int64_t)sizeof(workspace) + FEW_QUERY_ROWS * width * REAL_BYTES + CACHE_LINE) +
           KEY_TILE * width * REAL_BYTES + CACHE_LINE;
}

void attend_few_rows(const kv_head *first, int64_t count, range keys, real *states, int64_t stride, char *scratch) {
    const int64_t d = first->call->p->head_dim, dv = first->call->p->value_dim, rows = first->rows;
    workspace *heads = carve(&scratch, count * (int64_t)sizeof *heads);
    real *staged = carve(&scratch, KEY_TILE * max_i64(d, dv) * REAL_BYTES);
    const row_places places = places_of(first, first->call->q, d);
    for (workspace *w = heads; w < heads + count; w++, states += stride) {
        w->h = *first;
        w->h.index += w - heads;
        w->state = state_at(states, rows, dv);
        w->q = carve(&scratch, rows * d * REAL_BYTES);
        w->tile = staged;
        memset(w->state.results, 0, (size_t)(rows * dv) * REAL_BYTES);
        for (int64_t row = 0; row < rows; row++) {
            w->queries[row] = query_at(&w->h, row);
            w->state.maxima[row] = -INFINITY;
            w->state.sums[row] = 0;
            stage_query(first->call, place_of(first, places, &w->queries[row]), (real)first->call->p->scale,
                        w->q + row * d);
        }
    }
    EACH_TILE (tile, keys) {
        // The rows of one position have the same windows, so taking them by themselves keeps other keys out.
        bool all_see_all = heads->queries[rows - 1].keys.begin <= tile.begin && heads->queries[0].keys.end >= tile.end;
        for (int64_t row = 0, step = all_see_all ? rows : first->call->group; row < rows; row += step) {
            range seen = overlap(tile, heads->queries[row].keys);
            if (length_of(seen) > 0) attend(heads, count, (range){row, row + step}, seen);
        }
    }
}
