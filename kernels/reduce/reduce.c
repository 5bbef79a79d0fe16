// Sum, mean, max and min over any axes. An accumulator takes at most a block of terms before it is emptied into
// an f64 total, on whichever axis they lie. A minimum is the maximum of the negated values.
// A sum that is not finite is taken again with smaller terms, since an accumulator may have overflowed.
#include "kernels/integers/integers.h"
#include <stdatomic.h>
#include <stdlib.h>

#include "kernels/convert.h"
#include "kernels/move/strided_copy.h"
#include "kernels/reduce/axes.h"

enum { RUN_BLOCK = 32 * 4 * LANES, ROW_BLOCK = 64, SHORT_RUN = 4 * RUN_BLOCK, NARROW_ROW = 64, FETCH_AHEAD = 2048 };

typedef enum { ADD, MAX_SKIPPING_NAN, MAX_KEEPING_NAN } fold;

typedef struct {
    axes_plan axes;
    fold fold;
    real sign;
    double divisor;
    // A row's neighbouring `merged` columns belong to one output, and `abreast` short rows are taken as one.
    int64_t merged, abreast;
    atomic_bool *not_finite; // some sum is
} plan;

FC_INLINE real identity(fold f) { return f == ADD ? 0 : -INFINITY; }
FC_INLINE combiner combiner_of(fold f) {
    return f == ADD ? sum_of : f == MAX_SKIPPING_NAN ? greater_of : greater_keeping_nan;
}
FC_INLINE double combine_totals(fold f, double x, double total) {
    return f == ADD ? x + total : x > total || isnan(x) ? x : total;
}

FC_INLINE vreal absorb(fold f, vbits sign, vreal x, int64_t count, vreal so_far) {
    return combiner_of(f)(pad_tail(f == ADD ? x : flip_sign(x, sign), count, identity(f)), so_far);
}

FC_INLINE void absorb_run(fold f, fc_dtype dtype, vbits sign, const void *x, int64_t count, vreal parts[4]) {
    int64_t at = 0;
    for (; at + 4 * LANES <= count; at += 4 * LANES) {
        fetch_lines(element_at(dtype, x, at), FETCH_AHEAD, 4 * LANES * dtype_size(dtype));
        UNROLL
        for (int part = 0; part < 4; part++)
            parts[part] = absorb(f, sign, load_pair(dtype, x, at + part / 2 * 2 * LANES, true).halves[part % 2], LANES,
                                 parts[part]);
    }
    for (; at + LANES <= count; at += LANES)
        parts[0] = absorb(f, sign, load_some(dtype, x, at, LANES), LANES, parts[0]);
    if (at < count)
        parts[1] = absorb(f, sign, load_some(dtype, x, at, (count - at) % LANES), (count - at) % LANES, parts[1]);
}

// Folds the accumulators into one, and resets them.
FC_INLINE vreal drain(fold f, vreal parts[4]) {
    combiner combine = combiner_of(f);
    vreal all = combine(combine(parts[0], parts[1]), combine(parts[2], parts[3]));
    parts[0] = parts[1] = parts[2] = parts[3] = splat(identity(f));
    return all;
}

static void store_results(const plan *job, int64_t output, const real *results, int64_t count) {
    const fc_reduce_params *p = job->axes.frame->params;
    if (job->fold == ADD && !all_finite(results, count)) *job->not_finite = true;
    narrow(p->dtype, element_at(p->dtype, operand(job->axes.frame, 1), output), results, count);
}

static void write_results(const plan *job, int64_t output, const double *totals, int64_t count) {
    real results[TILE_COLUMNS];
    for (int64_t at = 0; at < count; at++) results[at] = (real)(totals[at] / job->divisor);
    store_results(job, output, results, count);
}

static void deliver(const plan *job, int64_t piece, int64_t output, const double *totals, int64_t count) {
    if (job->axes.partial)
        memcpy(job->axes.partial + piece * job->axes.outputs + output, totals, (size_t)count * 8);
    else
        write_results(job, output, totals, count);
}

