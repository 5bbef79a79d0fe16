// LSTM and GRU. x's terms of every gate come ready, so each step is one product of the state, and then the gates.
// Threads take directions and runs of rows. If those are too few, they share each step's product instead.
#include "kernels/convert.h"
#include "kernels/matmul/block.h"
#include "native/indices.h"
#include "native/math/activations.h"
#include "native/math/tanh.h"

enum { INPUTS, WEIGHT, BIAS, FIRST_H, FIRST_C, LENGTHS, OUT, LAST_H, LAST_C };
enum { MOST_ROWS = 48, SHARED_COLUMNS = STREAMED_VECTORS * LANES, SHARED_WEIGHT_BYTES = 128 << 10 };

typedef struct {
    const fc_frame *frame;
    const void *panels;
    int64_t columns, padded_columns, row_blocks;
    bool shares_steps;
} plan;

// Some rows of one direction. Every row of these arrays has room for a whole last vector.
typedef struct {
    int64_t bytes, state_row, sums_row;
    real *h, *c, *sums, *later_sums, *bias, *inputs, *staging;
    int64_t *lengths;
    int64_t direction, first, rows;
} sequences;

static sequences lay_out_sequences(const plan *job, char *memory) {
    const fc_recurrence_params *p = job->frame->params;
    const int64_t rows = min_i64(p->batch, MOST_ROWS);
    sequences s = {0, padded_stride(p->hidden), padded_stride(job->padded_columns + LANES)};
    s.h = place(memory, &s.bytes, rows * s.state_row * REAL_BYTES);
    s.c = place(memory, &s.bytes, rows * s.state_row * REAL_BYTES); // or the reset state of FC_GRU_RESET_FIRST
    s.sums = place(memory, &s.bytes, rows * s.sums_row * REAL_BYTES);
    s.later_sums = place(memory, &s.bytes, rows * s.sums_row * REAL_BYTES);
    s.bias = place(memory, &s.bytes, s.sums_row * REAL_BYTES);
    s.inputs = place(memory, &s.bytes, s.sums_row * REAL_BYTES);
    s.lengths = place(memory, &s.bytes, rows * 8);
    s.staging = place(memory, &s.bytes, 0); // what lies before it starts as zeros
    s.bytes += STAGING_ITEMS * REAL_BYTES;
    return s;
}

static void multiply_columns(const void *context, int64_t begin, int64_t end, void *scratch) {
    block work = *(const block *)context;
    const int64_t first = begin * SHARED_COLUMNS;
    work.b = corner(work.b, 0, first), work.sums += first, work.bias += first;
    work.columns = min_i64(end * SHARED_COLUMNS, work.columns) - first;
    work.staging = scratch;
    compute_by_panels(&work);
}

// The bias plus the product of `state`, in at least columns [first, last) of `sums`.
static fc_status multiply_state(const plan *job, const sequences *s, const real *state, real *sums, int64_t first,
                                int64_t last) {
    const fc_recurrence_params *p = job->frame->params;
    const matrix weight = packed_matrix(job->panels, p->dtype, p->hidden);
    first = first / PANEL * PANEL;
    const block work = {{state, REAL_DTYPE, false, s->state_row, 1},
                        corner(weight, 0, s->direction * job->padded_columns + first),
                        s->rows,
                        round_up(last, PANEL) - first,
                        p->hidden,
                        sums + first,
                        s->sums_row,
                        .bias = s->bias + first};
    const int64_t pieces = ceil_div(work.columns, SHARED_COLUMNS);
    if (job->shares_steps)
        return fc_parallel(multiply_columns, &work, pieces,
                           (double)((s->rows + 4) * SHARED_COLUMNS * p->hidden) / LANES, STAGING_ITEMS * REAL_BYTES);
    multiply_columns(&work, 0, pieces, s->staging);
    return FC_OK;
}

// The terms from x of a row's step, with the place of its result. NULL if the row has ended.
static const real *inputs_of(const plan *job, const sequences *s, int64_t row, int64_t step, int64_t *result) {
    const fc_recurrence_params *p = job->frame->params;
    if (step >= s->lengths[row]) return NULL;
    const bool backwards = s->direction || p->reverse;
    const int64_t time = backwards ? s->lengths[row] - 1 - step : step, size = dtype_size(p->input_dtype);
    const int64_t index = (time * p->batch + s->first + row) * p->directions + s->direction;
    const void *inputs = element_at(p->input_dtype, operand(job->frame, INPUTS), index * job->columns);
    fetch_run(inputs, (backwards ? -1 : 1) * p->batch * p->directions * job->columns * size, job->columns * size);
    widen(p->input_dtype, s->inputs, inputs, job->columns);
    *result = index * p->hidden;
    return s->inputs;
}

