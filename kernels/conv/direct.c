// Convolution with few filters to a group, which has pixels in the lanes. Filters are the rows of a, and a staged
// patch, read at each tap's offset, is b.
#include "kernels/activate.h"
#include "kernels/conv/conv.h"
#include "kernels/convert.h"

enum { STAGED_BYTES = 160 << 10, FEWEST_PIXELS = 192, MOST_PIXELS = 512, MOST_NARROW_PIXELS = 2048, SLICE = 96 };

typedef struct {
    convolution conv;
    steps steps;
    real *filters; // dense
    int64_t groups_at_once, group_blocks, part, parts, sums_row;
    atomic_bool suspect;
} plan;

static void make_filters_dense(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    for (int64_t channel = begin; channel < end; channel++) {
        real *to = job->filters + channel * job->steps.count;
        const real *dense = dense_filter(&job->conv, &job->steps, channel, to);
        if (dense != to) memcpy(to, dense, (size_t)job->steps.count * REAL_BYTES);
    }
}

static void sum_channels(const plan *job, const real *staged, int64_t channel, int64_t count, int64_t span,
                         real *sums) {
    const steps *s = &job->steps;
    tap_product p = {.b = staged, .bias = job->conv.bias ? job->conv.bias + channel : NULL, .c = sums, .rows = count};
    p.columns = round_up(span, LANES), p.a_row = s->count, p.c_row = job->sums_row;
    for (int64_t run = 0, step = 0; run < s->runs; step = s->run_ends[run++]) {
        if (run % 4 == 3 && fc_interrupted()) return;
        p.a = job->filters + channel * s->count + step;
        p.offsets = s->offsets + step;
        p.depth = s->run_ends[run] - step;
        p.adds = run > 0;
        multiply_taps(&p);
    }
}

static void convolve_patches(const void *context, int64_t begin, int64_t end, void *scratch) {
    plan *job = (plan *)context;
    const convolution *conv = &job->conv;
    const windows *w = &conv->w;
    const int64_t patches = patch_count(w), group_items = conv->inputs * w->channel_items;
    real *staged = scratch, *sums = staged + job->groups_at_once * group_items;
    for (int64_t item = begin; item < end; item++) {
        const int64_t group = item / job->parts / patches * job->groups_at_once, first = item % job->parts * job->part;
        const int64_t groups = min_i64(job->groups_at_once, conv->groups - group);
        const patch p = patch_at(w, item / job->parts % patches);
        const int64_t span = span_of(w, &p), last = min_i64(first + job->part, conv->outputs);
        if (item == begin || first == 0) stage_patch(w, &p, group * conv->inputs, groups * conv->inputs, false, staged);
        for (int64_t output = first, count; output < last; output += count) {
            const int64_t channel = group * conv->outputs + output;
            count = min_i64(even_part(last - output, SLICE, TILE_ROWS), last - output);
            for (int64_t at = 0; at < groups; at++)
                sum_channels(job, staged + at * group_items, channel + at * count, count, span,
                             sums + at * count * job->sums_row);
            for (real *row = sums; row < sums + groups * count * job->sums_row; row += job->sums_row) {
                if (!isfinite(*row)) job->suspect = true;
                if (conv->activation) activate_into(conv->activation, REAL_DTYPE, row, row, span);
            }
            write_patch(w, &p, &conv->out, channel, groups * count, sums, job->sums_row);
        }
    }
}

static void cut(plan *job, bool partitioned) {
    convolution *conv = &job->conv;
    const int64_t threads = fc_get_num_threads();
    const bool costly = conv->outputs >= 16;
    job->groups_at_once = conv->outputs <= 16 ? groups_at_once(conv) : 1;
    job->group_blocks = ceil_div(conv->groups, job->groups_at_once);
    const int64_t channels = max_i64(job->groups_at_once * conv->inputs, 1);
    const int64_t most = partitioned || channels * conv->outputs > 4 ? MOST_PIXELS : MOST_NARROW_PIXELS;
    cut_patches(&conv->w, most, 1, costly);
    const int64_t planes = conv->w.axes[HEIGHT].variants * conv->w.axes[WIDTH].variants;
    const int64_t pixels = clamp_i64(STAGED_BYTES / REAL_BYTES / (channels * planes), FEWEST_PIXELS, most);
    // Threads share the filters of a small image, since each patch reads all of its filters.
    const int64_t area = conv->w.batch * conv->w.axes[HEIGHT].count * conv->w.axes[WIDTH].count;
    const bool by_filters = conv->outputs >= 2 * TILE_ROWS * threads && area < 2 * FEWEST_PIXELS * threads;
    cut_patches(&conv->w, pixels, by_filters ? 1 : ceil_div(threads, job->group_blocks), costly);
    const int64_t items = patch_count(&conv->w) * job->group_blocks;
    job->part = conv->outputs;
    if (job->groups_at_once == 1 && items < 8 * threads)
        job->part = round_up(ceil_div(conv->outputs, threads / greatest_common_divisor(threads, items)), TILE_ROWS);
    job->parts = ceil_div(conv->outputs, job->part);
    job->sums_row = conv->w.plane_items;
}

// Whether the weight can be read where it lies: dense, in the working type, and in the order of the steps.
static bool is_ready(const convolution *conv, int64_t tile_rows) {
    const images *weight = &conv->weight;
    const int64_t height = conv->w.axes[HEIGHT].taps, width = conv->w.axes[WIDTH].taps, depth = step_count(conv);
    return weight->dtype == REAL_DTYPE && !tile_rows && (width <= 1 || weight->step[WIDTH] == 1) &&
           (height <= 1 || weight->step[HEIGHT] == width) && (conv->inputs <= 1 || weight->channel == height * width) &&
           weight->image == depth && conv->group_stride == conv->outputs * depth;
}

static fc_status convolve_panel(convolution conv, int64_t tile_rows, bool in_place) {
    plan job = {conv};
    cut(&job, tile_rows);
    const windows *w = &job.conv.w;
    const int64_t channels = conv.groups * conv.outputs, depth = step_count(&conv);
    char *memory = fc_scratch(SCRATCH_SHARED, steps_bytes(&conv) + (in_place ? 0 : channels * depth * REAL_BYTES));
    if (!memory) return FC_NO_MEMORY;
    job.steps = list_steps(&job.conv, (step_order){tile_rows}, NULL, &memory);
    job.filters = in_place ? conv.weight.data : (real *)memory;
    if (!in_place)
        fc_parallel(make_filters_dense, &job, channels, 50 + (double)depth / (job.steps.in_order ? 4 : 1), 0);

    const int64_t rows = min_i64(job.part, SLICE);
    const int64_t items = job.groups_at_once * (conv.inputs * w->channel_items + rows * job.sums_row);
    const double cycles = (double)(job.groups_at_once * job.sums_row) * (double)(job.part + 2) * (double)(depth + 8);
    fc_status status = fc_parallel(convolve_patches, &job, patch_count(w) * job.group_blocks * job.parts,
                                   200 + cycles / (2 * LANES), (items + LANES) * REAL_BYTES);
    return status || !job.suspect ? status : mend_borders(&conv);
}

fc_status convolve_by_taps(convolution conv, int64_t tile_rows) {
    if (is_ready(&conv, tile_rows)) return convolve_panel(conv, tile_rows, true);
    fc_status status = FC_OK;
    for (int64_t channel = 0; !status && channel < conv.groups * conv.outputs;) {
        const convolution panel = filter_panel(&conv, channel, step_count(&conv));
        status = convolve_panel(panel, tile_rows, false);
        channel += panel.groups * panel.outputs;
    }
    return status;
}
