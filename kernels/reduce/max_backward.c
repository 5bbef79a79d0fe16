// The gradient of a maximum: the elements that equal their group's maximum share its gradient equally.
// The passes find the maximum, count the ties, and write. Along a run, each lane acts as a column until the end.
#include "kernels/convert.h"
#include "kernels/reduce/axes.h"
#include "kernels/rows/short_rows.h"

enum { X, UPSTREAM, OUT };
enum { COUNTED_VECTORS = 1 << 20 }; // f32 counts this far exactly

typedef enum { FIND, COUNT, WRITE } pass;

typedef struct {
    real top[TILE_COLUMNS], value[TILE_COLUMNS]; // `value` is a count, and later the gradient's share
    double ties[TILE_COLUMNS];
} tile;

FC_INLINE void visit(pass now, fc_dtype dtype, const fc_frame *frame, int64_t at, int64_t count, vreal *top,
                     vreal *value) {
    vreal x = pad_tail(load_some(dtype, operand(frame, X), at, count), count, NAN);
    if (now == FIND) *top = greater_of(x, *top);
    if (now == COUNT) *value += keep_where(x == *top, splat(1));
    if (now == WRITE) store_some(dtype, operand(frame, OUT), at, count, keep_where(x == *top, *value));
}

static void bank_counts(const axes_plan *plan, const axes_item *item, tile *t) {
    for (int64_t at = 0; at < (plan->run > 1 ? LANES : item->columns); at++) {
        t->ties[plan->run > 1 ? 0 : at] += t->value[at];
        t->value[at] = 0;
    }
}

FC_INLINE void sweep(fc_dtype dtype, pass now, const axes_plan *plan, const axes_item *item, tile *t) {
    int64_t counted = 0;
    stretches s;
    for (first_stretch(plan, item, &s); next_stretch(plan, item, &s);) {
        // A row's vectors each have their own state, and a run's all share one.
        int64_t length = plan->run > 1 ? s.steps : item->columns, shared = plan->run > 1 ? COUNTED_VECTORS : LANES;
        for (int64_t begin = 0; begin < length; begin += shared) {
            int64_t slot = plan->run > 1 ? 0 : begin, end = min_i64(begin + shared, length);
            vreal top = load(t->top + slot), value = load(t->value + slot);
            for (int64_t at = begin; at < end; at += LANES, counted++)
                visit(now, dtype, plan->frame, s.offset + at, min_i64(LANES, end - at), &top, &value);
            store(t->top + slot, top);
            store(t->value + slot, value);
            if (now == COUNT && counted >= COUNTED_VECTORS) {
                bank_counts(plan, item, t);
                counted = 0;
            }
        }
    }
}

static void survey(const axes_plan *plan, const axes_item *item, tile *t) {
    const fc_reduce_params *p = plan->frame->params;
    for (int64_t at = 0; at < round_up(item->columns, LANES); at++) {
        t->top[at] = -INFINITY;
        t->ties[at] = t->value[at] = 0;
    }
    WITH_DTYPE(p->dtype, sweep, FIND, plan, item, t);
    if (plan->run > 1) store(t->top, splat(max_lanes(load(t->top))));
    WITH_DTYPE(p->dtype, sweep, COUNT, plan, item, t);
    bank_counts(plan, item, t);
}

// The pieces' maxima come first, and then their counts.
static double *partial_of(const axes_plan *plan, bool ties, int64_t piece, int64_t output) {
    return plan->partial + (ties * plan->pieces + piece) * plan->outputs + output;
}

static void survey_pieces(const void *job, int64_t begin, int64_t end, void *scratch) {
    tile *t = scratch;
    for (int64_t index = begin; index < end; index++) {
        axes_item item = axes_item_at(job, index);
        survey(job, &item, t);
        for (int64_t at = 0; at < item.columns; at++) {
            *partial_of(job, false, item.piece, item.output + at) = t->top[at];
            *partial_of(job, true, item.piece, item.output + at) = t->ties[at];
        }
    }
}

