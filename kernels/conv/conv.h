// One convolution that gathers: a whole ordinary one, or one phase of a transposed one.
#pragma once
#include "kernels/weight_layout.h"
#include <stdatomic.h>
#include <stdlib.h>

#include "kernels/conv/windows.h"
#include "kernels/matmul/micro.h"

// A sum's steps are its group's channels and taps, in some order. They are added in runs, which are then added up.
typedef struct {
    int64_t count, runs;
    int64_t *offsets, *weight_offsets; // for each step, in the staged input and in a filter
    int64_t *run_ends;
    bool in_order; // each filter lies densely in this order
} steps;

typedef struct {
    windows w;
    images out;
    int64_t groups, inputs, outputs; // the last two count a group's channels
    images weight;                   // with filters for images
    int64_t group_stride;            // of the weight
    const void *panels;              // if given, the filters packed as a matrix, in the order of their steps
    bool no_specials;                // as in fc_conv_params
    bool in_bf16, in_int16;          // the panels and x are rounded to bf16, or are coded in int16
    const real *bias;
    fc_activation activation;
} convolution;

// c[i][j] = (c[i][j], or bias[i], or 0) + the sum over p of a[i * a_row + p] * b[offsets[p] + j], in the order of p.
// `columns` is a multiple of LANES.
typedef struct {
    const real *a, *b, *bias;
    const int64_t *offsets;
    real *c;
    bool adds;
    int64_t rows, columns, depth, a_row, c_row;
} tap_product;

FC_INLINE int64_t step_count(const convolution *conv) {
    return conv->inputs * conv->w.axes[HEIGHT].taps * conv->w.axes[WIDTH].taps;
}

FC_INLINE void *filter_at(const convolution *conv, int64_t channel) {
    return element_at(conv->weight.dtype, conv->weight.data,
                      channel / conv->outputs * conv->group_stride + channel % conv->outputs * conv->weight.image);
}

// Whether each group starts a panel, if the filters were packed with no regard to groups.
FC_INLINE bool fills_panels(const convolution *conv) { return conv->groups == 1 || conv->outputs % PANEL == 0; }

// The channels that are staged together. A channels-last layout is transposed a block at a time.
FC_INLINE int64_t groups_at_once(const convolution *conv) {
    return conv->w.x.step[WIDTH] == 1 && conv->out.channel != 1
               ? 1
               : clamp_i64(16 / max_i64(conv->inputs, 1), 1, conv->groups);
}

// Filters that must be copied or transformed are taken in panels of about this size, which scratch memory keeps.
enum { FILTER_PANEL_BYTES = 12 << 20 };

#define filter_panel FC_NAME(filter_panel)
#define suits_scattering FC_NAME(suits_scattering)
#define convolve_by_scattering FC_NAME(convolve_by_scattering)
#define ordinary_convolution FC_NAME(ordinary_convolution)
#define join_rows FC_NAME(join_rows)
#define multiply_taps FC_NAME(multiply_taps)
#define steps_bytes FC_NAME(steps_bytes)
#define list_steps FC_NAME(list_steps)
#define dense_filter FC_NAME(dense_filter)
#define convolve_directly FC_NAME(convolve_directly)
#define convolve_by_taps FC_NAME(convolve_by_taps)
#define suits_panels FC_NAME(suits_panels)
#define convolve_by_panels FC_NAME(convolve_by_panels)
#define cut_for_panels FC_NAME(cut_for_panels)
#define suits_pointwise FC_NAME(suits_pointwise)
#define convolve_pointwise FC_NAME(convolve_pointwise)
#define suits_depthwise FC_NAME(suits_depthwise)
#define convolve_depthwise FC_NAME(convolve_depthwise)
#define suits_depthwise_planes FC_NAME(suits_depthwise_planes)
#define convolve_depthwise_planes FC_NAME(convolve_depthwise_planes)
#define mend_borders FC_NAME(mend_borders)
#define suits_winograd FC_NAME(suits_winograd)
#define convolve_by_winograd FC_NAME(convolve_by_winograd)

convolution ordinary_convolution(const fc_conv_params *p, void *x, void *weight, void *out);

// A pointwise convolution may take each image as one long row.
void join_rows(convolution *conv);

void multiply_taps(const tap_product *p);

// The order is that of a dense filter, unless one of these is set.
typedef struct {
    int64_t tile_rows; // in partition tiles of that many of a filter's rows
    bool in_pairs;     // two channels take each tap together, as the bf16 dot instruction does
} step_order;

FC_INLINE bool pairs_channels(const convolution *conv) {
    return (conv->weight.dtype == FC_BF16 || conv->in_bf16) && can_pair_channels(conv->inputs);
}

// `strides` are those of a channel, a row of taps and a tap. With none, the input is staged as windows.h has it.
int64_t steps_bytes(const convolution *conv);
steps list_steps(const convolution *conv, step_order order, const int64_t strides[3], char **memory);

// One filter in the working type and in the order of the steps: where it lies if it is so already, or else in `to`.
const real *dense_filter(const convolution *conv, const steps *s, int64_t channel, real *to);

// The part of a convolution whose filters, of `filter_items` each, make the panel that starts at an output channel.
convolution filter_panel(const convolution *conv, int64_t channel, int64_t filter_items);

// The plain sum, by whichever of these suits it. The channels decide, so layout and batch leave the bits
// alone.
fc_status convolve_directly(convolution conv, int64_t tile_rows);

bool suits_panels(const convolution *conv);
fc_status convolve_by_panels(const convolution *conv, int64_t tile_rows);
bool suits_pointwise(const convolution *conv); // among those that suit panels
fc_status convolve_pointwise(const convolution *conv);
bool suits_depthwise(const convolution *conv);
fc_status convolve_depthwise(const convolution *conv);
bool suits_depthwise_planes(const convolution *conv); // among those
fc_status convolve_depthwise_planes(const convolution *conv);
fc_status convolve_by_taps(convolution conv, int64_t tile_rows);

// Cuts `w` into patches of about that many pixels, and says into how many parts the threads should cut the filters.
int64_t cut_for_panels(const convolution *conv, windows *w, int64_t pixels);

// For a method that found a sum that is not finite.
fc_status mend_borders(const convolution *conv);

// These take a transposed convolution whole. Tap t of input i adds to output first + i * stride + t * dilation.
bool suits_scattering(const convolution *conv);
fc_status convolve_by_scattering(const convolution *conv);

// The transformed `filters` may be NULL.
bool suits_winograd(const convolution *conv);
fc_status convolve_by_winograd(const convolution *conv, const real *filters);
