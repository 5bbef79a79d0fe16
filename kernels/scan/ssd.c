// Mamba-2's scan. A chunk of steps is four products on the GEMM micro-kernel, with time in the lanes. The chunk's
// length is fixed, so the caller's chunk_size cannot change a bit. Decays are running products within the chunk:
// differences of running sums would lose their digits.
#include "kernels/matmul/micro.h"
#include "kernels/move/strided_copy.h"
#include "kernels/scan/scan.h"
#include "native/math/exp.h"

enum { CHUNK = PANEL > 16 ? PANEL : 16, FEW_STEPS = CHUNK / 4, PADDING = CACHE_LINE / REAL_BYTES };
enum { MOST_ROWS = 96, ROWS_AT_ONCE = 2 * TILE_ROWS, X_ROW = MOST_ROWS + PADDING };

typedef struct {
    const fc_frame *frame;
    int64_t rows, blocks;  // how the head dimension is cut
    int64_t width, stride; // of a row of the state, b or c: in whole panels, and with padding
} plan;

// Some rows of one head's state, and a chunk of its inputs.
typedef struct {
    _Alignas(CACHE_LINE) real steps[CHUNK], decays[CHUNK], x[CHUNK * X_ROW], y[CHUNK * X_ROW];
    real from_start[CHUNK];       // the decay of the incoming state, up to each step
    real mixing[CHUNK * CHUNK];   // in panels: what x of each step adds to y of each step
    real y_panels[CHUNK * X_ROW]; // in panels of [row][PANEL]
    real *state, *b, *c, *c_panels, *to_end;
    int64_t rows, count, shared_at; // `shared_at` is where the chunk starts in b and c
} chunk;

static void read_shared(const plan *job, const chunk *w, int slot, int64_t time, real *to) {
    const fc_scan_params *p = job->frame->params;
    read_input(job->frame, slot, w->shared_at + time * p->groups * p->state_dim, p->state_dim, to);
}

static void step_by_step(const plan *job, chunk *w) {
    for (int64_t time = 0; time < w->count; time++) {
        const real *b = w->b, *c = w->c;
        read_shared(job, w, B, time, w->b);
        read_shared(job, w, C, time, w->c);
        const vreal decay = splat(w->decays[time]);
        const int64_t n = ((const fc_scan_params *)job->frame->params)->state_dim;
        for (int64_t row = 0; row < w->rows; row++) {
            real *state = w->state + row * job->stride;
            const vreal input = splat(w->steps[time] * w->x[time * X_ROW + row]);
            vreal sums[2] = {0};
            int64_t at = 0;
            for (; at + 2 * LANES <= n; at += 2 * LANES) {
                UNROLL
                for (int v = 0; v < 2; v++) {
                    vreal next = mul_add(decay, load(state + at + v * LANES), input * load(b + at + v * LANES));
                    store(state + at + v * LANES, next);
                    sums[v] = mul_add(next, load(c + at + v * LANES), sums[v]);
                }
            }
            for (; at < n; at += LANES) {
                vreal next = mul_add(decay, load(state + at), input * load(b + at));
                store(state + at, next);
                sums[0] += pad_tail(next * load(c + at), min_i64(LANES, n - at), 0);
            }
            w->y[time * X_ROW + row] = sum_lanes(sums[0] + sums[1]);
        }
    }
}

// The products multiply later steps by 0, and may multiply a zero state by a whole chunk's growth.
static bool suits_products(const chunk *w) {
    vint finite = ~(vint){0};
    for (int64_t at = 0; at < CHUNK; at += LANES) finite &= load(w->decays + at) < 0x1p20;
    for (int64_t time = 0; time < w->count; time++)
        for (int64_t at = 0; at < w->rows; at += LANES)
            finite &= absolute(pad_tail(load(w->x + time * X_ROW + at), min_i64(LANES, w->rows - at), 0)) < INFINITY;
    return w->count > FEW_STEPS && !any_set(~finite);
}

