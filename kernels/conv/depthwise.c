// Convolution with one filter for each channel. A cache line of channels is in the lanes, whatever the layout, and a
// row of taps stays in registers while it slides along a row of the box.
#include "kernels/activate.h"
#include "kernels/conv/box.h"
#include "kernels/conv/conv.h"
#include "kernels/convert.h"
#include "kernels/matmul/panels.h"

enum { CHANNELS = CACHE_LINE / REAL_BYTES, WIDE = 8, MOST_TAPS = 7, BOX_PIXELS = 896 };

typedef struct plan plan;

// One row of results, and up to WIDE - 1 past its end.
typedef void row_function(const plan *job, const real *staged, const real *filters, int64_t columns, real *to);

struct plan {
    convolution conv;
    box box;
    row_function *convolve_row;
    int64_t taps, blocks, most_pixels;
    atomic_bool suspect;
};

bool suits_depthwise(const convolution *conv) {
    return conv->inputs == 1 && conv->outputs == 1 && step_count(conv) > 0 && 4 * conv->groups >= 3 * CHANNELS;
}

// With 0 for `taps`, it takes any.
FC_INLINE void convolve_row(int taps, int stride, const plan *job, const real *staged, const real *filters,
                            int64_t columns, real *to) {
    const int64_t height = job->conv.w.axes[HEIGHT].taps, width = job->conv.w.axes[WIDTH].taps;
    const int64_t down = job->box.axes[HEIGHT].tap, across = job->box.axes[WIDTH].tap;
    const int64_t next = taps ? stride * CHANNELS : job->box.axes[WIDTH].output;
    const real *bias = filters + job->taps * CHANNELS;
    for (; columns > 0; columns -= WIDE, staged += WIDE * next, to += WIDE * CHANNELS) {
        for (int64_t lane = 0; lane < CHANNELS; lane += LANES) {
            vreal sums[WIDE], weights[MOST_TAPS];
            UNROLL
            for (int at = 0; at < WIDE; at++) sums[at] = load(bias + lane);
            const real *x = staged + lane, *filter = filters + lane;
            for (int64_t row = 0; row < height; row++, x += down, filter += width * CHANNELS) {
                UNROLL
                for (int tap = 0; tap < taps; tap++) weights[tap] = load(filter + tap * CHANNELS);
                const int places = taps ? (WIDE - 1) * stride + taps : 0;
                UNROLL
                for (int place = 0; place < places; place++) {
                    const vreal value = load(x + place * CHANNELS);
                    UNROLL
                    for (int tap = 0; tap < taps; tap++) {
                        const int at = (place - tap) / stride;
                        if (place >= tap && (place - tap) % stride == 0 && at < WIDE)
                            sums[at] = add_product(sums[at], value, weights[tap]);
                    }
                }
                for (int64_t tap = 0; !taps && tap < width; tap++) {
                    UNROLL
                    for (int at = 0; at < WIDE; at++)
                        sums[at] = mul_add(load(x + tap * across + at * next), load(filter + tap * CHANNELS), sums[at]);
                }
            }
            UNROLL
            for (int at = 0; at < WIDE; at++) store(to + at * CHANNELS + lane, sums[at]);
        }
    }
}

#define EACH_ROW(X) X(0, 1) X(3, 1) X(5, 1) X(7, 1) X(3, 2) X(5, 2) X(7, 2)
#define DEFINE_ROW(taps, stride)                                                                                       \
    static void row_##taps##_##stride(const plan *job, const real *staged, const real *filters, int64_t columns,       \
                                      real *to) {                                                                      \
        convolve_row(taps, stride, job, staged, filters, columns, to);                                                 \
    }
#define LIST_ROW(taps, stride) [taps][stride - 1] = row_##taps##_##stride,

EACH_ROW(DEFINE_ROW)
static row_function *const row_functions[MOST_TAPS + 1][2] = {EACH_ROW(LIST_ROW)};

