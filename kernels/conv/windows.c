#include "kernels/conv/windows.h"

#include "kernels/convert.h"
#include "kernels/matmul/panels.h"
#include "kernels/move/strided_copy.h"

// A halo of over `part / tolerance` is avoided by staging each tap by itself.
static void lay_out_axis(window_axis *a, int64_t part, double tolerance) {
    const int64_t common = greatest_common_divisor(a->stride, a->dilation);
    a->part = part;
    a->variants = clamp_i64(a->stride / common, 1, max_i64(a->taps, 1));
    a->shift = a->dilation / common;
    a->halo = max_i64(a->taps - 1, 0) / a->variants * a->shift;
    if ((double)a->halo * tolerance > (double)part && (tolerance > 1 || a->halo >= a->taps))
        a->variants = a->taps, a->halo = 0;
}

void lay_out(windows *w, int64_t patch_images, int64_t rows, int64_t columns, bool costly) {
    window_axis *y = &w->axes[HEIGHT], *x = &w->axes[WIDTH];
    lay_out_axis(y, rows, costly && patch_images > 1 ? 10 : 0.5);
    lay_out_axis(x, columns, costly ? 10 : 1);
    w->patch_images = patch_images;
    w->pitch = columns + x->halo;
    w->image_items = (rows + y->halo) * w->pitch;
    w->plane_items = padded_stride(patch_images * w->image_items + LANES);
    w->channel_items = padded_stride(y->variants * x->variants * w->plane_items);
}

void cut_patches(windows *w, int64_t pixels, int64_t wanted, bool costly) {
    const int64_t height = w->axes[HEIGHT].count, width = w->axes[WIDTH].count;
    if (2 * height * width <= pixels) {
        int64_t most = min_i64(pixels / (height * width), ceil_div(w->batch, wanted));
        lay_out(w, even_part(w->batch, most, 1), height, width, costly);
        return;
    }
    // A few rows together share their halo.
    const int64_t fewest_rows = w->axes[HEIGHT].taps > 1 && pixels >= 8 * LANES ? min_i64(height, 2) : 1;
    const int64_t columns = width * fewest_rows <= pixels ? width : even_part(width, pixels / fewest_rows, LANES);
    const int64_t across = w->batch * ceil_div(width, columns), down = ceil_div(height, max_i64(pixels / columns, 1));
    lay_out(w, 1, ceil_div(height, across >= 4 * wanted ? down : round_up(down, ceil_div(wanted, across))),
            min_i64(columns, width), costly);
}

patch patch_at(const windows *w, int64_t index) {
    patch p;
    for (int axis = WIDTH; axis >= HEIGHT; axis--) {
        const window_axis *a = &w->axes[axis];
        const int64_t parts = ceil_div(a->count, a->part);
        const int64_t unit = axis == WIDTH && a->part % LANES == 0 ? LANES : 1;
        p.first[axis] = part_start(a->count, parts, unit, index % parts);
        p.count[axis] = part_start(a->count, parts, unit, index % parts + 1) - p.first[axis];
        index /= parts;
    }
    p.image = index * w->patch_images;
    p.images = min_i64(w->patch_images, w->batch - p.image);
    return p;
}

bool touches_padding(const windows *w, const patch *p) {
    for (int axis = HEIGHT; axis <= WIDTH; axis++) {
        const window_axis *a = &w->axes[axis];
        if (!is_inside(a, p->first[axis], 0) || !is_inside(a, p->first[axis] + p->count[axis] - 1, a->taps - 1))
            return true;
    }
    return false;
}

// The staged places of a variant that lie inside the input, and where the first of them is there.
typedef struct {
    int64_t begin, count, source;
} inside;

static inside inside_of(const windows *w, const patch *p, int axis, int64_t variant) {
    const window_axis *a = &w->axes[axis];
    const int64_t start = a->first + p->first[axis] * a->stride + variant * a->dilation;
    const int64_t begin = start < 0 ? ceil_div(-start, a->stride) : 0;
    const int64_t end = min_i64(ceil_div(max_i64(a->size - start, 0), a->stride), p->count[axis] + a->halo);
    return (inside){begin, end - begin, start + begin * a->stride};
}

FC_INLINE void copy_rows(fc_dtype dtype, int step, const block_copy *given) {
    const block_copy c = *given;
    const int64_t whole = (c.columns - 1) / LANES * LANES, rest = c.columns - whole, read = (rest - 1) * step + 1;
    const vint live = lane_numbers() < (real)rest;
    for (int64_t channel = 0; channel < c.channels; channel++) {
        real *to = c.to + channel * c.to_channel;
        const void *from = element_at(dtype, c.from, channel * c.from_channel);
        for (int64_t row = 0; row < c.rows; row++, to += c.to_row, from = element_at(dtype, from, c.from_row)) {
            for (int64_t at = 0; at < whole; at += LANES) {
                if (at * step * dtype_size(dtype) % CACHE_LINE == 0)
                    __builtin_prefetch(element_at(dtype, from, 2 * c.from_channel + at * step));
                vreal x = load_some(dtype, from, at * step, LANES);
                store(to + at, step == 1 ? x : even_lanes(x, load_some(dtype, from, at * step + LANES, LANES)));
            }
            vreal x = load_some(dtype, from, whole * step, min_i64(read, LANES));
            if (step == 2)
                x = even_lanes(x, read > LANES ? load_some(dtype, from, whole * 2 + LANES, read - LANES) : x);
            store(to + whole, choose(live, x, splat(c.padding)));
        }
    }
}

