// The forward driver, for dense and paged caches. A KV head with many rows is cut into tiles of rows. One with few is
// cut into pieces of its keys, by their number alone; the pieces' results are merged in order, so any thread may
// take any piece. If a result is not finite, the call runs again with smaller values, for that result alone.
#include "kernels/attention/attention.h"

#include <float.h>
#include <stdatomic.h>
#include <stdlib.h>

enum { MOST_TILES_IN_A_PIECE = 5, PIECES_WANTED = 16, MOST_PIECES = 64, MOST_ROWS_IN_PIECES = 64 };

typedef struct {
    kv_head head; // its first
    range keys;
    int64_t tile_rows, tiles, piece_keys, pieces;
    int64_t side_by_side;            // the heads in an item
    int64_t first_item, first_state; // after those of the sequences before it
} sequence;

typedef struct {
    attention call;
    const fc_buffer *out;
    real *lse;
    sequence *sequences; // one for all, unless each has its own length
    int64_t count, items, state_items;
    real *states;
    atomic_bool *not_finite; // some result is, though its weights are
} plan;

FC_INLINE int64_t state_items(int64_t rows, int64_t d) { return round_up(rows * (d + 2), CACHE_LINE / REAL_BYTES); }

// With one length for all, the one sequence's heads run on through the batch.
static kv_head head_of(const plan *job, const sequence *s, int64_t index) {
    const int64_t kv_heads = job->call.p->kv_heads;
    kv_head h = job->call.lengths ? s->head : dense_head(&job->call, index / kv_heads, 0);
    h.index = index % kv_heads;
    return h;
}

// Adding 0 gives a zero one sign, whatever the hidden values were. Only a row that saw nothing has a sum of 0.
FC_INLINE void store_row(fc_dtype dtype, const plan *job, void *out, const real *result, int64_t d, real sum) {
    const vreal scale = splat(1 / sum);
    vreal zeros = splat(0); // or NaN, once a result is not finite
    int64_t at = 0;
    if (sum == 0) {
        memset(out, 0, (size_t)(d * dtype_size(dtype)));
        return;
    }
    for (; at + LANES <= d; at += LANES) {
        const vreal x = load(result + at);
        store_some(dtype, out, at, LANES, mul_add(x, scale, splat(0)));
        zeros = (vreal)((vbits)zeros | (vbits)(x - x));
    }
    if (at < d) {
        const vreal x = load_some(REAL_DTYPE, result, at, d % LANES);
        store_some(dtype, out, at, d % LANES, mul_add(x, scale, splat(0)));
        zeros += x - x;
    }
    if (FC_UNLIKELY(any_set(zeros != zeros)) && !isnan(sum)) *job->not_finite = true;
}

FC_COLD void mend_row(fc_dtype dtype, void *out, const real *shrunk, int64_t d, real sum) {
    for (int64_t at = 0; at < d; at++) {
        if (isfinite(load_one(dtype, out, at)) || !isfinite(shrunk[at])) continue;
        // A mean of finite values is finite, however it was rounded.
        const real largest = BY_TYPE(FLT_MAX, DBL_MAX), mean = shrunk[at] / sum / VALUE_SHRINKING;
        const real result = mean > largest ? largest : mean < -largest ? -largest : mean;
        narrow(dtype, element_at(dtype, out, at), &result, 1);
    }
}

static void finish(const plan *job, const kv_head *h, range rows, partial state) {
    const fc_attention_params *p = job->call.p;
    const row_places places = places_of(h, job->out, p->value_dim);
    for (int64_t row = 0; row < length_of(rows); row++) {
        const query q = query_at(h, rows.begin + row);
        const real sink = job->call.sinks ? load_one(p->sinks_dtype, job->call.sinks, q.head) : -INFINITY;
        real top = state.maxima[row], sum = state.sums[row], divisor = sum;
        if (sink != -INFINITY) {
            // The second term makes a sink of +inf NaN.
            const real smaller = BY_TYPE(expf, exp)(-BY_TYPE(fabsf, fabs)(sink - top)) + (sink - sink);
            const bool leads = sink > top;
            sum = leads ? sum * smaller + 1 : sum + smaller;
            if (divisor != 0) divisor = leads ? sum / smaller : sum;
            top = leads ? sink : top;
        }
        void *out = place_of(h, places, &q);
        const real *result = state.results + row * p->value_dim;
        if (FC_UNLIKELY(job->call.shrinks)) {
            mend_row(p->dtype, out, result, p->value_dim, divisor);
            continue;
        }
        WITH_DTYPE(p->dtype, store_row, job, out, result, p->value_dim, divisor);
        if (job->lse) job->lse[q.index] = top + BY_TYPE(logf, log)(sum);
    }
}

