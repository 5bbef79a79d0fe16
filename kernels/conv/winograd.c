// A patch's tiles are transformed with channels in the lanes. At each point they are then the rows of a product with
// the transformed filters' panels.
#include "kernels/conv/winograd.h"

#include "kernels/activate.h"
#include "kernels/conv/box.h"
#include "kernels/matmul/block.h"
#include "kernels/matmul/int16.h"
#include "kernels/matmul/pairs.h"

enum { FEWEST_TILES = 16, MOST_TILES = 56 };

typedef struct {
    const convolution *conv;
    const real *filters; // or NULL, if each item transforms its own
    windows tiles;       // 4 by 4, at a stride of 2
    box box;
    int64_t chunk, width; // the input and the output channels that are taken together
    int64_t parts, most_tiles;
    atomic_bool *not_finite; // for each image
    hidden_taps *hidden;
} plan;

// [point][tile][channel]
typedef struct {
    real *items;
    int64_t point, tile;
} transformed;

typedef struct {
    int64_t bytes;
    transformed inputs, sums;
    real *staged, *pixels, *filters;
} workspace;

static transformed place_points(const plan *job, int64_t channels, char *memory, int64_t *used) {
    const int64_t tile = channels <= 4 * ROW_PADDING ? round_up(channels, ROW_PADDING) : padded_stride(channels);
    const int64_t point = padded_stride(job->most_tiles * tile);
    return (transformed){place(memory, used, POINTS * point * REAL_BYTES), point, tile};
}

// With no memory, it only measures.
static workspace lay_out_workspace(const plan *job, char *memory) {
    workspace w = {0};
    w.inputs = place_points(job, job->conv->inputs >> job->conv->in_bf16, memory, &w.bytes);
    w.sums = place_points(job, job->width, memory, &w.bytes);
    w.staged = w.pixels =
        place(memory, &w.bytes, max_i64(job->box.items, 4 * job->most_tiles * job->width) * REAL_BYTES);
    w.filters = place(memory, &w.bytes, job->filters ? 0 : panel_items(job->conv) * REAL_BYTES);
    return w;
}

bool suits_winograd(const convolution *conv) {
    int64_t tiles = 1;
    for (const window_axis *a = conv->w.axes; a < conv->w.axes + 2; a++)
        tiles *= a->taps == 3 && a->stride == 1 && a->dilation == 1 && a->count >= 4 ? (a->count + 1) / 2 : 0;
    return min_i64(conv->inputs, conv->outputs) >= FC_LEAST_WINOGRAD_CHANNELS && tiles >= FEWEST_TILES;
}

FC_INLINE void transform_tile(bool rounds, const real *from, int64_t down, int64_t across, real *to, int64_t point) {
    vreal wide[4][4];
    UNROLL
    for (int i = 0; i < 4; i++, from += down) {
        const vreal d0 = load(from), d1 = load(from + across), d2 = load(from + 2 * across),
                    d3 = load(from + 3 * across);
        wide[i][0] = d0 - d2, wide[i][1] = d1 + d2, wide[i][2] = d2 - d1, wide[i][3] = d1 - d3;
    }
    UNROLL
    for (int i = 0; i < 4; i++) {
        vreal row[4];
        UNROLL
        for (int j = 0; j < 4; j++)
            row[j] = i == 0   ? wide[0][j] - wide[2][j]
                     : i == 1 ? wide[1][j] + wide[2][j]
                     : i == 2 ? wide[2][j] - wide[1][j]
                              : wide[1][j] - wide[3][j];
        vu16 both = {0};
        UNROLL
        for (int j = 0; j < 4; j++, to += point) {
            if (rounds && j % 2 == 0) both = (vu16)rounded_end_to_end(row[j], row[j + 1]);
            if (rounds)
                memcpy(to, (vhalves[]){half_of(both, j % 2)}, sizeof(vhalves));
            else
                store(to, row[j]);
            __asm__("" : "+r"(to)); // or gcc keeps sixteen offsets, on the stack
        }
    }
}

FC_INLINE void transform_inputs_as(bool rounds, const plan *job, const workspace *w, const patch *p, int64_t group) {
    const box *b = &job->box;
    const int64_t inputs = job->conv->inputs, down = b->axes[HEIGHT].tap, across = b->axes[WIDTH].tap;
    const int64_t point = w->inputs.point, tile = w->inputs.tile;
    for (int64_t input = 0; input < inputs; input += job->chunk) {
        const int64_t some = min_i64(job->chunk, inputs - input);
        if (some % LANES) memset(w->staged, 0, (size_t)b->items * REAL_BYTES);
        stage_box(&job->tiles, b, p, group * inputs + input, some, false, w->staged);
        real *to = w->inputs.items + (input >> rounds);
        for (int64_t image = 0; image < p->images; image++) {
            for (int64_t row = 0; row < p->count[HEIGHT]; row++) {
                const real *from = w->staged + image * b->image + 2 * row * down;
                for (int64_t left = p->count[WIDTH]; left > 0; left--, from += 2 * across, to += tile)
                    for (int64_t at = 0; at < some; at += LANES)
                        transform_tile(rounds, from + at, down, across, to + (at >> rounds), point);
            }
        }
    }
}

