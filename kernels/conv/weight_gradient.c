// The gradient of a convolution's weight: dot products of the output's gradient with the staged input at each tap.
// The patches are dealt into pieces by shape alone, and the pieces are added in order.
#include "kernels/conv/conv.h"
#include "kernels/convert.h"

enum { STAGED_BYTES = 256 << 10, FEWEST_PIXELS = 256, MOST_PIXELS = 1024, MOST_PIECES = 32, PARTIAL_BYTES = 4 << 20 };

typedef struct {
    convolution conv; // its `out` is the given gradient, and its `weight` the result
    windows grad;
    steps steps;
    int64_t pieces, parts, part;
    real *partial; // [piece][channel][step]
} plan;

static void sum_pieces(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    const convolution *conv = &job->conv;
    const int64_t patches = patch_count(&conv->w), depth = job->steps.count;
    real *staged = scratch, *grad = staged + conv->inputs * conv->w.channel_items;
    for (int64_t item = begin; item < end; item++) {
        const int64_t first = item % job->parts * job->part, rows = min_i64(job->part, conv->outputs - first);
        const int64_t group = item / job->parts % conv->groups, piece = item / job->parts / conv->groups;
        const int64_t channel = group * conv->outputs + first;
        real *sums = job->partial + (piece * conv->groups * conv->outputs + channel) * depth;
        memset(sums, 0, (size_t)(rows * depth) * REAL_BYTES);
        for (int64_t at = piece * patches / job->pieces; at < (piece + 1) * patches / job->pieces; at++) {
            if (fc_interrupted()) return;
            const patch p = patch_at(&conv->w, at);
            stage_patch(&conv->w, &p, group * conv->inputs, conv->inputs, true, staged);
            stage_patch(&job->grad, &p, channel, rows, true, grad);
            multiply_dots(&(product){grad, staged, sums, REAL_DTYPE, SUM_ADD, rows, depth, span_of(&conv->w, &p),
                                     .a_row = job->grad.channel_items, .c_row = depth, .b_rows = job->steps.offsets});
        }
    }
}

// For a NaN that may have come from multiplying padding, or a wasted lane, by a value that is not finite.
static real sum_inside(const convolution *conv, int64_t channel, int64_t step) {
    const window_axis *y = &conv->w.axes[HEIGHT], *x = &conv->w.axes[WIDTH];
    const int64_t across = step % x->taps, down = step / x->taps % y->taps;
    const int64_t input = channel / conv->outputs * conv->inputs + step / x->taps / y->taps;
    double sum = 0;
    for (int64_t image = 0; image < conv->w.batch; image++)
        for (int64_t row = 0; row < y->count && sum == sum; row++)
            for (int64_t column = 0; is_inside(y, row, down) && column < x->count; column++)
                if (is_inside(x, column, across))
                    sum += load_one(conv->out.dtype, pixel_at(&conv->out, image, channel, row, column), 0) *
                           load_one(conv->out.dtype, tap_at(&conv->w, image, input, row, column, down, across), 0);
    return (real)sum;
}

static void merge_pieces(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    const convolution *conv = &job->conv;
    const int64_t depth = job->steps.count, piece_items = conv->groups * conv->outputs * depth;
    for (int64_t channel = begin; channel < end; channel++) {
        real *sums = job->partial + channel * depth;
        for (int64_t piece = 1; piece < job->pieces; piece++) {
            real *restrict total = sums, *restrict added = sums + piece * piece_items;
            for (int64_t step = 0; step < depth; step++) total[step] += added[step];
        }
        for (int64_t step = all_finite(sums, depth) ? depth : 0; step < depth; step++)
            if (sums[step] != sums[step]) sums[step] = sum_inside(conv, channel, step);
        narrow(conv->weight.dtype, element_at(conv->weight.dtype, conv->weight.data, channel * depth), sums, depth);
    }
}

fc_status FC_NAME(conv_weight_gradient)(const fc_frame *frame) {
    plan job = {ordinary_convolution(frame->params, operand(frame, 0), operand(frame, 2), operand(frame, 1))};
    convolution *conv = &job.conv;
    windows *w = &conv->w;
    if (!w->batch) {
        memset(conv->weight.data, 0, (size_t)frame->buffers[2].bytes);
        return FC_OK;
    }
    const int64_t channels = conv->groups * conv->outputs, depth = step_count(conv);
    const int64_t planes = min_i64(w->axes[HEIGHT].stride, 4) * min_i64(w->axes[WIDTH].stride, 4);
    const int64_t pixel_bytes = (conv->inputs * planes + conv->outputs) * REAL_BYTES;
    cut_patches(w, clamp_i64(STAGED_BYTES / pixel_bytes, FEWEST_PIXELS, MOST_PIXELS), 1, conv->outputs >= 16);
    job.grad = *w;
    job.grad.x = conv->out;
    job.grad.channel_items = w->plane_items;
    for (window_axis *a = job.grad.axes; a < job.grad.axes + 2; a++)
        *a = (window_axis){a->count, a->count, 1, 1, 1, .part = a->part, .variants = 1};

    job.pieces = clamp_i64(PARTIAL_BYTES / (channels * depth * REAL_BYTES), 1, min_i64(patch_count(w), MOST_PIECES));
    const int64_t threads = fc_get_num_threads(), blocks = job.pieces * conv->groups;
    const int64_t ways = blocks < 4 * threads ? threads / greatest_common_divisor(threads, blocks) : 1;
    job.part = round_up(ceil_div(conv->outputs, max_i64(ways, ceil_div(conv->outputs, 128))), 4);
    job.parts = ceil_div(conv->outputs, job.part);
    char *memory = fc_scratch(SCRATCH_SHARED, steps_bytes(conv) + job.pieces * channels * depth * REAL_BYTES);
    if (!memory) return FC_NO_MEMORY;
    job.steps = list_steps(conv, (step_order){0}, NULL, &memory);
    job.partial = (real *)memory;
    const double lanes = (double)(patch_count(w) / job.pieces * w->plane_items);
    fc_status status = fc_parallel(sum_pieces, &job, blocks * job.parts, lanes * (double)(job.part * depth) / LANES,
                                   (conv->inputs * w->channel_items + job.part * w->plane_items) * REAL_BYTES);
    return status ? status : fc_parallel(merge_pieces, &job, channels, 20 + (double)(job.pieces * depth) / 4, 0);
}
