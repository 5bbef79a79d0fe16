// Winograd's F(2x2, 3x3): 16 products in place of 36, with an error like that of the direct sum. Tiles are in the
// lanes. Larger tiles would save more, and err several times as much.
#include "kernels/activate.h"
#include "kernels/conv/conv.h"
#include "kernels/convert.h"
#include "kernels/move/strided_copy.h"

enum { POINTS = 16, FEWEST_CHANNELS = 16, FEWEST_TILES = 16, LONGEST_RUN = 256 };
enum { WIDEST_ROW = 128, CHANNELS_AT_ONCE = 8, SLICE = 36, TRANSFORMED_BYTES = 128 << 10 };

typedef struct {
    const convolution *conv;
    steps steps;
    real *filters;    // [point][output channel][input channel]
    int64_t *offsets; // of each input channel's tiles
    windows tiles;    // 4 by 4, at a stride of 2
    windows pixels;   // only the layout of the results
    int64_t rows, row_blocks, column_blocks, stride, parts, part;
    atomic_bool *has_nan; // for each image
} plan;

bool suits_winograd(const convolution *conv) {
    int64_t tiles = 1;
    for (const window_axis *a = conv->w.axes; a < conv->w.axes + 2; a++)
        tiles *= a->taps == 3 && a->stride == 1 && a->dilation == 1 && a->count >= 4 ? (a->count + 1) / 2 : 0;
    return conv->inputs >= FEWEST_CHANNELS && conv->outputs >= FEWEST_CHANNELS && tiles >= FEWEST_TILES;
}

FC_INLINE void filter_points(vreal a, vreal b, vreal c, vreal *to, int step) {
    to[0] = a, to[step] = (a + c + b) / 2, to[2 * step] = (a + c - b) / 2, to[3 * step] = c;
}

static void transform_filters(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    const int64_t inputs = job->conv->inputs, row = round_up(inputs, LANES);
    const int64_t point_items = job->conv->groups * job->conv->outputs * inputs;
    real *taps = memset(scratch, 0, (size_t)(9 * row) * REAL_BYTES);
    for (int64_t channel = begin; channel < end; channel++) {
        transpose(REAL_BYTES, taps, row * REAL_BYTES, dense_filter(job->conv, &job->steps, channel, taps + 9 * row),
                  9 * REAL_BYTES, inputs, 9);
        for (int64_t at = 0; at < inputs; at += LANES) {
            vreal tall[12], points[POINTS];
            UNROLL
            for (int j = 0; j < 3; j++)
                filter_points(load(taps + j * row + at), load(taps + (3 + j) * row + at),
                              load(taps + (6 + j) * row + at), tall + j, 3);
            UNROLL
            for (int i = 0; i < 4; i++) filter_points(tall[3 * i], tall[3 * i + 1], tall[3 * i + 2], points + 4 * i, 1);
            for (int point = 0; point < POINTS; point++)
                store_some(REAL_DTYPE, job->filters, point * point_items + channel * inputs + at,
                           min_i64(LANES, inputs - at), points[point]);
        }
    }
}

static void transform_all_filters(plan *job, char **memory, fc_status *status) {
    const convolution *conv = job->conv;
    job->steps = list_steps(conv, (step_order){0}, (int64_t[3]){0}, memory);
    *status = fc_parallel(transform_filters, job, conv->groups * conv->outputs, 12.0 * (double)conv->inputs,
                          18 * round_up(conv->inputs, LANES) * REAL_BYTES);
}

