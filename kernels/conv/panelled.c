// Convolution on the driver of dense products. The pixels of a patch are the rows of a, gathered from their box, and
// the filters are the panels of b. So no lane is wasted on a small map, and the layout matters only to the copies.
#include "kernels/activate.h"
#include "kernels/conv/box.h"
#include "kernels/conv/conv.h"
#include "kernels/convert.h"
#include "kernels/matmul/block.h"
#include "kernels/matmul/int16.h"
#include "kernels/matmul/pairs.h"

enum {
    BOX_BYTES = SLAB_ITEMS * REAL_BYTES / 2,
    FEWEST_PIXELS = PACKED_SLAB_ROWS / 2,
    MOST_PIXELS = 256,
    COLUMNS = 64, // of sums for that many pixels, which are written out while they are in the cache
    SUMS_ITEMS = MOST_PIXELS * (COLUMNS + ROW_PADDING),
};

typedef struct {
    convolution conv;
    steps steps;
    box box;
    bool in_place, dots, no_specials;
    gathering gathers;
    matrix filters;
    int64_t group_stride; // of the filters
    int64_t parts;
    atomic_bool suspect;
} plan;

bool suits_panels(const convolution *conv) {
    return step_count(conv) > 0 && conv->outputs >= 2 * LANES &&
           5 * conv->outputs >= 4 * round_up(conv->outputs, LANES);
}

static void pack_filters(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    const convolution *conv = &job->conv;
    const int64_t depth = job->steps.count, panels = ceil_div(conv->outputs, PANEL), stride = padded_stride(depth);
    for (int64_t index = begin; index < end; index++) {
        const int64_t output = index % panels * PANEL, channel = index / panels * conv->outputs + output;
        const int64_t live = min_i64(PANEL, conv->outputs - output);
        matrix from = {filter_at(conv, channel), conv->weight.dtype, false, 1, conv->weight.image};
        if (!job->steps.in_order || from.dtype != job->filters.dtype) {
            from =
                (matrix){scratch, job->filters.dtype, false, 1, stride * REAL_BYTES / dtype_size(job->filters.dtype)};
            for (real *row = scratch; row < (real *)scratch + live * stride; row += stride) {
                const real *dense = dense_filter(conv, &job->steps, channel + (row - (real *)scratch) / stride, row);
                if (job->dots) narrow(FC_BF16, row, dense, depth);
            }
        }
        for (int64_t step = 0; step < depth; step += DEPTH_BLOCK)
            pack_piece((void *)corner(job->filters, step, index * PANEL).data, corner(from, step, 0),
                       min_i64(DEPTH_BLOCK, depth - step), live);
    }
}

// Each pixel has scales of its own, so each tap is a product of its own.
static void multiply_in_int16(const plan *job, const block *work) {
    const convolution *conv = &job->conv;
    const int64_t words = int16_words(conv->inputs, FC_INT16_FILTER_BLOCK), taps = work->k / conv->inputs;
    for (int64_t column = 0; !FC_WIDE && column < work->columns; column += PANEL) {
        panel_product p = {.c = work->sums + column, .rows = work->rows, .c_row = work->sums_row};
        p.columns = min_i64(PANEL, work->columns - column), p.starts = work->gathers->starts;
        for (int64_t tap = 0; tap < taps; tap++, p.adds = true) {
            p.a = work->gathers->reals + job->steps.offsets[tap], p.b = corner(work->b, tap * words, column).data;
            if (work->bias && tap == taps - 1) p.bias = work->bias + column;
            multiply_blocks_of_int16(&p, &(int16_product){conv->inputs, FC_INT16_FILTER_BLOCK});
        }
    }
}

static void code_box(const plan *job, const patch *p, real *staged) {
    const int64_t pixel = job->box.axes[WIDTH].place;
    if (!FC_WIDE)
        code_inputs(staged, pixel, (matrix){staged, FC_F32, false, pixel, 1}, p->images * job->box.image / pixel,
                    job->conv.inputs, FC_INT16_FILTER_BLOCK);
}