// Items are groups of LANES outputs, each of one short run. Their lanes are folded together.
FC_INLINE void fold_short_runs(fold f, fc_dtype dtype, const plan *job, int64_t begin, int64_t end) {
    const int64_t run = job->axes.run;
    const vbits sign = sign_of(splat(job->sign));
    const void *x = operand(job->axes.frame, 0);
    const walk *kept = &job->axes.kept;
    const int64_t step = kept->rank == 1 ? kept->axes[0].stride[0] : 0;
    walk_cursor cursor;
    walk_seek(kept, &cursor, kept->rank > 1 ? begin * LANES : 0);
    for (int64_t output = begin * LANES; output < end * LANES; output += LANES) {
        int64_t count = min_i64(LANES, job->axes.outputs - output);
        vreal rows[LANES] = {{0}},
              parts[4] = {splat(identity(f)), splat(identity(f)), splat(identity(f)), splat(identity(f))};
        for (int64_t row = 0; row < count; row++) {
            absorb_run(f, dtype, sign, element_at(dtype, x, (output + row) * step + cursor.offset[0]), run, parts);
            if (kept->rank > 1) walk_step(kept, &cursor);
            rows[row] = drain(f, parts);
        }
        const vreal results = fold_each(combiner_of(f), rows) / (real)job->divisor;
        if (f == ADD && FC_UNLIKELY(any_set(~(absolute(results) < INFINITY)))) *job->not_finite = true;
        store_some(dtype, operand(job->axes.frame, 1), output, count, results);
    }
}

FC_INLINE void fold_runs(fold f, fc_dtype dtype, const plan *job, const axes_item *item) {
    const vbits sign = sign_of(splat(job->sign));
    const void *x = operand(job->axes.frame, 0);
    vreal parts[4] = {splat(identity(f)), splat(identity(f)), splat(identity(f)), splat(identity(f))};
    double total = identity(f);
    int64_t absorbed = 0;
    stretches s;
    for (first_stretch(&job->axes, item, &s); next_stretch(&job->axes, item, &s);) {
        for (int64_t at = 0, count; at < s.steps; at += count) {
            count = min_i64(RUN_BLOCK, s.steps - at);
            absorb_run(f, dtype, sign, element_at(dtype, x, s.offset + at), count, parts);
            if ((absorbed += count + 4 * LANES) < RUN_BLOCK && (s.left || at + count < s.steps)) continue;
            total = combine_totals(f, fold_lanes(combiner_of(f), drain(f, parts)), total);
            absorbed = 0;
        }
    }
    deliver(job, item->piece, item->output, &total, 1);
}

FC_INLINE void absorb_rows(fold f, fc_dtype dtype, vbits sign, const void *const *rows, int count, int64_t width,
                           real *sums) {
    const void *from[4];
    UNROLL
    for (int row = 0; row < count; row++) from[row] = rows[row]; // a copy that the stores cannot alias
    const int64_t next_rows = count * ((const char *)from[count > 1] - (const char *)from[0]);
    int64_t at = 0;
    for (; at + 2 * LANES <= width; at += 2 * LANES) {
        vreal low = load(sums + at), high = load(sums + at + LANES);
        UNROLL
        for (int row = 0; row < count; row++) {
            if (count > 1) fetch_lines(element_at(dtype, from[row], at), next_rows, 2 * LANES * dtype_size(dtype));
            low = absorb(f, sign, load_some(dtype, from[row], at, LANES), LANES, low);
            high = absorb(f, sign, load_some(dtype, from[row], at + LANES, LANES), LANES, high);
        }
        store(sums + at, low);
        store(sums + at + LANES, high);
    }
    for (int64_t some; at < width; at += some) {
        vreal so_far = load(sums + at);
        some = min_i64(LANES, width - at);
        for (int row = 0; row < count; row++)
            so_far = absorb(f, sign, load_some(dtype, rows[row], at, some), some, so_far);
        store(sums + at, so_far);
    }
}

