// Max pooling and its gradient. Each channel of each image is an image by itself. The padding is NaN, and so is
// skipped, unless NaN is to be propagated.
#include "kernels/conv/max_pool.h"
#include "kernels/conv/windows.h"
#include "kernels/convert.h"

enum { PIXELS = 1024 };

typedef struct {
    windows w;
    images pooled; // the result, or its gradient
    void *input_gradient;
    bool propagates;
    int64_t taps, *offsets, *places; // of each tap, in the staged patch and in the input
} plan;

static void find_maxima(const plan *job, const patch *p, real *staged, real *maxima) {
    stage_patch(&job->w, p, 0, 1, false, staged);
    for (int64_t at = 0, span = span_of(&job->w, p); at < span; at += 2 * LANES) {
        vreal low = splat(-INFINITY), high = low;
        vint low_nan = {0}, high_nan = {0};
        for (int64_t tap = 0; tap < job->taps; tap++) {
            const vreal first = load(staged + job->offsets[tap] + at),
                        second = load(staged + job->offsets[tap] + at + LANES);
            low = greater_of(first, low), high = greater_of(second, high);
            if (job->propagates) low_nan |= first != first, high_nan |= second != second;
        }
        store(maxima + at, choose(low_nan, splat(NAN), low));
        store(maxima + at + LANES, choose(high_nan, splat(NAN), high));
    }
}

static void pool_patches(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    real *staged = scratch, *maxima = staged + job->w.channel_items;
    for (int64_t item = begin; item < end; item++) {
        const patch p = patch_at(&job->w, item);
        find_maxima(job, &p, staged, maxima);
        write_patch(&job->w, &p, &job->pooled, 0, 1, maxima, 0);
    }
}

// Replaces each maximum by the first tap that holds it, or by -1 if the window has no number.
static void find_taps(const plan *job, const patch *p, const real *staged, real *maxima) {
    for (int64_t at = 0, span = span_of(&job->w, p); at < span; at += LANES) {
        vint found = ~(vint){0}, number = (vint){0} + (real_int)job->taps;
        for (int64_t tap = job->taps - 1; tap >= 0; tap--) {
            number -= 1;
            found =
                (vint)choose(load(staged + job->offsets[tap] + at) == load(maxima + at), (vreal)number, (vreal)found);
        }
        store(maxima + at, (vreal)found);
    }
}

// An item is whole images, because the windows of neighbouring patches may overlap.
static void route_gradients(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    const windows *w = &job->w;
    const window_axis *y = &w->axes[HEIGHT], *x = &w->axes[WIDTH];
    const int64_t patches = patch_count(w) / ceil_div(w->batch, w->patch_images), area = y->size * x->size;
    real *staged = scratch, *maxima = staged + w->channel_items, *row_buffer = maxima + w->plane_items + LANES;
    for (int64_t item = begin; item < end; item++) {
        const int64_t items = patch_at(w, item * patches).images * area;
        void *out = element_at(w->x.dtype, job->input_gradient, item * w->patch_images * area);
        real *sums = memset(w->x.dtype == REAL_DTYPE ? out : row_buffer + w->pitch, 0, (size_t)items * REAL_BYTES);
        for (int64_t index = item * patches; index < (item + 1) * patches && !fc_interrupted(); index++) {
            const patch p = patch_at(w, index);
            find_maxima(job, &p, staged, maxima);
            find_taps(job, &p, staged, maxima);
            for (int64_t image = 0; image < p.images; image++) {
                for (int64_t row = 0; row < p.count[HEIGHT]; row++) {
                    const real_int *taps = (const real_int *)maxima + image * w->image_items + row * w->pitch;
                    const int64_t top = p.first[HEIGHT] + row;
                    const real *grad =
                        widened(w->x.dtype, pixel_at(&job->pooled, p.image + image, 0, top, p.first[WIDTH]),
                                p.count[WIDTH], row_buffer);
                    int64_t corner =
                        image * area + (y->first + top * y->stride) * x->size + x->first + p.first[WIDTH] * x->stride;
                    for (int64_t column = 0; column < p.count[WIDTH]; column++, corner += x->stride)
                        if (taps[column] >= 0) sums[corner + job->places[taps[column]]] += grad[column];
                }
            }
        }
        if (sums != out) narrow(w->x.dtype, out, sums, items);
    }
}

// The part of an output's window that lies inside the image. Whole rows are joined into one.
typedef struct {
    int64_t first, rows, columns;
} window;

FC_INLINE window window_of(const windows *w, int64_t row, int64_t column) {
    const window_axis *y = &w->axes[HEIGHT], *x = &w->axes[WIDTH];
    const int64_t top = y->first + row * y->stride, left = x->first + column * x->stride;
    const int64_t rows = min_i64(top + y->taps, y->size) - max_i64(top, 0),
                  columns = min_i64(left + x->taps, x->size) - max_i64(left, 0);
    if (rows <= 0 || columns <= 0) return (window){0};
    const int64_t first = max_i64(top, 0) * x->size + max_i64(left, 0);
    return columns == x->size ? (window){first, 1, rows * columns} : (window){first, rows, columns};
}

