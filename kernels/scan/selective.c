// Mamba-1's scan, with channels in the lanes. It is bound by one exponential for each element of the state and step.
#include "kernels/move/strided_copy.h"
#include "kernels/scan/scan.h"
#include "native/math/activations.h"

enum { MOST_CHANNELS = 64, VECTORS = 4, GROUP = VECTORS * LANES };

typedef struct {
    const fc_frame *frame;
    int64_t channels, blocks;
} plan;

// Some channels of one example. The rates and the state are [state_dim][MOST_CHANNELS].
typedef struct {
    real *rates, *state, *b, *c, *decays;
    _Alignas(CACHE_LINE) real steepest[MOST_CHANNELS], steps[MOST_CHANNELS], x[MOST_CHANNELS], y[MOST_CHANNELS];
} block;

// From tools/fit_coefficients.py.
static const real DECAY[] = {0x1.62e42fefd32d1p-1,  0x1.ebfbe0453006fp-3,  0x1.c6b08cb163e4p-5,  0x1.3b2a1c366cecap-7,
                             0x1.5d88bdb6f3a76p-10, 0x1.443f61fb8ab47p-13, 0x1.ffcbb90c1c001p-17};
static const real SOFTPLUS[] = {0x1.ffffffff22dfbp0,  0x1.555559a25315ep-1, 0x1.9996228f57b9p-2,
                                0x1.251458114c6e8p-2, 0x1.b611023092778p-3, 0x1.f438d251b82cap-3};

// 2^x for normal results, with 2^x - 1 right to 3e-10 near 0, which is ample for an f32 result. The chains are long,
// so the vectors take each step together.
FC_INLINE void quick_exp2(vreal x[VECTORS]) {
    vreal shifted[VECTORS], sums[VECTORS];
    UNROLL
    for (int v = 0; v < VECTORS; v++) {
        shifted[v] = x[v] + INTEGER_SHIFT;
        x[v] -= shifted[v] - INTEGER_SHIFT;
        sums[v] = splat(DECAY[6]);
    }
    UNROLL
    for (int term = 5; term >= -1; term--) {
        UNROLL
        for (int v = 0; v < VECTORS; v++) sums[v] = mul_add(sums[v], x[v], splat(term < 0 ? 1 : DECAY[term]));
    }
    UNROLL
    for (int v = 0; v < VECTORS; v++) x[v] = (vreal)((vbits)sums[v] + ((vbits)shifted[v] << FRACTION_BITS));
}

FC_INLINE void quick_softplus(real *steps) {
    vreal powers[VECTORS];
    UNROLL
    for (int v = 0; v < VECTORS; v++) powers[v] = lesser_of(absolute(load(steps + v * LANES)), splat(700)) * -LOG2_E;
    quick_exp2(powers);
    UNROLL
    for (int v = 0; v < VECTORS; v++) {
        vreal s = powers[v] / (powers[v] + 2);
        store(steps + v * LANES, mul_add(s, POLYNOMIAL(s * s, SOFTPLUS), relu(load(steps + v * LANES))));
    }
}

FC_INLINE void find_decays(bool quickly, block *w, int64_t channel, int64_t state_dim) {
    vreal steps[VECTORS], decays[VECTORS];
    UNROLL
    for (int v = 0; v < VECTORS; v++) steps[v] = load(w->steps + channel + v * LANES) * (quickly ? LOG2_E : 1);
    const real *rates = w->rates + channel;
    for (real *to = w->decays, *end = to + state_dim * GROUP; to < end; to += GROUP, rates += MOST_CHANNELS) {
        UNROLL
        for (int v = 0; v < VECTORS; v++) {
            decays[v] = steps[v] * load(rates + v * LANES);
            if (!quickly) decays[v] = exponential(decays[v]);
        }
        if (quickly) quick_exp2(decays);
        UNROLL
        for (int v = 0; v < VECTORS; v++) store(to + v * LANES, decays[v]);
    }
}

static void advance_group(block *w, int64_t channel, int64_t state_dim) {
    const real *decays = w->decays, *b = w->b, *c = w->c;
    real *state = w->state + channel;
    vreal inputs[VECTORS], sums[VECTORS] = {0};
    UNROLL
    for (int v = 0; v < VECTORS; v++)
        inputs[v] = load(w->steps + channel + v * LANES) * load(w->x + channel + v * LANES);
    for (int64_t j = 0; j < state_dim; j++, decays += GROUP, state += MOST_CHANNELS) {
        const vreal into = splat(b[j]), out_of = splat(c[j]);
        UNROLL
        for (int v = 0; v < VECTORS; v++) {
            vreal next = mul_add(load(decays + v * LANES), load(state + v * LANES), inputs[v] * into);
            store(state + v * LANES, next);
            sums[v] = mul_add(next, out_of, sums[v]);
        }
    }
    UNROLL
    for (int v = 0; v < VECTORS; v++) store(w->y + channel + v * LANES, sums[v]);
}

