// A box is the part of the input that a patch of the output reads, padded and in the working type. In it, an output's
// window starts at a sum of strides, and each tap is a constant offset from there. Unlike windows.h, it is for kernels
// that have channels in the lanes.
#pragma once
#include "kernels/conv/windows.h"

// An axis is one run of the input, or one run for each tap if the windows leave most of it out.
typedef struct {
    int64_t runs, length;
    int64_t place, output, tap; // strides
} box_axis;

typedef struct {
    box_axis axes[2];
    int64_t image, channel, items;
} box;

#define lay_out_box FC_NAME(lay_out_box)
#define list_starts FC_NAME(list_starts)
#define stage_box FC_NAME(stage_box)
#define write_pixels FC_NAME(write_pixels)

// For the patches that `w` has been cut into. With `pixel_items` the channels come last, and have that much room. With
// 0 they come first, for which the input must be dense along its width.
box lay_out_box(const windows *w, int64_t channels, int64_t pixel_items);

// Where the window of each of a patch's pixels starts.
void list_starts(const box *b, const patch *p, int64_t *starts);

// With `as_words`, it stages bf16 channels in pairs, and says whether they are free of specials, as pairs.h means it.
bool stage_box(const windows *w, const box *b, const patch *p, int64_t channel, int64_t channels, bool as_words,
               real *to);

// Stores a patch's results, which are rows of channels `stride` apart, one for each pixel. It may overwrite them.
void write_pixels(const patch *p, const images *out, int64_t channel, int64_t channels, real *from, int64_t stride);

FC_INLINE int64_t pixels_of(const patch *p) { return p->images * p->count[HEIGHT] * p->count[WIDTH]; }

// How many of a patch's rows have their pixels evenly spaced in the output, by its stride along the width.
FC_INLINE int64_t rows_in_a_run(const patch *p, const images *out) {
    return out->step[HEIGHT] == p->count[WIDTH] * out->step[WIDTH] ? p->count[HEIGHT] : 1;
}

FC_INLINE bool is_one_run(const patch *p, const images *out) {
    return rows_in_a_run(p, out) == p->count[HEIGHT] &&
           (p->images == 1 || out->image == p->count[HEIGHT] * p->count[WIDTH] * out->step[WIDTH]);
}

FC_INLINE int64_t room_for(int64_t channels) {
    return channels < CACHE_LINE / REAL_BYTES ? channels : padded_stride(channels);
}

// About how many places of a box each pixel takes.
FC_INLINE int64_t spread_of(const windows *w) {
    const window_axis *y = &w->axes[HEIGHT], *x = &w->axes[WIDTH];
    return min_i64(y->stride, y->taps) * min_i64(x->stride, x->taps);
}

FC_INLINE bool is_compact(const window_axis *a) {
    return (a->part - 1) * a->stride + (a->taps - 1) * a->dilation < a->part * a->taps;
}
