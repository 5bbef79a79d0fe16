// A transposed convolution of a small input, where gathering would mostly multiply padding. One product gives each
// input pixel's share of every tap, from the weight as it lies, and the shares are added to the outputs that they
// reach.
#include "kernels/activate.h"
#include "kernels/conv/conv.h"
#include "kernels/matmul/block.h"

enum { MOST_ROWS = 120, MOST_COLUMNS = 512, MOST_STREAMED = 16384 / REAL_BYTES, MOST_SUMS = 1 << 15 };

// The product's rows are pixels of the batch, and its columns are the taps of some output channels.
typedef struct {
    const convolution *conv;
    int64_t pixels, taps, area; // of an input plane, a filter and an output plane
    int64_t images, image_blocks, channels, channel_blocks, rows;
    int64_t pixel_stride, shares_stride, plane_stride;
} plan;

typedef struct {
    real *staging, *pixels, *shares, *planes;
} workspace;

FC_INLINE bool is_dense(const images *x, int64_t width) { return x->step[WIDTH] == 1 && x->step[HEIGHT] == width; }

// The batch has no say, since an image must have the same bits in any.
bool suits_scattering(const convolution *conv) {
    const window_axis *y = &conv->w.axes[HEIGHT], *x = &conv->w.axes[WIDTH];
    // The planes that fit the cache must give the product some panels of columns.
    if (y->count * x->count / (MOST_SUMS / 64) > y->taps * x->taps) return false;
    // In FMAs for each tap: adding a share costs some vectors of them, and gathering a filter some pixels' worth.
    const double pixels = (double)y->size * (double)x->size, inputs = (double)conv->inputs;
    const double gathered = (double)y->count / (double)y->stride * (double)x->count / (double)x->stride + 4;
    return pixels > 0 && 1.25 * pixels * (inputs + 2 * LANES) < gathered * inputs && is_dense(&conv->w.x, x->size) &&
           is_dense(&conv->out, x->count) && is_dense(&conv->weight, x->taps) &&
           conv->weight.image == y->taps * x->taps && conv->out.channel == y->count * x->count;
}

// Rows [first, first + rows) of the batch's pixels, each with its group's channels.
static matrix stage_pixels(const plan *job, int64_t group, int64_t first, int64_t rows, real *to) {
    const convolution *conv = job->conv;
    const images *x = &conv->w.x;
    for (int64_t row = 0, some; row < rows; row += some) {
        const int64_t pixel = (first + row) % job->pixels;
        const void *from = pixel_at(x, (first + row) / job->pixels, group * conv->inputs, 0, pixel);
        some = job->pixels == 1 ? rows : min_i64(job->pixels - pixel, rows - row);
        stage_rows(to + row * job->pixel_stride, job->pixel_stride,
                   (matrix){from, x->dtype, false, job->pixels == 1 ? x->image : 1, x->channel}, some, conv->inputs);
    }
    return (matrix){to, REAL_DTYPE, false, job->pixel_stride, 1};
}

static void compute_shares(const plan *job, const workspace *w, matrix a, int64_t rows, int64_t channel,
                           int64_t columns) {
    const convolution *conv = job->conv;
    const matrix b = {filter_at(conv, channel), conv->weight.dtype, false, conv->weight.channel, 1};
    const int64_t most = rows <= TILE_ROWS ? MOST_STREAMED : MOST_COLUMNS;
    block_method *method = rows > FEW_ROWS      ? compute_by_panels
                           : conv->inputs <= 16 ? compute_in_place
                                                : compute_row_major;
    for (int64_t at = 0; at < columns; at += most)
        method(&(block){a, corner(b, 0, at), rows, min_i64(most, columns - at), conv->inputs, w->shares + at,
                        job->shares_stride, w->staging});
}

// An input's taps that fall inside the output, and the output that the first of them reaches.
typedef struct {
    int64_t begin, count, output;
} reach;

FC_INLINE reach reach_of(const window_axis *a, int64_t input) {
    const int64_t start = a->first + input * a->stride, begin = start < 0 ? ceil_div(-start, a->dilation) : 0;
    const int64_t end = min_i64(ceil_div(max_i64(a->count - start, 0), a->dilation), a->taps);
    return (reach){begin, end - begin, start + begin * a->dilation};
}

// The channels are innermost, which keeps a load away from the store that it overlaps.
static void add_shares(const plan *job, int64_t pixel, const real *shares, int64_t channels, real *planes) {
    const window_axis *y = &job->conv->w.axes[HEIGHT], *x = &job->conv->w.axes[WIDTH];
    const reach down = reach_of(y, pixel / x->size), across = reach_of(x, pixel % x->size);
    const int64_t taps = job->taps, stride = job->plane_stride, at_once = x->dilation == 1 ? LANES : 1;
    for (int64_t row = 0; row < down.count; row++) {
        for (int64_t at = 0; at < across.count; at += at_once) {
            const vint live = lane_numbers() < (real)min_i64(at_once, across.count - at);
            const real *from = shares + (down.begin + row) * x->taps + across.begin + at;
            real *to = planes + (down.output + row * y->dilation) * x->count + across.output + at * x->dilation;
            for (int64_t channel = 0; channel < channels; channel++, from += taps, to += stride)
                store(to, load(to) + keep_where(live, load(from)));
        }
    }
}