// Sums become gates in loops of their own, which overlap far better than one long chain would.
FC_INLINE void open_gates(vreal (*function)(vreal), real *to, const real *x, const real *sums, int64_t count) {
    for (int64_t at = 0; at < count; at += LANES) store(to + at, function(load(x + at) + load(sums + at)));
}

// `gates` may be overwritten up to a vector past each gate's end, so they are opened in order.
static void advance_lstm(int64_t hidden, const real *x, const real *sums, real *gates, real *h, real *c) {
    open_gates(sigmoid, gates, x, sums, 2 * hidden);
    open_gates(hyperbolic_tangent, gates + 2 * hidden, x + 2 * hidden, sums + 2 * hidden, hidden);
    open_gates(sigmoid, gates + 3 * hidden, x + 3 * hidden, sums + 3 * hidden, hidden);
    for (const real *gate = gates; gate < gates + hidden; gate += LANES, h += LANES, c += LANES) {
        const vreal cell = mul_add(load(gate + hidden), load(c), load(gate) * load(gate + 2 * hidden));
        store(c, cell);
        store(h, load(gate + 3 * hidden) * hyperbolic_tangent(cell));
    }
}

static void advance_gru(int64_t hidden, bool resets, const real *x, const real *new_sums, const real *gates, real *h) {
    for (int64_t at = 0; at < hidden; at += LANES) {
        const vreal reset = resets ? load(gates + at) : splat(1);
        const vreal candidate = hyperbolic_tangent(mul_add(reset, load(new_sums + at), load(x + 2 * hidden + at)));
        store(h + at, mul_add(load(gates + hidden + at), load(h + at) - candidate, candidate));
    }
}

static fc_status advance(const plan *job, const sequences *s, int64_t step) {
    const fc_recurrence_params *p = job->frame->params;
    const int64_t hidden = p->hidden;
    const bool resets_first = p->cell == FC_GRU_RESET_FIRST;
    int64_t result;
    fc_status status = multiply_state(job, s, s->h, s->sums, 0, resets_first ? 2 * hidden : job->columns);
    for (int64_t row = 0; resets_first && row < s->rows; row++) {
        const real *x = inputs_of(job, s, row, step, &result), *h = s->h + row * s->state_row;
        real *gates = s->sums + row * s->sums_row;
        if (x) open_gates(sigmoid, gates, x, gates, 2 * hidden);
        for (int64_t at = 0; x && at < hidden; at += LANES)
            store(s->c + row * s->state_row + at, load(gates + at) * load(h + at));
    }
    if (resets_first && !status) status = multiply_state(job, s, s->c, s->later_sums, 2 * hidden, job->columns);
    for (int64_t row = 0; row < s->rows; row++) {
        const real *x = inputs_of(job, s, row, step, &result), *sums = s->sums + row * s->sums_row;
        real *h = s->h + row * s->state_row, *later = s->later_sums + row * s->sums_row;
        if (!x) continue;
        if (p->cell == FC_LSTM) {
            advance_lstm(hidden, x, sums, later, h, s->c + row * s->state_row);
        } else if (resets_first) {
            advance_gru(hidden, false, x, later + 2 * hidden, sums, h);
        } else {
            open_gates(sigmoid, later, x, sums, 2 * hidden);
            advance_gru(hidden, true, x, sums + 2 * hidden, later, h);
        }
        narrow(p->dtype, element_at(p->dtype, operand(job->frame, OUT), result), h, hidden);
    }
    return status;
}

static void *state_at(const plan *job, const sequences *s, int slot, int64_t row) {
    const fc_recurrence_params *p = job->frame->params;
    if (slot >= job->frame->count || !operand(job->frame, slot)) return NULL;
    return element_at(p->dtype, operand(job->frame, slot), (s->direction * p->batch + s->first + row) * p->hidden);
}

