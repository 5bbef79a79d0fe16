// Padding must contribute nothing, but a weight that is not finite makes NaN of its zeros. Such sums are done again.
#include "kernels/activate.h"
#include "kernels/conv/conv.h"
#include "kernels/convert.h"

typedef struct {
    const convolution *conv;
    steps steps;
} plan;

static real sum_inside(const convolution *conv, int64_t image, int64_t channel, int64_t row, int64_t column) {
    const window_axis *y = &conv->w.axes[HEIGHT], *x = &conv->w.axes[WIDTH];
    const int64_t first = channel / conv->outputs * conv->inputs;
    images filter = conv->weight;
    filter.data = filter_at(conv, channel);
    real sum = conv->bias ? conv->bias[channel] : 0;
    for (int64_t input = 0; input < conv->inputs && sum == sum; input++)
        for (int64_t down = 0; down < y->taps; down++)
            for (int64_t across = 0; is_inside(y, row, down) && across < x->taps; across++)
                if (is_inside(x, column, across))
                    sum += load_one(filter.dtype, pixel_at(&filter, 0, input, down, across), 0) *
                           load_one(filter.dtype, tap_at(&conv->w, image, first + input, row, column, down, across), 0);
    return sum;
}

static void mend_channels(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    const convolution *conv = job->conv;
    for (int64_t channel = begin; channel < end; channel++) {
        if (all_finite(dense_filter(conv, &job->steps, channel, scratch), job->steps.count)) continue;
        for (patch p = {.count = {1, 1}}; p.image < conv->w.batch; p.image++) {
            for (p.first[HEIGHT] = 0; p.first[HEIGHT] < conv->w.axes[HEIGHT].count; p.first[HEIGHT]++) {
                for (p.first[WIDTH] = 0; p.first[WIDTH] < conv->w.axes[WIDTH].count; p.first[WIDTH]++) {
                    if (!touches_padding(&conv->w, &p)) continue;
                    real sum = sum_inside(conv, p.image, channel, p.first[HEIGHT], p.first[WIDTH]);
                    activate_into(conv->activation, conv->out.dtype,
                                  pixel_at(&conv->out, p.image, channel, p.first[HEIGHT], p.first[WIDTH]), &sum, 1);
                }
            }
        }
    }
}

fc_status mend_borders(const convolution *conv) {
    if (!touches_padding(&conv->w, &(patch){.count = {conv->w.axes[HEIGHT].count, conv->w.axes[WIDTH].count}}))
        return FC_OK;
    char *memory = fc_scratch(SCRATCH_SHARED, steps_bytes(conv));
    if (!memory) return FC_NO_MEMORY;
    const plan job = {conv, list_steps(conv, (step_order){0}, (int64_t[3]){0}, &memory)};
    return fc_parallel(mend_channels, &job, conv->groups * conv->outputs, 1e4, (job.steps.count + LANES) * REAL_BYTES);
}