static void advance(const fc_scan_params *p, block *w, int64_t count) {
    for (int64_t at = 0; p->softplus && at < count; at += p->dtype == FC_F64 ? LANES : GROUP) {
        if (p->dtype == FC_F64)
            store(w->steps + at, softplus(load(w->steps + at)));
        else
            quick_softplus(w->steps + at);
    }
    for (int64_t first = 0; first < count; first += GROUP) {
        vint normal = ~(vint){0};
        UNROLL
        for (int64_t at = first; at < first + GROUP; at += LANES)
            normal &= absolute(load(w->steps + at) * load(w->steepest + at)) < EXP_NORMAL_LIMIT - 1;
        if (p->dtype == FC_F64 || any_set(~normal))
            find_decays(false, w, first, p->state_dim);
        else
            find_decays(true, w, first, p->state_dim);
        advance_group(w, first, p->state_dim);
    }
}

static void scan_blocks(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    const fc_frame *frame = job->frame;
    const fc_scan_params *p = frame->params;
    const int64_t n = p->state_dim, row_bytes = n * REAL_BYTES, lane_bytes = MOST_CHANNELS * REAL_BYTES;
    real *rows = scratch; // for loading and storing, and in between for each step's b, c and decays
    block w = {rows + (n + 1) * MOST_CHANNELS, rows + (2 * n + 1) * MOST_CHANNELS, rows + (n + 1) * GROUP,
               rows + (n + 1) * GROUP + n, rows};
    for (int64_t item = begin; item < end; item++) {
        const int64_t example = item / job->blocks, first = item % job->blocks * job->channels;
        const int64_t count = min_i64(job->channels, p->heads - first), state_at = (example * p->heads + first) * n;
        if (count % GROUP) memset(w.rates, 0, (size_t)(2 * n * lane_bytes));
        read_input(frame, RATE, first * n, count * n, rows);
        transpose(REAL_BYTES, w.rates, lane_bytes, rows, row_bytes, count, n);
        read_state(frame, state_at, count * n, rows);
        transpose(REAL_BYTES, w.state, lane_bytes, rows, row_bytes, count, n);
        for (int64_t at = 0; at < round_up(count, GROUP); at += LANES) {
            vreal steepest = splat(0);
            for (real *rate = w.rates + at; rate < w.state; rate += MOST_CHANNELS)
                steepest = choose(load(rate) != load(rate), load(rate), greater_of(absolute(load(rate)), steepest));
            store(w.steepest + at, steepest);
            store(w.steps + at, splat(0));
            store(w.x + at, splat(0));
        }
        for (int64_t time = example * p->length; time < (example + 1) * p->length; time++) {
            if (time % 256 == 255 && fc_interrupted()) return;
            const int64_t at = time * p->heads + first;
            fetch_input(frame, X, at + 2 * p->heads, count);
            fetch_input(frame, STEP, at + 2 * p->heads, count);
            read_input(frame, X, at, count, w.x);
            read_input(frame, STEP, at, count, w.steps);
            read_input(frame, B, time * n, n, w.b);
            read_input(frame, C, time * n, n, w.c);
            advance(p, &w, count);
            write_y(frame, at, count, w.y);
        }
        transpose(REAL_BYTES, rows, row_bytes, w.state, lane_bytes, n, count);
        write_state(frame, state_at, count * n, rows);
    }
}

fc_status FC_NAME(selective_scan)(const fc_frame *frame) {
    const fc_scan_params *p = frame->params;
    int64_t share = ceil_div(p->batch * p->heads, 4 * fc_get_num_threads());
    plan job = {frame, min_i64(round_up(share, GROUP), MOST_CHANNELS)};
    job.blocks = ceil_div(p->heads, job.channels);
    double cycles = 8.0 * (double)(p->length + 1) * (double)(job.channels * (p->state_dim + 3)) / LANES;
    return fc_parallel(scan_blocks, &job, p->batch * job.blocks, cycles,
                       (3 * p->state_dim + 2) * MOST_CHANNELS * REAL_BYTES);
}
