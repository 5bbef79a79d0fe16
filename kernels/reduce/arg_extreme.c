// argmax and argmin over the middle axis of [outer, length, inner]. The lowest index wins a tie.
// A minimum is found as the maximum of the negated values.
#include "kernels/integers/integers.h"
#include "kernels/move/lanes.h"

enum { BLOCK = 64 * LANES, COLUMNS = 512, PIECE_ITEMS = 1 << 17, FEW_OUTPUTS = 256, MOST_PIECES = 64 };
enum { SHORT_AXIS = 32, FEW_STREAMS = 8 };

// A NaN `value` with index -1 means that nothing has been found.
typedef struct {
    double value;
    int64_t index;
} candidate;

typedef struct {
    const fc_frame *frame;
    int64_t tiles, pieces, piece_length;
    candidate *partial; // [pieces, outputs], when the axis is cut
} plan;

FC_INLINE vreal load_signed(fc_dtype dtype, const void *x, int64_t at, int64_t count, vbits sign, real padding) {
    return pad_tail(flip_sign(load_some(dtype, x, at, count), sign), count, padding);
}

// The first element from `at` on that equals `value`, or is NaN if `value` is.
FC_INLINE candidate find(fc_dtype dtype, const void *x, int64_t at, int64_t end, vbits sign, real value) {
    for (; at < end; at += LANES) {
        vreal values = load_signed(dtype, x, at, min_i64(LANES, end - at), sign, isnan(value) ? 0 : NAN);
        vint found = isnan(value) ? values != values : values == value;
        if (any_set(found))
            return (candidate){value, at - (int64_t)max_lanes(choose(found, -lane_numbers(), splat(-LANES)))};
    }
    return (candidate){NAN, -1};
}

// Finds each block's maximum, and then looks for the index in the winning block alone.
FC_INLINE candidate search_run(fc_dtype dtype, const void *x, int64_t begin, int64_t end, vbits sign, bool propagate) {
    real best = -INFINITY;
    int64_t best_block = begin;
    for (int64_t block = begin; block < end; block += BLOCK) {
        int64_t at = block, stop = min_i64(block + BLOCK, end);
        vreal tops[4] = {splat(best), splat(best), splat(best), splat(best)};
        for (; at + 4 * LANES <= stop; at += 4 * LANES) {
            UNROLL
            for (int part = 0; part < 4; part++)
                tops[part] = greater_of(load_signed(dtype, x, at + part * LANES, LANES, sign, 0), tops[part]);
        }
        for (; at < stop; at += LANES)
            tops[0] = greater_of(load_signed(dtype, x, at, min_i64(LANES, stop - at), sign, NAN), tops[0]);
        vreal top = greater_of(greater_of(tops[0], tops[1]), greater_of(tops[2], tops[3]));
        if (any_set(top > best)) {
            best = max_lanes(top);
            best_block = block;
        }
        if (propagate) {
            candidate nan = find(dtype, x, block, stop, sign, NAN);
            if (nan.index >= 0) return nan;
        }
    }
    return find(dtype, x, best_block, end, sign, best);
}

FC_INLINE void search_columns(fc_dtype dtype, const fc_arg_extreme_params *p, const void *x, int64_t begin, int64_t end,
                              int64_t width, vbits sign, candidate *found) {
    vreal best[COLUMNS / LANES];
    vint index[COLUMNS / LANES];
    const vint propagate = (vint){0} - (real_int)(p->propagate_nan != 0);
    for (int64_t at = 0; at < width; at += LANES) {
        best[at / LANES] = splat(NAN);
        index[at / LANES] = (vint){0} - 1;
    }
    for (int64_t row = begin; row < end; row++) {
        for (int64_t at = 0, vector = 0; at < width; at += LANES, vector++) {
            vreal value = flip_sign(load_some(dtype, x, row * p->inner + at, min_i64(LANES, width - at)), sign);
            vint counts = (value == value) | propagate, vacant = index[vector] == -1;
            vint wins = counts & (vacant | (~(value <= best[vector]) & (best[vector] == best[vector])));
            best[vector] = choose(wins, value, best[vector]);
            index[vector] = (vint)choose(wins, (vreal)((vint){0} + (real_int)row), (vreal)index[vector]);
        }
    }
    for (int64_t at = 0; at < width; at++) {
        real_int row = index[at / LANES][at % LANES];
        found[at] = (candidate){best[at / LANES][at % LANES], row == -1 ? -1 : (int64_t)(uint32_t)row};
    }
}

