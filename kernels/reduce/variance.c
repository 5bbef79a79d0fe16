// The variance over any axes, from the f64 sums of the distances from a centre, and of their squares. For the narrower
// types a group's first element is a good enough centre. f64 data has no digits to spare, so a first pass finds its
// means, and leaves them in the output.
#include "kernels/convert.h"
#include "kernels/reduce/axes.h"

enum { DISTANCES, SQUARES, SUMS };
enum { BLOCK_TERMS = 64 };

typedef enum { FROM_FIRST, FINDING_MEANS, FROM_MEANS } pass;

typedef struct {
    axes_plan axes;
    const fc_variance_params *p;
    pass pass;
} plan;

static void read_tile(const plan *job, real *tile, int64_t offset, int64_t count) {
    widen_to_f64(job->p->dtype, tile, element_at(job->p->dtype, operand(job->axes.frame, 0), offset), count);
}

static void read_centres(const plan *job, const axes_item *item, real *centres) {
    if (job->pass == FROM_MEANS)
        memcpy(centres, (real *)operand(job->axes.frame, 1) + item->output, (size_t)item->columns * REAL_BYTES);
    else
        read_tile(job, centres, item->offset, item->columns);
}

static void write_results(const plan *job, const axes_item *item, const real *centres, real sums[SUMS][TILE_COLUMNS]) {
    const fc_variance_params *p = job->p;
    const double count = (double)job->axes.steps, divisor = fmax(count - p->correction, 0);
    real *results = sums[SQUARES];
    for (int64_t at = 0; at < item->columns; at++) {
        const double total = sums[DISTANCES][at], squares = sums[SQUARES][at], mean = total / count;
        const double spread = squares == INFINITY && isfinite(total) ? squares : squares - total * mean;
        const double variance = (spread < 0 ? 0 : spread) / divisor;
        results[at] = job->pass == FINDING_MEANS ? centres[at] + (isfinite(mean) ? mean : 0)
                      : p->root                  ? sqrt(variance)
                                                 : variance;
    }
    narrow_from_f64(p->dtype, element_at(p->dtype, operand(job->axes.frame, 1), item->output), results, item->columns);
}

static void add_run(const plan *job, int64_t offset, int64_t count, real centre, real sums[SUMS][TILE_COLUMNS]) {
    enum { WAYS = 4 };
    _Alignas(CACHE_LINE) real tile[TILE_COLUMNS];
    vreal distances[WAYS] = {0}, squares[WAYS] = {0};
    read_tile(job, tile, offset, count);
    for (int64_t at = count; at % (WAYS * LANES); at++) tile[at] = centre;
    for (int64_t at = 0; at < count; at += WAYS * LANES) {
        UNROLL
        for (int way = 0; way < WAYS; way++) {
            const vreal distance = load(tile + at + way * LANES) - centre;
            distances[way] += distance, squares[way] = mul_add(distance, distance, squares[way]);
        }
    }
    sums[DISTANCES][0] += sum_lanes((distances[0] + distances[1]) + (distances[2] + distances[3]));
    sums[SQUARES][0] += sum_lanes((squares[0] + squares[1]) + (squares[2] + squares[3]));
}

static void add_row(const plan *job, int64_t offset, int64_t count, const real *centres,
                    real sums[SUMS][TILE_COLUMNS]) {
    _Alignas(CACHE_LINE) real tile[TILE_COLUMNS];
    read_tile(job, tile, offset, count);
    for (int64_t at = 0; at < count; at++) {
        const real distance = tile[at] - centres[at];
        sums[DISTANCES][at] += distance, sums[SQUARES][at] += distance * distance;
    }
}

// What the totals cannot hold stays in the block, for the next time.
static void drain(real block[SUMS][TILE_COLUMNS], real totals[SUMS][TILE_COLUMNS], int64_t count) {
    for (int sum = 0; sum < SUMS; sum++) {
        for (int64_t at = 0; at < count; at++) {
            const real total = totals[sum][at] + block[sum][at];
            block[sum][at] = isfinite(total) ? block[sum][at] - (total - totals[sum][at]) : 0;
            totals[sum][at] = total;
        }
    }
}

