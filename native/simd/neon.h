// AArch64 NEON with SDOT. simd.h describes each function.
#pragma once
#include <arm_neon.h>

#include "native/simd/portable.h"

#define HAS_FMA 1
#define HAS_BYTE_DOT 1
#define HAS_MIXED_BYTE_DOT 0
#define HAS_BF16_DOT 0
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