static void merge(partial into, partial from, int64_t rows, int64_t d) {
    for (int64_t row = 0; row < rows; row++) {
        vreal maximum = greater_of(splat(into.maxima[row]), splat(from.maxima[row])), shift = softmax_shift(maximum);
        vreal ours = exp_weight(into.maxima[row] - shift), theirs = exp_weight(from.maxima[row] - shift);
        into.maxima[row] = maximum[0];
        into.sums[row] = into.sums[row] * ours[0] + from.sums[row] * theirs[0];
        for (int64_t at = row * d, end = at + d; at < end; at += LANES) {
            int64_t lanes = min_i64(LANES, end - at);
            vreal added = load_some(REAL_DTYPE, from.results, at, lanes) * theirs;
            store_some(REAL_DTYPE, into.results, at, lanes,
                       mul_add(load_some(REAL_DTYPE, into.results, at, lanes), ours, added));
        }
    }
}

static const sequence *owner_of(const plan *job, int64_t item) {
    int64_t low = 0;
    for (int64_t high = job->count; high - low > 1;) {
        int64_t middle = (low + high) / 2;
        *(job->sequences[middle].first_item <= item ? &low : &high) = middle;
    }
    return &job->sequences[low];
}

static real *piece_state(const plan *job, const sequence *s, int64_t piece) {
    return job->states + s->first_state + piece * state_items(s->head.rows, job->call.p->value_dim);
}

typedef struct {
    const sequence *s;
    kv_head h;
    range rows, keys;
    real *states; // if it is a piece
} task;

static task task_at(const plan *job, int64_t item) {
    const sequence *s = owner_of(job, item);
    const int64_t number = item - s->first_item, parts = s->tiles * s->pieces, part = number % parts;
    const int64_t index = number / parts * s->side_by_side;
    // Later queries see more keys, so they go first.
    task t = {s, head_of(job, s, index), {s->pieces > 1 ? 0 : (parts - 1 - part) * s->tile_rows}};
    t.rows.end = min_i64(t.rows.begin + s->tile_rows, t.h.rows);
    t.keys = keys_of(&t.h, t.rows);
    if (s->pieces > 1) {
        const int64_t first = t.keys.begin / KEY_TILE * KEY_TILE + part * s->piece_keys;
        t.keys = overlap(t.keys, (range){first, first + s->piece_keys});
        t.states = piece_state(job, s, index * s->pieces + part);
    }
    return t;
}

// Only where each query's heads lie side by side.
static spaced_rows rows_to_fetch(const task *t, const fc_buffer *rows, int64_t width, bool for_writing) {
    const int64_t group = t->h.call->group, bytes = width * dtype_size(t->h.call->p->dtype);
    const row_places places = places_of(&t->h, rows, width);
    if (group > 1 && places.head != bytes) return (spaced_rows){0};
    const query first = query_at(&t->h, t->rows.begin / group * group);
    return (spaced_rows){place_of(&t->h, places, &first), places.query, group * bytes,
                         ceil_div(length_of(t->rows), group), for_writing};
}

// Meanwhile it prefetches its own results, and what the next item starts with.
static void attend_many_rows(const plan *job, task t, int64_t next_item, partial state, char *scratch) {
    const attention *call = &job->call;
    fetch_queue queue = {.runs[2] = rows_to_fetch(&t, job->out, call->p->value_dim, true)};
    const char *starts[2][KEY_TILE];
    if (next_item < job->items) {
        const task next = task_at(job, next_item);
        queue.runs[3] = rows_to_fetch(&next, call->q, call->p->head_dim, false);
        queue.runs[4] = keys_to_fetch(&next.h, &call->k, tile_from(next.keys.begin, next.keys), starts[0]);
        queue.runs[5] = keys_to_fetch(&next.h, &call->v, tile_from(next.keys.begin, next.keys), starts[1]);
    }
    attention unmasked = *call;
    unmasked.mask = NULL;
    range visible[QUERY_TILE];
    if (call->mask && trim_padding(&t.h, &t.keys))
        t.h.call = &unmasked;
    else if (call->mask && mask_as_ranges(&t.h, t.rows, &t.keys, visible))
        t.h.call = &unmasked, t.h.visible = visible, t.h.first_row = t.rows.begin;
    attend_in_bands(&t.h, t.rows, t.keys, state, &queue, scratch);
}

