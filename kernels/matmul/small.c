// A lane takes a product of the batch or, where b has few columns, a row of a.
#include "kernels/matmul/small.h"

#include "kernels/activate.h"
#include "kernels/convert.h"
#include "kernels/move/lanes.h"

typedef struct {
    products each;                      // its batch has the outer axes
    walk_axis along;                    // the lanes
    int64_t n, k, a_span, b_span, sets; // b_span is 0 where the lanes share b
} plan;

typedef struct {
    lane_set a[LONGEST_LANE_ROW], b[LONGEST_LANE_ROW], sums[LONGEST_LANE_ROW];
    real shared_b[LANES * LONGEST_LANE_ROW], bias[LONGEST_LANE_ROW];
} workspace;

// The elements from a matrix's first to its last, if that many fit a lane, or else 0.
static int64_t span_in_lane(matrix x, int64_t rows, int64_t columns) {
    if ((rows > 1 && x.row < 0) || (columns > 1 && x.column < 0)) return 0;
    const int64_t span = (rows - 1) * x.row + (columns - 1) * x.column + 1;
    return span <= LONGEST_LANE_ROW ? span : 0;
}

static bool make_plan(plan *job, const products *all) {
    const fc_matmul_params *p = all->frame->params;
    const int64_t n = p->n, k = p->k;
    const int64_t last = all->batch.rank ? all->batch.axes[all->batch.rank - 1].size : 1;
    if (all->b.packed || k == 0 || k > LONGEST_LANE_ROW) return false;
    const int64_t a_span = span_in_lane(all->a, all->m, k), b_span = span_in_lane(all->b, k, n);
    if (last >= LANES && a_span && b_span && all->m * n <= LONGEST_LANE_ROW) {
        *job = (plan){*all, .n = n, .k = k, .a_span = a_span, .b_span = b_span};
        job->along = walk_pop(&job->each.batch);
    } else if (all->m >= SET_ROWS && 2 * n <= LANES && span_in_lane(all->a, 1, k)) {
        *job = (plan){*all, {all->m, {all->a.row}}, n, k, span_in_lane(all->a, 1, k)};
        job->each.m = 1;
    } else {
        return false;
    }
    job->sets = ceil_div(job->along.size, SET_ROWS);
    return true;
}

FC_INLINE void multiply_set(bool shares_b, const plan *job, workspace *w) {
    const int64_t a_step = job->each.a.column, b_step = job->each.b.row, n = job->n, k = job->k;
    lane_set *to = w->sums;
    for (int64_t row = 0; row < job->each.m; row++) {
        for (int64_t column = 0; column < n; column++, to++) {
            lane_set sums = {0};
            int64_t a = row * job->each.a.row, b = column * job->each.b.column;
            for (int64_t step = 0; step < k; step++, a += a_step, b += b_step) {
                UNROLL
                for (int v = 0; v < SET_VECTORS; v++)
                    sums[v] =
                        mul_add(w->a[a][v], shares_b ? splat(w->shared_b[step * n + column]) : w->b[b][v], sums[v]);
            }
            UNROLL
            for (int v = 0; v < SET_VECTORS; v++) (*to)[v] = sums[v];
        }
    }
}

static void write_set(const plan *job, workspace *w, int64_t first, int64_t count) {
    const fc_matmul_params *p = job->each.frame->params;
    const int64_t results = job->each.m * job->n;
    const void *bias = operand(job->each.frame, BIAS);
    void *out = element_at(p->dtype, operand(job->each.frame, OUT), first * results);
    for (int64_t at = 0; (bias || p->b_scale) && at < results; at++) {
        for (int v = 0; v < SET_VECTORS; v++) {
            if ((real)p->b_scale) w->sums[at][v] *= (real)p->b_scale;
            if (bias) w->sums[at][v] += w->bias[at % job->n];
        }
    }
    if (p->activation) activate_into(p->activation, REAL_DTYPE, w->sums, (real *)w->sums, results * SET_ROWS);
    lanes_to_rows(p->dtype, out, w->sums, count, results);
}

static void multiply_sets(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    const fc_matmul_params *p = job->each.frame->params;
    const void *bias = operand(job->each.frame, BIAS);
    workspace *w = scratch;
    if (bias) widen(p->bias_dtype, w->bias, bias, job->n);
    walk_cursor at;
    walk_seek(&job->each.batch, &at, begin / job->sets);
    for (int64_t item = begin, outer = begin / job->sets; item < end; outer++, walk_step(&job->each.batch, &at)) {
        matrix a = job->each.a, b = job->each.b;
        a.data = element_at(a.dtype, a.data, at.offset[A]);
        b.data = element_at(b.dtype, b.data, at.offset[B]);
        if (!job->b_span && b.column == 1 && b.row == job->n)
            widen(b.dtype, w->shared_b, b.data, job->k * job->n);
        else if (!job->b_span)
            stage_rows(w->shared_b, job->n, b, job->k, job->n);
        for (; item < min_i64(end, (outer + 1) * job->sets); item++) {
            const int64_t first = (item - outer * job->sets) * SET_ROWS, *stride = job->along.stride;
            const int64_t left = job->along.size - first;
            rows_to_lanes(a.dtype, w->a, element_at(a.dtype, a.data, first * stride[A]), stride[A], left, job->a_span);
            if (job->b_span) {
                rows_to_lanes(b.dtype, w->b, element_at(b.dtype, b.data, first * stride[B]), stride[B], left,
                              job->b_span);
                multiply_set(false, job, w);
            } else {
                multiply_set(true, job, w);
            }
            write_set(job, w, outer * job->along.size + first, min_i64(SET_ROWS, left));
        }
    }
}

bool multiply_in_lanes(const products *all, fc_status *status) {
    plan job;
    if (!make_plan(&job, all)) return false;
    const int64_t results = job.each.m * job.n, moved = job.a_span + job.b_span + results;
    *status = fc_parallel(multiply_sets, &job, walk_size(&job.each.batch) * job.sets,
                          60 + (double)(SET_ROWS * moved / 4 + SET_VECTORS * results * job.k), sizeof(workspace));
    return true;
}