// Folds the totals of rows taken abreast, and then of merged columns.
static void merge_columns(const plan *job, const axes_item *item, double *totals) {
    for (int64_t row = 1; row < job->abreast; row++)
        for (int64_t at = 0; at < item->columns; at++)
            totals[at] = combine_totals(job->fold, totals[row * item->columns + at], totals[at]);
    for (int64_t output = 0; job->merged > 1 && output < item->columns / job->merged; output++) {
        totals[output] = totals[output * job->merged];
        for (int64_t at = 1; at < job->merged; at++)
            totals[output] = combine_totals(job->fold, totals[output * job->merged + at], totals[output]);
    }
    deliver(job, item->piece, item->output / job->merged, totals, item->columns / job->merged);
}

FC_INLINE void fold_rows(fold f, fc_dtype dtype, const plan *job, const axes_item *item) {
    _Alignas(CACHE_LINE) real sums[TILE_COLUMNS];
    _Alignas(CACHE_LINE) double totals[TILE_COLUMNS];
    const vbits sign = sign_of(splat(job->sign));
    const int64_t width = item->columns * job->abreast;
    // Rows taken abreast lie end to end, so they need no walk.
    const void *x = operand(job->axes.frame, 0),
               *next = element_at(dtype, x, item->offset + item->begin * item->columns);
    stretches s;
    first_stretch(&job->axes, item, &s);
    for (int64_t left = item->end - item->begin, first = true; left > 0; first = false) {
        for (int64_t at = 0; at < width; at += LANES) store(sums + at, splat(identity(f)));
        for (int taken = 0, count; taken < ROW_BLOCK && left > 0; taken += count) {
            const void *rows[4];
            count = left >= 4 * job->abreast ? 4 : 1;
            for (int row = 0; row < count; row++, next = element_at(dtype, next, width))
                rows[row] =
                    job->abreast == 1 && next_stretch(&job->axes, item, &s) ? element_at(dtype, x, s.offset) : next;
            if (count == 4)
                absorb_rows(f, dtype, sign, rows, 4, width, sums);
            else
                absorb_rows(f, dtype, sign, rows, 1, min_i64(left, job->abreast) * item->columns, sums);
            left -= count * job->abreast;
        }
        if (first && left <= 0 && job->merged * job->abreast * job->axes.pieces == 1) {
            for (int64_t at = 0; job->divisor != 1 && at < width; at += LANES)
                store(sums + at, load(sums + at) / (real)job->divisor);
            store_results(job, item->output, sums, width);
            return;
        }
        if (first)
            for (int64_t at = 0; at < width; at++) totals[at] = sums[at];
        else
            for (int64_t at = 0; at < width; at++) totals[at] = combine_totals(f, sums[at], totals[at]);
    }
    merge_columns(job, item, totals);
}

FC_INLINE bool has_short_runs(const axes_plan *axes) {
    return axes->run > 1 && axes->run <= SHORT_RUN && axes->reduced.rank == 0;
}

FC_INLINE void fold_items_as(fc_dtype dtype, fold f, const plan *job, int64_t begin, int64_t end) {
    if (has_short_runs(&job->axes)) {
        fold_short_runs(f, dtype, job, begin, end);
        return;
    }
    for (int64_t index = begin; index < end; index++) {
        axes_item item = axes_item_at(&job->axes, index);
        if (job->axes.run > 1)
            fold_runs(f, dtype, job, &item);
        else
            fold_rows(f, dtype, job, &item);
    }
}

#define DEFINE_TASK(name, f)                                                                                           \
    static void name(const void *job, int64_t begin, int64_t end, void *scratch) {                                     \
        const fc_reduce_params *p = ((const plan *)job)->axes.frame->params;                                           \
        WITH_DTYPE(p->dtype, fold_items_as, f, job, begin, end);                                                       \
    }

DEFINE_TASK(add_items, ADD)
DEFINE_TASK(max_items, MAX_SKIPPING_NAN)
DEFINE_TASK(max_or_nan_items, MAX_KEEPING_NAN)