static void merge_pieces(const axes_plan *plan) {
    for (int64_t piece = 1; piece < plan->pieces; piece++) {
        for (int64_t output = 0; output < plan->outputs; output++) {
            double *top = partial_of(plan, false, 0, output), *ties = partial_of(plan, true, 0, output);
            double rival = *partial_of(plan, false, piece, output);
            if (rival >= *top) *ties = (rival == *top ? *ties : 0) + *partial_of(plan, true, piece, output);
            if (rival > *top) *top = rival;
        }
    }
}

static void write_items(const void *job, int64_t begin, int64_t end, void *scratch) {
    const axes_plan *plan = job;
    const fc_reduce_params *p = plan->frame->params;
    tile *t = scratch;
    for (int64_t index = begin; index < end; index++) {
        axes_item item = axes_item_at(plan, index);
        if (!plan->partial) survey(plan, &item, t);
        for (int64_t at = 0; plan->partial && at < item.columns; at++) {
            t->top[at] = (real)*partial_of(plan, false, 0, item.output + at);
            t->ties[at] = *partial_of(plan, true, 0, item.output + at);
        }
        widen(p->dtype, t->value, element_at(p->dtype, operand(plan->frame, UPSTREAM), item.output), item.columns);
        for (int64_t at = 0; at < item.columns; at++) t->value[at] /= (real)t->ties[at];
        if (plan->run > 1) {
            store(t->top, splat(t->top[0]));
            store(t->value, splat(t->value[0]));
        }
        WITH_DTYPE(p->dtype, sweep, WRITE, plan, &item, t);
    }
}

// Where each maximum is over one short run, that is a row: `shift` is its maximum, and `scale` what a tie gets.
FC_INLINE vreal tie(const row *r, fc_dtype dtype, int64_t at, int64_t count) {
    return keep_where(input(r, dtype, at, count) == r->shift, r->scale);
}

typedef struct {
    fc_dtype dtype;
    const char *upstream;
} upstream_cursor;

FC_INLINE void share_group(const void *context, row *group, int64_t rows) {
    upstream_cursor *next = (upstream_cursor *)context;
    real upstream[LANES] = {0};
    widen(next->dtype, upstream, next->upstream, rows);
    next->upstream = element_at(next->dtype, next->upstream, rows);
    group->shift = fold_members(greater_of, -INFINITY, input, group, rows);
    group->scale = splat(1);
    group->scale = load(upstream) / group_sum(tie, group, rows);
    group_store(tie, group, rows);
}

static void write_short_runs(const void *job, int64_t begin, int64_t end, void *scratch) {
    const axes_plan *plan = job;
    const fc_dtype dtype = ((const fc_reduce_params *)plan->frame->params)->dtype;
    upstream_cursor next = {dtype, element_at(dtype, operand(plan->frame, UPSTREAM), begin)};
    for_each_group(share_group, &next, dtype, plan->frame, false, (row){.width = plan->run}, begin, end);
}

fc_status FC_NAME(max_backward)(const fc_frame *frame) {
    axes_plan plan;
    split_axes(&plan, frame, frame->params);
    if (plan.run > 1 && plan.run <= SHORT_ROW && plan.reduced.rank == 0)
        return fc_parallel(write_short_runs, &plan, plan.outputs, short_row_cycles(plan.run, 4), 0);
    fc_status status = cut_pieces(&plan, plan.tile_columns, 2);
    double cycles = 100 + traffic_cycles(3 * min_i64(plan.piece_steps, plan.steps) * plan.tile_columns * REAL_BYTES);
    if (!status && plan.partial) status = fc_parallel(survey_pieces, &plan, plan.items, cycles, sizeof(tile));
    if (status) return status;
    merge_pieces(&plan);
    return fc_parallel(write_items, &plan, plan.items, cycles, sizeof(tile));
}