// mixing[s][t] = step[s] * (b[s] . c[t]) * the decays of (s, t]. It leaves x, weighted to the chunk's end, in y.
static void prepare(const plan *job, chunk *w, int64_t n) {
    for (int64_t time = 0; time < w->count; time += PANEL) {
        for (int64_t first = 0; first < PANEL; first += LANES) {
            for (int64_t at = first; at < first + LANES && time + at < w->count; at++) {
                read_shared(job, w, B, time + at, w->b + (time + at) * job->stride);
                read_shared(job, w, C, time + at, w->c + (at - first) * job->stride);
            }
            transpose(REAL_BYTES, w->c_panels + time * n + first, PANEL * REAL_BYTES, w->c, job->stride * REAL_BYTES,
                      LANES, n);
        }
        multiply_cached(&(product){w->b, w->c_panels + time * n, w->mixing + time * CHUNK, REAL_DTYPE, SUM_STORE,
                                   .rows = min_i64(time + PANEL, w->count), .columns = PANEL, .depth = n,
                                   .a_row = job->stride, .a_step = 1, .b_step = PANEL, .c_row = PANEL});
    }
    vreal later[CHUNK / LANES];
    UNROLL
    for (int v = 0; v < CHUNK / LANES; v++) later[v] = splat(1);
    for (int64_t time = w->count - 1; time >= 0; time--) {
        UNROLL
        for (int v = 0; v < CHUNK / LANES; v++) {
            real *at = w->mixing + v / PANEL_VECTORS * PANEL * CHUNK + time * PANEL + v % PANEL_VECTORS * LANES;
            store(at, keep_where(lane_numbers() + v * LANES >= (real)time, load(at) * (later[v] * w->steps[time])));
        }
        const vreal weight = splat(later[CHUNK / LANES - 1][LANES - 1] * w->steps[time]);
        for (int64_t at = time * X_ROW; at < time * X_ROW + w->rows; at += LANES)
            store(w->y + at, weight * load(w->x + at));
        UNROLL
        for (int v = 0; v < CHUNK / LANES; v++)
            later[v] = choose(lane_numbers() + v * LANES >= (real)time, later[v] * w->decays[time], later[v]);
    }
    UNROLL
    for (int v = 0; v < CHUNK / LANES; v++) store(w->from_start + v * LANES, later[v]);
    for (int64_t at = 0; at < job->width; at += LANES) store(w->to_end + at, splat(w->from_start[CHUNK - 1]));
}

static void fetch_step(const plan *job, int64_t time, int64_t head, int64_t first_row, int64_t rows) {
    const fc_scan_params *p = job->frame->params;
    const int64_t shared = (time * p->groups + head / (p->heads / p->groups)) * p->state_dim;
    fetch_input(job->frame, X, (time * p->heads + head) * p->head_dim + first_row, rows);
    fetch_input(job->frame, Y, (time * p->heads + head) * p->head_dim + first_row, rows);
    fetch_input(job->frame, B, shared, p->state_dim);
    fetch_input(job->frame, C, shared, p->state_dim);
}

static void multiply_rows(const plan *job, chunk *w, int64_t n, int64_t row, int64_t rows) {
    real *state = w->state + row * job->stride;
    for (int64_t time = 0; time < w->count; time += PANEL) {
        product p = {state,
                     w->c_panels + time * n,
                     w->y_panels + time * X_ROW + row * PANEL,
                     REAL_DTYPE,
                     SUM_STORE,
                     .rows = rows,
                     .columns = PANEL,
                     .depth = n,
                     .a_row = job->stride,
                     .a_step = 1,
                     .b_step = PANEL,
                     .c_row = PANEL};
        multiply_cached(&p);
        p.a = w->x + row, p.a_row = 1, p.a_step = X_ROW, p.b = w->mixing + time * CHUNK;
        p.mode = SUM_ADD, p.decay = w->from_start + time, p.depth = min_i64(time + PANEL, w->count);
        multiply_cached(&p);
    }
    multiply_cached(&(product){w->y + row, w->b, state, REAL_DTYPE, SUM_ADD, .rows = rows, .columns = job->width,
                               .depth = w->count, .a_row = 1, .a_step = X_ROW, .b_step = job->stride, .b_panel = PANEL,
                               .c_row = job->stride, .decay = w->to_end});
}

