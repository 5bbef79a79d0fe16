// The order of a convolution's sums, and its filters in that order.
#include "kernels/conv/conv.h"
#include "kernels/convert.h"

enum { LONGEST_RUN = 288, PARTITIONS = 128 };

int64_t steps_bytes(const convolution *conv) { return 3 * round_up(8 * (step_count(conv) + 1), CACHE_LINE); }

FC_INLINE void add_step(steps *s, const convolution *conv, int64_t channel, int64_t offset, int64_t weight_offset) {
    s->offsets[s->count] = channel * conv->w.channel_items + offset;
    s->weight_offsets[s->count++] = channel * conv->weight.channel + weight_offset;
}

// Where only the filters are wanted, no patch has been laid out.
static void add_tap(steps *s, const convolution *conv, int64_t channel, int64_t row, int64_t column) {
    add_step(s, conv, channel, conv->w.pitch ? tap_offset(&conv->w, row, column) : 0,
             row * conv->weight.step[HEIGHT] + column * conv->weight.step[WIDTH]);
}

steps list_steps(const convolution *conv, int64_t tile_rows, char **memory) {
    const int64_t height = conv->w.axes[HEIGHT].taps, width = conv->w.axes[WIDTH].taps, count = step_count(conv);
    steps s = {0};
    int64_t **lists[] = {&s.offsets, &s.weight_offsets, &s.run_ends};
    for (int at = 0; at < 3; at++) *lists[at] = carve(memory, 8 * (count + 1));
    if (tile_rows && count) {
        for (int64_t first = 0; first < conv->inputs; first += PARTITIONS) {
            for (int64_t top = 0; top < height; top += tile_rows) {
                for (int64_t column = 0; column < width; column++) {
                    for (int64_t row = top; row < min_i64(top + tile_rows, height); row++)
                        for (int64_t channel = first; channel < min_i64(first + PARTITIONS, conv->inputs); channel++)
                            add_tap(&s, conv, channel, row, column);
                    s.run_ends[s.runs++] = s.count;
                }
            }
        }
        return s;
    }
    for (int64_t tap = 0; count && tap < height * width; tap++) add_tap(&s, conv, 0, tap / width, tap % width);
    for (int64_t channel = 1; s.count < count; channel++)
        for (int64_t tap = 0; tap < height * width; tap++)
            add_step(&s, conv, channel, s.offsets[tap], s.weight_offsets[tap]);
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
    const int64_t most = max_i64(FILTER_PANEL_BYTES / REAL_BYTES / max_i64(filter_items, 1), 8 * TILE_ROWS);
    const int64_t group = channel / conv->outputs, left = conv->outputs - channel % conv->outputs;
    convolution panel = *conv;
    panel.groups = clamp_i64(most / conv->outputs, 1, conv->groups - group);
    if (conv->outputs > most) panel.outputs = min_i64(even_part(left, most, 2 * TILE_ROWS), left);
    panel.w.x.data = pixel_at(&conv->w.x, 0, group * conv->inputs, 0, 0);
    panel.out.data = pixel_at(&conv->out, 0, channel, 0, 0);
    panel.weight.data = filter_at(conv, channel);
    if (conv->bias) panel.bias += channel;
    return panel;
}
