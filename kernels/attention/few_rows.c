// Attention for decoding, which is bound by the traffic of keys and values. Each KV head is read once, in its
// storage type, for all its rows. A long context is cut into pieces by its length alone; their results are
// merged in order, so any thread may take any piece.
#include "kernels/attention/attention.h"
#include "kernels/convert.h"

enum { KEY_TILE = 64, PIECE_KEYS = 512, MOST_PIECES = 64 };

// A piece leaves [rows][head_dim] unscaled results, then the rows' maxima, then their sums.
typedef struct {
    const attention *call;
    int64_t first_key, last_key, piece_keys, pieces, piece_items;
    real *partial;
} plan;

// Folds one row's scores into its maximum and sum, turns them into weights, and shrinks its result to match.
static void weigh(const attention *call, real *scores, int64_t count, real *maximum, real *sum, real *result) {
    vreal top = splat(*maximum), total = splat(0);
    for (int64_t key = 0; key < count; key += LANES) {
        vreal score = pad_tail(load(scores + key) * (real)call->p->scale, min_i64(LANES, count - key), -INFINITY);
        store(scores + key, score);
        top = greater_of(score, top);
    }
    real grown = max_lanes(top);
    vreal shift = softmax_shift(splat(grown));
    for (int64_t key = 0; key < count; key += LANES) {
        vreal weight = exp_nonpositive(load(scores + key) - shift, 0);
        store(scores + key, weight);
        total += weight;
    }
    if (grown != *maximum) {
        vreal shrink = exp_nonpositive(*maximum - shift, 0);
        for (int64_t at = 0, d = call->p->head_dim; at < d; at += LANES) {
            int64_t some = min_i64(LANES, d - at);
            store_some(REAL_DTYPE, result, at, some, load_some(REAL_DTYPE, result, at, some) * shrink);
        }
        *sum *= shrink[0];
        *maximum = grown;
    }
    *sum += sum_lanes(total);
}

// The rows of one query position see the same keys, so taking only those keeps hidden ones out altogether.
static void attend(const attention *call, int64_t pair, const real *q, real *state, int64_t row, int64_t rows,
                   int64_t first, int64_t count) {
    const int64_t d = call->p->head_dim;
    _Alignas(CACHE_LINE) real scores[FEW_QUERY_ROWS * KEY_TILE];
    real *maxima = state + call->rows * d + row, *sums = maxima + call->rows, *result = state + row * d;
    memset(scores, 0, (size_t)rows * KEY_TILE * REAL_BYTES);
    multiply_dots(&(product){q + row * d, cache_at(call, KEY, pair, first), scores, call->p->kv_dtype, SUM_STORE,
                             .rows = rows, .columns = count, .depth = d, .a_row = d, .b_step = d, .c_row = KEY_TILE});
    for (int64_t at = 0; at < rows; at++)
        weigh(call, scores + at * KEY_TILE, count, maxima + at, sums + at, result + at * d);
    multiply(&(product){scores, cache_at(call, VALUE, pair, first), result, call->p->kv_dtype, SUM_ADD, .rows = rows,
                        .columns = d, .depth = count, .a_row = KEY_TILE, .a_step = 1, .b_step = d, .b_panel = PANEL,
                        .c_row = d, .fetch = cache_at(call, VALUE, pair, first + KEY_TILE),
                        .fetch_panel = KEY_TILE * PANEL * dtype_size(call->p->kv_dtype)});
}