FC_NOINLINE void transform_inputs(const plan *job, const workspace *w, const patch *p, int64_t group) {
    if (CAN_ROUND && job->conv->in_bf16)
        transform_inputs_as(true, job, w, p, group);
    else
        transform_inputs_as(false, job, w, p, group);
    for (int point = 0; !FC_WIDE && job->conv->in_int16 && point < POINTS; point++) {
        real *tiles = w->inputs.items + point * w->inputs.point;
        code_inputs(tiles, w->inputs.tile, (matrix){tiles, FC_F32, false, w->inputs.tile, 1}, pixels_of(p),
                    job->conv->inputs, FC_INT16_FILTER_BLOCK);
    }
}

static void multiply_points(const plan *job, const workspace *w, int64_t tiles, const real *filters, int64_t columns) {
    const int64_t inputs = depth_of(job->conv), stride = panel_items(job->conv);
    panel_product p = {job->conv->in_bf16 ? BF16_WORDS : REAL_STEPS, .rows = tiles, .a_row = w->inputs.tile,
                       .c_row = w->sums.tile};
    for (int point = 0; point < POINTS; point++, filters += inputs * PANEL) {
        for (int64_t column = 0; column < columns; column += PANEL) {
            const real *panel = filters + column / PANEL * stride;
            const uintptr_t next = column + PANEL < columns ? (uintptr_t)(panel + stride)
                                   : point + 1 < POINTS     ? (uintptr_t)(filters + inputs * PANEL)
                                                            : (uintptr_t)(panel + inputs * PANEL);
            p.c = w->sums.items + point * w->sums.point + column;
            p.columns = round_up(min_i64(PANEL, columns - column), LANES);
            if (!FC_WIDE && job->conv->in_int16) {
                p.a = w->inputs.items + point * w->inputs.point, p.b = panel;
                multiply_blocks_of_int16(&p, &(int16_product){job->conv->inputs, FC_INT16_FILTER_BLOCK});
                continue;
            }
            for (int64_t input = 0; input < inputs; input += DEPTH_BLOCK) {
                p.a = w->inputs.items + point * w->inputs.point + input, p.b = panel + input * PANEL;
                p.depth = min_i64(DEPTH_BLOCK, inputs - input), p.adds = input > 0;
                const void *from = input + p.depth < inputs ? panel + (input + p.depth) * PANEL : (const void *)next;
                p.fetch = fetch_evenly(from, min_i64(DEPTH_BLOCK, inputs) * PANEL * REAL_BYTES, tiles, p.depth);
                multiply_panel(&p);
            }
        }
    }
}

// Gives a tile's four pixels.
FC_INLINE void restore_tile(const real *from, int64_t point, vreal bias, vreal y[4]) {
    vreal left[4], right[4];
    UNROLL
    for (int i = 0; i < 4; i++, from += 4 * point) {
        const vreal m1 = load(from + point), m2 = load(from + 2 * point);
        left[i] = load(from) + (m1 + m2);
        right[i] = (m1 - m2) - load(from + 3 * point);
    }
    left[1] += bias, right[1] += bias;
    y[0] = left[0] + (left[1] + left[2]), y[1] = right[0] + (right[1] + right[2]);
    y[2] = (left[1] - left[2]) - left[3], y[3] = (right[1] - right[2]) - right[3];
}

FC_NOINLINE void write_outputs(const plan *job, const workspace *w, const patch *p, int64_t channel, int64_t channels) {
    const convolution *conv = job->conv;
    patch out = *p;
    for (int axis = HEIGHT; axis <= WIDTH; axis++) {
        out.first[axis] = 2 * p->first[axis];
        out.count[axis] = min_i64(2 * p->count[axis], conv->w.axes[axis].count - out.first[axis]);
    }
    const int64_t height = out.count[HEIGHT], width = out.count[WIDTH], pixel = round_up(channels, LANES);
    const int64_t point = w->sums.point, tile = w->sums.tile;
    _Alignas(CACHE_LINE) real bias[FINISHED_COLUMNS] = {0};
    if (conv->bias) memcpy(bias, conv->bias + channel, (size_t)channels * REAL_BYTES);
    const real *from = w->sums.items;
    for (int64_t image = 0; image < p->images; image++) {
        vint finite = ~(vint){0};
        for (int64_t row = 0; row < height; row += 2) {
            real *to = w->pixels + (image * height + row) * width * pixel;
            for (int64_t column = 0; column < width; column += 2, from += tile, to += 2 * pixel) {
                // A pixel past an odd edge is stored first, where its neighbour then overwrites it.
                const int64_t right = column + 1 < width ? pixel : 0, below = row + 1 < height ? width * pixel : 0;
                for (int64_t at = 0; at < pixel; at += LANES) {
                    vreal y[4];
                    restore_tile(from + at, point, load(bias + at), y);
                    const vreal all = (y[0] + y[1]) + (y[2] + y[3]);
                    finite &= absolute(all) < INFINITY;
                    store(to + at + below + right, y[3]), store(to + at + below, y[2]);
                    store(to + at + right, y[1]), store(to + at, y[0]);
                }
            }
        }
        if (any_set(~finite)) job->not_finite[p->image + image] = true;
    }
    if (conv->activation) activate_into(conv->activation, REAL_DTYPE, w->pixels, w->pixels, pixels_of(&out) * pixel);
    write_pixels(&out, &conv->out, channel, channels, w->pixels, pixel);
}

