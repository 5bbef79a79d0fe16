// The levels that the codes of the blockwise formats stand for, and their lookup.
#pragma once
#include "kernels/quantized/geometry.h"
#include "kernels/routine.h"

static const float NF4_VALUES[16] = {
    -1.0f,
    -0.6961928009986877f,
    -0.5250730514526367f,
    -0.39491748809814453f,
    -0.28444138169288635f,
    -0.18477343022823334f,
    -0.09105003625154495f,
    0.0f,
    0.07958029955625534f,
    0.16093020141124725f,
    0.24611230194568634f,
    0.33791524171829224f,
    0.44070982933044434f,
    0.5626170039176941f,
    0.7229568362236023f,
    1.0f,
};

static const float FP4_VALUES[16] = {0, 0.0625f / 12,  8.f / 12,  1,  4.f / 12,  0.5f,  2.f / 12,  0.25f,
                                     0, -0.0625f / 12, -8.f / 12, -1, -4.f / 12, -0.5f, -2.f / 12, -0.25f};
static const float E2M1_VALUES[16] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6, -0.f, -0.5f, -1, -1.5f, -2, -3, -4, -6};
static const float CODE_VALUES[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

FC_INLINE bool has_table(fc_blockwise_format format) { return format < FC_AFFINE4; }
FC_INLINE const float *table_of(fc_blockwise_format format) {
    return format == FC_NF4    ? NF4_VALUES
           : format == FC_FP4  ? FP4_VALUES
           : format == FC_E2M1 ? E2M1_VALUES
                               : CODE_VALUES;
}

FC_INLINE vreal byte_levels(fc_blockwise_format format, const uint8_t *codes) {
    if (format == FC_F8E4M3_BLOCKS) return load_as(FC_F8E4M3, codes);
    return __builtin_convertvector(load_bytes_as_i32(codes) & 0xFF, vreal);
}

#if VECTOR_BYTES == 64
// One vector holds all the values.
typedef vf32 level_tables;

typedef struct {
    vi32 words[4];
} nibble_codes;

FC_INLINE level_tables make_level_tables(fc_blockwise_format format) { return load(table_of(format)); }

FC_INLINE nibble_codes load_codes_for_lookup(const uint8_t *address, bool as_they_lie) {
    return (nibble_codes){{load_bytes_as_i32(address), load_bytes_as_i32(address + LANES),
                           load_bytes_as_i32(address + 2 * LANES), load_bytes_as_i32(address + 3 * LANES)}};
}

FC_INLINE void look_up_levels(const level_tables *tables, nibble_codes bytes, bool high, vreal values[4]) {
    UNROLL
    for (int v = 0; v < 4; v++) values[v] = look_up_words(*tables, high ? bytes.words[v] >> 4 : bytes.words[v]);
}
#else
typedef vu8 nibble_codes;

// The values as four tables of bytes, because a byte shuffle is the one lookup that these CPUs all do quickly.
typedef struct {
    vu8 bytes[4];
} level_tables;

FC_INLINE level_tables make_level_tables(fc_blockwise_format format) {
    level_tables tables;
    for (int byte = 0; byte < 4; byte++)
        for (int at = 0; at < VECTOR_BYTES; at++)
            tables.bytes[byte][at] = ((const uint8_t *)&table_of(format)[at % 16])[byte];
    return tables;
}

// Shuffles stay within 16-byte blocks, so the words are dealt out over the blocks first, unless the caller
// takes the values in the order that then results.
FC_INLINE vu8 load_codes_for_lookup(const void *address, bool as_they_lie) {
    vu32 words = (vu32)load_vector(address);
#if VECTOR_BYTES == 32
    if (!as_they_lie) words = __builtin_shufflevector(words, words, 0, 2, 4, 6, 1, 3, 5, 7);
#endif
    return (vu8)words;
}

// The values of the low or the high nibbles, in the order that the bytes had in memory.
FC_INLINE void look_up_levels(const level_tables *tables, vu8 bytes, bool high, vreal values[4]) {
    vu8 codes = (high ? (vu8)((vu16)bytes >> 4) : bytes) & 15, found[4];
    UNROLL
    for (int byte = 0; byte < 4; byte++) found[byte] = look_up_bytes(tables->bytes[byte], codes);
    vu8 lower[] = {zip_low(1, found[0], found[1]), zip_high(1, found[0], found[1])};
    vu8 upper[] = {zip_low(1, found[2], found[3]), zip_high(1, found[2], found[3])};
    UNROLL
    for (int half = 0; half < 2; half++) {
        values[2 * half] = (vreal)zip_low(2, lower[half], upper[half]);
        values[2 * half + 1] = (vreal)zip_high(2, lower[half], upper[half]);
    }
}
#endif
