// The gradients of attention. A band of rows first walks its keys for each row's maximum, sum and mean of
// E = grad . v. A second walk turns the scores into P and D, and adds their products to the gradients. A short walk's
// scores are kept for the second, and a long one's are computed again.
//
// dq sums over tiles of keys in order, and dk and dv over bands in order. So it makes no difference to the bits
// whether one thread does a whole KV head, or bands own dq and blocks of keys own dk and dv.
#include "kernels/attention/band.h"
#include "kernels/convert.h"

enum { GRAD = 5, FIRST_RESULT };

enum {
    STRIDE = WIDEST_BAND + CACHE_LINE / REAL_BYTES, // keeps a tile's rows out of each other's cache sets
    TILE_ITEMS = KEY_TILE * STRIDE,
    KEPT_TILES = 24,
    BLOCK_KEYS = 4 * KEY_TILE,
    WHOLE_HEAD_ITEMS = 1 << 18, // of dk or dv that a thread may hold in the working type
};

// What the first walk finds for a band: P = exp(score - shift) * scale, and D = P * (E - mean).
typedef struct {
    real shifts[WIDEST_BAND], scales[WIDEST_BAND], means[WIDEST_BAND];
} statistics;

typedef struct {
    attention call;
    const fc_buffer *grad;
    void *dq, *dk, *dv; // any may be absent
    int64_t bands, blocks, held_keys, kept_tiles;
    statistics *found; // for every band, if blocks of keys come later
} plan;

typedef struct {
    const plan *job;
    band band;
    statistics statistics;
    hiding hides[KEPT_TILES];
    real *q, *grad;               // [columns][head_dim]
    real *grad_panels, *dq;       // in panels
    real *k, *v, *dk, *dv, *kept; // `kept` has the scores, E and the cap's derivatives of each tile
    _Alignas(CACHE_LINE) real p[TILE_ITEMS], d[TILE_ITEMS], mask[MASK_ITEMS];
} workspace;

static int64_t workspace_bytes(const plan *job) {
    int64_t rows = 5 * WIDEST_BAND + 2 * KEY_TILE + 2 * job->held_keys;
    int64_t items = rows * job->call.p->head_dim + 3 * job->kept_tiles * TILE_ITEMS;
    return (int64_t)sizeof(workspace) + items * REAL_BYTES + 11 * CACHE_LINE;
}

static workspace *workspace_in(char *scratch, const plan *job) {
    const int64_t row_bytes = job->call.p->head_dim * REAL_BYTES;
    workspace *w = carve(&scratch, sizeof *w);
    w->job = job;
    real **banded[] = {&w->q, &w->grad, &w->grad_panels, &w->dq, &w->band.q};
    for (int at = 0; at < 5; at++) *banded[at] = carve(&scratch, WIDEST_BAND * row_bytes);
    w->k = carve(&scratch, KEY_TILE * row_bytes);
    w->v = carve(&scratch, KEY_TILE * row_bytes);
    w->dk = carve(&scratch, job->held_keys * row_bytes);
    w->dv = carve(&scratch, job->held_keys * row_bytes);
    w->kept = (real *)scratch;
    return w;
}

FC_INLINE range band_rows(const kv_head *h, int64_t index) {
    return (range){index * WIDEST_BAND, min_i64((index + 1) * WIDEST_BAND, h->rows)};
}

static void open_rows(workspace *w, const kv_head *h, int64_t index) {
    const fc_attention_params *p = h->call->p;
    open_band(&w->band, h, band_rows(h, index), false, w->q);
    for (int64_t row = 0; row < w->band.columns; row++)
        widen(p->dtype, w->grad + row * p->head_dim, query_row(p, w->job->grad, w->band.queries[row].index),
              p->head_dim);
    to_panels(&w->band, w->grad_panels, w->grad);
}

FC_INLINE bool needs_d(const plan *job) { return job->dq || job->dk; }

static hiding score(workspace *w, const real *keys, range tile, real *kept) {
    const band *b = &w->band;
    hiding hides = score_band(b, keys, tile, (score_tile){kept, kept + 2 * TILE_ITEMS, STRIDE, w->mask});
    if (hides != HIDES_ALL && needs_d(w->job))
        multiply_band(b, w->grad_panels, stage_cache(b->h, &b->h->call->v, tile, w->v), length_of(tile),
                      kept + TILE_ITEMS, STRIDE);
    return hides;
}

static bool keeps_scores(const workspace *w) {
    return (w->band.keys.end - 1) / KEY_TILE - w->band.keys.begin / KEY_TILE < w->job->kept_tiles;
}