static void attend_items(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    const int64_t d = job->call.p->value_dim;
    char *rest = (char *)((real *)scratch + job->state_items);
    for (int64_t item = begin; item < end; item++) {
        task t = task_at(job, item);
        real *states = t.states ? t.states : scratch;
        const int64_t rows = length_of(t.rows), stride = t.s->pieces * state_items(rows, d);
        if (t.h.rows <= FEW_QUERY_ROWS)
            attend_few_rows(&t.h, t.s->side_by_side, t.keys, states, stride, rest);
        else
            attend_many_rows(job, t, item + 1, state_at(states, rows, d), rest);
        for (int64_t at = 0; !t.states && at < t.s->side_by_side; at++, t.h.index++)
            finish(job, &t.h, t.rows, state_at(states + at * stride, rows, d));
    }
}

static void merge_heads(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    const fc_attention_params *p = job->call.p;
    for (int64_t item = begin; item < end; item++) {
        const sequence *s = &job->sequences[job->call.lengths ? item / p->kv_heads : 0];
        if (s->pieces == 1) continue;
        const int64_t index = job->call.lengths ? item % p->kv_heads : item;
        const kv_head h = head_of(job, s, index);
        partial first = state_at(piece_state(job, s, index * s->pieces), h.rows, p->value_dim);
        for (int64_t piece = 1; piece < s->pieces; piece++)
            merge(first, state_at(piece_state(job, s, index * s->pieces + piece), h.rows, p->value_dim), h.rows,
                  p->value_dim);
        finish(job, &h, (range){0, h.rows}, first);
    }
}

// How many tiles of each head's rows keep the threads busy. Each tile reads, and may code, all the keys again.
static int64_t tiles_for_threads(const fc_attention_params *p, int64_t rows) {
    const int64_t threads = fc_get_num_threads(), heads = p->batch * p->kv_heads;
    const int64_t most = threads > 1 ? ceil_div(4 * threads, heads) : 1, rows_for_keys = p->rounding ? 10 : 4;
    if (p->window_right >= 0 || p->ragged) return most; // The tiles differ in cost, so many are needed.
    int64_t best = 1, least = INT64_MAX;
    for (int64_t tiles = ceil_div(rows, QUERY_TILE), last = tiles + most; tiles <= last; tiles++) {
        const int64_t tile_rows = round_up(ceil_div(rows, tiles), PANEL), items = heads * ceil_div(rows, tile_rows);
        const int64_t span = ceil_div(items, threads) * (tile_rows + rows_for_keys);
        if (span < least) least = span, best = tiles;
    }
    return best;
}

// Tiles, unlike pieces, leave the bits alone. So pieces depend on neither the threads nor the batch.
static void cut(sequence *s, const fc_attention_params *p) {
    const int64_t rows = s->head.rows;
    s->pieces = 1;
    if (rows == 0) return;
    s->keys = keys_of(&s->head, (range){0, rows});
    const int64_t keys = max_i64(s->keys.end - s->keys.begin / KEY_TILE * KEY_TILE, 1);
    // More rows make a piece's state larger, so there are fewer of them.
    const int64_t weight = rows <= FEW_QUERY_ROWS ? 1 : 4;
    if (rows <= MOST_ROWS_IN_PIECES) {
        const int64_t tiles =
            rows > FEW_QUERY_ROWS ? MOST_TILES_IN_A_PIECE : ceil_div(p->kv_heads * keys, PIECES_WANTED * KEY_TILE);
        const int64_t most_keys = min_i64(tiles, MOST_TILES_IN_A_PIECE) * KEY_TILE * weight;
        int64_t pieces = min_i64(ceil_div(keys, most_keys), MOST_PIECES / weight);
        s->piece_keys = round_up(ceil_div(keys, pieces), KEY_TILE);
        s->pieces = ceil_div(keys, s->piece_keys);
    }
    int64_t tiles =
        s->pieces > 1 || rows <= FEW_QUERY_ROWS ? 1 : max_i64(ceil_div(rows, QUERY_TILE), tiles_for_threads(p, rows));
    s->tile_rows = round_up(ceil_div(rows, tiles), PANEL);
    s->tiles = ceil_div(rows, s->tile_rows);
}

