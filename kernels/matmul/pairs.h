// Panels of bf16 or fp8 that hold their steps in pairs, as steps.h describes.
//
// A special is a value that the fast paths cannot take exactly: an fp8 NaN, or a bf16 below 2^-50 that is not 0.
// The dot instruction flushes subnormals, which sums of products of such numbers never come near.
#pragma once
#include "kernels/matmul/panels.h"
#include "kernels/matmul/steps.h"

FC_INLINE vi32 unusual_codes(fc_dtype dtype, vu8 codes) {
    return dtype == FC_BF16 ? (vi32)(((vu16)codes & 0x7FFF) - 1 < (77 << 7)) : (vi32)((codes & 0x7F) == 0x7F);
}

#define pair_steps FC_PASTE(fc_pair_steps, FC_ISA, f32)
#define unpair_steps FC_PASTE(fc_unpair_steps, FC_ISA, f32)
#define pair_rows FC_PASTE(fc_pair_rows, FC_ISA, f32)
#define has_no_specials FC_PASTE(fc_has_no_specials, FC_ISA, f32)
#define has_bf16_dot FC_PASTE(fc_has_bf16_dot, FC_ISA, f32)

// One panel, from up to DEPTH_BLOCK steps and up to PANEL columns of a b that is not packed. Other columns are zeros.
void pair_steps(void *panel, matrix b, int64_t depth, int64_t columns);

// The reverse, to [depth][PANEL] in the same type.
void unpair_steps(fc_dtype dtype, void *to, const void *panel, int64_t depth);

// Rows of bf16 as rows of words, `stride` words apart, each with room for whole vectors. It says if they are free of
// specials. Where rounding pays it also takes f32, which counts as free of specials, and needs room for itself unless
// its rows are dense.
bool pair_rows(real *to, int64_t stride, matrix a, int64_t rows, int64_t depth);

bool has_no_specials(fc_dtype dtype, const void *codes, int64_t count);

// Whether the instruction is there, and gives the bits of FMAs.
bool has_bf16_dot(void);

// Whether a product of f32 gains from rounding its factors to bf16. Arm's instructions are no faster than FMAs.
#define CAN_ROUND (VECTOR_BYTES == 64 && !FC_WIDE)
FC_INLINE bool rounding_pays(void) { return CAN_ROUND && has_bf16_dot(); }

// These two are only for where it does.
FC_INLINE vu32 rounded_end_to_end(vreal low, vreal high) {
#if CAN_ROUND
    return round_to_halves(low, high);
#else
    __builtin_trap();
#endif
}

#define WORD_OF_BOTH(lane) lane + LANES, lane

// Each word holds a lane of two steps.
FC_INLINE vreal rounded_steps(vreal earlier, vreal later) {
    const vu16 halves = (vu16)rounded_end_to_end(earlier, later);
#if CAN_ROUND
    return (vreal)__builtin_shufflevector(halves, halves, LANE_LIST(WORD_OF_BOTH));
#else
    return (vreal)halves;
#endif
}
