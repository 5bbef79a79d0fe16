// Sliding windows over a batch of images, which convolution and pooling share.
//
// A patch of the output is computed from a staged copy of its part of the input, in which each tap of the window is a
// constant offset, and neighbouring outputs are neighbours. For that, an axis is staged in several variants: one for
// each phase of the stride, or one for each tap. Rows run on into each other, so the lanes that fall on a halo are
// wasted.
#pragma once
#include "kernels/routine.h"

enum { HEIGHT, WIDTH };

typedef struct {
    void *data;
    fc_dtype dtype;
    int64_t image, channel, step[2]; // strides
} images;

typedef struct {
    int64_t size, count;                   // of the input and of the output
    int64_t taps, stride, dilation, first; // tap t of output i reads first + i * stride + t * dilation
    int64_t part;                          // the outputs in a patch
    int64_t variants, shift, halo;         // tap t is variant t % variants, moved on by t / variants * shift
} window_axis;

typedef struct {
    images x;
    int64_t batch;
    window_axis axes[2];
    real padding;
    int64_t patch_images, pitch, image_items, plane_items, channel_items; // of the staged copy
} windows;

typedef struct {
    int64_t image, images, first[2], count[2];
} patch;

FC_INLINE images images_of(void *data, fc_dtype dtype, const int64_t strides[4]) {
    return (images){data, dtype, strides[0], strides[1], {strides[2], strides[3]}};
}

FC_INLINE void *pixel_at(const images *x, int64_t image, int64_t channel, int64_t row, int64_t column) {
    return element_at(x->dtype, x->data,
                      image * x->image + channel * x->channel + row * x->step[HEIGHT] + column * x->step[WIDTH]);
}

FC_INLINE int64_t greatest_common_divisor(int64_t a, int64_t b) {
    for (int64_t rest; b; a = b, b = rest) rest = a % b;
    return a;
}

FC_INLINE bool is_identity(const window_axis *a) {
    return a->taps == 1 && a->stride == 1 && a->first == 0 && a->size == a->count;
}

FC_INLINE bool is_inside(const window_axis *a, int64_t output, int64_t tap) {
    return (uint64_t)(a->first + output * a->stride + tap * a->dilation) < (uint64_t)a->size;
}

FC_INLINE void *tap_at(const windows *w, int64_t image, int64_t channel, int64_t row, int64_t column, int64_t down,
                       int64_t across) {
    const window_axis *y = &w->axes[HEIGHT], *x = &w->axes[WIDTH];
    return pixel_at(&w->x, image, channel, y->first + row * y->stride + down * y->dilation,
                    x->first + column * x->stride + across * x->dilation);
}

FC_INLINE int64_t patch_count(const windows *w) {
    return ceil_div(w->batch, w->patch_images) * ceil_div(w->axes[HEIGHT].count, w->axes[HEIGHT].part) *
           ceil_div(w->axes[WIDTH].count, w->axes[WIDTH].part);
}

// The lanes from a patch's first output to its last.
FC_INLINE int64_t span_of(const windows *w, const patch *p) {
    return (p->images - 1) * w->image_items + (p->count[HEIGHT] - 1) * w->pitch + p->count[WIDTH];
}

FC_INLINE int64_t tap_offset(const windows *w, int64_t row, int64_t column) {
    const window_axis *y = &w->axes[HEIGHT], *x = &w->axes[WIDTH];
    return (row % y->variants * x->variants + column % x->variants) * w->plane_items +
           row / y->variants * y->shift * w->pitch + column / x->variants * x->shift;
}

// A block to copy. Strides count elements.
typedef struct {
    real *to;
    const void *from;
    int64_t channels, rows, columns, to_channel, to_row, from_channel, from_row;
    real padding;
} block_copy;

#define copy_block FC_NAME(copy_block)
#define lay_out FC_NAME(lay_out)
#define cut_patches FC_NAME(cut_patches)
#define patch_at FC_NAME(patch_at)
#define touches_padding FC_NAME(touches_padding)
#define stage_patch FC_NAME(stage_patch)
#define write_patch FC_NAME(write_patch)

// Takes every `step`th column. A row's last vector spills padding, which the next row then overwrites where it must.
void copy_block(const block_copy *c, fc_dtype dtype, int64_t step);

// Sets the staged layout for patches of these sizes. If wasted lanes are `costly`, it copies more to avoid them.
void lay_out(windows *w, int64_t patch_images, int64_t rows, int64_t columns, bool costly);

// The same for patches of about `pixels` outputs, or fewer if that is needed to make `wanted` patches.
void cut_patches(windows *w, int64_t pixels, int64_t wanted, bool costly);

patch patch_at(const windows *w, int64_t index);
bool touches_padding(const windows *w, const patch *p);

// Unless it `clears` or the patch touches the padding, lanes that no output needs may keep what they held.
void stage_patch(const windows *w, const patch *p, int64_t channel, int64_t channels, bool clears, real *to);

// Stores results that are laid out like the patch, with channels `stride` apart.
void write_patch(const windows *w, const patch *p, const images *out, int64_t channel, int64_t channels,
                 const real *from, int64_t stride);