static fc_status attend_sequences(plan *job) {
    const fc_attention_params *p = job->call.p;
    const int64_t d = p->value_dim, widest = max_i64(d, p->head_dim), all_heads = p->batch * p->kv_heads,
                  heads = all_heads / job->count;
    int64_t items = 0, states = 0, bytes = 0;
    double cycles = 0;
    for (sequence *s = job->sequences; s < job->sequences + job->count; s++) {
        cut(s, p);
        s->first_item = items;
        s->first_state = states;
        const bool plenty = p->batch * s->pieces >= 2 * fc_get_num_threads() - 1;
        const bool interleaved = job->call.k.head < job->call.k.key && !job->call.mask;
        s->side_by_side = interleaved && s->head.rows <= FEW_QUERY_ROWS && plenty ? p->kv_heads : 1;
        items += heads / s->side_by_side * s->tiles * s->pieces;
        states += s->pieces > 1 ? heads * s->pieces * state_items(s->head.rows, d) : 0;
        job->state_items =
            max_i64(job->state_items, s->side_by_side * state_items(min_i64(s->head.rows, QUERY_TILE), d));
        bytes = max_i64(bytes, s->head.rows <= FEW_QUERY_ROWS ? few_rows_scratch(widest, s->side_by_side)
                                                              : bands_scratch(widest));
        cycles +=
            (double)heads * (double)(s->head.rows + 2) * (double)(length_of(s->keys) + 16) * (double)(widest + 16);
    }
    if ((job->items = items) == 0) return FC_OK;
    if (states && !(job->states = fc_scratch(SCRATCH_SHARED, states * REAL_BYTES))) return FC_NO_MEMORY;
    fc_status status =
        fc_parallel(attend_items, job, items, cycles / LANES / (double)items, job->state_items * REAL_BYTES + bytes);
    if (status || !states) return status;
    return fc_parallel(merge_heads, job, all_heads, 2.0 * (double)states / (double)all_heads / LANES, 0);
}

enum { TABLE = 4, SINKS, LENGTHS, QUERY_LENGTHS };

// A ragged batch's queries lie end to end.
static fc_status attend_all(plan *job, const fc_frame *frame) {
    const fc_attention_params *p = job->call.p;
    job->call.sinks = operand(frame, SINKS), job->call.lengths = operand(frame, LENGTHS);
    job->count = job->call.lengths ? p->batch : 1;
    sequence few[4] = {0};
    if (!(job->sequences = job->count <= 4 ? few : calloc((size_t)job->count, sizeof(sequence)))) return FC_NO_MEMORY;
    for (int64_t example = 0, tokens = 0; example < job->count; example++) {
        kv_head h = dense_head(&job->call, example, 0);
        if (p->ragged) {
            const int64_t queries = index_at(p->query_lengths_dtype, operand(frame, QUERY_LENGTHS), example);
            h.first_query = tokens * p->heads, h.head_step = 1, h.query_step = p->heads;
            h.rows = job->call.group * queries, h.first_position = h.live_keys - queries;
            tokens += queries;
        }
        job->sequences[example].head = h;
    }
    atomic_bool not_finite = false;
    job->not_finite = &not_finite;
    fc_status status = attend_sequences(job);
    if (!status && not_finite) {
        job->call.shrinks = true;
        status = attend_sequences(job);
    }
    if (job->sequences != few) free(job->sequences);
    return status;
}

fc_status FC_NAME(attention)(const fc_frame *frame) {
    enum { OUT = LENGTHS + 1, LSE };
    plan job = {attention_of(frame), &frame->buffers[OUT], frame->count > LSE ? operand(frame, LSE) : NULL};
    return attend_all(&job, frame);
}

fc_status FC_NAME(paged_attention)(const fc_frame *frame) {
    plan job = {attention_of(frame), &frame->buffers[QUERY_LENGTHS + 1]};
    job.call.mask = NULL;
    job.call.table = operand(frame, TABLE);
    return attend_all(&job, frame);
}
