// Mamba-2's scan, a chunk of steps at a time on the GEMM micro-kernel, with the head dimension in the lanes. The
// chunk's length is fixed, so the caller's chunk_size cannot change a bit. Decays are running products within the
// chunk: differences of running sums would lose their digits.
//
// A panel holds PANEL rows of the state, transposed, and after them those of the chunk's x. So one product gives y: a
// step's row of `readers` is its c, decayed from the chunk's start, and then what each step's x adds to it.
#include "kernels/matmul/micro.h"
#include "kernels/move/strided_copy.h"
#include "kernels/scan/scan.h"
#include "native/math/exp.h"

enum {
    CHUNK = 2 * TILE_ROWS,
    STEP_VECTORS = (CHUNK + LANES - 1) / LANES,
    FEW_STEPS = 4,
    MOST_ROWS = 128,
    DOT_ROWS = 4
};
enum { Y_ROW = MOST_ROWS + CACHE_LINE / REAL_BYTES };

typedef struct {
    const fc_frame *frame;
    int64_t rows, blocks;        // how the head dimension is cut
    int64_t stride, panel_items; // of a row of b or `readers`, and of a panel
} plan;

// Some rows of one head's state, and a chunk of its inputs.
typedef struct {
    _Alignas(CACHE_LINE) real y[CHUNK][Y_ROW];
    real weighted[MOST_ROWS / PANEL][CHUNK][PANEL]; // x, as it counts at the chunk's end
    real steps[STEP_VECTORS * LANES], decays[STEP_VECTORS * LANES];
    real *panels, *b, *readers, *transposed;
    int64_t n, rows, panel_count, count;
    int64_t head, first_row, time;
} chunk;

// Returns whether the chunk suits the products, which multiply later steps by 0, and may multiply a zero state by a
// whole chunk's growth.
static bool read_chunk(const plan *job, chunk *w, real rate) {
    const fc_frame *frame = job->frame;
    const fc_scan_params *p = frame->params;
    vint suits = ~(vint){0};
    int64_t shared = group_at(p, w->time, w->head);
    for (int64_t at = 0; at < w->count; at++, shared += p->groups * w->n) {
        read_input(frame, STEP, (w->time + at) * p->heads + w->head, 1, w->steps + at);
        read_input(frame, X, head_at(p, w->time + at, w->head) + w->first_row, w->rows, w->y[at]);
        read_input(frame, B, shared, w->n, w->b + at * job->stride);
        read_input(frame, C, shared, w->n, w->readers + at * job->stride);
        for (int64_t row = w->rows; row % PANEL; row++) w->y[at][row] = 0;
        for (int64_t panel = 0; panel < w->panel_count; panel++) {
            UNROLL
            for (int lane = 0; lane < PANEL; lane += LANES) {
                const vreal x = load(w->y[at] + panel * PANEL + lane);
                suits &= absolute(x) < INFINITY;
                store(w->panels + panel * job->panel_items + (w->n + at) * PANEL + lane, x);
            }
        }
    }
    for (int64_t at = 0; at < w->count; at += LANES) {
        const vreal decays =
            exponential(keep_where(lane_numbers() < (real)(w->count - at), load(w->steps + at) * rate));
        suits &= decays < 0x1p20;
        store(w->decays + at, decays);
    }
    return !any_set(~suits);
}

static void step_by_step(const plan *job, chunk *w) {
    for (int64_t time = 0; time < w->count; time++) {
        const real *b = w->b + time * job->stride, *c = w->readers + time * job->stride;
        for (int64_t row = 0; row < w->rows; row += LANES) {
            real *state = w->panels + row / PANEL * job->panel_items + row % PANEL;
            const vreal input = w->steps[time] * load(state + (w->n + time) * PANEL);
            vreal sum = splat(0);
            for (int64_t at = 0; at < w->n; at++, state += PANEL) {
                store(state, mul_add(splat(w->decays[time]), load(state), input * b[at]));
                sum = mul_add(load(state), splat(c[at]), sum);
            }
            store(w->y[time] + row, sum);
        }
    }
}