// `work` has the patch's rows, and `sums` has room for them.
static void convolve_columns(plan *job, block work, const patch *p, int64_t channel, real *sums) {
    const convolution *conv = &job->conv;
    const images *out = &conv->out;
    const bool direct = out->dtype == REAL_DTYPE && out->channel == 1 && is_one_run(p, out);
    work.sums = direct ? pixel_at(out, p->image, channel, p->first[HEIGHT], p->first[WIDTH]) : sums;
    work.sums_row = direct ? out->step[WIDTH] : padded_stride(work.columns);
    work.bias = conv->bias ? conv->bias + channel : NULL;
    if (conv->in_int16)
        multiply_in_int16(job, &work);
    else
        compute_by_panels(&work);
    if (!conv->in_int16 && !all_finite(work.sums, work.columns)) job->suspect = true;
    for (int64_t row = 0; conv->activation && row < work.rows; row++) {
        real *at = work.sums + row * work.sums_row;
        activate_into(conv->activation, REAL_DTYPE, at, at, work.columns);
    }
    if (!direct) write_pixels(p, out, channel, work.columns, sums, work.sums_row);
}

static void convolve_patches(const void *context, int64_t begin, int64_t end, void *scratch) {
    plan *job = (plan *)context;
    const convolution *conv = &job->conv;
    const windows *w = &conv->w;
    const int64_t patches = patch_count(w);
    real *sums = (real *)scratch + STAGING_ITEMS, *staged = sums + SUMS_ITEMS;
    int64_t starts[MOST_PIXELS];
    for (int64_t item = begin; item < end; item++) {
        const int64_t part = item / patches % job->parts, group = item / patches / job->parts;
        const patch p = patch_at(w, item % patches);
        gathering g = job->gathers;
        g.starts = starts, g.reals = staged;
        list_starts(&job->box, &p, starts);
        block work = {.a.dtype = w->x.dtype, .rows = pixels_of(&p), .k = job->steps.count, .staging = scratch};
        work.gathers = &g, work.no_specials = job->no_specials;
        if (job->dots && stage_box(w, &job->box, &p, group * conv->inputs, conv->inputs, true, staged + job->box.items))
            g.words = staged + job->box.items;
        work.in_bf16 = g.words && (conv->in_bf16 || job->no_specials);
        if (job->in_place)
            g.reals = tap_at(w, p.image, group * conv->inputs, p.first[HEIGHT], p.first[WIDTH], 0, 0);
        else if (!work.in_bf16)
            stage_box(w, &job->box, &p, group * conv->inputs, conv->inputs, false, staged);
        if (conv->in_int16) code_box(job, &p, staged);

        const int64_t width = COLUMNS * min_i64(MOST_PIXELS / work.rows, 4);
        const int64_t last = part_start(conv->outputs, job->parts, PANEL, part + 1);
        for (int64_t output = part_start(conv->outputs, job->parts, PANEL, part); output < last; output += width) {
            if (fc_interrupted()) return;
            work.b = corner(job->filters, 0, output);
            work.b.data = element_at(work.b.dtype, work.b.data, group * job->group_stride);
            work.columns = min_i64(width, last - output);
            convolve_columns(job, work, &p, group * conv->outputs + output, sums);
        }
    }
}

int64_t cut_for_panels(const convolution *conv, windows *w, int64_t pixels) {
    const int64_t threads = fc_get_num_threads(), ways = ceil_div(threads, conv->groups);
    // Threads share the filters of a small image, since each patch reads all of its filters.
    const int64_t area = w->batch * w->axes[HEIGHT].count * w->axes[WIDTH].count;
    const bool by_filters = conv->outputs >= PANEL * ways && area < max_i64(conv->outputs, 8 * TILE_ROWS * ways);
    cut_patches(w, pixels, by_filters ? 1 : ways, false);
    const int64_t items = patch_count(w) * conv->groups;
    const int64_t parts = by_filters            ? ways
                          : items < 8 * threads ? threads / greatest_common_divisor(threads, items)
                                                : 1;
    return min_i64(parts, ceil_div(conv->outputs, PANEL));
}

static void choose_box(plan *job) {
    const windows *w = &job->conv.w;
    const images *x = &w->x;
    const int64_t inputs = job->conv.inputs, taps = step_count(&job->conv) / inputs;
    const patch all = {.count = {w->axes[HEIGHT].count, w->axes[WIDTH].count}};
    const bool in_words = job->dots || job->conv.in_int16;
    job->in_place = x->dtype == REAL_DTYPE && !in_words && x->channel == 1 && taps == 1 && !touches_padding(w, &all);
    if (job->in_place) {
        job->box = (box){.image = x->image, .channel = 1};
        for (int axis = HEIGHT; axis <= WIDTH; axis++)
            job->box.axes[axis].output = w->axes[axis].stride * x->step[axis];
        return;
    }
    // In planes, a tile would touch another cache line at each step unless neighbouring taps share theirs.
    const bool planar = x->step[WIDTH] == 1 && w->axes[WIDTH].taps > 1 && is_compact(&w->axes[WIDTH]) && !in_words;
    job->box = lay_out_box(w, inputs, planar ? 0 : room_for(inputs));
}

