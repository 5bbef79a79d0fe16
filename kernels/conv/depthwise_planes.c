// Depthwise convolution of wide planes at stride 1, with pixels in the lanes. It has the bits of convolve_depthwise,
// without its two transposes.
#include "kernels/activate.h"
#include "kernels/conv/conv.h"
#include "kernels/convert.h"
#include "kernels/move/strided_copy.h"

enum { TALL = 8, MOST_TAPS = 5, NARROWEST = 26, WIDEST = 1024, BAND_PIXELS = 4096 };

typedef struct {
    const convolution *conv;
    int64_t band_rows, bands, pitch;
    atomic_bool suspect;
} plan;

bool suits_depthwise_planes(const convolution *conv) {
    const window_axis *y = &conv->w.axes[HEIGHT], *x = &conv->w.axes[WIDTH];
    return (x->taps == 3 || x->taps == 5) && y->taps == x->taps && x->stride == 1 && y->stride == 1 &&
           x->dilation == 1 && y->dilation == 1 && x->count >= NARROWEST && x->count <= WIDEST && y->count >= TALL &&
           conv->w.x.step[WIDTH] == 1 && conv->out.step[WIDTH] == 1 && conv->out.step[HEIGHT] == x->count;
}

// The last rows and columns overlap those before them.
FC_INLINE void convolve_band(int taps, const real *staged, int64_t pitch, const real *filter, real bias, int64_t rows,
                             int64_t columns, real *to) {
    for (int64_t next_row = 0; next_row < rows; next_row += TALL) {
        for (int64_t next = 0; next < columns; next += LANES) {
            const int64_t row = min_i64(next_row, rows - TALL), column = min_i64(next, columns - LANES);
            const real *x = staged + row * pitch + column;
            vreal sums[TALL];
            UNROLL
            for (int at = 0; at < TALL; at++) sums[at] = splat(bias);
            UNROLL
            for (int down = 0; down < TALL + taps - 1; down++, x += pitch) {
                UNROLL
                for (int across = 0; across < taps; across++) {
                    const vreal value = load(x + across);
                    UNROLL
                    for (int tap = 0; tap < taps; tap++)
                        if (down >= tap && down - tap < TALL)
                            sums[down - tap] = add_product(sums[down - tap], value, splat(filter[tap * taps + across]));
                }
            }
            UNROLL
            for (int at = 0; at < TALL; at++) store(to + (row + at) * columns + column, sums[at]);
        }
    }
}

// The padding on both sides keeps the zeros that it started with.
static void stage_band(const plan *job, int64_t image, int64_t channel, int64_t top, int64_t rows, real *to) {
    const windows *w = &job->conv->w;
    const window_axis *y = &w->axes[HEIGHT], *x = &w->axes[WIDTH];
    const int64_t left = max_i64(x->first, 0), count = min_i64(x->size, x->first + job->pitch) - left;
    for (int64_t row = y->first + top; count > 0 && row < y->first + top + rows + y->taps - 1;
         row++, to += job->pitch) {
        if (row < 0 || row >= y->size)
            memset(to, 0, (size_t)job->pitch * REAL_BYTES);
        else if (w->x.dtype == REAL_DTYPE)
            copy_run((char *)(to + left - x->first), pixel_at(&w->x, image, channel, row, left), count * REAL_BYTES);
        else
            widen(w->x.dtype, to + left - x->first, pixel_at(&w->x, image, channel, row, left), count);
    }
}

// Each band has at least TALL rows, and fewer than twice `band_rows`.
static void convolve_bands(const void *context, int64_t begin, int64_t end, void *scratch) {
    plan *job = (plan *)context;
    const convolution *conv = job->conv;
    const images *weight = &conv->weight;
    const int64_t taps = conv->w.axes[WIDTH].taps, columns = conv->w.axes[WIDTH].count,
                  height = conv->w.axes[HEIGHT].count;
    const int64_t staged_items = (min_i64(2 * job->band_rows, height) + taps) * job->pitch;
    real *staged = memset(scratch, 0, (size_t)staged_items * REAL_BYTES), filter[MOST_TAPS * MOST_TAPS];
    for (int64_t item = begin; item < end; item++) {
        const int64_t band = item % job->bands, channel = item / job->bands % conv->groups,
                      image = item / job->bands / conv->groups;
        const int64_t top = band * job->band_rows, rows = band + 1 < job->bands ? job->band_rows : height - top;
        for (int64_t row = 0; row < taps; row++)
            for (int64_t column = 0; column < taps; column++)
                filter[row * taps + column] = load_one(weight->dtype, filter_at(conv, channel),
                                                       row * weight->step[HEIGHT] + column * weight->step[WIDTH]);
        if (!all_finite(filter, taps * taps)) job->suspect = true;
        stage_band(job, image, channel, top, rows, staged);
        void *out = pixel_at(&conv->out, image, channel, top, 0);
        real *sums = conv->out.dtype == REAL_DTYPE ? out : staged + staged_items;
        const real bias = conv->bias ? conv->bias[channel] : 0;
        if (taps == 3)
            convolve_band(3, staged, job->pitch, filter, bias, rows, columns, sums);
        else
            convolve_band(5, staged, job->pitch, filter, bias, rows, columns, sums);
        activate_into(conv->activation, conv->out.dtype, out, sums, rows * columns);
    }
}

fc_status convolve_depthwise_planes(const convolution *conv) {
    const window_axis *y = &conv->w.axes[HEIGHT], *x = &conv->w.axes[WIDTH];
    plan job = {conv, min_i64(max_i64(BAND_PIXELS / x->count / TALL, 1) * TALL, y->count)};
    job.bands = y->count / job.band_rows, job.pitch = x->count + x->taps - 1;
    const fc_status status =
        fc_parallel(convolve_bands, &job, conv->w.batch * conv->groups * job.bands,
                    100 + (double)(job.band_rows * x->count * (x->taps * x->taps + 8)) / (2 * LANES),
                    2 * (2 * job.band_rows + x->taps) * job.pitch * REAL_BYTES);
    return status || !job.suspect ? status : mend_borders(conv);
}