static void scan_rows(const plan *job, chunk *w, int64_t example, int64_t head, int64_t first_row) {
    const fc_frame *frame = job->frame;
    const fc_scan_params *p = frame->params;
    const int64_t n = p->state_dim, group = head / (p->heads / p->groups), end = (example + 1) * p->length;
    real rate;
    read_input(frame, RATE, head, 1, &rate);
    for (int64_t first = example * p->length; first < end; first += CHUNK) {
        w->count = min_i64(CHUNK, end - first);
        w->shared_at = (first * p->groups + group) * n;
        for (int64_t at = 0, time = first; at < w->count; at++, time++) {
            read_input(frame, STEP, time * p->heads + head, 1, w->steps + at);
            read_input(frame, X, (time * p->heads + head) * p->head_dim + first_row, w->rows, w->x + at * X_ROW);
        }
        for (int64_t at = 0; at < CHUNK; at += LANES) {
            vint live = lane_numbers() < (real)(w->count - at);
            store(w->decays + at, exponential(keep_where(live, load(w->steps + at) * rate)));
        }
        if (suits_products(w)) {
            prepare(job, w, n);
            for (int64_t row = 0, rows, fetched = 0; row < w->rows; row += rows) {
                rows = w->rows - row < ROWS_AT_ONCE + TILE_ROWS ? w->rows - row : ROWS_AT_ONCE;
                for (; fetched * w->rows < (row + rows) * CHUNK; fetched++)
                    fetch_step(job, first + CHUNK + fetched, head, first_row, w->rows);
                multiply_rows(job, w, n, row, rows);
            }
            for (int64_t time = 0; time < w->count; time += PANEL)
                transpose(REAL_BYTES, w->y + time * X_ROW, X_ROW * REAL_BYTES, w->y_panels + time * X_ROW,
                          PANEL * REAL_BYTES, w->rows, PANEL);
        } else {
            step_by_step(job, w);
        }
        for (int64_t at = 0; at < w->count; at++)
            write_y(frame, ((first + at) * p->heads + head) * p->head_dim + first_row, w->rows, w->y + at * X_ROW);
    }
}

static void scan_blocks(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    const fc_scan_params *p = job->frame->params;
    const int64_t n = p->state_dim, chunk_items = CHUNK * job->stride;
    chunk *w = scratch;
    w->b = (real *)(w + 1), w->c = w->b + chunk_items, w->state = w->c + LANES * job->stride;
    w->c_panels = w->state + job->rows * job->stride, w->to_end = w->c_panels + chunk_items;
    // Spare lanes never reach a result, but stale subnormals in them could be slow.
    if (n < job->width || p->length % CHUNK > FEW_STEPS) memset(w->b, 0, (size_t)((char *)w->c_panels - (char *)w->b));
    for (int64_t item = begin; item < end; item++) {
        const int64_t pair = item / job->blocks, first_row = item % job->blocks * job->rows;
        const int64_t state_at = (pair * p->head_dim + first_row) * n;
        w->rows = min_i64(job->rows, p->head_dim - first_row);
        for (int64_t row = 0; row < w->rows; row++)
            read_state(job->frame, state_at + row * n, n, w->state + row * job->stride);
        scan_rows(job, w, pair / p->heads, pair % p->heads, first_row);
        for (int64_t row = 0; row < w->rows; row++)
            write_state(job->frame, state_at + row * n, n, w->state + row * job->stride);
    }
}

fc_status FC_NAME(ssd_scan)(const fc_frame *frame) {
    const fc_scan_params *p = frame->params;
    // For single steps, a few rows of the state stay in the L1 cache between their loading and storing.
    plan job = {frame, even_part(p->head_dim, p->length <= FEW_STEPS ? 16 : MOST_ROWS, 1)};
    job.blocks = ceil_div(p->head_dim, job.rows);
    job.width = round_up(p->state_dim, PANEL);
    job.stride = round_up(job.width, PADDING) + PADDING;
    double cycles = (double)(p->length + 2) * (double)(job.rows + CHUNK / 2) * (double)job.stride / LANES;
    return fc_parallel(scan_blocks, &job, p->batch * p->heads * job.blocks, cycles,
                       (int64_t)sizeof(chunk) + (2 * CHUNK + LANES + job.rows + 1) * job.stride * REAL_BYTES);
}
