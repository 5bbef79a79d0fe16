// Rotary position embedding with full-width tables, pairing either the two halves or neighbouring elements.
#include "kernels/routine.h"
#include "native/indices.h"
#include "native/views.h"
#include "native/walk.h"

enum { X, COS, SIN, POSITIONS, OUT };

typedef struct {
    const fc_frame *frame;
    walk tokens; // the offset is into `positions` if given, and else the tables' row
} plan;

typedef struct {
    const void *x, *cos, *sin;
    void *out;
} token;

FC_INLINE void turn(fc_dtype dtype, token t, int64_t at, int64_t count, vreal own, vreal partner) {
    vreal cos = load_some(dtype, t.cos, at, count), sin = load_some(dtype, t.sin, at, count);
    store_some(dtype, t.out, at, count, mul_add(own, cos, partner * sin));
}

FC_INLINE void turn_halves(fc_dtype dtype, token t, int64_t half, int64_t at, int64_t count) {
    vreal low = load_some(dtype, t.x, at, count), high = load_some(dtype, t.x, half + at, count);
    turn(dtype, t, at, count, low, -high);
    turn(dtype, t, half + at, count, high, low);
}

FC_INLINE void turn_neighbours(fc_dtype dtype, token t, int64_t at, int64_t count) {
    static const real signs[16] = {-1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1};
    vreal x = load_some(dtype, t.x, at, count);
    turn(dtype, t, at, count, x, flip_sign((vreal)swap_blocks((vu8)x, REAL_BYTES), sign_of(load(signs))));
}

FC_INLINE void rope_tokens_as(fc_dtype dtype, const plan *job, int64_t begin, int64_t end) {
    const fc_frame *frame = job->frame;
    const fc_rope_params *p = frame->params;
    const int64_t width = p->head_dim, half = width / 2;
    const void *positions = operand(frame, POSITIONS);
    walk_cursor cursor;
    walk_seek(&job->tokens, &cursor, begin);
    for (int64_t index = begin; index < end; index++, walk_step(&job->tokens, &cursor)) {
        int64_t position = positions ? index_at(p->index_dtype, positions, cursor.offset[0]) : cursor.offset[0], at = 0;
        const int64_t bytes = width * dtype_size(dtype);
        token t = {viewed_at(&frame->buffers[X], index * bytes), viewed_at(&frame->buffers[COS], position * bytes),
                   viewed_at(&frame->buffers[SIN], position * bytes), viewed_at(&frame->buffers[OUT], index * bytes)};
        if (p->interleaved) {
            for (; at + LANES <= width; at += LANES) turn_neighbours(dtype, t, at, LANES);
            if (at < width) turn_neighbours(dtype, t, at, width - at);
        } else {
            for (; at + LANES <= half; at += LANES) turn_halves(dtype, t, half, at, LANES);
            if (at < half) turn_halves(dtype, t, half, at, half - at);
        }
    }
}

static void rope_tokens(const void *job, int64_t begin, int64_t end, void *scratch) {
    const fc_rope_params *p = ((const plan *)job)->frame->params;
    WITH_DTYPE(p->dtype, rope_tokens_as, job, begin, end);
}

fc_status FC_NAME(rope)(const fc_frame *frame) {
    const fc_rope_params *p = frame->params;
    bool listed = operand(frame, POSITIONS);
    int64_t stride = listed ? frame->buffers[POSITIONS].bytes / dtype_size(p->index_dtype) : p->table_rows;
    plan job;
    job.frame = frame;
    job.tokens.rank = 0;
    for (int axis = 0; axis < p->rank; axis++) {
        bool moves = listed ? !(p->positions_broadcast >> axis & 1) : axis == p->rank - 1;
        walk_append(&job.tokens, (walk_axis){p->shape[axis], {moves ? stride /= p->shape[axis] : 0}});
    }
    return fc_parallel(rope_tokens, &job, walk_size(&job.tokens), 10 + traffic_cycles(3 * p->head_dim * REAL_BYTES), 0);
}
