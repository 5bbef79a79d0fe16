// The gradient of a convolution's weight. The patches are dealt into pieces by shape alone, and the pieces are added in
// order. With enough filters to fill panels, it is panelled.c's product with the steps for rows and the pixels for
// depth. With few, it is dot products of the output's gradient with the staged input at each tap.
#include "kernels/conv/box.h"
#include "kernels/conv/conv.h"
#include "kernels/convert.h"
#include "kernels/matmul/block.h"
#include "kernels/move/strided_copy.h"

enum { STAGED_BYTES = 256 << 10, FEWEST_PIXELS = 256, MOST_PIXELS = 1024, MOST_PIECES = 32, PARTIAL_BYTES = 4 << 20 };
enum { BLOCK_STEPS = 512, BLOCK_COLUMNS = 256 };

typedef struct {
    convolution conv; // its `out` is the given gradient, and its `weight` the result
    windows grad;
    steps steps;
    box box;
    int64_t pieces, parts, part; // the last two cut the outputs
    int64_t chunks, chunk;       // and these the inputs
    real *partial;               // [piece][channel][step]
} plan;

// Some channels of a patch of the output's gradient, as a panel.
static void stage_gradient(const images *grad, const patch *p, int64_t channel, int64_t channels, real *to) {
    const int64_t columns = p->count[WIDTH], rows = rows_in_a_run(p, grad);
    if (channels % LANES) memset(to, 0, (size_t)pixels_of(p) * PANEL * REAL_BYTES);
    for (int64_t image = p->image; image < p->image + p->images; image++) {
        for (int64_t row = 0; row < p->count[HEIGHT]; row += rows, to += rows * columns * PANEL) {
            const void *from = pixel_at(grad, image, channel, p->first[HEIGHT] + row, p->first[WIDTH]);
            for (int64_t next = PANEL; grad->step[WIDTH] == 1 && next < 2 * PANEL; next++)
                fetch_run(from, next * grad->channel * dtype_size(grad->dtype),
                          rows * columns * dtype_size(grad->dtype));
            stage_rows(to, PANEL, (matrix){from, grad->dtype, false, grad->step[WIDTH], grad->channel}, rows * columns,
                       channels);
        }
    }
}

static void sum_by_panels(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    const convolution *conv = &job->conv;
    const int64_t patches = patch_count(&conv->w), depth = step_count(conv), taps = depth / conv->inputs;
    real *panel = scratch, *staged = panel + DEPTH_BLOCK * PANEL, *sums = staged + job->box.items;
    int64_t starts[DEPTH_BLOCK];
    for (int64_t item = begin; item < end; item++) {
        const int64_t first = item % job->parts * job->part, columns = min_i64(job->part, conv->outputs - first);
        const int64_t input = item / job->parts % job->chunks * job->chunk, rest = item / job->parts / job->chunks;
        const int64_t inputs = min_i64(job->chunk, conv->inputs - input), group = rest % conv->groups,
                      piece = rest / conv->groups;
        const int64_t channel = group * conv->outputs + first, row = padded_stride(job->part);
        panel_product product = {REAL_STEPS, staged, panel, .rows = inputs * taps, .c_row = row};
        product.starts = job->steps.offsets, product.offsets = starts;
        for (int64_t at = piece * patches / job->pieces; at < (piece + 1) * patches / job->pieces; at++) {
            if (fc_interrupted()) return;
            const patch p = patch_at(&conv->w, at);
            stage_box(&conv->w, &job->box, &p, group * conv->inputs + input, inputs, false, staged);
            list_starts(&job->box, &p, starts);
            for (int64_t column = 0; column < columns; column += PANEL) {
                stage_gradient(&conv->out, &p, channel + column, min_i64(PANEL, columns - column), panel);
                product.c = sums + column, product.depth = pixels_of(&p);
                product.columns = round_up(min_i64(PANEL, columns - column), LANES);
                multiply_panel(&product);
            }
            product.adds = true;
        }
        real *to = job->partial + (piece * conv->groups * conv->outputs + channel) * depth + input * taps;
        for (int64_t column = 0; column < columns; column += ROW_PADDING)
            transpose(REAL_BYTES, to + column * depth, depth * REAL_BYTES, sums + column, row * REAL_BYTES,
                      product.rows, min_i64(ROW_PADDING, columns - column));
    }
}

