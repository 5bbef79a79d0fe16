// Online-softmax attention with the queries in the vector lanes. Scores and results are held transposed, so
// maxima and sums are lane-wise, and keys and values are read as they lie, as the micro-kernel's left
// operand.
#include "kernels/attention/attention.h"
#include "kernels/convert.h"
#include "kernels/move/strided_copy.h"

enum { KEY_TILE = 16 * TILE_ROWS, QUERY_TILE = 128, PANELS = QUERY_TILE / PANEL };

// The running state of up to PANEL rows.
typedef struct {
    real maximum[PANEL], sum[PANEL];
    query queries[PANEL];
    int64_t rows, columns; // `columns` is `rows` rounded up to whole vectors
    real *q, *result;      // both [head_dim][PANEL]
} panel;

typedef struct {
    real *scores, *weights; // both [KEY_TILE][PANEL]
    real *keys, *values;    // widened tiles
    real *rows;             // [PANEL][head_dim]
} workspace;

typedef struct {
    const attention *call;
    int64_t tile_rows, tiles;
} plan;

static void open_panel(const attention *call, const workspace *w, panel *state, int64_t pair, int64_t first_row) {
    const int64_t d = call->p->head_dim;
    state->rows = min_i64(PANEL, call->rows - first_row);
    state->columns = round_up(state->rows, LANES);
    for (int64_t row = 0; row < state->columns; row++) {
        // Spare lanes repeat the last row.
        state->queries[row] = query_at(call, pair, first_row + min_i64(row, state->rows - 1));
        state->maximum[row] = -INFINITY;
        state->sum[row] = 0;
        widen(call->p->dtype, w->rows + row * d,
              element_at(call->p->dtype, operand(call->frame, QUERY), state->queries[row].index * d), d);
    }
    transpose(REAL_BYTES, state->q, PANEL * REAL_BYTES, w->rows, d * REAL_BYTES, state->columns, d);
    memset(state->result, 0, (size_t)d * PANEL * REAL_BYTES);
}

static void close_panel(const attention *call, const workspace *w, const panel *state) {
    const int64_t d = call->p->head_dim;
    for (int64_t column = 0; column < state->columns; column += LANES) {
        vreal scale = softmax_scale(load(state->sum + column));
        for (real *at = state->result + column; at < state->result + d * PANEL; at += PANEL)
            store(at, load(at) * scale);
    }
    transpose(REAL_BYTES, w->rows, d * REAL_BYTES, state->result, PANEL * REAL_BYTES, d, state->columns);
    for (int64_t row = 0; row < state->rows; row++)
        narrow(call->p->dtype, element_at(call->p->dtype, operand(call->frame, RESULT), state->queries[row].index * d),
               w->rows + row * d, d);
}

static void hide_outside_windows(const panel *state, real *scores, int64_t first, int64_t count) {
    for (int64_t column = 0; column < state->columns; column += LANES) {
        vreal begin = {0}, end = {0};
        for (int lane = 0; lane < LANES; lane++) {
            begin[lane] = (real)clamp_i64(state->queries[column + lane].begin - first, 0, count);
            end[lane] = (real)clamp_i64(state->queries[column + lane].end - first, 0, count);
        }
        vreal key = splat(0);
        for (real *at = scores + column; at < scores + count * PANEL; at += PANEL, key += 1)
            store(at, choose((key >= begin) & (key < end), load(at), splat(-INFINITY)));
    }
}

// Scales the scores, and folds them into the maxima and sums. `decay` is what earlier results must shrink by.
static void weigh(panel *state, const workspace *w, int64_t count, real *decay) {
    for (int64_t column = 0; column < state->columns; column += LANES) {
        const real *scores = w->scores + column;
        real *weights = w->weights + column;
        vreal previous = load(state->maximum + column), tops[2] = {previous, previous};
        for (int64_t key = 0; key < count; key += 2) {
            tops[0] = greater_of(load(scores + key * PANEL), tops[0]);
            tops[1] = greater_of(load(scores + min_i64(key + 1, count - 1) * PANEL), tops[1]);
        }
        vreal maximum = greater_of(tops[0], tops[1]), shift = softmax_shift(maximum), sum = splat(0);
        for (int64_t key = 0; key < count; key++) {
            vreal weight = exp_nonpositive(load(scores + key * PANEL) - shift, 0);
            store(weights + key * PANEL, weight);
            sum += weight;
        }
        vreal shrink = exp_nonpositive(previous - shift, 0);
        store(decay + column, shrink);
        store(state->maximum + column, maximum);
        store(state->sum + column, mul_add(load(state->sum + column), shrink, sum));
    }
}

static bool all_finite(const real *values, int64_t count) {
    vint bad = {0};
    for (int64_t at = 0; at < count; at += LANES)
        bad |= ~(absolute(load_some(REAL_DTYPE, values, at, min_i64(LANES, count - at))) < INFINITY);
    return !any_set(bad);
}

