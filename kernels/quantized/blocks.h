// Reads and writes one GGML block, in a plain form that is the same for every format.
#pragma once
#include "kernels/quantized/geometry.h"
#include "kernels/routine.h"

enum { SPAN = 32, LARGEST_BLOCK = 256, MOST_GROUPS = 16 };

typedef struct {
    uint8_t codes[LARGEST_BLOCK]; // unsigned, also in the 8-bit formats
    int8_t scales[MOST_GROUPS];
    uint8_t mins[MOST_GROUPS];
    uint16_t d, dmin; // f16 bits
} plain_block;

typedef VECTOR(uint8_t, 16) run_of_codes;

// The byte that holds part of code `element`, and that part's lowest bit.
FC_INLINE int plane_byte(bit_plane p, int element) {
    return p.at + element / (p.width * 8 / p.bits) * p.width + element % p.width;
}
FC_INLINE int plane_shift(bit_plane p, int element) { return element / p.width % (8 / p.bits) * p.bits; }

// A byte is a fraction whose digits in base 3 are codes. This is the byte of code `element`, and 3 to its digit's
// place.
FC_INLINE int ternary_byte(int element) {
    return element < 160 ? element % 32 : element < 240 ? 32 + element % 16 : 48 + element % 4;
}
FC_INLINE int ternary_power(int element) {
    static const uint8_t POWERS[] = {1, 3, 9, 27, 81};
    return POWERS[element < 160 ? element / 32 : element < 240 ? element / 16 - 10 : (element - 240) / 4];
}

FC_INLINE run_of_codes read_ternary(const uint8_t *block, int element) {
    run_of_codes run;
    if (element < 240) {
        memcpy(&run, block + ternary_byte(element), sizeof run);
        run *= (uint8_t)ternary_power(element);
    } else {
        uint32_t last;
        memcpy(&last, block + ternary_byte(element), sizeof last);
        run = (run_of_codes)(last + (VECTOR(uint32_t, 16)){0}) *
              (run_of_codes){1, 1, 1, 1, 3, 3, 3, 3, 9, 9, 9, 9, 27, 27, 27, 27};
    }
    return -(run_of_codes)((run > 85) + (run > 170));
}

// Part of 16 codes, from `element` on.
FC_INLINE run_of_codes read_plane(bit_plane p, const uint8_t *block, int element) {
    run_of_codes run;
    if (p.width == 0) return read_ternary(block, element);
    if (p.width == 8) {
        uint64_t both;
        memcpy(&both, block + plane_byte(p, element), sizeof both);
        return (run_of_codes)(VECTOR(uint64_t, 16)){both, both >> 4} & 15;
    }
    if (p.width == 1) {
        const uint64_t each = 0x0101010101010101, diagonal = 0x8040201008040201;
        const uint8_t *bits = block + plane_byte(p, element);
        return (run_of_codes)((run_of_codes)(VECTOR(uint64_t, 16)){bits[0] * each & diagonal,
                                                                   bits[1] * each & diagonal} != 0) &
               1;
    }
    memcpy(&run, block + plane_byte(p, element), sizeof run);
    return (run_of_codes)((VECTOR(uint16_t, 16))run >> plane_shift(p, element)) & (uint8_t)((1 << p.bits) - 1);
}

FC_INLINE void read_codes(block_format f, const uint8_t *block, uint8_t *codes) {
    UNROLL
    for (int element = 0; element < f.size; element += 16) {
        run_of_codes run = read_plane(f.low, block, element);
        if (f.high.bits) run |= (run_of_codes)((VECTOR(uint16_t, 16))read_plane(f.high, block, element) << f.low.bits);
        if (f.low.bits == 8) run ^= 0x80;
        memcpy(codes + element, &run, sizeof run);
    }
}

// Of a vector of codes.
FC_INLINE vu32 levels_of(block_format f, vu32 codes) {
    return f.table ? (vu32)look_up_bytes(load_blocks((const char *)LEVELS[f.table], 0), (vu8)codes) : codes;
}

// There must be room for whole vectors.
FC_INLINE void replace_by_levels(block_format f, uint8_t *codes, int64_t count) {
    for (int64_t at = 0; f.table && at < count; at += VECTOR_BYTES)
        store_vector(codes + at, (vu8)levels_of(f, (vu32)load_vector(codes + at) & 0x0F0F0F0F));
}