static void write_planes(const plan *job, int64_t image, int64_t channel, int64_t channels, real *planes,
                         int64_t stride) {
    const convolution *conv = job->conv;
    const int64_t area = job->area;
    for (int64_t index = 0; conv->bias && index < channels; index++) {
        real *plane = planes + index * stride;
        const vreal bias = splat(conv->bias[channel + index]);
        int64_t at = 0;
        for (; at + LANES <= area; at += LANES) store(plane + at, load(plane + at) + bias);
        for (; at < area; at++) plane[at] += bias[0];
    }
    const int64_t run = stride == area ? channels : 1;
    for (int64_t index = 0; index < channels; index += run)
        activate_into(conv->activation, conv->out.dtype, pixel_at(&conv->out, image, channel + index, 0, 0),
                      planes + index * stride, run * area);
}

// Whether a lone pixel's taps are the output, one for one.
static bool taps_are_outputs(const convolution *conv) {
    for (const window_axis *a = conv->w.axes; a < conv->w.axes + 2; a++)
        if (a->size != 1 || a->first != 0 || a->dilation != 1 || a->taps != a->count) return false;
    return true;
}

static void scatter_blocks(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    const convolution *conv = job->conv;
    const bool no_sums = taps_are_outputs(conv);
    workspace w = {.pixels = scratch};
    w.shares = w.pixels + job->rows * job->pixel_stride;
    w.planes = w.shares + job->rows * job->shares_stride;
    w.staging = w.planes + round_up(job->channels * job->plane_stride, ROW_PADDING);
    matrix a = {0};
    for (int64_t item = begin; item < end; item++) {
        const int64_t output = item % job->channel_blocks * job->channels, rest = item / job->channel_blocks;
        const int64_t group = rest / job->image_blocks, channel = group * conv->outputs + output;
        const int64_t channels = min_i64(job->channels, conv->outputs - output);
        int64_t image = rest % job->image_blocks * job->images, pixel = 0;
        const int64_t top = image * job->pixels, bottom = min_i64(image + job->images, conv->w.batch) * job->pixels;
        for (int64_t first = top; first < bottom; first += job->rows) {
            const int64_t rows = min_i64(job->rows, bottom - first);
            if (item == begin || output == 0 || rows < bottom - top)
                a = stage_pixels(job, group, first, rows, w.pixels);
            compute_shares(job, &w, a, rows, channel, channels * job->taps);
            for (real *shares = w.shares; shares < w.shares + rows * job->shares_stride; shares += job->shares_stride) {
                if (no_sums) {
                    write_planes(job, image++, channel, channels, shares, job->area);
                    continue;
                }
                if (pixel == 0) memset(w.planes, 0, (size_t)(channels * job->plane_stride) * REAL_BYTES);
                add_shares(job, pixel, shares, channels, w.planes);
                if (++pixel < job->pixels) continue;
                write_planes(job, image++, channel, channels, w.planes, job->plane_stride);
                pixel = 0;
            }
        }
    }
}

fc_status convolve_by_scattering(const convolution *conv) {
    const window_axis *y = &conv->w.axes[HEIGHT], *x = &conv->w.axes[WIDTH];
    const int64_t ways = ceil_div(fc_get_num_threads(), conv->groups), batch = conv->w.batch;
    plan job = {conv, y->size * x->size, y->taps * x->taps, y->count * x->count};
    job.plane_stride = round_up(job.area, LANES) + LANES;
    // Threads share the channels if there are enough, since each block of images reads all of their weights.
    const bool by_channels = conv->outputs >= ways && conv->outputs * job.taps >= 4 * PANEL * ways;
    job.images = shared_part(batch, max_i64(MOST_ROWS / job.pixels, 1), 1, by_channels ? 1 : ways);
    job.image_blocks = ceil_div(batch, job.images);
    job.rows = even_part(job.images * job.pixels, MOST_ROWS, 1);
    const int64_t columns = job.rows <= TILE_ROWS ? MOST_STREAMED : MOST_COLUMNS;
    const int64_t most = max_i64(min_i64(columns / job.taps, MOST_SUMS / job.plane_stride), 1);
    job.channels = shared_part(conv->outputs, most, 1, by_channels ? ways : 1);
    job.channel_blocks = ceil_div(conv->outputs, job.channels);
    job.pixel_stride = padded_stride(conv->inputs);
    job.shares_stride = padded_stride(round_up(job.channels * job.taps, PANEL) + LANES);

    const int64_t items = job.rows * (job.pixel_stride + job.shares_stride) + job.channels * job.plane_stride;
    const double shares = (double)(job.images * job.pixels + 4) * (double)(job.channels * job.taps);
    return fc_parallel(scatter_blocks, &job, conv->groups * job.image_blocks * job.channel_blocks,
                       200 + shares * (double)(conv->inputs + 2 * LANES) / (2 * LANES),
                       (items + ROW_PADDING + STAGING_ITEMS) * REAL_BYTES);
}