static void write_index(const fc_frame *frame, int64_t output, candidate winner) {
    memcpy(element_at(FC_U32, operand(frame, 1), output), &(uint32_t){(uint32_t)max_i64(winner.index, 0)}, 4);
}

// Takes a short axis's next element. Its indices are exact in the working type.
FC_INLINE void challenge(vreal *best, vreal *index, vreal value, real row, bool propagate) {
    const vint wins = ~(value <= *best) & (propagate ? *best == *best : value == value);
    *best = choose(wins, value, *best);
    *index = choose(wins, splat(row), *index);
}

FC_INLINE void write_indices(const fc_frame *frame, int64_t output, int64_t count, vreal indices) {
    typedef VECTOR(int32_t, 4 * LANES) vindices;
    const vindices codes = __builtin_convertvector(indices, vindices);
    void *to = element_at(FC_U32, operand(frame, 1), output);
    if (count == LANES)
        memcpy(to, &codes, sizeof codes);
    else
        for (int lane = 0; lane < count; lane++) memcpy((char *)to + 4 * lane, &(int32_t){codes[lane]}, 4);
}

// With few rows, a vector of columns is settled in registers.
FC_INLINE void search_few_rows(fc_dtype dtype, const fc_frame *frame, const void *x, int64_t output, int64_t width,
                               vbits sign) {
    const fc_arg_extreme_params p = *(const fc_arg_extreme_params *)frame->params;
    const int64_t count = min_i64(LANES, width);
    for (int64_t next = 0; next < width; next += LANES) {
        const int64_t at = min_i64(next, width - count);
        vreal best = flip_sign(load_some(dtype, x, at, count), sign), index = splat(0);
        for (int64_t row = 1; row < p.length; row++)
            challenge(&best, &index, flip_sign(load_some(dtype, x, row * p.inner + at, count), sign), (real)row,
                      p.propagate_nan);
        write_indices(frame, output + at, count, index);
    }
}

// Each lane takes an index of the outer axis.
static void search_sets(const void *frame, int64_t begin, int64_t end, void *scratch) {
    const fc_arg_extreme_params p = *(const fc_arg_extreme_params *)((const fc_frame *)frame)->params;
    const vbits sign = sign_of(splat(p.minimum ? -1 : 1));
    const int64_t width = p.length * p.inner;
    lane_set *x = scratch;
    real *indices = (real *)(x + (p.inner > 1 ? LONGEST_LANE_ROW : 0));
    for (int64_t first = begin * SET_ROWS; first < end * SET_ROWS; first += SET_ROWS) {
        const int64_t outputs = min_i64(SET_ROWS, p.outer - first) * p.inner;
        rows_to_lanes(p.dtype, x, element_at(p.dtype, operand(frame, 0), first * width), width, p.outer - first, width);
        for (int64_t column = 0; column < p.inner; column++) {
            lane_set best, index = {0};
            UNROLL
            for (int v = 0; v < SET_VECTORS; v++) best[v] = flip_sign(x[column][v], sign);
            for (int64_t row = 1; row < p.length; row++) {
                UNROLL
                for (int v = 0; v < SET_VECTORS; v++)
                    challenge(best + v, index + v, flip_sign(x[row * p.inner + column][v], sign), (real)row,
                              p.propagate_nan);
            }
            UNROLL
            for (int v = 0; v < SET_VECTORS; v++) x[column][v] = index[v];
        }
        if (p.inner > 1) lanes_to_rows(REAL_DTYPE, indices, x, SET_ROWS, p.inner);
        for (int64_t at = 0; at < outputs; at += LANES)
            write_indices(frame, first * p.inner + at, min_i64(LANES, outputs - at), load(indices + at));
    }
}