// Rows of tiles are packed end to end: each one's last vector spills into the next one's place.
static void transform_tiles(const plan *job, const patch *p, const real *staged, real *to, int64_t point_items) {
    const int64_t pitch = job->tiles.pitch, plane = job->tiles.plane_items, columns = p->count[WIDTH];
    for (int64_t row = 0; row < p->count[HEIGHT]; row++, staged += pitch, to += columns) {
        for (int64_t at = 0; at < columns; at += LANES) {
            vreal wide[4][4];
            UNROLL
            for (int i = 0; i < 4; i++) {
                const real *even = staged + i % 2 * 2 * plane + i / 2 * pitch + at, *odd = even + plane;
                vreal d0 = load(even), d1 = load(odd), d2 = load(even + 1), d3 = load(odd + 1);
                wide[i][0] = d0 - d2, wide[i][1] = d1 + d2, wide[i][2] = d2 - d1, wide[i][3] = d1 - d3;
            }
            real *point = to + at;
            UNROLL
            for (int i = 0; i < 4; i++) {
                UNROLL
                for (int j = 0; j < 4; j++, point += point_items)
                    store(point, i == 0   ? wide[0][j] - wide[2][j]
                                 : i == 1 ? wide[1][j] + wide[2][j]
                                 : i == 2 ? wide[2][j] - wide[1][j]
                                          : wide[1][j] - wide[3][j]);
            }
        }
    }
}

// Says whether any result is NaN.
static bool restore_pixels(const plan *job, const patch *p, const real *from, int64_t point_items, real bias,
                           real *to) {
    const int64_t pitch = job->pixels.pitch, columns = p->count[WIDTH];
    vint nan = {0};
    for (int64_t row = 0; row < p->count[HEIGHT]; row++, from += columns, to += 2 * pitch) {
        for (int64_t at = 0; at < columns; at += LANES) {
            vreal left[4], right[4];
            const real *point = from + at;
            UNROLL
            for (int i = 0; i < 4; i++, point += 4 * point_items) {
                vreal m1 = load(point + point_items), m2 = load(point + 2 * point_items);
                left[i] = load(point) + (m1 + m2);
                right[i] = (m1 - m2) - load(point + 3 * point_items);
            }
            left[1] += bias, right[1] += bias;
            vreal y00 = left[0] + (left[1] + left[2]), y01 = right[0] + (right[1] + right[2]);
            vreal y10 = (left[1] - left[2]) - left[3], y11 = (right[1] - right[2]) - right[3];
            vreal all = (y00 + y01) + (y10 + y11);
            nan |= (all != all) & (lane_numbers() < (real)(columns - at));
            store_interleaved(to + 2 * at, y00, y01);
            store_interleaved(to + pitch + 2 * at, y10, y11);
        }
    }
    return any_set(nan);
}

// A block is a run of the batch's rows of tiles. This is its part in one image, from `row` on.
static patch segment_at(const plan *job, int64_t row, int64_t end, int64_t column_block) {
    const window_axis *y = &job->tiles.axes[HEIGHT], *x = &job->tiles.axes[WIDTH];
    const int64_t column = column_block * x->part;
    return (patch){row / y->count,
                   1,
                   {row % y->count, column},
                   {min_i64(end - row, y->count - row % y->count), min_i64(x->part, x->count - column)}};
}

static void write_segment(const plan *job, const patch *p, int64_t channel, int64_t channels, const real *sums,
                          int64_t point_items, real *pixels) {
    const convolution *conv = job->conv;
    const int64_t stride = job->pixels.plane_items;
    patch out = {p->image, 1};
    for (int axis = HEIGHT; axis <= WIDTH; axis++) {
        out.first[axis] = 2 * p->first[axis];
        out.count[axis] = min_i64(2 * p->count[axis], conv->w.axes[axis].count - out.first[axis]);
    }
    for (int64_t first = 0; first < channels; first += CHANNELS_AT_ONCE) {
        const int64_t some = min_i64(CHANNELS_AT_ONCE, channels - first);
        for (int64_t at = 0; at < some; at++) {
            real bias = conv->bias ? conv->bias[channel + first + at] : 0, *to = pixels + at * stride;
            if (restore_pixels(job, p, sums + (first + at) * job->stride, point_items, bias, to))
                job->has_nan[p->image] = true;
            if (conv->activation) activate_into(conv->activation, REAL_DTYPE, to, to, span_of(&job->pixels, &out));
        }
        write_patch(&job->pixels, &out, &conv->out, channel + first, some, pixels, stride);
    }
}

