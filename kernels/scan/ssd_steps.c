// Mamba-2's scan for the few steps of decoding, where the state is best left in the order in which it is stored.
#include "kernels/scan/scan.h"
#include "native/math/exp.h"

enum { ROWS = 16 }; // of the state, which stay in the L1 cache between their loading and storing

typedef struct {
    const fc_frame *frame;
    int64_t blocks, stride;
} plan;

// Returns the row's y.
FC_INLINE real advance_row(real *state, const real *b, const real *c, int64_t n, vreal decay, vreal input) {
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
    return sum_lanes(sums[0] + sums[1]);
}

static void step_blocks(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    const fc_frame *frame = job->frame;
    const fc_scan_params *p = frame->params;
    const int64_t n = p->state_dim;
    real *b = scratch, *c = b + job->stride, *state = c + job->stride, rate, step, values[ROWS];
    // Spare lanes never reach a result, but stale subnormals in them could be slow.
    if (n % LANES) memset(scratch, 0, (size_t)((ROWS + 2) * job->stride) * REAL_BYTES);
    for (int64_t item = begin; item < end; item++) {
        const int64_t pair = item / job->blocks, head = pair % p->heads, first_row = item % job->blocks * ROWS;
        const int64_t rows = min_i64(ROWS, p->head_dim - first_row), state_at = (pair * p->head_dim + first_row) * n;
        read_input(frame, RATE, head, 1, &rate);
        for (int64_t row = 0; row < rows; row++) read_state(frame, state_at + row * n, n, state + row * job->stride);
        for (int64_t time = pair / p->heads * p->length, last = time + p->length; time < last; time++) {
            read_input(frame, STEP, time * p->heads + head, 1, &step);
            read_input(frame, X, head_at(p, time, head) + first_row, rows, values);
            read_input(frame, B, group_at(p, time, head), n, b);
            read_input(frame, C, group_at(p, time, head), n, c);
            const vreal decay = exponential(splat(step * rate));
            for (int64_t row = 0; row < rows; row++)
                values[row] = advance_row(state + row * job->stride, b, c, n, decay, splat(step * values[row]));
            write_y(frame, head_at(p, time, head) + first_row, rows, values);
        }
        for (int64_t row = 0; row < rows; row++) write_state(frame, state_at + row * n, n, state + row * job->stride);
    }
}

fc_status ssd_by_steps(const fc_frame *frame) {
    const fc_scan_params *p = frame->params;
    const plan job = {frame, ceil_div(p->head_dim, ROWS), padded_stride(p->state_dim)};
    return fc_parallel(step_blocks, &job, p->batch * p->heads * job.blocks,
                       (double)(p->length + 2) * ROWS * (double)job.stride / LANES,
                       (ROWS + 2) * job.stride * REAL_BYTES);
}
