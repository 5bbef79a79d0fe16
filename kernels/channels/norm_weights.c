// The gradients of a row norm's weight and bias. The rows are dealt into pieces by shape alone, which are added in
// order.
#include "kernels/channels/runs.h"
#include "kernels/convert.h"

enum { X, GRAD, WEIGHT_GRADIENT, BIAS_GRADIENT };
enum { PIECE_ITEMS = 1 << 15, MOST_PIECES = 32, PARTIAL_ITEMS = 1 << 19 };

typedef struct {
    const fc_frame *frame;
    int64_t pieces;
    double *partial; // [piece][weight or bias][column]
} plan;

static void sum_pieces(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    const fc_norm_weights_backward_params *p = job->frame->params;
    const int64_t width = p->width;
    for (int64_t piece = begin; piece < end; piece++) {
        double *restrict weights = memset(job->partial + 2 * piece * width, 0, 16 * (size_t)width), *restrict biases =
                                                                                                        weights + width;
        const int64_t last = part_start(p->rows, job->pieces, 1, piece + 1);
        for (int64_t row = part_start(p->rows, job->pieces, 1, piece); row < last && !fc_interrupted(); row++) {
            const real *restrict x =
                widened(p->dtype, element_at(p->dtype, operand(job->frame, X), row * width), width, scratch);
            const real *restrict g = widened(p->dtype, element_at(p->dtype, operand(job->frame, GRAD), row * width),
                                             width, (real *)scratch + width);
            statistics s = measure_run(REAL_DTYPE, x, width);
            if (!p->centred) s = (statistics){0, s.variance + s.mean * s.mean};
            const double inverse = 1 / sqrt(s.variance + p->eps);
            for (int64_t at = 0; at < width; at++)
                weights[at] += (x[at] - s.mean) * inverse * g[at], biases[at] += g[at];
        }
    }
}

fc_status FC_NAME(norm_weights_backward)(const fc_frame *frame) {
    const fc_norm_weights_backward_params *p = frame->params;
    const int64_t most = min_i64(MOST_PIECES, min_i64(PARTIAL_ITEMS / p->width, p->rows));
    plan job = {frame, max_i64(min_i64(p->rows * p->width / PIECE_ITEMS, most), 1)};
    if (!(job.partial = fc_scratch(SCRATCH_SHARED, 16 * job.pieces * p->width))) return FC_NO_MEMORY;
    const fc_status status =
        fc_parallel(sum_pieces, &job, job.pieces, (double)(p->rows / job.pieces) * (double)(100 + p->width),
                    2 * p->width * REAL_BYTES);
    if (status) return status;
    double *restrict totals = job.partial;
    for (int64_t piece = 1; piece < job.pieces; piece++) {
        const double *restrict added = job.partial + 2 * piece * p->width;
        for (int64_t at = 0; at < 2 * p->width; at++) totals[at] += added[at];
    }
    for (int64_t slot = WEIGHT_GRADIENT; slot < frame->count; slot++)
        for (int64_t at = 0; at < p->width; at++)
            ((real *)operand(frame, slot))[at] = (real)totals[(slot - WEIGHT_GRADIENT) * p->width + at];
    return FC_OK;
}
