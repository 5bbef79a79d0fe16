// Batch norm of [outer, channels, inner], with given statistics or in training, and its gradient. Short planes are
// taken as columns, a block of channels at a time.
#include "kernels/channels/runs.h"

enum { SHORTEST_RUN = 32, PIECE_ITEMS = 1 << 14, MOST_PIECES = 64 };

typedef struct {
    const fc_channel_norm_params *p;
    const void *x, *g;
    void *out;
    int64_t block, blocks; // of channels
    int64_t pieces;        // of the outer axis, by shape alone
    sums *totals;          // [piece][channel]
    line *lines;
} plan;

FC_INLINE const void *part_of(const plan *job, const void *whole, int64_t outer, int64_t channel) {
    return whole ? element_at(job->p->dtype, whole, (outer * job->p->channels + channel) * job->p->inner) : NULL;
}

static void sum_blocks(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    const fc_channel_norm_params *p = job->p;
    for (int64_t item = begin; item < end; item++) {
        const int64_t piece = item / job->blocks, channel = item % job->blocks * job->block;
        const int64_t first = part_start(p->outer, job->pieces, 1, piece),
                      last = part_start(p->outer, job->pieces, 1, piece + 1);
        const int64_t count = min_i64(job->block, p->channels - channel) * p->inner;
        sums *totals = job->totals + piece * p->channels + channel;
        if (p->inner >= SHORTEST_RUN) {
            for (int64_t outer = first; outer < last; outer++)
                add_run(totals, p->dtype, part_of(job, job->x, outer, channel), part_of(job, job->g, outer, channel),
                        count);
            continue;
        }
        column_sums columns;
        for (int64_t at = 0; at < count; at++)
            columns.shifts[at] = totals[at / p->inner].shift, columns.firsts[at] = columns.seconds[at] = 0;
        for (int64_t outer = first; outer < last; outer++)
            add_columns(&columns, p->dtype, part_of(job, job->x, outer, channel), part_of(job, job->g, outer, channel),
                        count);
        for (int64_t at = 0; at < count; at++) {
            sums *s = &totals[at / p->inner];
            *(job->g ? &s->gradients : &s->distances) += columns.firsts[at];
            *(job->g ? &s->products : &s->squares) += columns.seconds[at];
        }
    }
}

// From the shifts of the first piece, where it leaves the totals.
static fc_status take_sums(const plan *job) {
    const fc_channel_norm_params *p = job->p;
    for (int64_t at = 0; at < job->pieces * p->channels; at++)
        job->totals[at] = (sums){job->totals[at % p->channels].shift};
    const fc_status status =
        fc_parallel(sum_blocks, job, job->pieces * job->blocks,
                    (double)(p->outer / job->pieces) * (30 + (double)(job->block * p->inner) / 2), 0);
    for (int64_t at = p->channels; at < job->pieces * p->channels; at++) {
        sums *to = &job->totals[at % p->channels], from = job->totals[at];
        to->distances += from.distances, to->squares += from.squares, to->gradients += from.gradients,
            to->products += from.products;
    }
    return status;
}

static void apply_to_planes(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    const fc_channel_norm_params *p = job->p;
    for (int64_t at = begin; at < end; at++)
        apply_to_run(job->lines[at % p->channels], p->dtype, (void *)part_of(job, job->out, 0, at),
                     part_of(job, job->x, 0, at), part_of(job, job->g, 0, at), p->inner);
}

static void apply_to_blocks(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    const fc_channel_norm_params *p = job->p;
    column_lines columns = {0};
    for (int64_t item = begin; item < end; item++) {
        const int64_t piece = item / job->blocks, channel = item % job->blocks * job->block;
        const int64_t count = min_i64(job->block, p->channels - channel) * p->inner,
                      last = part_start(p->outer, job->pieces, 1, piece + 1);
        const int64_t channels = count / p->inner;
        bool ordinary = true;
        for (int64_t at = 0; at < channels; at++) {
            const line l = job->lines[channel + at];
            ordinary &= is_ordinary_line(&l);
            for (int64_t column = at * p->inner; column < (at + 1) * p->inner; column++) {
                columns.shifts[column] = (real)l.shift, columns.scales[column] = (real)l.scale;
                columns.offsets[column] = (real)l.offset, columns.slopes[column] = (real)l.slope;
            }
        }
        for (int64_t outer = part_start(p->outer, job->pieces, 1, piece); outer < last; outer++) {
            if (ordinary)
                apply_to_columns(&columns, p->dtype, (void *)part_of(job, job->out, outer, channel),
                                 part_of(job, job->x, outer, channel), part_of(job, job->g, outer, channel), count);
            else
                apply_to_planes(job, outer * p->channels + channel, outer * p->channels + channel + channels, NULL);
        }
    }
}