// The micro-kernel's sums in the micro-kernel's order, leaving out hidden keys, where 0 * NaN would leak.
FC_COLD void add_visible_values(const product *p, const real *scores) {
    for (int64_t row = 0; row < p->rows; row++) {
        for (int64_t column = 0; column < p->columns; column += LANES) {
            vreal sum = splat(0);
            for (int64_t key = 0; key < p->depth; key++) {
                vreal added =
                    mul_add(splat(p->a[key * p->a_step + row]), load((const real *)p->b + key * PANEL + column), sum);
                sum = choose(load(scores + key * PANEL + column) == -INFINITY, sum, added);
            }
            real *c = p->c + row * PANEL + column;
            store(c, mul_add(load(c), load(p->decay + column), sum));
        }
    }
}

static void attend(const attention *call, const workspace *w, panel *state, const real *keys, const real *values,
                   int64_t first, int64_t count) {
    const int64_t d = call->p->head_dim;
    multiply(&(product){keys, state->q, w->scores, REAL_DTYPE, SUM_STORE, .rows = count, .columns = state->columns,
                        .depth = d, .a_row = d, .a_step = 1, .b_step = PANEL, .c_row = PANEL});
    for (real *at = w->scores; at < w->scores + count * PANEL; at += LANES) store(at, load(at) * (real)call->p->scale);
    bool hides = first < state->queries[state->rows - 1].begin || first + count > state->queries[0].end;
    if (hides) hide_outside_windows(state, w->scores, first, count);

    real decay[PANEL];
    weigh(state, w, count, decay);
    product weighted = {values,
                        w->weights,
                        state->result,
                        REAL_DTYPE,
                        SUM_ADD,
                        .rows = d,
                        .columns = state->columns,
                        .depth = count,
                        .a_row = 1,
                        .a_step = d,
                        .b_step = PANEL,
                        .c_row = PANEL,
                        .decay = decay};
    if (hides && !all_finite(values, count * d))
        add_visible_values(&weighted, w->scores);
    else
        multiply(&weighted);
}

static void attend_tiles(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    const attention *call = job->call;
    const int64_t d = call->p->head_dim, panel_bytes = d * PANEL * REAL_BYTES;
    char *cursor = scratch;
    workspace w;
    w.scores = carve(&cursor, KEY_TILE * PANEL * REAL_BYTES);
    w.weights = carve(&cursor, KEY_TILE * PANEL * REAL_BYTES);
    w.keys = carve(&cursor, KEY_TILE * d * REAL_BYTES);
    w.values = carve(&cursor, KEY_TILE * d * REAL_BYTES);
    w.rows = carve(&cursor, panel_bytes);
    memset(w.scores, 0, KEY_TILE * PANEL * REAL_BYTES);
    panel states[PANELS];
    for (int index = 0; index < PANELS; index++) {
        states[index].q = carve(&cursor, panel_bytes);
        states[index].result = carve(&cursor, panel_bytes);
    }

    for (int64_t item = begin; item < end; item++) {
        // Later queries see more keys, so they go first.
        int64_t pair = item / job->tiles, first_row = (job->tiles - 1 - item % job->tiles) * job->tile_rows;
        int64_t rows = min_i64(job->tile_rows, call->rows - first_row), panels = ceil_div(rows, PANEL);
        for (int index = 0; index < panels; index++)
            open_panel(call, &w, &states[index], pair, first_row + index * PANEL);
        int64_t first = states[0].queries[0].begin, last = query_at(call, pair, first_row + rows - 1).end;
        for (int64_t stop; first < last; first = stop) {
            // Tiles start at fixed keys, so a row's sums do not depend on which rows share its tile.
            stop = min_i64((first / KEY_TILE + 1) * KEY_TILE, last);
            const real *keys = widened(call->p->kv_dtype, cache_at(call, KEY, pair, first), (stop - first) * d, w.keys);
            const real *values =
                widened(call->p->kv_dtype, cache_at(call, VALUE, pair, first), (stop - first) * d, w.values);
            for (panel *state = states; state < states + panels; state++) {
                int64_t from = max_i64(first, state->queries[0].begin),
                        to = min_i64(stop, state->queries[state->rows - 1].end);
                if (from < to)
                    attend(call, &w, state, keys + (from - first) * d, values + (from - first) * d, from, to - from);
            }
        }
        for (int index = 0; index < panels; index++) close_panel(call, &w, &states[index]);
    }
}

fc_status attend_in_tiles(const attention *call) {
    const int64_t d = call->p->head_dim, pairs = call->p->batch * call->p->kv_heads;
    int64_t tiles = max_i64(ceil_div(call->rows, QUERY_TILE), ceil_div(4 * fc_get_num_threads(), pairs));
    plan job = {call, round_up(ceil_div(call->rows, tiles), PANEL), 0};
    job.tiles = ceil_div(call->rows, job.tile_rows);
    int64_t items = 2 * KEY_TILE * (PANEL + d) + (2 * PANELS + 1) * PANEL * d;
    double cycles = (double)job.tile_rows * (double)(call->p->live_keys + 16) * (double)(d + 8) / LANES;
    return fc_parallel(attend_tiles, &job, pairs * job.tiles, cycles,
                       items * REAL_BYTES + (2 * PANELS + 5) * CACHE_LINE);
}