void copy_block(const block_copy *c, fc_dtype dtype, int64_t step) {
    if (step == 1 || c->columns == 1) {
        WITH_DTYPE(dtype, copy_rows, 1, c);
    } else if (step == 2) {
        WITH_DTYPE(dtype, copy_rows, 2, c);
    } else {
        for (int64_t row = 0; row < c->rows; row++) {
            matrix from = {element_at(dtype, c->from, row * c->from_row), dtype, false, c->from_channel, step};
            stage_rows(c->to + row * c->to_row, c->to_channel, from, c->channels, c->columns);
        }
    }
}

void stage_patch(const windows *w, const patch *p, int64_t channel, int64_t channels, bool clears, real *to) {
    const window_axis *y = &w->axes[HEIGHT], *x = &w->axes[WIDTH];
    if (!y->taps || !x->taps) return;
    if (clears || touches_padding(w, p)) {
        const vreal padding = splat(w->padding);
        UNROLL_BY_4
        for (real *at = to, *end = to + channels * w->channel_items; at < end; at += LANES) store(at, padding);
    }
    for (int64_t plane = 0; plane < y->variants * x->variants; plane++) {
        const inside rows = inside_of(w, p, HEIGHT, plane / x->variants);
        const inside columns = inside_of(w, p, WIDTH, plane % x->variants);
        for (int64_t image = 0; rows.count > 0 && columns.count > 0 && image < p->images; image++)
            copy_block(&(block_copy){to + plane * w->plane_items + image * w->image_items + rows.begin * w->pitch +
                                         columns.begin,
                                     pixel_at(&w->x, p->image + image, channel, rows.source, columns.source), channels,
                                     rows.count, columns.count, w->channel_items, w->pitch, w->x.channel,
                                     y->stride * w->x.step[HEIGHT], w->padding},
                       w->x.dtype, x->stride * w->x.step[WIDTH]);
    }
}

// A row's last vector overlaps the one before it.
FC_INLINE void store_rows(fc_dtype dtype, void *to, int64_t to_row, const real *from, int64_t from_row, int64_t rows,
                          int64_t columns) {
    for (; rows > 0; rows--, to = element_at(dtype, to, to_row), from += from_row) {
        for (int64_t at = 0; at < columns - LANES; at += LANES) store_some(dtype, to, at, LANES, load(from + at));
        if (columns >= LANES)
            store_some(dtype, to, columns - LANES, LANES, load(from + columns - LANES));
        else
            store_some(dtype, to, 0, columns, load(from));
    }
}

FC_INLINE void scatter(int64_t size, char *to, int64_t step, const char *from, int64_t count) {
    UNROLL_BY_4
    for (int64_t at = 0; at < count; at++) copy_item(to + at * step * size, from + at * size, size);
}

// One row of some channels, to a layout that is not dense along the width.
static void scatter_row(const images *out, char *to, const real *from, int64_t stride, int64_t channels,
                        int64_t columns) {
    enum { SIDE = 64 };
    const int64_t size = dtype_size(out->dtype), step = out->step[WIDTH];
    _Alignas(CACHE_LINE) real narrowed[SIDE * SIDE];
    for (int64_t first = 0; first < channels; first += SIDE) {
        for (int64_t column = 0; column < columns; column += SIDE) {
            const int64_t tall = min_i64(SIDE, channels - first), wide = min_i64(SIDE, columns - column);
            const real *tile = from + first * stride + column;
            if (out->dtype != REAL_DTYPE)
                for (int64_t at = 0; at < tall; at++)
                    narrow(out->dtype, narrowed + at * SIDE, tile + at * stride, wide);
            const char *rows = (const char *)(out->dtype == REAL_DTYPE ? tile : narrowed);
            const int64_t row_bytes = (out->dtype == REAL_DTYPE ? stride : SIDE) * REAL_BYTES;
            char *corner = to + (first * out->channel + column * step) * size;
            if (out->channel == 1)
                transpose(size, corner, step * size, rows, row_bytes, tall, wide);
            else
                for (int64_t at = 0; at < tall; at++)
                    WITH_ITEM_SIZE(size, scatter, corner + at * out->channel * size, step, rows + at * row_bytes, wide);
        }
    }
}

void write_patch(const windows *w, const patch *p, const images *out, int64_t channel, int64_t channels,
                 const real *from, int64_t stride) {
    const int64_t rows = p->count[HEIGHT], columns = p->count[WIDTH], to_row = out->step[HEIGHT];
    const bool dense = out->step[WIDTH] == 1, joined = to_row == columns && w->pitch == columns;
    for (int64_t image = p->image; image < p->image + p->images; image++, from += w->image_items) {
        for (int64_t at = 0; dense && at < channels; at++)
            WITH_DTYPE(out->dtype, store_rows, pixel_at(out, image, channel + at, p->first[HEIGHT], p->first[WIDTH]),
                       to_row, from + at * stride, w->pitch, joined ? 1 : rows, joined ? rows * columns : columns);
        for (int64_t row = 0; !dense && row < rows; row++)
            scatter_row(out, pixel_at(out, image, channel, p->first[HEIGHT] + row, p->first[WIDTH]),
                        from + row * w->pitch, stride, channels, columns);
    }
}