static fc_status run_sequences(const plan *job, int64_t item, char *memory) {
    const fc_frame *frame = job->frame;
    const fc_recurrence_params *p = frame->params;
    sequences s = lay_out_sequences(job, memory);
    s.direction = item / job->row_blocks, s.first = part_start(p->batch, job->row_blocks, 1, item % job->row_blocks);
    s.rows = part_start(p->batch, job->row_blocks, 1, item % job->row_blocks + 1) - s.first;
    memset(memory, 0, (size_t)((char *)s.staging - memory));
    if (operand(frame, BIAS))
        widen(p->dtype, s.bias, element_at(p->dtype, operand(frame, BIAS), s.direction * job->columns), job->columns);
    int64_t longest = 0;
    void *state;
    for (int64_t row = 0; row < s.rows; row++) {
        if ((state = state_at(job, &s, FIRST_H, row))) widen(p->dtype, s.h + row * s.state_row, state, p->hidden);
        if ((state = state_at(job, &s, FIRST_C, row))) widen(p->dtype, s.c + row * s.state_row, state, p->hidden);
        const void *lengths = operand(frame, LENGTHS);
        s.lengths[row] =
            lengths ? clamp_i64(index_at(p->index_dtype, lengths, s.first + row), 0, p->length) : p->length;
        longest = max_i64(longest, s.lengths[row]);
        for (int64_t time = s.lengths[row]; time < p->length; time++) {
            const int64_t index = (time * p->batch + s.first + row) * p->directions + s.direction;
            memset(element_at(p->dtype, operand(frame, OUT), index * p->hidden), 0,
                   (size_t)(p->hidden * dtype_size(p->dtype)));
        }
    }
    fc_status status = FC_OK;
    for (int64_t step = 0; !status && step < longest; step++)
        status = fc_interrupted() ? FC_INTERRUPTED : advance(job, &s, step);
    for (int64_t row = 0; row < s.rows; row++) {
        if ((state = state_at(job, &s, LAST_H, row))) narrow(p->dtype, state, s.h + row * s.state_row, p->hidden);
        if ((state = state_at(job, &s, LAST_C, row))) narrow(p->dtype, state, s.c + row * s.state_row, p->hidden);
    }
    return status;
}

static void run_items(const void *context, int64_t begin, int64_t end, void *scratch) {
    for (int64_t item = begin; item < end; item++) run_sequences(context, item, scratch);
}

static fc_status pack_weight(plan *job) {
    const fc_recurrence_params *p = job->frame->params;
    const int64_t bytes = job->padded_columns * p->hidden * dtype_size(p->dtype);
    char *panels = fc_scratch(SCRATCH_OUTER, p->directions * bytes);
    fc_status status = panels ? FC_OK : FC_NO_MEMORY;
    bool no_specials;
    for (int64_t direction = 0; !status && direction < p->directions; direction++) {
        const void *weight = element_at(p->dtype, job->panels, direction * job->columns * p->hidden);
        status = pack_matrix(panels + direction * bytes, (matrix){weight, p->dtype, false, 1, p->hidden}, p->hidden,
                             job->columns, &no_specials);
    }
    job->panels = panels;
    return status;
}

fc_status FC_NAME(recurrence)(const fc_frame *frame) {
    const fc_recurrence_params *p = frame->params;
    plan job = {frame, operand(frame, WEIGHT), (p->cell == FC_LSTM ? 4 : 3) * p->hidden};
    job.padded_columns = round_up(job.columns, PANEL);
    fc_status status = p->packed ? FC_OK : pack_weight(&job);
    if (status) return status;

    // Rows that take a step together share the reading of the weight, which is what a few rows wait for.
    const int64_t ways = ceil_div(fc_get_num_threads(), p->directions);
    const bool is_large = job.columns * p->hidden * dtype_size(p->dtype) >= SHARED_WEIGHT_BYTES;
    job.shares_steps = ways > 1 && is_large && p->batch < TILE_ROWS * ways;
    job.row_blocks = max_i64(ceil_div(p->batch, MOST_ROWS), job.shares_steps ? 1 : min_i64(ways, p->batch));
    const int64_t items = p->directions * job.row_blocks, bytes = lay_out_sequences(&job, NULL).bytes;
    const double step_cycles = 200 + (double)((p->batch / job.row_blocks + 4) * job.columns * p->hidden) / (2 * LANES);
    if (!job.shares_steps) return fc_parallel(run_items, &job, items, step_cycles * (double)(p->length + 1), bytes);
    char *memory = fc_scratch(SCRATCH_SHARED, bytes);
    for (int64_t item = 0; !status && item < items; item++)
        status = memory ? run_sequences(&job, item, memory) : FC_NO_MEMORY;
    return status;
}