FC_INLINE real window_max(const real *image, int64_t width, window in) {
    const int64_t rest = in.columns % LANES;
    vreal top = splat(-INFINITY);
    for (const real *row = image + in.first; in.rows > 0; in.rows--, row += width) {
        for (int64_t at = 0; at + LANES <= in.columns; at += LANES) top = greater_of(load(row + at), top);
        top = greater_of(pad_tail(load_some(REAL_DTYPE, row, in.columns - rest, rest), rest, NAN), top);
    }
    return max_lanes(top);
}

static void add_at_first(const real *image, int64_t width, window in, real top, real gradient, real *sums) {
    for (int64_t start = in.first; start < in.first + in.rows * width; start += width) {
        for (int64_t at = start; at < start + in.columns; at++) {
            if (image[at] != top) continue;
            sums[at] += gradient;
            return;
        }
    }
}

// For a few large windows, the lanes run along each window. An item is an image.
static void pool_windows(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    const windows *w = &job->w;
    const fc_dtype dtype = w->x.dtype;
    const int64_t width = w->axes[WIDTH].size, area = w->x.image, outputs = job->pooled.image;
    real *pooled = scratch, *widened_image = pooled + outputs, *sums = widened_image + area;
    for (int64_t item = begin; item < end; item++) {
        const real *image = widened(dtype, pixel_at(&w->x, item, 0, 0, 0), area, widened_image);
        if (job->input_gradient) {
            widen(dtype, pooled, pixel_at(&job->pooled, item, 0, 0, 0), outputs);
            memset(sums, 0, (size_t)area * REAL_BYTES);
        }
        for (int64_t row = 0, at = 0; row < w->axes[HEIGHT].count && !fc_interrupted(); row++) {
            for (int64_t column = 0; column < w->axes[WIDTH].count; column++, at++) {
                const window in = window_of(w, row, column);
                const real top = window_max(image, width, in);
                if (job->input_gradient)
                    add_at_first(image, width, in, top, pooled[at], sums);
                else
                    pooled[at] = top;
            }
        }
        if (job->input_gradient)
            narrow(dtype, element_at(dtype, job->input_gradient, item * area), sums, area);
        else
            narrow(dtype, pixel_at(&job->pooled, item, 0, 0, 0), pooled, outputs);
    }
}

static fc_status pool(const fc_frame *frame, void *input_gradient) {
    const fc_max_pool_params *p = frame->params;
    const int64_t area = p->size[HEIGHT] * p->size[WIDTH], outputs = p->pooled[HEIGHT] * p->pooled[WIDTH];
    plan job = {{{operand(frame, 0), p->dtype, area, 0, {p->size[WIDTH], 1}},
                 p->planes,
                 .padding = p->propagate_nan ? -INFINITY : NAN},
                {operand(frame, 1), p->dtype, outputs, 0, {p->pooled[WIDTH], 1}},
                input_gradient,
                p->propagate_nan,
                p->kernel[HEIGHT] * p->kernel[WIDTH]};
    windows *w = &job.w;
    for (int axis = HEIGHT; axis <= WIDTH; axis++)
        w->axes[axis] =
            (window_axis){p->size[axis], p->pooled[axis], p->kernel[axis], p->stride[axis], 1, -p->padding[axis]};
    // Staged, the lanes run across the outputs, and narrow rows of them or long strides waste most of the work.
    if (!p->propagate_nan && p->kernel[WIDTH] >= 4 &&
        (p->stride[WIDTH] > 2 || 2 * p->pooled[WIDTH] <= p->kernel[WIDTH]))
        return fc_parallel(pool_windows, &job, p->planes, 40 + (double)outputs * (double)(job.taps + 64) / 4,
                           (outputs + (input_gradient || p->dtype != REAL_DTYPE ? 2 * area : 0)) * REAL_BYTES);
    cut_patches(w, clamp_i64(4 * PIXELS / job.taps, 8 * LANES, PIXELS), 1, false);
    if (!(job.offsets = fc_scratch(SCRATCH_SHARED, 16 * job.taps))) return FC_NO_MEMORY;
    job.places = job.offsets + job.taps;
    for (int64_t tap = 0; tap < job.taps; tap++) {
        job.offsets[tap] = tap_offset(w, tap / p->kernel[WIDTH], tap % p->kernel[WIDTH]);
        job.places[tap] = tap / p->kernel[WIDTH] * p->size[WIDTH] + tap % p->kernel[WIDTH];
    }
    const int64_t items = w->channel_items + w->plane_items + LANES;
    const double cycles = 100 + (double)w->plane_items * (double)(job.taps + 8) / LANES;
    if (!input_gradient) return fc_parallel(pool_patches, &job, patch_count(w), cycles, items * REAL_BYTES);
    return fc_parallel(route_gradients, &job, ceil_div(w->batch, w->patch_images), cycles + 4 * (double)outputs,
                       (items + w->pitch + (p->dtype == REAL_DTYPE ? 0 : w->patch_images * area)) * REAL_BYTES);
}

fc_status FC_NAME(max_pool)(const fc_frame *frame) {
    if (((const fc_max_pool_params *)frame->params)->channels) return max_pool_pixels(frame);
    fc_status status;
    return max_pool_planes(frame, &status) ? status : pool(frame, NULL);
}

fc_status FC_NAME(max_pool_backward)(const fc_frame *frame) { return pool(frame, operand(frame, 2)); }