static void find_statistics(workspace *w) {
    band *b = &w->band;
    statistics *found = &w->statistics;
    memset(found, 0, sizeof *found);
    int64_t slot = 0;
    EACH_TILE (tile, b->keys) {
        real *scores = w->kept + 3 * slot * TILE_ITEMS, decay[WIDEST_BAND];
        hiding hides = w->hides[slot] = score(w, stage_cache(b->h, &b->h->call->k, tile, w->k), tile, scores);
        slot += keeps_scores(w);
        if (hides == HIDES_ALL) continue;
        weigh_band(b, scores, w->p, STRIDE, length_of(tile), decay);
        for (int64_t column = 0; needs_d(w->job) && column < b->columns; column += LANES) {
            vreal sum = splat(0);
            for (int64_t at = column; at < length_of(tile) * STRIDE; at += STRIDE)
                sum += keep_where(load(scores + at) != -INFINITY, load(w->p + at) * load(scores + TILE_ITEMS + at));
            store(found->means + column, mul_add(load(found->means + column), load(decay + column), sum));
        }
    }
    for (int64_t column = 0; column < b->columns; column += LANES) {
        vreal sum = load(b->sums + column), scale = keep_where(sum != 0, 1 / sum);
        store(found->shifts + column, softmax_shift(load(b->maxima + column)));
        store(found->scales + column, scale);
        store(found->means + column, load(found->means + column) * scale);
    }
}

static void weigh_exactly(workspace *w, const real *scores, int64_t count) {
    const bool capped = w->job->call.p->softcap, with_d = needs_d(w->job);
    for (int64_t column = 0; column < w->band.columns; column += LANES) {
        const vreal shift = load(w->statistics.shifts + column), scale = load(w->statistics.scales + column);
        const vreal mean = load(w->statistics.means + column);
        for (int64_t at = column; at < count * STRIDE; at += STRIDE) {
            vint visible = load(scores + at) != -INFINITY;
            vreal p = exp_weight(load(scores + at) - shift) * scale;
            store(w->p + at, keep_where(visible, p));
            if (!with_d) continue;
            vreal d = p * (load(scores + TILE_ITEMS + at) - mean);
            store(w->d + at, keep_where(visible, capped ? d * load(scores + 2 * TILE_ITEMS + at) : d));
        }
    }
}

// `dk` and `dv` start at the first of `keys`.
static void add_gradients(workspace *w, range keys, bool scores_kept, real *dq, real *dk, real *dv) {
    const band *b = &w->band;
    const int64_t d = b->h->call->p->head_dim;
    const range seen = overlap(keys, b->keys);
    const bool finite_rows = !(dk || dv) || (all_finite(w->q, b->rows * d) && all_finite(w->grad, b->rows * d));
    int64_t slot = 0;
    EACH_TILE (tile, seen) {
        const int64_t count = length_of(tile), offset = (tile.begin - keys.begin) * d;
        const real *k = stage_cache(b->h, &b->h->call->k, tile, w->k);
        real *scores = w->kept + 3 * slot * TILE_ITEMS;
        hiding hides = scores_kept ? w->hides[slot++] : score(w, k, tile, scores);
        if (hides == HIDES_ALL) continue;
        weigh_exactly(w, scores, count);

        for (int64_t column = 0; dq && column < b->columns; column += PANEL) {
            product p = {
                k, w->d + column, dq + column * d, REAL_DTYPE, SUM_ADD, d, min_i64(PANEL, b->columns - column)};
            p.depth = count, p.a_row = 1, p.a_step = d, p.b_step = STRIDE, p.c_row = PANEL;
            if (hides && !all_finite(k, count * d))
                multiply_visible(&p, scores + column, false);
            else
                multiply_cached(&p);
        }
        real *sums[] = {dk, dv};
        for (int of_v = 0; of_v < 2; of_v++) {
            if (!sums[of_v]) continue;
            product p = {of_v ? w->p : w->d, of_v ? w->grad : w->q, sums[of_v] + offset, REAL_DTYPE, SUM_ADD, count, d};
            p.depth = b->rows, p.a_row = STRIDE, p.a_step = 1, p.b_step = p.c_row = d, p.b_panel = PANEL;
            if (finite_rows)
                multiply(&p);
            else
                multiply_visible(&p, scores, true);
        }
    }
}

// Finds a band's statistics and its dq, and adds its share to the whole of `dk` and `dv` if they are given.
static void walk_band(workspace *w, real *dk, real *dv) {
    const band *b = &w->band;
    const fc_attention_params *p = b->h->call->p;
    const int64_t d = p->head_dim;
    real *dq = w->job->dq ? w->dq : NULL;
    find_statistics(w);
    if (!dq && !dk && !dv) return;
    memset(w->dq, 0, (size_t)(WIDEST_BAND * d) * REAL_BYTES);
    add_gradients(w, (range){0, p->keys}, keeps_scores(w), dq, dk, dv);
    if (!dq) return;
    for (int64_t at = 0; at < WIDEST_BAND * d; at += LANES)
        store(dq + at, mul_add(load(dq + at), splat((real)p->scale), splat(0)));
    from_panels(b, w->q, dq, b->rows);
    for (int64_t row = 0; row < b->rows; row++)
        narrow(p->dtype, element_at(p->dtype, w->job->dq, b->queries[row].index * d), w->q + row * d, d);
}

