#include "kernels/conv/box.h"

#include "kernels/convert.h"
#include "kernels/matmul/pairs.h"
#include "kernels/move/strided_copy.h"

FC_INLINE int64_t extent_of(const window_axis *a, int64_t outputs) {
    return is_compact(a) ? (outputs - 1) * a->stride + (a->taps - 1) * a->dilation + 1 : outputs;
}

box lay_out_box(const windows *w, int64_t channels, int64_t pixel_items) {
    box b;
    int64_t place = pixel_items ? pixel_items : 1;
    for (int axis = WIDTH; axis >= HEIGHT; axis--) {
        const window_axis *a = &w->axes[axis];
        const int64_t length = extent_of(a, a->part);
        // A stride or a dilation that is never taken may be huge.
        const int64_t output = a->part > 1 ? a->stride : 1, tap = a->taps > 1 ? a->dilation : 1;
        b.axes[axis] = is_compact(a) ? (box_axis){1, length, place, output * place, tap * place}
                                     : (box_axis){a->taps, length, place, place, length * place};
        place *= b.axes[axis].runs * length;
    }
    b.image = place;
    b.channel = pixel_items ? 1 : padded_stride(w->patch_images * place + LANES);
    b.items = padded_stride(pixel_items ? w->patch_images * place : channels * b.channel);
    return b;
}

void list_starts(const box *b, const patch *p, int64_t *starts) {
    for (int64_t image = 0; image < p->images; image++)
        for (int64_t row = 0; row < p->count[HEIGHT]; row++)
            for (int64_t column = 0; column < p->count[WIDTH]; column++)
                *starts++ = image * b->image + row * b->axes[HEIGHT].output + column * b->axes[WIDTH].output;
}

// A run's places [begin, end) lie inside the input, from `source` on and `step` apart.
typedef struct {
    int64_t begin, end, length, source, step;
} run;

static run run_of(const windows *w, const patch *p, int axis, int64_t index) {
    const window_axis *a = &w->axes[axis];
    const int64_t start = a->first + p->first[axis] * a->stride + index * a->dilation;
    const int64_t step = is_compact(a) ? 1 : a->stride, length = extent_of(a, p->count[axis]);
    const int64_t begin = min_i64(start < 0 ? ceil_div(-start, step) : 0, length);
    const int64_t end = clamp_i64(ceil_div(max_i64(a->size - start, 0), step), begin, length);
    return (run){begin, end, length, start + begin * step, step};
}

FC_INLINE void clear(real *to, int64_t count) {
    int64_t at = 0;
    for (; at + LANES <= count; at += LANES) {
        store(to + at, splat(0));
        __asm__(""); // or the compiler turns the loop into a call
    }
    if (at < count) store_some(REAL_DTYPE, to, at, count - at, splat(0));
}

// The next line of each pixel is fetched for the channels that follow.
FC_INLINE void copy_pixels(fc_dtype dtype, real *to, int64_t stride, matrix x, int64_t pixels, int64_t channels) {
    const char *from = x.data;
    for (; pixels > 0; pixels--, to += stride, from += x.row * dtype_size(dtype)) {
        fetch_lines(from, channels * dtype_size(dtype) + CACHE_LINE - 1, 1);
        for (int64_t at = 0; at < channels; at += LANES) store(to + at, load_some(dtype, from, at, LANES));
    }
}

static void stage_pixels(real *to, int64_t stride, matrix x, int64_t pixels, int64_t channels) {
    if (x.column == 1 && x.row == channels && stride == channels)
        widen(x.dtype, to, x.data, pixels * channels);
    else if (x.column == 1 && channels % LANES == 0 && channels <= 8 * LANES)
        WITH_DTYPE(x.dtype, copy_pixels, to, stride, x, pixels, channels);
    else {
        for (int64_t next = channels; x.row == 1 && channels == CACHE_LINE / REAL_BYTES && next < 2 * channels; next++)
            fetch_run(x.data, next * x.column * dtype_size(x.dtype), pixels * dtype_size(x.dtype));
        stage_rows(to, stride, x, pixels, channels);
    }
}

