// Any little-endian CPU: 16-byte vectors that the compiler translates. simd.h describes each function.
#pragma once
#include "native/simd/portable.h"

#define HAS_FMA 0
#define HAS_BYTE_DOT 0
#define HAS_MIXED_BYTE_DOT 0
#define HAS_BYTE_MATRICES 0
#define HAS_BF16_DOT 0
#define VECTOR_REGISTERS 16

FC_INLINE vreal mul_add(vreal a, vreal b, vreal c) { return a * b + c; }

FC_INLINE vreal square_root(vreal x) {
    for (int lane = 0; lane < LANES; lane++) x[lane] = BY_TYPE(sqrtf, sqrt)(x[lane]);
    return x;
}

FC_INLINE vreal round_even(vreal x) {
    const vreal integral = splat(BY_TYPE(0x1p23f, 0x1p52));
    vbits sign = (vbits)x & (vbits)splat(-0.0f);
    vreal size = (vreal)((vbits)x ^ sign);
    return choose(size < integral, (vreal)((vbits)(size + integral - integral) | sign), x);
}

FC_INLINE vreal round_down(vreal x) {
    vreal nearest = round_even(x);
    return choose(nearest > x, nearest - 1, nearest);
}

FC_INLINE vu32 choose_words(vi32 mask, vu32 a, vu32 b) { return ((vu32)mask & a) | (~(vu32)mask & b); }

FC_INLINE vf32 widen_f16(vhalves codes) {
    vu32 code = widen_u16(codes), size = code & 0x7FFF, normal = (size << 13) + (112u << 23);
    vu32 subnormal = (vu32)((vf32)(normal + (1u << 23)) - 0x1p-14f);
    vu32 value = choose_words((vi32)size < 0x400, subnormal, normal) | ((vu32)((vi32)size >= 0x7C00) & 0x7F800000);
    return (vf32)(value | (code ^ size) << 16);
}

FC_INLINE vhalves narrow_f16(vf32 x) {
    vu32 size = (vu32)x & 0x7FFFFFFF;
    vu32 normal = (size - (112u << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
    vu32 subnormal = (vu32)((vf32)size + 0.5f) - 0x3F000000;
    vu32 beyond = 0x7C00 | ((vu32)(x != x) & 0x200);
    vu32 code = choose_words((vf32)size < 0x1p-14f, subnormal, choose_words((vf32)size < 0x1p16f, normal, beyond));
    return narrow_u16(code | ((vu32)x ^ size) >> 16);
}

FC_INLINE vu8 look_up_bytes(vu8 table, vu8 indices) {
    for (int lane = 0; lane < 16; lane++) indices[lane] = table[indices[lane] & 15];
    return indices;
}