static fc_status apply_lines(const plan *job) {
    const fc_channel_norm_params *p = job->p;
    const double cycles = 20 + traffic_cycles(2 * job->block * p->inner * dtype_size(p->dtype));
    if (p->inner >= SHORTEST_RUN) return fc_parallel(apply_to_planes, job, p->outer * p->channels, cycles, 0);
    return fc_parallel(apply_to_blocks, job, job->pieces * job->blocks, cycles * (double)(p->outer / job->pieces + 8),
                       0);
}

static bool make_plan(plan *job, const fc_frame *frame, const void *g, void *out) {
    const fc_channel_norm_params *p = frame->params;
    *job = (plan){p, operand(frame, 0), g, out, p->inner >= SHORTEST_RUN ? 1 : COLUMNS / p->inner};
    job->blocks = ceil_div(p->channels, job->block);
    const int64_t items = p->outer * min_i64(job->block, p->channels) * p->inner;
    job->pieces = clamp_i64(min_i64(items / PIECE_ITEMS, MOST_PIECES / job->blocks), 1, p->outer);
    job->totals =
        fc_scratch(SCRATCH_SHARED, p->channels * (job->pieces * (int64_t)sizeof(sums) + (int64_t)sizeof(line)));
    job->lines = job->totals ? (line *)(job->totals + job->pieces * p->channels) : NULL;
    return job->totals;
}

static statistics given_statistics(const fc_frame *frame, int64_t slot, int64_t channel) {
    const fc_channel_norm_params *p = frame->params;
    return (statistics){load_one(p->statistics_dtype, operand(frame, slot), channel),
                        load_one(p->statistics_dtype, operand(frame, slot + 1), channel)};
}

// The weight is in `slot`, and the bias in the next.
static line line_for(const fc_frame *frame, int64_t slot, int64_t channel, statistics s) {
    const fc_channel_norm_params *p = frame->params;
    return normalising(s, p->eps, given_or(frame, slot, p->weight_dtype, channel, 1),
                       given_or(frame, slot + 1, p->weight_dtype, channel, 0));
}

// To a further result, if it is wanted.
static void report(const fc_frame *frame, int64_t slot, int64_t channel, double value) {
    if (slot < frame->count) ((real *)operand(frame, slot))[channel] = (real)value;
}

fc_status FC_NAME(batch_norm)(const fc_frame *frame) {
    enum { MEAN = 1, WEIGHT = 3, OUT = 5 };
    plan job;
    if (!make_plan(&job, frame, NULL, operand(frame, OUT))) return FC_NO_MEMORY;
    for (int64_t at = 0; at < job.p->channels; at++)
        job.lines[at] = line_for(frame, WEIGHT, at, given_statistics(frame, MEAN, at));
    return apply_lines(&job);
}

fc_status FC_NAME(batch_norm_training)(const fc_frame *frame) {
    enum { WEIGHT = 1, OUT = 3, MEAN, VARIANCE };
    const fc_channel_norm_params *p = frame->params;
    plan job;
    if (!make_plan(&job, frame, NULL, operand(frame, OUT))) return FC_NO_MEMORY;
    const double count = (double)(p->outer * p->inner);
    for (int pass = 0; pass < PASSES; pass++) {
        for (int64_t at = 0; at < p->channels; at++)
            job.totals[at].shift =
                pass ? statistics_of(job.totals[at], count).mean : load_one(p->dtype, job.x, at * p->inner);
        const fc_status status = take_sums(&job);
        if (status) return status;
    }
    for (int64_t at = 0; at < p->channels; at++) {
        const statistics s = statistics_of(job.totals[at], count);
        job.lines[at] = line_for(frame, WEIGHT, at, s);
        report(frame, MEAN, at, s.mean), report(frame, VARIANCE, at, s.variance);
    }
    return apply_lines(&job);
}

fc_status FC_NAME(batch_norm_backward)(const fc_frame *frame) {
    enum { GRAD = 1, MEAN, WEIGHT = 4, OUT, WEIGHT_GRADIENT, BIAS_GRADIENT };
    const fc_channel_norm_params *p = frame->params;
    plan job;
    if (!make_plan(&job, frame, operand(frame, GRAD), operand(frame, OUT))) return FC_NO_MEMORY;
    for (int64_t at = 0; at < p->channels; at++) job.totals[at].shift = given_statistics(frame, MEAN, at).mean;
    const fc_status status = take_sums(&job);
    if (status) return status;
    for (int64_t at = 0; at < p->channels; at++) {
        const sums s = job.totals[at];
        const double inverse = 1 / sqrt(given_statistics(frame, MEAN, at).variance + p->eps),
                     count = (double)(p->outer * p->inner);
        const double slope = inverse * given_or(frame, WEIGHT, p->weight_dtype, at, 1), along = s.products * inverse;
        job.lines[at] = (line){s.shift, -slope * inverse * along / count, -slope * s.gradients / count, slope};
        report(frame, WEIGHT_GRADIENT, at, along), report(frame, BIAS_GRADIENT, at, s.gradients);
    }
    return apply_lines(&job);
}