// Merges a KV head's pieces into the first, and writes the result.
static void merge(const plan *job, int64_t pair, real *states) {
    const attention *call = job->call;
    const int64_t d = call->p->head_dim;
    for (int64_t row = 0; row < call->rows; row++) {
        const real *maxima = states + call->rows * d + row, *sums = maxima + call->rows;
        real maximum = -INFINITY, sum = 0, shares[MOST_PIECES];
        for (int64_t piece = 0; piece < job->pieces; piece++)
            if (maxima[piece * job->piece_items] > maximum) maximum = maxima[piece * job->piece_items];
        for (int64_t piece = 0; piece < job->pieces; piece++) {
            shares[piece] = exp_nonpositive(maxima[piece * job->piece_items] - softmax_shift(splat(maximum)), 0)[0];
            sum += shares[piece] * sums[piece * job->piece_items];
        }
        real *result = states + row * d;
        for (int64_t at = 0; at < d; at += LANES) {
            int64_t some = min_i64(LANES, d - at);
            vreal total = splat(0);
            for (int64_t piece = 0; piece < job->pieces; piece++)
                total = mul_add(load_some(REAL_DTYPE, result, piece * job->piece_items + at, some),
                                splat(shares[piece]), total);
            store_some(REAL_DTYPE, result, at, some, total * softmax_scale(splat(sum)));
        }
        narrow(call->p->dtype,
               element_at(call->p->dtype, operand(call->frame, RESULT), query_at(call, pair, row).index * d), result,
               d);
    }
}

static void attend_pieces(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    const attention *call = job->call;
    const int64_t d = call->p->head_dim;
    real *q = (real *)scratch + job->piece_items;
    for (int64_t item = begin; item < end; item++) {
        int64_t pair = item / job->pieces, first = job->first_key + item % job->pieces * job->piece_keys;
        real *state = job->partial ? job->partial + item * job->piece_items : scratch;
        query queries[FEW_QUERY_ROWS];
        memset(state, 0, (size_t)job->piece_items * REAL_BYTES);
        for (int64_t row = 0; row < call->rows; row++) {
            queries[row] = query_at(call, pair, row);
            state[call->rows * d + row] = -INFINITY;
            widen(call->p->dtype, q + row * d,
                  element_at(call->p->dtype, operand(call->frame, QUERY), queries[row].index * d), d);
        }
        for (int64_t last = min_i64(first + job->piece_keys, job->last_key); first < last; first += KEY_TILE) {
            int64_t stop = min_i64(first + KEY_TILE, last);
            bool all_see_all = queries[call->rows - 1].begin <= first && queries[0].end >= stop;
            for (int64_t row = 0, rows = all_see_all ? call->rows : call->group; row < call->rows; row += rows) {
                int64_t from = max_i64(first, queries[row].begin), to = min_i64(stop, queries[row].end);
                if (from < to) attend(call, pair, q, state, row, rows, from, to - from);
            }
        }
        if (!job->partial) merge(job, pair, state);
    }
}

static void merge_pairs(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    for (int64_t pair = begin; pair < end; pair++)
        merge(job, pair, job->partial + pair * job->pieces * job->piece_items);
}

fc_status attend_few_rows(const attention *call) {
    const int64_t d = call->p->head_dim, pairs = call->p->batch * call->p->kv_heads;
    plan job = {
        .call = call, .first_key = query_at(call, 0, 0).begin, .last_key = query_at(call, 0, call->rows - 1).end};
    int64_t keys = max_i64(job.last_key - job.first_key, 1);
    job.piece_keys = round_up(ceil_div(keys, min_i64(ceil_div(keys, PIECE_KEYS), MOST_PIECES)), KEY_TILE);
    job.pieces = ceil_div(keys, job.piece_keys);
    job.piece_items = round_up(call->rows * (d + 2), CACHE_LINE / REAL_BYTES);
    if (job.pieces > 1 &&
        !(job.partial = fc_scratch(SCRATCH_SHARED, pairs * job.pieces * job.piece_items * REAL_BYTES)))
        return FC_NO_MEMORY;

    double cycles = 300 + (double)(min_i64(keys, job.piece_keys) * (call->rows + 2) * (d + 16)) / LANES;
    fc_status status = fc_parallel(attend_pieces, &job, pairs * job.pieces, cycles, 2 * job.piece_items * REAL_BYTES);
    if (status || !job.partial) return status;
    return fc_parallel(merge_pairs, &job, pairs, (double)(job.pieces * job.piece_items) / LANES, 0);
}