FC_INLINE void *gradient_at(const kv_head *h, void *gradient, int64_t key) {
    const fc_attention_params *p = h->call->p;
    return element_at(p->kv_dtype, gradient, ((h->example * p->kv_heads + h->index) * p->keys + key) * p->head_dim);
}

// Zeroed sums for these keys of a gradient: the gradient itself if it has the working type, or else `held`.
static real *open_sums(const kv_head *h, void *gradient, range keys, real *held) {
    const fc_attention_params *p = h->call->p;
    if (!gradient) return NULL;
    real *sums = p->kv_dtype == REAL_DTYPE ? gradient_at(h, gradient, keys.begin) : held;
    return memset(sums, 0, (size_t)(length_of(keys) * p->head_dim) * REAL_BYTES);
}

static void close_sums(const kv_head *h, void *gradient, range keys, const real *sums) {
    const fc_attention_params *p = h->call->p;
    if (gradient && p->kv_dtype != REAL_DTYPE)
        narrow(p->kv_dtype, gradient_at(h, gradient, keys.begin), sums, length_of(keys) * p->head_dim);
}

FC_INLINE kv_head head_at(const plan *job, int64_t index) {
    return dense_head(&job->call, index / job->call.p->kv_heads, index % job->call.p->kv_heads);
}

static void own_bands(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    workspace *w = workspace_in(scratch, job);
    for (int64_t item = begin; item < end; item++) {
        const kv_head h = head_at(job, item / job->bands);
        open_rows(w, &h, item % job->bands);
        walk_band(w, NULL, NULL);
        if (job->found) job->found[item] = w->statistics;
    }
}

// A block is a whole head if the bands have not been walked before.
static void own_keys(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    workspace *w = workspace_in(scratch, job);
    for (int64_t item = begin; item < end; item++) {
        const int64_t head = item / job->blocks, first = item % job->blocks * BLOCK_KEYS, all = job->call.p->keys;
        const kv_head h = head_at(job, head);
        const range keys = {first, job->found ? min_i64(first + BLOCK_KEYS, all) : all};
        real *dk = open_sums(&h, job->dk, keys, w->dk), *dv = open_sums(&h, job->dv, keys, w->dv);
        for (int64_t index = 0; index < job->bands && !fc_interrupted(); index++) {
            if (!job->found) {
                open_rows(w, &h, index);
                walk_band(w, dk, dv);
            } else if (length_of(overlap(keys, keys_of(&h, band_rows(&h, index)))) > 0) {
                open_rows(w, &h, index);
                w->statistics = job->found[head * job->bands + index];
                add_gradients(w, keys, false, NULL, dk, dv);
            }
        }
        close_sums(&h, job->dk, keys, dk);
        close_sums(&h, job->dv, keys, dv);
    }
}

fc_status FC_NAME(attention_backward)(const fc_frame *frame) {
    const fc_attention_params *p = frame->params;
    plan job = {attention_of(frame), &frame->buffers[GRAD], .blocks = 1};
    void **results[] = {&job.dq, &job.dk, &job.dv};
    for (int which = 0, slot = FIRST_RESULT; which < 3; which++)
        if (p->gradients >> which & 1) *results[which] = operand(frame, slot++);

    const int64_t heads = p->batch * p->kv_heads, rows = job.call.group * p->queries, threads = fc_get_num_threads();
    const double cycles = 300 + 3 * (double)(rows + 8) * (double)(p->keys + 8) * (double)(p->head_dim + 8) / LANES;
    const bool direct = p->kv_dtype == REAL_DTYPE, of_keys = job.dk || job.dv;
    job.bands = ceil_div(rows, WIDEST_BAND);
    job.kept_tiles = clamp_i64(ceil_div(p->keys, KEY_TILE), 1, KEPT_TILES);
    // Walking twice costs nine products in place of five, so it must keep many more threads busy to pay.
    const bool balanced = 5 * round_up(heads, threads) <= 9 * heads || cycles < 1e5;
    if (of_keys && balanced && (direct || p->keys * p->head_dim <= WHOLE_HEAD_ITEMS)) {
        job.held_keys = direct ? 0 : p->keys;
        return fc_parallel(own_keys, &job, heads, cycles, workspace_bytes(&job));
    }
    if (of_keys && !(job.found = fc_scratch(SCRATCH_SHARED, heads * job.bands * (int64_t)sizeof(statistics))))
        return FC_NO_MEMORY;
    job.held_keys = direct ? 0 : BLOCK_KEYS;
    job.blocks = ceil_div(p->keys, BLOCK_KEYS);
    fc_status status =
        fc_parallel(own_bands, &job, heads * job.bands, cycles / (double)(job.bands + 1), workspace_bytes(&job));
    if (status || !of_keys) return status;
    return fc_parallel(own_keys, &job, heads * job.blocks, cycles / (double)(job.blocks + 1), workspace_bytes(&job));
}