FC_INLINE int64_t staging_items(const plan *job) {
    return CHANNELS_AT_ONCE * max_i64(job->tiles.channel_items, job->pixels.plane_items) + CACHE_LINE;
}

static void convolve_blocks(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    const convolution *conv = job->conv;
    const int64_t inputs = conv->inputs, all_rows = conv->w.batch * job->tiles.axes[HEIGHT].count;
    const int64_t tile_items = padded_stride(inputs * job->stride), sum_items = padded_stride(SLICE * job->stride);
    real *staged = scratch, *tiles = staged + staging_items(job), *sums = tiles + POINTS * tile_items;
    for (int64_t item = begin; item < end; item++) {
        const int64_t block = item / job->parts, column_block = block % job->column_blocks;
        const int64_t top = block / job->column_blocks % job->row_blocks * job->rows;
        const int64_t bottom = min_i64(top + job->rows, all_rows), group = block / job->column_blocks / job->row_blocks;
        const int64_t columns = segment_at(job, top, bottom, column_block).count[WIDTH];
        const int64_t first = item % job->parts * job->part, last = min_i64(first + job->part, conv->outputs);
        patch p;
        for (int64_t row = top; (item == begin || first == 0) && row < bottom; row += p.count[HEIGHT]) {
            p = segment_at(job, row, bottom, column_block);
            for (int64_t input = 0; input < inputs; input += CHANNELS_AT_ONCE) {
                const int64_t some = min_i64(CHANNELS_AT_ONCE, inputs - input);
                stage_patch(&job->tiles, &p, group * inputs + input, some, false, staged);
                for (int64_t at = 0; at < some; at++)
                    transform_tiles(job, &p, staged + at * job->tiles.channel_items,
                                    tiles + (input + at) * job->stride + (row - top) * columns, tile_items);
            }
        }
        tap_product product = {.columns = round_up((bottom - top) * columns, LANES), .a_row = inputs};
        product.c_row = job->stride;
        for (int64_t output = first; output < last; output += product.rows) {
            const int64_t channel = group * conv->outputs + output;
            product.rows = min_i64(even_part(last - output, SLICE, 6), last - output);
            for (int point = 0; point < POINTS; point++) {
                for (int64_t input = 0; input < inputs; input += LONGEST_RUN) {
                    product.a = job->filters + (point * conv->groups * conv->outputs + channel) * inputs + input;
                    product.b = tiles + point * tile_items, product.offsets = job->offsets + input;
                    product.c = sums + point * sum_items, product.adds = input > 0;
                    product.depth = min_i64(LONGEST_RUN, inputs - input);
                    multiply_taps(&product);
                }
            }
            for (int64_t row = top; row < bottom; row += p.count[HEIGHT]) {
                p = segment_at(job, row, bottom, column_block);
                write_segment(job, &p, channel, product.rows, sums + (row - top) * columns, sum_items, staged);
            }
        }
    }
}

static void cut(plan *job) {
    const convolution *conv = job->conv;
    job->tiles = conv->w;
    window_axis *y = &job->tiles.axes[HEIGHT], *x = &job->tiles.axes[WIDTH];
    for (window_axis *a = y; a <= x; a++) a->count = (a->count + 1) / 2, a->taps = 4, a->stride = 2;
    const int64_t columns = x->count <= WIDEST_ROW ? x->count : even_part(x->count, WIDEST_ROW, LANES);
    const int64_t all_rows = conv->w.batch * y->count, threads = fc_get_num_threads();
    // Of the block sizes that suit the cache, take the one that fills its panels best.
    const int64_t most = clamp_i64(TRANSFORMED_BYTES / (POINTS * REAL_BYTES * conv->inputs), 4 * 16, 128);
    double best = 0;
    for (int64_t rows = 1; rows <= all_rows && (rows - 1) * columns < max_i64(most, PANEL); rows++) {
        const int64_t lanes = round_up(rows * columns, LANES);
        const double cost = (double)ceil_div(all_rows, rows) * (double)(lanes + lanes % PANEL / 3 + LANES);
        if (rows == 1 || cost < best) best = cost, job->rows = rows;
    }
    lay_out(&job->tiles, 1, min_i64(job->rows, y->count), columns, false);
    job->pixels.pitch = 2 * round_up(columns, LANES);
    job->pixels.plane_items = padded_stride(2 * y->part * job->pixels.pitch);
    job->stride = padded_stride(job->rows * columns + LANES);
    job->row_blocks = ceil_div(all_rows, job->rows);
    job->column_blocks = ceil_div(x->count, columns);
    const int64_t blocks = conv->groups * job->row_blocks * job->column_blocks;
    const int64_t ways = blocks < 8 * threads ? threads / greatest_common_divisor(threads, blocks) : 1;
    job->part = round_up(ceil_div(conv->outputs, ways), TILE_ROWS);
    job->parts = ceil_div(conv->outputs, job->part);
}