static void write_identities(const plan *job, int64_t outputs) {
    double totals[TILE_COLUMNS];
    for (int64_t at = 0; at < TILE_COLUMNS; at++) totals[at] = identity(job->fold);
    for (int64_t output = 0; output < outputs; output += TILE_COLUMNS)
        write_results(job, output, totals, min_i64(TILE_COLUMNS, outputs - output));
}

static void merge_pieces(const plan *job) {
    const axes_plan *axes = &job->axes;
    for (int64_t output = 0; output < axes->outputs; output += TILE_COLUMNS) {
        double *restrict totals = axes->partial + output;
        int64_t count = min_i64(TILE_COLUMNS, axes->outputs - output);
        for (int64_t piece = 1; piece < axes->pieces; piece++)
            for (int64_t at = 0; at < count; at++)
                totals[at] = combine_totals(job->fold, totals[piece * axes->outputs + at], totals[at]);
        write_results(job, output, totals, count);
    }
}

// Short runs and narrow rows would leave lanes idle, so they are regrouped into wider rows.
static void widen_rows(plan *job) {
    axes_plan *axes = &job->axes;
    const bool runs_touch = !axes->kept.rank || axes->kept.axes[axes->kept.rank - 1].stride[0] == axes->run;
    if (axes->run > 1 && axes->run < NARROW_ROW && axes->reduced.rank > 0 && runs_touch) {
        job->merged = axes->run;
        axes->steps /= axes->run;
        axes->run = 1;
        axes->columns = walk_pop(&axes->kept).size * job->merged;
        axes->tile_columns = min_i64(axes->columns, TILE_COLUMNS / job->merged * job->merged);
    }
    if (axes->run == 1 && axes->columns <= TILE_COLUMNS / LANES && axes->steps >= 256 && axes->reduced.rank == 1 &&
        axes->reduced.axes[0].stride[0] == axes->columns)
        job->abreast = LANES * ceil_div(8, axes->columns);
}

// No number of terms overflows an f64 once they are multiplied by this.
#define SHRINKING BY_TYPE(1.0, 0x1p-64)

// The sum of one output's shrunk terms, or NaN as soon as one of them is not finite.
static double shrunk_sum(const axes_plan *axes, fc_dtype dtype, const axes_item *item) {
    real terms[TILE_COLUMNS];
    double total = 0;
    stretches s;
    for (first_stretch(axes, item, &s); next_stretch(axes, item, &s);) {
        for (int64_t at = 0, count; at < s.steps; at += count) {
            count = min_i64(TILE_COLUMNS, s.steps - at);
            widen(dtype, terms, element_at(dtype, operand(axes->frame, 0), s.offset + at), count);
            if (!all_finite(terms, count)) return NAN;
            double part = 0;
            for (int64_t term = 0; term < count; term++) part += terms[term] * SHRINKING;
            total += part;
        }
    }
    return total;
}

static void mend_overflows(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    const fc_reduce_params *p = job->axes.frame->params;
    for (int64_t output = begin; output < end; output++) {
        void *out = element_at(p->dtype, operand(job->axes.frame, 1), output);
        if (isfinite(load_one(p->dtype, out, 0))) continue;
        walk_cursor cursor;
        walk_seek(&job->axes.kept, &cursor, output / job->axes.columns);
        const axes_item item = {cursor.offset[0] + output % job->axes.columns, .end = job->axes.steps};
        const real result = (real)(shrunk_sum(&job->axes, p->dtype, &item) / job->divisor / SHRINKING);
        if (!isnan(result)) narrow(p->dtype, out, &result, 1);
    }
}

static fc_status fold_all(plan *job) {
    const fc_task task = job->fold == ADD ? add_items : job->fold == MAX_SKIPPING_NAN ? max_items : max_or_nan_items;
    axes_plan *axes = &job->axes;
    if (has_short_runs(axes))
        return fc_parallel(task, job, ceil_div(axes->outputs, LANES),
                           8 * LANES + traffic_cycles(axes->run * VECTOR_BYTES), 0);

    widen_rows(job);
    fc_status status = cut_pieces(axes, axes->tile_columns, 1);
    double cycles = 60 + traffic_cycles(min_i64(axes->piece_steps, axes->steps) * axes->tile_columns * REAL_BYTES);
    if (!status) status = fc_parallel(task, job, axes->items, cycles, 0);
    if (!status && axes->partial) merge_pieces(job);
    return status;
}

