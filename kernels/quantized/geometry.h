// GGML's block formats as data. In every one, an element is d * scale * (level - zero) - dmin * min, where `scale`
// and `min` belong to its group, and a format may lack any factor. The level is the code, or its entry in a table.
#pragma once
#include "kernels/params.h"
#include "kernels/weight_layout.h"
#include "native/base.h"

typedef enum {
    NO_SCALES,      // a `dmin` is added, and not subtracted
    NIBBLE_SCALES,  // a byte for each group: its scale, then its min
    SIX_BIT_SCALES, // 16 scales, stored with 32 added, in 12 bytes
    SIX_BIT_PAIRS,  // 8 scales and 8 mins in 12 bytes
    BYTE_SCALES,    // 16 signed scales
    SPLIT_SCALES,   // 8 scales, stored with 32 added: their top two bits in 2 bytes, and the rest in 4
    POWER_SCALES,   // a byte x for 2^(x - 128)
    FLOAT_SCALES,   // a byte for half of an E4M3 with no sign, where 0x7F is 0
} scale_coding;

typedef enum { NO_TABLE, NON_LINEAR_TABLE, E2M1_TABLE } level_table;

// With the format's zero added. E2M1's are doubled, which makes them whole.
static const uint8_t LEVELS[][16] = {
    [NON_LINEAR_TABLE] = {1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241},
    [E2M1_TABLE] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0},
};

// Part of each code. `width` consecutive codes take the same bits of `width` consecutive bytes, the next `width`
// take the next bits, and so on until those bytes are full. A width of 0 is for digits in base 3.
typedef struct {
    int at, bits, width;
} bit_plane;

// Offsets are in bytes, and -1 where the format has no such field.
typedef struct {
    int size, bytes, group, zero;
    bit_plane low, high;
    int d_at, dmin_at, scales_at;
    scale_coding scales;
    level_table table;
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
    [FC_IQ4_NL] = { 32,  18, 32, 128, {2, 4, 16}, {0},  0, -1, -1, NO_SCALES, NON_LINEAR_TABLE},
    [FC_IQ4_XS] = {256, 136, 32, 128, {8, 4, 16}, {0},  0, -1,  2, SPLIT_SCALES, NON_LINEAR_TABLE},
    [FC_MXFP4]  = { 32,  17, 32,  12, {1, 4, 16}, {0}, -1, -1,  0, POWER_SCALES, E2M1_TABLE},
    [FC_NVFP4]  = { 64,  36, 16,  12, {4, 4,  8}, {0}, -1, -1,  0, FLOAT_SCALES, E2M1_TABLE},
    [FC_TQ1_0]  = {256,  54, 32,   1, {0, 2,  0}, {0}, 52, -1, -1, NO_SCALES},
    [FC_TQ2_0]  = {256,  66, 32,   1, {0, 2, 32}, {0}, 64, -1, -1, NO_SCALES},
};
// clang-format on

#define EACH_BLOCK_FORMAT(X)                                                                                           \
    X(FC_Q4_0)                                                                                                         \
    X(FC_Q4_1)                                                                                                         \
    X(FC_Q5_0)                                                                                                         \
    X(FC_Q5_1)                                                                                                         \
    X(FC_Q8_0)                                                                                                         \
    X(FC_Q8_1)                                                                                                         \
    X(FC_Q2_K)                                                                                                         \
    X(FC_Q3_K)                                                                                                         \
    X(FC_Q4_K) X(FC_Q5_K) X(FC_Q6_K) X(FC_IQ4_NL) X(FC_IQ4_XS) X(FC_MXFP4) X(FC_NVFP4) X(FC_TQ1_0) X(FC_TQ2_0)

FC_INLINE int code_bits(block_format f) { return f.low.bits + f.high.bits; }
FC_INLINE int groups_of(block_format f) { return f.size / f.group; }
FC_INLINE bool has_d(block_format f) { return f.d_at >= 0; }
FC_INLINE bool has_byte_levels(block_format f) { return f.zero == 128; }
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
    at.dmin = at.d + (has_d(f) ? 2 : 0);
    at.bytes = at.dmin + (has_mins(f) ? 2 : 0);
    return at;
}

FC_INLINE int codes_in_a_byte(fc_blockwise_format format) { return format >= FC_AFFINE8 ? 1 : 2; }
FC_INLINE int floats_in_a_block(fc_blockwise_format format) {
    return format == FC_AFFINE4 || format == FC_AFFINE8 ? 2 : 1;
}