FC_INLINE void read_scales(block_format f, const uint8_t *block, plain_block *to) {
    const uint8_t *s = block + max_i64(f.scales_at, 0);
    if (has_d(f)) memcpy(&to->d, block + f.d_at, 2);
    if (has_mins(f)) memcpy(&to->dmin, block + f.dmin_at, 2);
    UNROLL
    for (int g = 0; g < groups_of(f); g++) {
        if (f.scales == NIBBLE_SCALES) {
            to->scales[g] = s[g] & 15;
            to->mins[g] = s[g] >> 4;
        } else if (f.scales == SIX_BIT_SCALES) {
            to->scales[g] = (int8_t)(((s[g % 8] >> g / 8 * 4 & 15) | (s[8 + g % 4] >> g / 4 * 2 & 3) << 4) - 32);
        } else if (f.scales == SIX_BIT_PAIRS) {
            to->scales[g] = (int8_t)(g < 4 ? s[g] & 63 : (s[g + 4] & 15) | s[g - 4] >> 6 << 4);
            to->mins[g] = (uint8_t)(g < 4 ? s[g + 4] & 63 : s[g + 4] >> 4 | s[g] >> 6 << 4);
        } else if (f.scales == SPLIT_SCALES) {
            to->scales[g] = (int8_t)(((s[2 + g / 2] >> g % 2 * 4 & 15) | (s[g / 4] >> g % 4 * 2 & 3) << 4) - 32);
        } else if (f.scales != NO_SCALES) {
            to->scales[g] = (int8_t)s[g];
        }
    }
}

// Packed, a span of codes of b bits is b vectors. Each byte holds as many whole codes as fit, which take one mask to
// read, and the last codes are spread over the bits that are left at the top. This is a quad's share of one vector.
typedef struct {
    int in_byte, in_code;
    uint32_t mask; // in the code
} code_field;

FC_INLINE code_field field_of(int bits, int quad, int vector) {
    const int whole = 8 / bits, spare = 8 % bits, first = (quad - whole * bits) * bits;
    if (first < 0) return (code_field){quad % whole * bits, 0, quad / whole == vector ? (1u << bits) - 1 : 0};
    const int begin = (int)max_i64(first, vector * spare), end = (int)min_i64(first + bits, (vector + 1) * spare);
    if (begin >= end) return (code_field){0};
    return (code_field){8 - spare + begin - vector * spare, begin - first,
                        ((1u << (end - begin)) - 1) << (begin - first)};
}

// Four codes of each row of a panel.
FC_INLINE vu32 read_quad(int bits, const uint8_t *span, int quad) {
    vu32 codes = {0};
    UNROLL
    for (int vector = 0; vector < bits; vector++) {
        const code_field field = field_of(bits, quad, vector);
        if (field.mask)
            codes |= (vu32)load_vector(span + vector * VECTOR_BYTES) >> (field.in_byte - field.in_code) &
                     field.mask * 0x01010101;
    }
    return codes;
}

FC_INLINE float from_f16(uint16_t bits) { return widen_f16(bits + (vhalves){0})[0]; }
FC_INLINE uint16_t to_f16(float value) { return narrow_f16(splat(value))[0]; }

FC_INLINE vf32 to_floats(vi32 x) { return __builtin_convertvector(x, vf32); }

// The scales of a format with no d, from their bytes. Both codings end in subnormals.
FC_INLINE vf32 lone_scales(block_format f, vi32 bytes) {
    bytes &= 0xFF;
    if (f.scales == POWER_SCALES) return choose(bytes < 2, (vf32)((bytes + 1) << 21), (vf32)((bytes - 1) << 23));
    const vi32 size = bytes & 0x7F;
    const vf32 scales = choose(size < 8, to_floats(size) * 0x1p-10f, (vf32)((size + (119 << 3)) << 20));
    return choose(bytes == 0x7F, splat(0), scales);
}

// An element is slope * (level - zero) - offset.
FC_INLINE float slope_of(block_format f, const plain_block *b, int group) {
    if (!has_d(f)) return lone_scales(f, b->scales[group] + (vi32){0})[0];
    return f.scales == NO_SCALES ? from_f16(b->d) : from_f16(b->d) * b->scales[group];
}

FC_INLINE float offset_of(block_format f, const plain_block *b, int group) {
    return !has_mins(f) ? 0 : f.scales == NO_SCALES ? -from_f16(b->dmin) : from_f16(b->dmin) * b->mins[group];
}

// For an x that is small, and not NaN.
FC_INLINE vi32 nearest_integers(vf32 x) { return (vi32)(x + 0x1.8p23f) - (vi32)splat(0x1.8p23f); }

#define write_block FC_NAME(write_block)
#define interleave_panel FC_NAME(interleave_panel)

void write_block(fc_block_format format, uint8_t *block, const plain_block *from);

// Packs `blocks` blocks of up to LANES rows that lie `row_bytes` apart. Missing rows repeat the last.
void interleave_panel(fc_block_format format, uint8_t *panel, const uint8_t *rows, int64_t row_bytes, int64_t count,
                      int64_t blocks);