static fc_status convolve_panel(const convolution *conv, const real *transformed, atomic_bool *has_nan) {
    const int64_t inputs = conv->inputs, filter_bytes = POINTS * conv->groups * conv->outputs * inputs * REAL_BYTES;
    plan job = {conv, .filters = (real *)transformed, .has_nan = has_nan};
    char *memory = fc_scratch(SCRATCH_SHARED, 8 * inputs + steps_bytes(conv) + (transformed ? 0 : filter_bytes) + 128);
    fc_status status = memory ? FC_OK : FC_NO_MEMORY;
    cut(&job);
    if (!status && !transformed) {
        job.filters = carve(&memory, filter_bytes);
        transform_all_filters(&job, &memory, &status);
    }
    if (!status) {
        job.offsets = (int64_t *)memory;
        for (int64_t input = 0; input < inputs; input++) job.offsets[input] = input * job.stride;
        int64_t items = staging_items(&job) + POINTS * ((inputs + SLICE) * job.stride + 2 * CACHE_LINE);
        status = fc_parallel(convolve_blocks, &job, conv->groups * job.row_blocks * job.column_blocks * job.parts,
                             POINTS * (double)(job.stride * job.part * inputs) / LANES, items * REAL_BYTES);
    }
    return status;
}

fc_status convolve_by_winograd(const convolution *conv, const real *transformed) {
    atomic_bool *has_nan = calloc((size_t)conv->w.batch, sizeof(atomic_bool));
    fc_status status = has_nan ? FC_OK : FC_NO_MEMORY;
    for (int64_t channel = 0; !status && channel < conv->groups * conv->outputs;) {
        const convolution panel = transformed ? *conv : filter_panel(conv, channel, POINTS * conv->inputs);
        status = convolve_panel(&panel, transformed, has_nan);
        channel += panel.groups * panel.outputs;
    }
    // The transforms subtract, and so turn an infinity into NaN. Such an image is done again.
    for (int64_t image = 0; !status && image < conv->w.batch; image++) {
        if (!has_nan[image]) continue;
        convolution alone = *conv;
        alone.w.batch = 1;
        alone.w.x.data = pixel_at(&conv->w.x, image, 0, 0, 0);
        alone.out.data = pixel_at(&conv->out, image, 0, 0, 0);
        status = convolve_directly(alone, 0);
    }
    free(has_nan);
    return status;
}

fc_status FC_NAME(winograd_filters)(const fc_frame *frame) {
    const fc_winograd_filters_params *p = frame->params;
    convolution conv = {.groups = 1, .inputs = p->inputs, .outputs = p->outputs};
    conv.weight = images_of(operand(frame, 0), p->dtype, (int64_t[]){9 * p->inputs, 9, 3, 1});
    conv.w.axes[HEIGHT].taps = conv.w.axes[WIDTH].taps = 3;
    plan job = {&conv, .filters = operand(frame, 1)};
    char *memory = fc_scratch(SCRATCH_SHARED, steps_bytes(&conv));
    fc_status status = FC_NO_MEMORY;
    if (memory) transform_all_filters(&job, &memory, &status);
    return status;
}