static void sum_item(const plan *job, const axes_item *item, const real *centres, real totals[SUMS][TILE_COLUMNS]) {
    _Alignas(CACHE_LINE) real block[SUMS][TILE_COLUMNS];
    for (int sum = 0; sum < SUMS; sum++)
        for (int64_t at = 0; at < item->columns; at++) block[sum][at] = totals[sum][at] = 0;
    int64_t added = 0;
    stretches s;
    for (first_stretch(&job->axes, item, &s); next_stretch(&job->axes, item, &s);) {
        for (int64_t at = 0; at < s.steps; at += TILE_COLUMNS) {
            if (job->axes.run > 1)
                add_run(job, s.offset + at, min_i64(TILE_COLUMNS, s.steps - at), centres[0], block);
            else
                add_row(job, s.offset, item->columns, centres, block);
            if (++added % BLOCK_TERMS == 0) drain(block, totals, item->columns);
        }
    }
    drain(block, totals, item->columns);
}

FC_INLINE double *partial_sums(const plan *job, const axes_item *item, int64_t piece, int sum) {
    return job->axes.partial + (piece * SUMS + sum) * job->axes.outputs + item->output;
}

static void sum_items(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    _Alignas(CACHE_LINE) real centres[TILE_COLUMNS], sums[SUMS][TILE_COLUMNS];
    for (int64_t index = begin; index < end; index++) {
        const axes_item item = axes_item_at(&job->axes, index);
        const size_t bytes = (size_t)item.columns * REAL_BYTES;
        read_centres(job, &item, centres);
        sum_item(job, &item, centres, sums);
        if (job->axes.partial)
            for (int sum = 0; sum < SUMS; sum++) memcpy(partial_sums(job, &item, item.piece, sum), sums[sum], bytes);
        else
            write_results(job, &item, centres, sums);
    }
}

static void merge_pieces(const plan *job) {
    real centres[TILE_COLUMNS], sums[SUMS][TILE_COLUMNS];
    for (int64_t index = 0; index < job->axes.items; index += job->axes.pieces) {
        const axes_item item = axes_item_at(&job->axes, index);
        read_centres(job, &item, centres);
        for (int sum = 0; sum < SUMS; sum++) {
            memset(sums[sum], 0, (size_t)item.columns * REAL_BYTES);
            for (int64_t piece = 0; piece < job->axes.pieces; piece++)
                for (int64_t at = 0; at < item.columns; at++) sums[sum][at] += partial_sums(job, &item, piece, sum)[at];
        }
        write_results(job, &item, centres, sums);
    }
}

static fc_status run_pass(plan *job, pass which) {
    const axes_plan *axes = &job->axes;
    const double cycles = 100 + (double)(min_i64(axes->piece_steps, axes->steps) * axes->tile_columns) / 2;
    job->pass = which;
    const fc_status status = fc_parallel(sum_items, job, axes->items, cycles, 0);
    if (!status && axes->partial) merge_pieces(job);
    return status;
}

fc_status FC_NAME(variance)(const fc_frame *frame) {
    const fc_variance_params *p = frame->params;
    fc_reduce_params reduction = {.dtype = p->dtype, .rank = p->rank, .reduced = p->reduced};
    memcpy(reduction.shape, p->shape, sizeof p->shape);
    plan job;
    job.p = p;
    split_axes(&job.axes, frame, &reduction);
    fc_status status = cut_pieces(&job.axes, job.axes.tile_columns, SUMS);
    if (!status && p->dtype == FC_F64) status = run_pass(&job, FINDING_MEANS);
    return status ? status : run_pass(&job, p->dtype == FC_F64 ? FROM_MEANS : FROM_FIRST);
}