FC_INLINE void search_as(fc_dtype dtype, const plan *job, int64_t begin, int64_t end) {
    const fc_arg_extreme_params *p = job->frame->params;
    const vbits sign = sign_of(splat(p->minimum ? -1 : 1));
    // Whole runs need none of the divisions below, which would cost more than a short one.
    for (; p->inner == 1 && !job->partial && begin < end; begin++) {
        const void *x = element_at(dtype, operand(job->frame, 0), begin * p->length);
        write_index(job->frame, begin, search_run(dtype, x, 0, p->length, sign, p->propagate_nan));
    }
    for (int64_t item = begin; item < end; item++) {
        int64_t piece = item % job->pieces, tile = item / job->pieces % job->tiles,
                outer = item / job->pieces / job->tiles;
        int64_t first = piece * job->piece_length, last = min_i64(first + job->piece_length, p->length);
        int64_t width = min_i64(COLUMNS, p->inner - tile * COLUMNS), output = outer * p->inner + tile * COLUMNS;
        const void *x = element_at(dtype, operand(job->frame, 0), outer * p->length * p->inner + tile * COLUMNS);
        if (p->length <= FEW_STREAMS) {
            search_few_rows(dtype, job->frame, x, output, width, sign);
            continue;
        }
        candidate found[COLUMNS];
        if (p->inner == 1)
            found[0] = search_run(dtype, x, first, last, sign, p->propagate_nan);
        else
            search_columns(dtype, p, x, first, last, width, sign, found);
        for (int64_t at = 0; at < width; at++) {
            if (job->partial)
                job->partial[piece * p->outer * p->inner + output + at] = found[at];
            else
                write_index(job->frame, output + at, found[at]);
        }
    }
}

static void search(const void *job, int64_t begin, int64_t end, void *scratch) {
    const fc_arg_extreme_params *p = ((const plan *)job)->frame->params;
    WITH_DTYPE(p->dtype, search_as, job, begin, end);
}

static bool beats(candidate later, candidate best) {
    return later.index >= 0 && (best.index < 0 || (!isnan(best.value) && !(later.value <= best.value)));
}

fc_status FC_NAME(arg_extreme)(const fc_frame *frame) {
    const fc_arg_extreme_params *p = frame->params;
    if (is_integer(p->dtype)) return find_extreme_integers(frame);
    if (p->length == 1) {
        memset(operand(frame, 1), 0, (size_t)frame->buffers[1].bytes);
        return FC_OK;
    }
    if (p->length <= SHORT_AXIS && p->outer >= LANES && 2 * p->length * p->inner <= LONGEST_LANE_ROW)
        return fc_parallel(search_sets, frame, ceil_div(p->outer, SET_ROWS),
                           60 + (double)(SET_ROWS * p->length * p->inner) / 2, 2 * LONGEST_LANE_ROW * sizeof(lane_set));

    int64_t outputs = p->outer * p->inner, width = min_i64(p->inner, COLUMNS);
    plan job = {frame, ceil_div(p->inner, COLUMNS), 1, p->length, NULL};
    if (outputs <= FEW_OUTPUTS && p->length * width >= 2 * PIECE_ITEMS) {
        job.piece_length = ceil_div(p->length, min_i64(p->length * width / PIECE_ITEMS, MOST_PIECES));
        job.pieces = ceil_div(p->length, job.piece_length);
        job.partial = fc_scratch(SCRATCH_SHARED, job.pieces * outputs * (int64_t)sizeof(candidate));
        if (!job.partial) return FC_NO_MEMORY;
    }
    double cycles = 30 + traffic_cycles(job.piece_length * width * REAL_BYTES);
    fc_status status = fc_parallel(search, &job, p->outer * job.tiles * job.pieces, cycles, 0);
    for (int64_t output = 0; !status && job.partial && output < outputs; output++) {
        candidate best = job.partial[output];
        for (int64_t piece = 1; piece < job.pieces; piece++)
            if (beats(job.partial[piece * outputs + output], best)) best = job.partial[piece * outputs + output];
        write_index(frame, output, best);
    }
    return status;
}