// One run of each axis, of one image.
static bool stage_channels_last(const windows *w, const box *b, run down, run across, const void *corner,
                                int64_t channels, bool as_words, real *to) {
    const int64_t pixel = b->axes[WIDTH].place, pixels = across.end - across.begin;
    bool no_specials = true;
    for (int64_t row = 0; row < down.length; row++, to += b->axes[HEIGHT].place) {
        if (row < down.begin || row >= down.end || !pixels) {
            clear(to, across.length * pixel);
            continue;
        }
        const matrix x = {element_at(w->x.dtype, corner, (row - down.begin) * down.step * w->x.step[HEIGHT]),
                          w->x.dtype, false, across.step * w->x.step[WIDTH], w->x.channel};
        clear(to, across.begin * pixel);
        if (HAS_BF16_DOT && as_words)
            no_specials &= pair_rows(to + across.begin * pixel, pixel, x, pixels, channels);
        else
            stage_pixels(to + across.begin * pixel, pixel, x, pixels, channels);
        clear(to + across.end * pixel, (across.length - across.end) * pixel);
    }
    return no_specials;
}

bool stage_box(const windows *w, const box *b, const patch *p, int64_t channel, int64_t channels, bool as_words,
               real *to) {
    const box_axis *y = &b->axes[HEIGHT], *x = &b->axes[WIDTH];
    bool no_specials = true;
    if (b->channel != 1 && touches_padding(w, p)) memset(to, 0, (size_t)b->items * REAL_BYTES);
    for (int64_t image = 0; image < p->images; image++) {
        for (int64_t index = 0; index < y->runs * x->runs; index++) {
            const int64_t row = index / x->runs, column = index % x->runs;
            const run down = run_of(w, p, HEIGHT, row), across = run_of(w, p, WIDTH, column);
            const bool reads = down.begin < down.end && across.begin < across.end;
            const void *corner = reads ? pixel_at(&w->x, p->image + image, channel, down.source, across.source) : NULL;
            real *first = to + image * b->image + row * y->tap + column * x->tap;
            if (b->channel == 1)
                no_specials &= stage_channels_last(w, b, down, across, corner, channels, as_words, first);
            else if (reads)
                copy_block(&(block_copy){first + down.begin * y->place + across.begin, corner, channels,
                                         down.end - down.begin, across.end - across.begin, b->channel, y->place,
                                         w->x.channel, down.step * w->x.step[HEIGHT]},
                           w->x.dtype, 1);
        }
    }
    return no_specials;
}

FC_INLINE void store_pixels(fc_dtype dtype, char *to, int64_t step, const real *from, int64_t stride, int64_t pixels,
                            int64_t channels) {
    for (; pixels > 0; pixels--, from += stride, to += step * dtype_size(dtype)) {
        fetch_lines(to, channels * dtype_size(dtype) + CACHE_LINE - 1, 1);
        int64_t at = 0;
        for (; at + LANES <= channels; at += LANES) store_some(dtype, to, at, LANES, load(from + at));
        if (at < channels) store_some(dtype, to, at, channels - at, load(from + at));
    }
}

// A few channels at a time, so that each is written in one long run.
static void write_planes(const images *out, char *to, real *from, int64_t stride, int64_t pixels, int64_t channels) {
    const int64_t size = dtype_size(out->dtype), step = out->step[WIDTH], together = 32 / size;
    for (int64_t pixel = 0; out->dtype != REAL_DTYPE && pixel < pixels; pixel++)
        narrow(out->dtype, from + pixel * stride, from + pixel * stride, channels);
    for (int64_t first = 0; first < channels; first += together) {
        const int64_t some = min_i64(together, channels - first);
        char *planes = to + first * out->channel * size, *rows = (char *)from + first * size;
        if (step != 1) {
            copy_plane(size, (plane){planes, out->channel * size, step * size},
                       (plane){rows, size, stride * REAL_BYTES}, some, pixels, false);
            continue;
        }
        for (int64_t next = together; next < min_i64(2 * together, channels - first); next++)
            fetch_run(planes, next * out->channel * size, pixels * size + CACHE_LINE - 1);
        transpose(size, planes, out->channel * size, rows, stride * REAL_BYTES, pixels, some);
    }
}

void write_pixels(const patch *p, const images *out, int64_t channel, int64_t channels, real *from, int64_t stride) {
    const int64_t columns = p->count[WIDTH], rows = rows_in_a_run(p, out);
    for (int64_t image = p->image; image < p->image + p->images; image++) {
        for (int64_t row = 0; row < p->count[HEIGHT]; row += rows, from += rows * columns * stride) {
            char *to = pixel_at(out, image, channel, p->first[HEIGHT] + row, p->first[WIDTH]);
            if (out->channel == 1)
                WITH_DTYPE(out->dtype, store_pixels, to, out->step[WIDTH], from, stride, rows * columns, channels);
            else
                write_planes(out, to, from, stride, rows * columns, channels);
        }
    }
}
