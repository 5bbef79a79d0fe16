#include "kernels/attention/band.h"

#include "kernels/matmul/pairs.h"
#include "kernels/move/strided_copy.h"

void to_panels(const band *b, real *panels, const real *dense) {
    const int64_t d = b->h->call->p->head_dim;
    for (int64_t row = 0; row < b->columns; row += PANEL)
        transpose(REAL_BYTES, panels + row * d, PANEL * REAL_BYTES, dense + row * d, d * REAL_BYTES,
                  min_i64(PANEL, b->columns - row), d);
}

void from_panels(const band *b, real *dense, const real *panels, int64_t rows) {
    const int64_t d = b->h->call->p->value_dim;
    for (int64_t row = 0; row < rows; row += PANEL)
        transpose(REAL_BYTES, dense + row * d, d * REAL_BYTES, panels + row * d, PANEL * REAL_BYTES, d,
                  min_i64(PANEL, rows - row));
}

void open_band(band *b, const kv_head *h, range rows, bool scales_after, real *dense) {
    // A power of two keeps q in bf16, and keeps a dot product from overflowing where its score would not.
    const real scale = (real)h->call->p->scale;
    const real early = scales_after ? (real)ldexp(1, (int)clamp_i64(scale ? ilogb(scale) : 0, -40, 0)) : scale;
    b->late_scale = scales_after ? scale / early : 1;
    b->h = h;
    b->rows = length_of(rows);
    b->columns = round_up(b->rows, LANES);
    b->keys = (range){h->live_keys, 0}, b->common = (range){0, h->live_keys};
    const row_places places = places_of(h, h->call->q, h->call->p->head_dim);
    for (int64_t row = 0; row < b->columns; row++) {
        b->queries[row] = query_at(h, min_i64(rows.begin + row, rows.end - 1));
        b->slopes[row] = slope_of(h->call, b->queries[row].head);
        b->maxima[row] = -INFINITY;
        b->sums[row] = 0;
        stage_query(h->call, place_of(h, places, &b->queries[row]), early, dense + row * h->call->p->head_dim);
        const range seen = b->queries[row].keys;
        b->keys = (range){min_i64(b->keys.begin, seen.begin), max_i64(b->keys.end, seen.end)};
        b->common = overlap(b->common, seen);
    }
    to_panels(b, b->q, dense);
}

void pair_queries(band *b, bool rounds, real *dense, real *rows) {
    const attention *call = b->h->call;
    const int64_t d = call->p->head_dim;
    bool no_specials = HAS_BF16_DOT;
    for (int64_t row = 0; no_specials && !rounds && row < b->rows; row++)
        no_specials = has_no_specials(FC_BF16, query_row(call->p, call->q, b->queries[row].index), d);
    if (!rounds) narrow(FC_BF16, dense, dense, b->columns * d);
    memset(rows, 0, (size_t)(PANEL * word_row(d)) * REAL_BYTES);
    if (!no_specials ||
        !pair_rows(rows, word_row(d), (matrix){dense, rounds ? FC_F32 : FC_BF16, false, d, 1}, b->columns, d))
        b->words = NULL;
    if (!b->words) return;
    transpose(REAL_BYTES, b->words, PANEL * REAL_BYTES, rows, word_row(d) * REAL_BYTES, PANEL, d / 2);
}

FC_INLINE product band_product(const band *b, const real *panels, const real *keys, int64_t count, real *to,
                               int64_t stride) {
    const int64_t d = b->h->call->p->head_dim;
    return (product){keys,
                     panels,
                     to,
                     REAL_DTYPE,
                     SUM_STORE,
                     .rows = count,
                     .columns = b->columns,
                     .depth = d,
                     .a_row = d,
                     .a_step = 1,
                     .b_step = PANEL,
                     .b_panel = d * PANEL,
                     .c_row = stride};
}

