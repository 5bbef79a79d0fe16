// GGML's block formats as data. In every one, an element is d * scale * (code - zero) - dmin * min, where `scale`
// and `min` belong to its group, and a format may lack either.
#pragma once
#include "kernels/params.h"
#include "native/base.h"

typedef enum {
    NO_SCALES,      // the block is one group; a `dmin` is added, and not subtracted
    NIBBLE_SCALES,  // a byte for each group: its scale, then its min
    SIX_BIT_SCALES, // 16 scales, stored with 32 added, in 12 bytes
    SIX_BIT_PAIRS,  // 8 scales and 8 mins in 12 bytes
    BYTE_SCALES,    // 16 signed scales
} scale_coding;

// Part of each code. `width` consecutive codes take the same bits of `width` consecutive bytes, the next `width`
// take the next bits, and so on until those bytes are full.
typedef struct {
    int at, bits, width;
} bit_plane;

// Offsets are in bytes, and -1 where the format has no such field.
typedef struct {
    int size, bytes, group, zero;
    bit_plane low, high;
    int d_at, dmin_at, scales_at;
    scale_coding scales;
} block_format;

// clang-format off
static const block_format BLOCK_FORMATS[] = {
    [FC_Q4_0] = { 32,  18, 32,   8, { 2, 4, 16}, {0},            0, -1,  -1, NO_SCALES},
    [FC_Q4_1] = { 32,  20, 32,   0, { 4, 4, 16}, {0},            0,  2,  -1, NO_SCALES},
    [FC_Q5_0] = { 32,  22, 32,  16, { 6, 4, 16}, {  2, 1,  1},   0, -1,  -1, NO_SCALES},
    [FC_Q5_1] = { 32,  24, 32,   0, { 8, 4, 16}, {  4, 1,  1},   0,  2,  -1, NO_SCALES},
    [FC_Q8_0] = { 32,  34, 32, 128, { 2, 8, 32}, {0},            0, -1,  -1, NO_SCALES},
    [FC_Q8_1] = { 32,  36, 32, 128, { 4, 8, 32}, {0},            0, -1,  -1, NO_SCALES},
    [FC_Q2_K] = {256,  84, 16,   0, {16, 2, 32}, {0},           80, 82,   0, NIBBLE_SCALES},
    [FC_Q3_K] = {256, 110, 16,   4, {32, 2, 32}, {  0, 1, 32}, 108, -1,  96, SIX_BIT_SCALES},
    [FC_Q4_K] = {256, 144, 32,   0, {16, 4, 32}, {0},            0,  2,   4, SIX_BIT_PAIRS},
    [FC_Q5_K] = {256, 176, 32,   0, {48, 4, 32}, { 16, 1, 32},   0,  2,   4, SIX_BIT_PAIRS},
    [FC_Q6_K] = {256, 210, 16,  32, { 0, 4, 64}, {128, 2, 32}, 208, -1, 192, BYTE_SCALES},
};
// clang-format on

#define EACH_BLOCK_FORMAT(X)                                                                                           \
    X(FC_Q4_0)                                                                                                         \
    X(FC_Q4_1) X(FC_Q5_0) X(FC_Q5_1) X(FC_Q8_0) X(FC_Q8_1) X(FC_Q2_K) X(FC_Q3_K) X(FC_Q4_K) X(FC_Q5_K) X(FC_Q6_K)

FC_INLINE int code_bits(block_format f) { return f.low.bits + f.high.bits; }
FC_INLINE int groups_of(block_format f) { return f.size / f.group; }
FC_INLINE bool has_mins(block_format f) { return f.dmin_at >= 0; }

// Packed, the blocks of as many rows as a vector has lanes are interleaved. These are the offsets within one row's
// share: the codes start at 0, and six-bit scales take a byte each.
typedef struct {
    int scales, mins, d, dmin, bytes;
} packed_fields;

FC_INLINE packed_fields packed_fields_of(block_format f) {
    packed_fields at = {f.size * code_bits(f) / 8};
    at.mins = at.scales + (f.scales == NO_SCALES ? 0 : groups_of(f));
    at.d = at.mins + (f.scales == SIX_BIT_PAIRS ? groups_of(f) : 0);
    at.dmin = at.d + 2;
    at.bytes = at.dmin + (has_mins(f) ? 2 : 0);
    return at;
}
