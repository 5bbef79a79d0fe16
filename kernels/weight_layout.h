// Rules for the layout of weights that the kernels, the checks and Python's packing all follow. Python reaches them
// through dispatch/call.h.
#pragma once
#include "native/base.h"

// Whether 16-bit filters with this many input channels are laid out with the channels in pairs.
FC_INLINE bool can_pair_channels(int64_t inputs) { return inputs % 2 == 0 && inputs >= 16; }

// The 32-bit words of a row of int16 blocks, as kernels/matmul/int16.h describes them.
FC_INLINE int64_t int16_words(int64_t k, int64_t block_size) {
    return k / 2 + k % 2 + k / block_size + (k % block_size > 0);
}