static void sum_by_dots(const void *context, int64_t begin, int64_t end, void *scratch) {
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
    const int64_t depth = step_count(conv), piece_items = conv->groups * conv->outputs * depth;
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

// Once the patches are cut. It gives the memory that is left for the steps.
static char *make_pieces(plan *job) {
    const convolution *conv = &job->conv;
    const int64_t bytes = conv->groups * conv->outputs * step_count(conv) * REAL_BYTES;
    job->pieces = clamp_i64(PARTIAL_BYTES / bytes, 1, min_i64(patch_count(&conv->w), MOST_PIECES));
    char *memory = fc_scratch(SCRATCH_SHARED, steps_bytes(conv) + round_up(job->pieces * bytes, CACHE_LINE));
    if (memory) job->partial = carve(&memory, job->pieces * bytes);
    return memory;
}

// Into how many parts each of these blocks must go to keep the threads equally busy.
static int64_t ways_for(int64_t blocks) {
    const int64_t threads = fc_get_num_threads();
    return blocks < 4 * threads ? threads / greatest_common_divisor(threads, blocks) : 1;
}

static fc_status differentiate_by_panels(plan *job) {
    convolution *conv = &job->conv;
    windows *w = &conv->w;
    const window_axis *y = &w->axes[HEIGHT], *x = &w->axes[WIDTH];
    cut_patches(w, DEPTH_BLOCK - LANES, 1, false);
    char *memory = make_pieces(job);
    if (!memory) return FC_NO_MEMORY;
    const int64_t taps = y->taps * x->taps,
                  most = min_i64(BLOCK_STEPS / taps, SLAB_ITEMS / 2 / lay_out_box(w, 1, 0).items);
    job->part = even_part(conv->outputs, BLOCK_COLUMNS, PANEL);
    job->parts = ceil_div(conv->outputs, job->part);
    const int64_t blocks = job->pieces * conv->groups * job->parts;
    job->chunk = shared_part(conv->inputs, max_i64(most, 1), 1, ways_for(blocks));
    job->chunks = ceil_div(conv->inputs, job->chunk);
    const box *b = &job->box;
    job->box = lay_out_box(w, job->chunk, w->x.step[WIDTH] == 1 && is_compact(x) ? 0 : room_for(job->chunk));
    convolution chunk = *conv;
    chunk.inputs = job->chunk;
    job->steps =
        list_steps(&chunk, (step_order){0}, (int64_t[]){b->channel, b->axes[HEIGHT].tap, b->axes[WIDTH].tap}, &memory);
    const double pixels = (double)(patch_count(w) / job->pieces * w->patch_images * y->part * x->part);
    return fc_parallel(sum_by_panels, job, blocks * job->chunks,
                       pixels * (double)(job->part * job->steps.count) / LANES,
                       (DEPTH_BLOCK * PANEL + b->items + job->steps.count * padded_stride(job->part)) * REAL_BYTES);
}

static fc_status differentiate_by_dots(plan *job) {
    convolution *conv = &job->conv;
    windows *w = &conv->w;
    const int64_t planes = min_i64(w->axes[HEIGHT].stride, 4) * min_i64(w->axes[WIDTH].stride, 4);
    const int64_t pixel_bytes = (conv->inputs * planes + conv->outputs) * REAL_BYTES;
    cut_patches(w, clamp_i64(STAGED_BYTES / pixel_bytes, FEWEST_PIXELS, MOST_PIXELS), 1, conv->outputs >= 16);
    job->grad = *w;
    job->grad.x = conv->out;
    job->grad.channel_items = w->plane_items;
    for (window_axis *a = job->grad.axes; a < job->grad.axes + 2; a++)
        *a = (window_axis){a->count, a->count, 1, 1, 1, .part = a->part, .variants = 1};
    char *memory = make_pieces(job);
    if (!memory) return FC_NO_MEMORY;
    const int64_t blocks = job->pieces * conv->groups;
    job->part = round_up(ceil_div(conv->outputs, ways_for(blocks)), 4);
    job->parts = ceil_div(conv->outputs, job->part);
    job->steps = list_steps(conv, (step_order){0}, NULL, &memory);
    const double lanes = (double)(patch_count(w) / job->pieces * w->plane_items);
    return fc_parallel(sum_by_dots, job, blocks * job->parts, lanes * (double)(job->part * job->steps.count) / LANES,
                       (conv->inputs * w->channel_items + job->part * w->plane_items) * REAL_BYTES);
}

fc_status FC_NAME(conv_weight_gradient)(const fc_frame *frame) {
    plan job = {ordinary_convolution(frame->params, operand(frame, 0), operand(frame, 2), operand(frame, 1))};
    const convolution *conv = &job.conv;
    if (!conv->w.batch) {
        memset(conv->weight.data, 0, (size_t)frame->buffers[2].bytes);
        return FC_OK;
    }
    join_rows(&job.conv);
    const fc_status status = suits_panels(conv) && step_count(conv) >= TILE_ROWS ? differentiate_by_panels(&job)
                                                                                 : differentiate_by_dots(&job);
    if (status) return status;
    return fc_parallel(merge_pieces, &job, conv->groups * conv->outputs,
                       20 + (double)(job.pieces * step_count(conv)) / 4, 0);
}
