// Winograd's F(2x2, 3x3): 16 products in place of 36, with an error like that of the direct sum. Larger tiles would
// save more, and err several times as much.
#pragma once
#include "kernels/conv/conv.h"
#include "kernels/quantized/geometry.h"

enum { POINTS = 16 };

#define transform_panel FC_NAME(transform_panel)
#define transform_filters FC_NAME(transform_filters)

// Of each point's product. Rounded channels go in pairs.
FC_INLINE int64_t depth_of(const convolution *conv) {
    return conv->in_int16 ? int16_words(conv->inputs, FC_INT16_FILTER_BLOCK) : conv->inputs >> conv->in_bf16;
}

// A panel of transformed filters is [point][input channel][PANEL].
FC_INLINE int64_t panel_items(const convolution *conv) { return POINTS * depth_of(conv) * PANEL; }

// A tap that is zero, or lost beside its kernel's largest, hides a pixel from the plain sum. The transforms still add
// that pixel and take it off again, which costs digits if it is large. A lone hidden tap may be chance, but a weight is
// taken for a mask if it has two in one kernel, or enough to go through a whole filter or channel.
typedef struct {
    atomic_llong count;
    int64_t least_for_mask;
} hidden_taps;

FC_INLINE int64_t least_for_mask(const convolution *conv) {
    return min_i64(conv->inputs, conv->groups * conv->outputs);
}
FC_INLINE bool is_mask(const hidden_taps *hidden) { return hidden->count >= hidden->least_for_mask; }

// The panel of `count` filters, from an output channel on.
void transform_panel(const convolution *conv, int64_t channel, int64_t count, real *to, hidden_taps *hidden);

// Each group's panels, on the pool's threads.
fc_status transform_filters(const convolution *conv, real *to, hidden_taps *hidden);
