// The order of a convolution's sums, and its filters in that order.
#include "kernels/conv/conv.h"
#include "kernels/convert.h"

enum { LONGEST_RUN = 288 };

int64_t steps_bytes(const convolution *conv) { return 3 * round_up(8 * (step_count(conv) + 1), CACHE_LINE); }

static void add_tap(steps *s, const convolution *conv, const int64_t *strides, int64_t channel, int64_t row,
                    int64_t column) {
    const images *weight = &conv->weight;
    s->offsets[s->count] = strides ? channel * strides[0] + row * strides[1] + column * strides[2]
                                   : channel * conv->w.channel_items + tap_offset(&conv->w, row, column);
    s->weight_offsets[s->count++] =
        channel * weight->channel + row * weight->step[HEIGHT] + column * weight->step[WIDTH];
}

steps list_steps(const convolution *conv, step_order order, const int64_t strides[3], char **memory) {
    const int64_t height = conv->w.axes[HEIGHT].taps, width = conv->w.axes[WIDTH].taps, count = step_count(conv);
    steps s = {0};
    int64_t **lists[] = {&s.offsets, &s.weight_offsets, &s.run_ends};
    for (int at = 0; at < 3; at++) *lists[at] = carve(memory, 8 * (count + 1));
    if (order.tile_rows && count) {
        for (int64_t first = 0; first < conv->inputs; first += FC_PARTITIONS) {
            for (int64_t top = 0; top < height; top += order.tile_rows) {
                for (int64_t column = 0; column < width; column++) {
                    for (int64_t row = top; row < min_i64(top + order.tile_rows, height); row++)
                        for (int64_t channel = first; channel < min_i64(first + FC_PARTITIONS, conv->inputs); channel++)
                            add_tap(&s, conv, strides, channel, row, column);
                    s.run_ends[s.runs++] = s.count;
                }
            }
        }
        return s;
    }
    const int64_t together = order.in_pairs ? 2 : 1, period = together * height * width;
    for (int64_t at = 0; count && at < period; at++)
        add_tap(&s, conv, strides, at % together, at / together / width, at / together % width);
    const int64_t move = together * (strides ? strides[0] : conv->w.channel_items),
                  weight_move = together * conv->weight.channel;
    for (int64_t done = 1; s.count < count; done++) {
        for (int64_t at = 0; at < period; at++, s.count++) {
            s.offsets[s.count] = s.offsets[at] + done * move;
            s.weight_offsets[s.count] = s.weight_offsets[at] + done * weight_move;
        }
    }
    s.in_order = true;
    for (int64_t step = 0; step < count; step++) s.in_order &= s.weight_offsets[step] == step;
    const int64_t run = count ? even_part(count, LONGEST_RUN, 4) : 1;
    do s.run_ends[s.runs] = min_i64((s.runs + 1) * run, count);
    while (s.run_ends[s.runs++] < count);
    return s;
}

FC_INLINE void gather(int64_t size, char *to, const char *from, const int64_t *offsets, int64_t count) {
    UNROLL_BY_4
    for (int64_t at = 0; at < count; at++) copy_item(to + at * size, from + offsets[at] * size, size);
}

const real *dense_filter(const convolution *conv, const steps *s, int64_t channel, real *to) {
    const fc_dtype dtype = conv->weight.dtype;
    const char *filter = filter_at(conv, channel);
    if (s->in_order) return widened(dtype, filter, s->count, to);
    real gathered[LONGEST_RUN];
    for (int64_t at = 0; at < s->count; at += LONGEST_RUN) {
        const int64_t some = min_i64(LONGEST_RUN, s->count - at);
        WITH_ITEM_SIZE(dtype_size(dtype), gather, (char *)gathered, filter, s->weight_offsets + at, some);
        widen(dtype, to + at, gathered, some);
    }
    return to;
}

convolution filter_panel(const convolution *conv, int64_t channel, int64_t filter_items) {
    // Each panel stages the input again, so a thin one would not pay.
    const int64_t most = max_i64(FILTER_PANEL_BYTES / REAL_BYTES / max_i64(filter_items, 1), 2 * PANEL);
    const int64_t group = channel / conv->outputs, left = conv->outputs - channel % conv->outputs;
    convolution panel = *conv;
    panel.groups = clamp_i64(most / conv->outputs, 1, conv->groups - group);
    if (conv->outputs > most) panel.outputs = min_i64(even_part(left, most, PANEL), left);
    panel.w.x.data = pixel_at(&conv->w.x, 0, group * conv->inputs, 0, 0);
    panel.out.data = pixel_at(&conv->out, 0, channel, 0, 0);
    panel.weight.data = filter_at(conv, channel);
    if (conv->bias) panel.bias += channel;
    return panel;
}