static void convolve_patches(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    const convolution *conv = job->conv;
    const workspace w = lay_out_workspace(job, scratch);
    const int64_t patches = patch_count(&job->tiles), panels = ceil_div(conv->outputs, PANEL);
    for (int64_t item = begin; item < end; item++) {
        const int64_t part = item / patches % job->parts, group = item / patches / job->parts;
        const patch p = patch_at(&job->tiles, item % patches);
        transform_inputs(job, &w, &p, group);
        const int64_t last = part_start(conv->outputs, job->parts, PANEL, part + 1);
        for (int64_t output = part_start(conv->outputs, job->parts, PANEL, part); output < last; output += job->width) {
            if (fc_interrupted()) return;
            const int64_t channel = group * conv->outputs + output, count = min_i64(job->width, last - output);
            if (!job->filters) transform_panel(conv, channel, count, w.filters, job->hidden);
            if (is_mask(job->hidden)) return;
            multiply_points(
                job, &w, pixels_of(&p),
                job->filters ? job->filters + (group * panels + output / PANEL) * panel_items(conv) : w.filters, count);
            write_outputs(job, &w, &p, channel, count);
        }
    }
}

static fc_status convolve_part(const convolution *conv, const real *filters, atomic_bool *not_finite,
                               hidden_taps *hidden) {
    plan job = {conv, filters, conv->w, .not_finite = not_finite, .hidden = hidden};
    windows *tiles = &job.tiles;
    for (window_axis *a = tiles->axes; a < tiles->axes + 2; a++)
        a->count = (a->count + 1) / 2, a->taps = 4, a->stride = 2;
    job.parts = cut_for_panels(conv, tiles, MOST_TILES);
    job.most_tiles = tiles->patch_images * tiles->axes[HEIGHT].part * tiles->axes[WIDTH].part;
    job.chunk = conv->w.x.channel == 1 ? min_i64(round_up(conv->inputs, ROW_PADDING), 4 * ROW_PADDING) : ROW_PADDING;
    job.box = lay_out_box(tiles, job.chunk, job.chunk);
    fc_status status = FC_OK;
    if (!filters && patch_count(tiles) > 1) {
        const int64_t items = conv->groups * ceil_div(conv->outputs, PANEL) * panel_items(conv);
        real *memory = fc_scratch(SCRATCH_SHARED, items * REAL_BYTES);
        status = memory ? transform_filters(conv, memory, hidden) : FC_NO_MEMORY;
        job.filters = memory;
    }
    if (status || is_mask(hidden)) return status;
    job.width = job.filters ? max_i64(2 * ROW_PADDING, PANEL) : PANEL;
    return fc_parallel(convolve_patches, &job, conv->groups * job.parts * patch_count(tiles),
                       POINTS * (double)(job.most_tiles * conv->outputs / job.parts) * (double)conv->inputs /
                           (2 * LANES),
                       lay_out_workspace(&job, NULL).bytes);
}

fc_status convolve_by_winograd(const convolution *conv, const real *filters) {
    atomic_bool *not_finite = calloc((size_t)conv->w.batch, sizeof(atomic_bool));
    fc_status status = not_finite ? FC_OK : FC_NO_MEMORY;
    hidden_taps hidden = {0, least_for_mask(conv)};
    if (!fills_panels(conv)) filters = NULL;
    for (int64_t channel = 0; !status && !is_mask(&hidden) && channel < conv->groups * conv->outputs;) {
        const convolution part = filters ? *conv : filter_panel(conv, channel, POINTS * conv->inputs);
        status = convolve_part(&part, filters, not_finite, &hidden);
        channel += part.groups * part.outputs;
    }
    if (!status && is_mask(&hidden)) status = convolve_directly(*conv, 0);
    // The transforms may overflow early, and they subtract, which turns an infinity into NaN. Such an image is done
    // again.
    for (int64_t image = 0; !status && !is_mask(&hidden) && image < conv->w.batch; image++) {
        if (!not_finite[image]) continue;
        convolution alone = *conv;
        alone.w.batch = 1;
        alone.w.x.data = pixel_at(&conv->w.x, image, 0, 0, 0);
        alone.out.data = pixel_at(&conv->out, image, 0, 0, 0);
        status = convolve_directly(alone, 0);
    }
    free(not_finite);
    return status;
}