void multiply_band(const band *b, const real *panels, const real *keys, int64_t count, real *to, int64_t stride) {
    const product p = band_product(b, panels, keys, count, to, stride);
    multiply_cached(&p);
}

static void apply_scale(const band *b, int64_t count, score_tile out) {
    const real scale = b->late_scale;
    for (real *scores = out.scores; count > 0; count--, scores += out.stride) {
        for (int64_t at = 0; at < b->columns; at += LANES) store(scores + at, load(scores + at) * scale);
    }
}

static void apply_cap(const band *b, int64_t count, score_tile out) {
    const real cap = (real)b->h->call->p->softcap;
    for (int64_t key = 0; key < count; key++) {
        for (int64_t at = key * out.stride; at < key * out.stride + b->columns; at += LANES) {
            vreal share = hyperbolic_tangent(load(out.scores + at) / cap);
            store(out.scores + at, share * cap);
            if (out.derivatives) store(out.derivatives + at, mul_add(-share, share, splat(1)));
        }
    }
}

static void add_slopes(const band *b, range tile, score_tile out) {
    for (int64_t column = 0; column < b->columns; column += LANES) {
        vreal slope = load(b->slopes + column), distance = {0};
        for (int lane = 0; lane < LANES; lane++)
            distance[lane] = (real)(tile.begin - b->queries[column + lane].position);
        real *at = out.scores + column;
        for (int64_t key = 0; key < length_of(tile); key++, at += out.stride)
            store(at, mul_add(slope, distance + (real)key, load(at)));
    }
}

static void add_mask(const band *b, int64_t count, score_tile out) {
    real *biases = out.mask + MASK_ITEMS / 2;
    transpose(REAL_BYTES, biases, b->columns * REAL_BYTES, out.mask, KEY_TILE * REAL_BYTES, b->columns,
              round_up(count, LANES));
    for (real *scores = out.scores; count > 0; count--, scores += out.stride, biases += b->columns)
        for (int64_t at = 0; at < b->columns; at += LANES)
            store(scores + at, with_mask(load(scores + at), load(biases + at)));
}

static void hide_outside_windows(const band *b, range tile, score_tile out) {
    const int64_t count = length_of(tile);
    for (int64_t column = 0; column < b->columns; column += LANES) {
        real begins[LANES], ends[LANES];
        for (int lane = 0; lane < LANES; lane++) {
            begins[lane] = (real)clamp_i64(b->queries[column + lane].keys.begin - tile.begin, 0, count);
            ends[lane] = (real)clamp_i64(b->queries[column + lane].keys.end - tile.begin, 0, count);
        }
        vreal key = splat(0), begin = load(begins), end = load(ends);
        for (real *at = out.scores + column; at < out.scores + count * out.stride; at += out.stride, key += 1)
            store(at, choose((key >= begin) & (key < end), load(at), splat(-INFINITY)));
    }
}

hiding score_band(const band *b, const real *keys, range tile, score_tile out) {
    const attention *call = b->h->call;
    hiding hides = call->mask ? stage_mask(b->h, b->queries, b->columns, tile, out.mask) : HIDES_NONE;
    if (hides == HIDES_ALL) return hides;
    product p = band_product(b, b->q, keys, length_of(tile), out.scores, out.stride);
    if (out.key_row) p.a_row = out.key_row;
    if (out.key_words) {
        p.a = out.key_words, p.a_row = word_row(p.depth), p.b = b->words;
        p.columns = PANEL, p.depth /= 2, p.words = b->rounding;
    }
    p.queue = out.queue;
    multiply_cached(&p);
    if (HAS_BF16_DOT && b->late_scale != 1) apply_scale(b, length_of(tile), out);
    if (call->p->softcap) apply_cap(b, length_of(tile), out);
    if (call->slopes) add_slopes(b, tile, out);
    if (call->mask && (hides || call->p->mask_dtype != FC_U8)) add_mask(b, length_of(tile), out);
    if (tile.begin >= b->common.begin && tile.end <= b->common.end) return hides;
    hide_outside_windows(b, tile, out);
    return HIDES_SOME;
}

