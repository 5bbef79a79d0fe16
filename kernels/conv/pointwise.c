// A pointwise convolution of large planes is a product as it lies: the filters are a, and each image is b. It has the
// bits of convolve_by_panels, without its two transposes.
#include "kernels/conv/conv.h"
#include "kernels/matmul/block.h"

enum { FEWEST_PIXELS = 512, BLOCK_COLUMNS = 1024 };

typedef struct {
    const convolution *conv;
    int64_t row_blocks, column_blocks, sums_row;
} plan;

bool suits_pointwise(const convolution *conv) {
    const window_axis *y = &conv->w.axes[HEIGHT], *x = &conv->w.axes[WIDTH];
    return is_identity(y) && is_identity(x) && y->count == 1 && x->count >= FEWEST_PIXELS &&
           conv->w.x.step[WIDTH] == 1 && conv->out.step[WIDTH] == 1;
}

static void multiply_blocks(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    const convolution *conv = job->conv;
    const images *x = &conv->w.x, *weight = &conv->weight;
    const int64_t pixels = conv->w.axes[WIDTH].count;
    for (int64_t item = begin; item < end; item++) {
        const int64_t down = item % job->row_blocks, across = item / job->row_blocks % job->column_blocks;
        const int64_t rest = item / job->row_blocks / job->column_blocks;
        const int64_t group = rest % conv->groups, image = rest / conv->groups;
        const int64_t row = part_start(conv->outputs, job->row_blocks, TILE_ROWS, down);
        const int64_t column = part_start(pixels, job->column_blocks, PANEL, across);
        const int64_t channel = group * conv->outputs + row;
        block work = {{filter_at(conv, channel), weight->dtype, false, weight->image, weight->channel},
                      {pixel_at(x, image, group * conv->inputs, 0, column), x->dtype, false, x->channel, 1},
                      part_start(conv->outputs, job->row_blocks, TILE_ROWS, down + 1) - row,
                      part_start(pixels, job->column_blocks, PANEL, across + 1) - column,
                      conv->inputs,
                      .staging = scratch,
                      .row_bias = conv->bias ? conv->bias + channel : NULL,
                      .activation = conv->activation,
                      .out = pixel_at(&conv->out, image, channel, 0, column),
                      .out_row = conv->out.channel};
        work.sums = x->dtype == REAL_DTYPE ? work.out : work.staging + STAGING_ITEMS;
        work.sums_row = x->dtype == REAL_DTYPE ? work.out_row : job->sums_row;
        compute_by_panels(&work);
    }
}

fc_status convolve_pointwise(const convolution *conv) {
    const int64_t pixels = conv->w.axes[WIDTH].count, products = conv->w.batch * conv->groups;
    const block_cut cut = cut_product(conv->outputs, pixels, SLAB_ROWS, BLOCK_COLUMNS, PANEL,
                                      ceil_div(fc_get_num_threads(), products), 1);
    const plan job = {conv, ceil_div(conv->outputs, cut.rows), ceil_div(pixels, cut.columns),
                      padded_stride(cut.columns)};
    const int64_t sums_items = conv->out.dtype == REAL_DTYPE ? 0 : cut.rows * job.sums_row;
    return fc_parallel(multiply_blocks, &job, products * job.row_blocks * job.column_blocks,
                       (double)((cut.rows + 4) * cut.columns) * (double)(conv->inputs + 8) / (2 * LANES),
                       (STAGING_ITEMS + sums_items) * REAL_BYTES);
}
