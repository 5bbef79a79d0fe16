// AArch64 NEON with SDOT. simd.h describes each function.
#pragma once
#include <arm_neon.h>

#include "native/simd/portable.h"

#define HAS_FMA 1
#define HAS_BYTE_DOT 1
#define HAS_MIXED_BYTE_DOT 0
#define HAS_BYTE_MATRICES 1
#define HAS_BF16_DOT 1
#define VECTOR_REGISTERS 32
#define TYPED(name) BY_TYPE(name##_f32, name##_f64)

FC_INLINE vreal mul_add(vreal a, vreal b, vreal c) { return TYPED(vfmaq)(c, a, b); }
FC_INLINE vreal square_root(vreal x) { return TYPED(vsqrtq)(x); }
FC_INLINE vreal round_even(vreal x) { return TYPED(vrndnq)(x); }
FC_INLINE vreal round_down(vreal x) { return TYPED(vrndmq)(x); }
FC_INLINE vf32 widen_f16(vhalves codes) { return vcvt_f32_f16((float16x4_t)codes); }
FC_INLINE vhalves narrow_f16(vf32 x) { return (vhalves)vcvt_f16_f32(x); }
FC_INLINE vi32 dot_i8(vi32 sums, vi32 a, vi32 b) { return vdotq_s32(sums, (int8x16_t)a, (int8x16_t)b); }
FC_INLINE vi32 dot_u8(vi32 sums, vi32 a, vi32 b) {
    return (vi32)vdotq_u32((uint32x4_t)sums, (uint8x16_t)a, (uint8x16_t)b);
}
FC_INLINE vu8 look_up_bytes(vu8 table, vu8 indices) { return vqtbl1q_u8(table, indices); }

// These are extensions, which callers must look up in fc_enabled_features(). As assembly they need no compiler flag, so
// the compiler can never use them on its own.
#define EXTENSION(instruction, lanes, sums, a, b)                                                                      \
    __asm__ volatile(".arch armv8.6-a\n\t" #instruction " %0.4s, %1." #lanes ", %2." #lanes                            \
                     : "+w"(sums)                                                                                      \
                     : "w"(a), "w"(b))

// The sums are integers. With casts around each step, gcc would keep two copies of a tile's.
FC_INLINE vf32 multiply_byte_matrices(bool is_signed, vf32 sums, vi32 a, vi32 b) {
    if (is_signed)
        EXTENSION(smmla, 16b, sums, a, b);
    else
        EXTENSION(ummla, 16b, sums, a, b);
    return sums;
}

// BFDOT and BFMMLA round to odd, so a row's bits would depend on its batch. These are FMAs that widen for free.
FC_INLINE vf32 dot_bf16(vf32 sums, vi32 a, vi32 b) {
    EXTENSION(bfmlalt, 8h, sums, a, b);
    EXTENSION(bfmlalb, 8h, sums, a, b);
    return sums;
}

FC_INLINE vi32 load_two_rows(const void *first, const void *second) {
    return (vi32)vcombine_u8(vld1_u8(first), vld1_u8(second));
}