static fc_status reduce_in_order(const fc_frame *frame) {
    const fc_reduce_params *p = frame->params;
    atomic_bool not_finite = false;
    plan job;
    job.not_finite = &not_finite;
    job.axes.frame = frame;
    job.fold = p->op == FC_SUM || p->op == FC_MEAN ? ADD : p->propagate_nan ? MAX_KEEPING_NAN : MAX_SKIPPING_NAN;
    job.divisor = job.sign = p->op == FC_MIN ? -1 : 1;
    job.merged = job.abreast = 1;
    if (frame->buffers[0].bytes == 0) {
        write_identities(&job, frame->buffers[1].bytes / dtype_size(p->dtype));
        return FC_OK;
    }
    split_axes(&job.axes, frame, p);
    if (p->op == FC_MEAN) job.divisor = (double)job.axes.steps;
    const fc_status status = fold_all(&job);
    if (status || !not_finite) return status;
    split_axes(&job.axes, frame, p); // as they were before any rows were widened
    return fc_parallel(mend_overflows, &job, job.axes.outputs, 20 + (double)job.axes.steps, 0);
}

// A view's axes are taken as they lie in memory. If that changes the order of the results, they are put back after.
static fc_status reduce_view(const fc_frame *frame) {
    const fc_reduce_params *p = frame->params;
    const int64_t size = dtype_size(p->dtype);
    int64_t strides[FC_MAX_RANK], results[FC_MAX_RANK], order[FC_MAX_RANK], sorted_strides[FC_MAX_RANK];
    strides_along(&frame->buffers[0], p->shape, p->rank, 0, size, strides);
    strides_along(&frame->buffers[1], p->shape, p->rank, p->reduced, size, results);
    int64_t distances[FC_MAX_RANK];
    for (int64_t axis = 0; axis < p->rank; axis++) {
        distances[axis] = strides[axis] == size ? 0 : strides[axis] ? llabs(strides[axis]) : INT64_MAX;
        int64_t at = axis;
        for (; at > 0 && distances[order[at - 1]] < distances[axis]; at--) order[at] = order[at - 1];
        order[at] = axis;
    }
    fc_reduce_params sorted = *p;
    walk back = {0};
    sorted.reduced = 0;
    for (int64_t at = 0, dense = frame->buffers[1].bytes; at < p->rank; at++) {
        const int64_t axis = order[at], reduced = p->reduced >> axis & 1;
        sorted.shape[at] = p->shape[axis], sorted_strides[at] = strides[axis], sorted.reduced |= reduced << at;
        if (!reduced) walk_append(&back, (walk_axis){p->shape[axis], {results[axis], dense /= p->shape[axis]}});
    }
    fc_buffer buffers[] = {frame->buffers[0], frame->buffers[1]};
    buffers[0].view = &(fc_view){p->rank, size, sorted.shape, sorted_strides};
    const fc_frame in_order = {buffers, 2, &sorted, frame->error};
    if (back.rank < 2) return reduce_in_order(&in_order);

    if (!(buffers[1].data = malloc((size_t)buffers[1].bytes))) return FC_NO_MEMORY;
    // The copy wants its target's dense axis last.
    for (int at = 0; at < back.rank - 1; at++)
        if (back.axes[at].stride[TO] == size) walk_append(&back, walk_remove(&back, at));
    fc_status status = reduce_in_order(&in_order);
    if (!status) status = copy_strided(operand(frame, 1), buffers[1].data, &back, size);
    free(buffers[1].data);
    return status;
}

fc_status FC_NAME(reduce)(const fc_frame *frame) {
    if (is_integer(((const fc_reduce_params *)frame->params)->dtype)) return reduce_integers(frame);
    return frame->buffers[0].view ? reduce_view(frame) : reduce_in_order(frame);
}