static void list_gathering(plan *job, int64_t tile_rows, char **memory) {
    const box *b = &job->box;
    const steps *s = &job->steps;
    job->steps = list_steps(&job->conv, (step_order){tile_rows, pairs_channels(&job->conv)},
                            (int64_t[]){b->channel, b->axes[HEIGHT].tap, b->axes[WIDTH].tap}, memory);
    int64_t *list = carve(memory, 8 * s->count);
    job->gathers = (gathering){.offsets = s->offsets, .run_ends = tile_rows ? list : NULL, .word_offsets = list};
    const int64_t slabs = tile_rows ? 1 : ceil_div(b->items + 1, BOX_BYTES / REAL_BYTES * 3 / 2);
    job->gathers.slab_depth = round_up(ceil_div(s->count, slabs), DEPTH_BLOCK);
    for (int64_t run = 0, step = 0; tile_rows && step < s->count; step = list[step]) {
        list[step] = min_i64(s->run_ends[run], step + DEPTH_BLOCK);
        run += list[step] == s->run_ends[run];
    }
    const int64_t taps = s->count / job->conv.inputs;
    for (int64_t pair = 0; job->dots && pair < job->conv.inputs / 2; pair++)
        for (int64_t word = pair * taps; word < (pair + 1) * taps; word++) list[word] = s->offsets[2 * word] - pair;
}

static fc_status convolve_part(const convolution *conv, int64_t tile_rows, const void *panels) {
    plan job = {*conv, .dots = HAS_BF16_DOT && pairs_channels(conv) && !tile_rows && has_bf16_dot()};
    job.no_specials = panels && conv->no_specials;
    const int64_t pixel_bytes = conv->inputs * spread_of(&conv->w) * REAL_BYTES;
    job.parts =
        cut_for_panels(conv, &job.conv.w, clamp_i64(BOX_BYTES / pixel_bytes, FEWEST_PIXELS, MOST_PIXELS - LANES));
    choose_box(&job);
    const int64_t depth = step_count(conv), patches = patch_count(&job.conv.w);
    const int64_t all_panels = conv->groups * ceil_div(conv->outputs, PANEL);
    char *memory = fc_scratch(SCRATCH_SHARED, steps_bytes(conv) + round_up(8 * depth, CACHE_LINE) +
                                                  (panels ? 0 : all_panels * PANEL * depth * REAL_BYTES));
    if (!memory) return FC_NO_MEMORY;
    list_gathering(&job, tile_rows, &memory);
    const int64_t stored_depth =
        conv->in_int16 ? depth / conv->inputs * int16_words(conv->inputs, FC_INT16_FILTER_BLOCK) : depth;
    job.filters = packed_matrix(panels ? panels : memory,
                                job.dots ? FC_BF16
                                : panels ? conv->weight.dtype
                                         : REAL_DTYPE,
                                stored_depth);
    job.group_stride = round_up(conv->outputs, PANEL) * stored_depth;
    fc_status status = FC_OK;
    if (!panels && job.steps.in_order && patches <= 2) {
        job.filters = (matrix){conv->weight.data, conv->weight.dtype, false, 1, conv->weight.image};
        job.group_stride = conv->group_stride;
    } else if (!panels) {
        status = fc_parallel(pack_filters, &job, all_panels, 200 + (double)(PANEL * depth) / 2,
                             PANEL * padded_stride(depth) * REAL_BYTES);
    }
    if (status) return status;
    const windows *w = &job.conv.w;
    const double pixels = (double)(w->patch_images * w->axes[HEIGHT].part * w->axes[WIDTH].part);
    status = fc_parallel(convolve_patches, &job, conv->groups * job.parts * patches,
                         300 + (pixels + 2) * (double)(conv->outputs / job.parts) * (double)(depth + 8) / (2 * LANES),
                         (STAGING_ITEMS + SUMS_ITEMS + (1 + job.dots) * job.box.items) * REAL_BYTES);
    return status || !job.suspect ? status : mend_borders(conv);
}

fc_status convolve_by_panels(const convolution *conv, int64_t tile_rows) {
    if (conv->panels && !tile_rows && fills_panels(conv)) return convolve_part(conv, 0, conv->panels);
    fc_status status = FC_OK;
    for (int64_t channel = 0; !status && channel < conv->groups * conv->outputs;) {
        const convolution part = filter_panel(conv, channel, step_count(conv));
        status = convolve_part(&part, tile_rows, NULL);
        channel += part.groups * part.outputs;
    }
    return status;
}