// Completes `readers` and `weighted`, and returns the whole chunk's decay.
static real weigh_steps(const plan *job, chunk *w) {
    const int64_t n = w->n, count = w->count;
    for (int64_t time = 0; time < count; time += DOT_ROWS) {
        real *c = w->readers + time * job->stride;
        const int64_t end = min_i64(time + DOT_ROWS, count);
        multiply_dots(&(product){c, w->b, c + n, REAL_DTYPE, SUM_STORE, .rows = end - time, .columns = end, .depth = n,
                                 .a_row = job->stride, .b_step = job->stride, .c_row = job->stride});
    }
    vreal weights[STEP_VECTORS] = {0};
    real decay = 1;
    for (int64_t time = 0; time < count; time++) {
        real *reader = w->readers + time * job->stride;
        vreal mixing[STEP_VECTORS];
        decay *= w->decays[time];
        UNROLL
        for (int v = 0; v < STEP_VECTORS; v++) {
            const vreal steps = lane_numbers() + v * LANES;
            weights[v] = choose(steps == (real)time, splat(w->steps[time]), weights[v] * w->decays[time]);
            mixing[v] = keep_where(steps <= (real)time, load(reader + n + v * LANES) * weights[v]);
        }
        UNROLL_BY_4
        for (int64_t at = 0; at < n; at += LANES) store(reader + at, load(reader + at) * decay);
        UNROLL
        for (int v = 0; v < STEP_VECTORS; v++) store(reader + n + v * LANES, mixing[v]);
    }
    for (int64_t time = 0; time < count; time++) {
        const vreal weight = splat(((const real *)weights)[time]);
        for (int64_t panel = 0; panel < w->panel_count; panel++) {
            UNROLL
            for (int lane = 0; lane < PANEL; lane += LANES)
                store(w->weighted[panel][time] + lane, weight * load(w->y[time] + panel * PANEL + lane));
        }
    }
    return decay;
}

// Walks over the next chunk's operands a cache line at a time. In bursts, the fetches would stall the products.
typedef struct {
    uintptr_t b, c, x, y; // of the step in hand
    int64_t at, steps_left, shared_bytes, own_bytes, shared_step, own_step;
} fetcher;

static fetcher next_chunk(const plan *job, const chunk *w) {
    const fc_frame *frame = job->frame;
    const fc_scan_params *p = frame->params;
    const int64_t size = dtype_size(p->dtype), shared = group_at(p, w->time + CHUNK, w->head) * size,
                  own = (head_at(p, w->time + CHUNK, w->head) + w->first_row) * size;
    return (fetcher){(uintptr_t)operand(frame, B) + shared,
                     (uintptr_t)operand(frame, C) + shared,
                     (uintptr_t)operand(frame, X) + own,
                     (uintptr_t)operand(frame, Y) + own,
                     0,
                     CHUNK,
                     w->n * size,
                     w->rows * size,
                     p->groups * w->n * size,
                     p->heads * p->head_dim * size};
}

FC_INLINE void fetch_some(fetcher *f) {
    if (!f->steps_left) return;
    if (f->at <= f->shared_bytes) __builtin_prefetch((char *)f->b + f->at), __builtin_prefetch((char *)f->c + f->at);
    if (f->at <= f->own_bytes) __builtin_prefetch((char *)f->x + f->at), __builtin_prefetch((char *)f->y + f->at);
    if ((f->at += CACHE_LINE) <= max_i64(f->shared_bytes, f->own_bytes)) return;
    f->at = 0, f->steps_left--;
    f->b += f->shared_step, f->c += f->shared_step, f->x += f->own_step, f->y += f->own_step;
}

FC_INLINE void update_tile(int height, real *state, const real *b, int64_t stride, const real *weighted, int64_t count,
                           const real *decay) {
    vreal sums[TILE_ROWS][PANEL_VECTORS];
    UNROLL
    for (int at = 0; at < height * PANEL_VECTORS; at++)
        sums[at / PANEL_VECTORS][at % PANEL_VECTORS] = load(state + at * LANES) * *decay;
    _Pragma("GCC unroll 12") for (int64_t time = 0; time < count; time++, b += stride) {
        vreal across[PANEL_VECTORS];
        __asm__("" : "+r"(b)); // or gcc gives each step a register of its own
        UNROLL
        for (int v = 0; v < PANEL_VECTORS; v++) across[v] = load(weighted + time * PANEL + v * LANES);
        UNROLL
        for (int row = 0; row < height; row++) {
            const vreal down = splat(b[row]);
            UNROLL
            for (int v = 0; v < PANEL_VECTORS; v++) sums[row][v] = add_product(sums[row][v], down, across[v]);
        }
    }
    UNROLL
    for (int at = 0; at < height * PANEL_VECTORS; at++)
        store(state + at * LANES, sums[at / PANEL_VECTORS][at % PANEL_VECTORS]);
}