FC_INLINE void weigh_columns(int vectors, bool in_words, band *b, int64_t column, const real *scores, real *weights,
                             int64_t stride, int64_t count, real *decay) {
    vreal tops[2][2], shifts[2], sums[2];
    UNROLL
    for (int v = 0; v < vectors; v++)
        tops[v][0] = tops[v][1] =
            greater_of(load(scores + (count - 1) * stride + column + v * LANES), load(b->maxima + column + v * LANES));
    for (int64_t at = column; at < (count - 1) * stride; at += 2 * stride) {
        UNROLL
        for (int v = 0; v < vectors; v++) {
            tops[v][0] = greater_of(tops[v][0], load(scores + at + v * LANES));
            tops[v][1] = greater_of(tops[v][1], load(scores + at + stride + v * LANES));
        }
    }
    UNROLL
    for (int v = 0; v < vectors; v++) {
        tops[v][0] = greater_of(tops[v][0], tops[v][1]);
        shifts[v] = softmax_shift(tops[v][0]);
        sums[v] = splat(0);
    }
    for (int64_t pair = 0; in_words && pair < count / 2; pair++) {
        UNROLL
        for (int v = 0; v < vectors; v++) {
            const int64_t at = pair * stride + column + v * LANES;
            const vreal earlier = rough_exp_weight(load(scores + at + pair * stride) - shifts[v]);
            const vreal later = rough_exp_weight(load(scores + at + (pair + 1) * stride) - shifts[v]);
            store(weights + at, rounded_steps(earlier, later));
            sums[v] = sums[v] + earlier + later;
        }
    }
    UNROLL
    for (int v = 0; v < vectors; v++) {
        if (!in_words || count % 2 == 0) break;
        const vreal last = rough_exp_weight(load(scores + (count - 1) * stride + column + v * LANES) - shifts[v]);
        store(weights + count / 2 * stride + column + v * LANES, rounded_steps(last, splat(0)));
        sums[v] += last;
    }
    for (int64_t at = column; !in_words && at < count * stride; at += stride) {
        UNROLL
        for (int v = 0; v < vectors; v++) {
            vreal weight = exp_weight(load(scores + at + v * LANES) - shifts[v]);
            store(weights + at + v * LANES, weight);
            sums[v] += weight;
        }
    }
    UNROLL
    for (int v = 0; v < vectors; v++, column += LANES) {
        vreal shrink = exp_weight(load(b->maxima + column) - shifts[v]);
        store(decay + column, shrink);
        store(b->maxima + column, tops[v][0]);
        store(b->sums + column, mul_add(load(b->sums + column), shrink, sums[v]));
    }
}

void weigh_band(band *b, const real *scores, real *weights, int64_t stride, int64_t count, real *decay) {
    int64_t column = 0;
    for (; column + 2 * LANES <= b->columns; column += 2 * LANES)
        weigh_columns(2, false, b, column, scores, weights, stride, count, decay);
    if (column < b->columns) weigh_columns(1, false, b, column, scores, weights, stride, count, decay);
}

void weigh_band_in_words(band *b, const real *scores, real *words, int64_t count, real *decay) {
    int64_t column = 0;
    for (; CAN_ROUND && column + 2 * LANES <= b->columns; column += 2 * LANES)
        weigh_columns(2, true, b, column, scores, words, PANEL, count, decay);
    if (CAN_ROUND && column < b->columns) weigh_columns(1, true, b, column, scores, words, PANEL, count, decay);
    for (column = b->columns; column < PANEL; column += LANES) {
        store(decay + column, splat(0));
        for (int64_t pair = 0; 2 * pair < count; pair++) store(words + pair * PANEL + column, splat(0));
    }
}