// [tap][CHANNELS], and then the bias.
static void stage_filters(const plan *job, int64_t channel, int64_t channels, real *to) {
    const convolution *conv = &job->conv;
    const images *weight = &conv->weight;
    const int64_t width = conv->w.axes[WIDTH].taps;
    const int64_t run = weight->step[HEIGHT] == width * weight->step[WIDTH] ? job->taps : width;
    if (channels < CHANNELS) memset(to, 0, (size_t)(job->taps + 1) * CACHE_LINE);
    for (int64_t tap = 0; tap < job->taps; tap += run) {
        const void *first = element_at(weight->dtype, filter_at(conv, channel), tap / width * weight->step[HEIGHT]);
        stage_rows(to + tap * CHANNELS, CHANNELS,
                   (matrix){first, weight->dtype, false, weight->step[WIDTH], conv->group_stride}, run, channels);
    }
    for (int64_t at = 0; at < channels; at++) to[job->taps * CHANNELS + at] = conv->bias ? conv->bias[channel + at] : 0;
}

static void convolve_patches(const void *context, int64_t begin, int64_t end, void *scratch) {
    plan *job = (plan *)context;
    const convolution *conv = &job->conv;
    const box *b = &job->box;
    const int64_t patches = patch_count(&conv->w);
    // Neighbouring items are neighbours in memory.
    const bool by_patch = conv->w.x.channel == 1;
    real *filters = scratch, *sums = filters + (job->taps + 1) * CHANNELS;
    real *staged = sums + (job->most_pixels + WIDE) * CHANNELS;
    for (int64_t item = begin; item < end; item++) {
        const int64_t channel = (by_patch ? item % job->blocks : item / patches) * CHANNELS;
        const int64_t channels = min_i64(CHANNELS, conv->groups - channel);
        const patch p = patch_at(&conv->w, by_patch ? item / job->blocks : item % patches);
        if (channels < CHANNELS) memset(staged, 0, (size_t)b->items * REAL_BYTES);
        stage_filters(job, channel, channels, filters);
        stage_box(&conv->w, b, &p, channel, channels, false, staged);
        real *to = sums;
        for (int64_t image = 0; image < p.images; image++) {
            for (int64_t row = 0; row < p.count[HEIGHT]; row++, to += p.count[WIDTH] * CHANNELS) {
                if (job->taps > 1024 && fc_interrupted()) return;
                job->convolve_row(job, staged + image * b->image + row * b->axes[HEIGHT].output, filters,
                                  p.count[WIDTH], to);
            }
        }
        if (!all_finite(sums, channels)) job->suspect = true;
        if (conv->activation) activate_into(conv->activation, REAL_DTYPE, sums, sums, to - sums);
        write_pixels(&p, &conv->out, channel, channels, sums, CHANNELS);
    }
}

fc_status convolve_depthwise(const convolution *conv) {
    plan job = {*conv, .taps = step_count(conv), .blocks = ceil_div(conv->groups, CHANNELS)};
    windows *w = &job.conv.w;
    const window_axis *y = &w->axes[HEIGHT], *x = &w->axes[WIDTH];
    const int64_t threads = fc_get_num_threads();
    cut_patches(w, max_i64(BOX_PIXELS / spread_of(w), 8 * LANES), job.blocks < 4 * threads ? threads : 1, false);
    job.box = lay_out_box(w, CHANNELS, CHANNELS);
    job.most_pixels = w->patch_images * y->part * x->part;
    if (x->taps <= MOST_TAPS && x->stride <= 2 && x->dilation == 1 && is_compact(x))
        job.convolve_row = row_functions[x->taps][x->stride - 1];
    if (!job.convolve_row) job.convolve_row = row_functions[0][0];

    const int64_t items = (job.taps + 1 + job.most_pixels + WIDE) * CHANNELS + job.box.items +
                          WIDE * max_i64(job.box.axes[WIDTH].output, 2 * CHANNELS);
    const fc_status status = fc_parallel(
        convolve_patches, &job, job.blocks * patch_count(w),
        300 + (double)job.most_pixels * (double)(job.taps + 8) * CHANNELS / (2 * LANES), items * REAL_BYTES);
    return status || !job.suspect ? status : mend_borders(conv);
}