// The products are so short that the general micro-kernel's set-up would show.
FC_NOINLINE void update_panel(const plan *job, chunk *w, int64_t panel, real decay, fetcher *ahead) {
    real *state = w->panels + panel * job->panel_items;
    const real *b = w->b, *weighted = w->weighted[panel][0], *end = b + w->n;
    const int64_t stride = job->stride;
    for (; w->count == CHUNK && b + TILE_ROWS <= end; b += TILE_ROWS, state += TILE_ROWS * PANEL) {
        fetch_some(ahead);
        update_tile(TILE_ROWS, state, b, stride, weighted, CHUNK, &decay);
    }
    for (; b + 2 <= end; b += 2, state += 2 * PANEL) update_tile(2, state, b, stride, weighted, w->count, &decay);
    if (b < end) update_tile(1, state, b, stride, weighted, w->count, &decay);
}

static void multiply_chunk(const plan *job, chunk *w) {
    const real decay = weigh_steps(job, w);
    fetcher ahead = next_chunk(job, w);
    for (int64_t panel = 0; panel < w->panel_count; panel++) {
        multiply_cached(&(product){w->readers, w->panels + panel * job->panel_items, w->y[0] + panel * PANEL,
                                   REAL_DTYPE, SUM_STORE, .rows = w->count, .columns = PANEL, .depth = w->n + w->count,
                                   .a_row = job->stride, .a_step = 1, .b_step = PANEL, .c_row = Y_ROW});
    }
    // The last panels are still in the cache.
    for (int64_t panel = w->panel_count - 1; panel >= 0; panel--) update_panel(job, w, panel, decay, &ahead);
}

static void move_state(const plan *job, chunk *w, int64_t state_at, bool out) {
    const int64_t n = w->n, row_bytes = n * REAL_BYTES;
    for (int64_t row = 0; row < w->rows; row += PANEL) {
        const int64_t rows = min_i64(PANEL, w->rows - row);
        real *panel = w->panels + row / PANEL * job->panel_items;
        if (out) {
            transpose(REAL_BYTES, w->transposed, row_bytes, panel, PANEL * REAL_BYTES, n, PANEL);
            write_state(job->frame, state_at + row * n, rows * n, w->transposed);
        } else {
            read_state(job->frame, state_at + row * n, rows * n, w->transposed);
            memset(w->transposed + rows * n, 0, (size_t)((PANEL - rows) * row_bytes));
            transpose(REAL_BYTES, panel, PANEL * REAL_BYTES, w->transposed, row_bytes, PANEL, n);
        }
    }
}

static void scan_blocks(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    const fc_scan_params *p = job->frame->params;
    chunk *w = scratch;
    w->n = p->state_dim;
    w->b = (real *)(w + 1), w->readers = w->b + CHUNK * job->stride, w->transposed = w->readers + CHUNK * job->stride;
    w->panels = w->transposed + PANEL * job->stride;
    // Spare lanes never reach a result, but stale subnormals in them could be slow.
    memset(w->readers, 0, (size_t)(CHUNK * job->stride) * REAL_BYTES);
    for (int64_t item = begin; item < end; item++) {
        const int64_t pair = item / job->blocks, last = (pair / p->heads + 1) * p->length;
        real rate;
        w->head = pair % p->heads, w->first_row = item % job->blocks * job->rows;
        w->rows = min_i64(job->rows, p->head_dim - w->first_row), w->panel_count = ceil_div(w->rows, PANEL);
        read_input(job->frame, RATE, w->head, 1, &rate);
        move_state(job, w, (pair * p->head_dim + w->first_row) * w->n, false);
        for (w->time = last - p->length; w->time < last && !fc_interrupted(); w->time += CHUNK) {
            w->count = min_i64(CHUNK, last - w->time);
            (read_chunk(job, w, rate) ? multiply_chunk : step_by_step)(job, w);
            for (int64_t at = 0; at < w->count; at++)
                write_y(job->frame, head_at(p, w->time + at, w->head) + w->first_row, w->rows, w->y[at]);
        }
        move_state(job, w, (pair * p->head_dim + w->first_row) * w->n, true);
    }
}

fc_status FC_NAME(ssd_scan)(const fc_frame *frame) {
    const fc_scan_params *p = frame->params;
    if (p->length <= FEW_STEPS) return ssd_by_steps(frame);
    plan job = {frame, even_part(p->head_dim, MOST_ROWS, PANEL)};
    job.blocks = ceil_div(p->head_dim, job.rows);
    job.stride = padded_stride(p->state_dim + STEP_VECTORS * LANES);
    job.panel_items = (p->state_dim + CHUNK) * PANEL;
    const int64_t items = (2 * CHUNK + PANEL) * job.stride + job.rows / PANEL * job.panel_items;
    double cycles = (double)(p->length + 2) * (double)(job.rows + CHUNK / 2) * (double)job.stride / LANES;
    return fc_parallel(scan_blocks, &job, p->batch * p->heads * job.blocks, cycles,
                       (int64_t)sizeof(chunk) + items * REAL_BYTES);
}
