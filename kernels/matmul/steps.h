// How a panel of b holds its steps of k, and how one step is read and multiplied.
//
// A packed panel is [k][PANEL] in the weight's own type. In bf16 and fp8 it is [k / 2][PANEL] pairs, with the earlier
// step in the upper half: that is the order of the bf16 dot instruction, and widening it takes no shuffle. An
// odd last step follows by itself.
#pragma once
#include "kernels/matmul/micro.h"

typedef enum {
    REAL_STEPS,
    // Widened in registers, against an a of the working type.
    F16_STEPS,
    BF16_STEPS,
    F8_STEPS, // with no NaN
    // A 32-bit word of each operand holds two or four steps, which one instruction multiplies.
    BF16_WORDS,
    // One block of each operand, as int16.h has it. Its sums are scaled by the word that follows.
    I16_BLOCK,
    VNNI_BLOCK,
    I16_WORDS,
    I8_WORDS, // where HAS_MIXED_BYTE_DOT, a's bytes are unsigned in this kind, and signed in the next
    U8_WORDS,
    SMALL_U8_WORDS, // b is unsigned and a signed, and each two neighbouring products must fit an i16 together
    STEP_KINDS,
} step_kind;

FC_INLINE bool is_paired(fc_dtype dtype) { return !FC_WIDE && (dtype == FC_BF16 || dtype == FC_F8E4M3); }

FC_INLINE bool is_block(step_kind kind) { return kind == I16_BLOCK || kind == VNNI_BLOCK; }

FC_INLINE step_kind widened_kind(fc_dtype dtype) {
    return dtype == FC_F16 ? F16_STEPS : dtype == FC_BF16 ? BF16_STEPS : dtype == FC_F8E4M3 ? F8_STEPS : REAL_STEPS;
}

// The bytes of a panel for each step, or word.
FC_INLINE int64_t step_bytes(step_kind kind) {
    return PANEL * (kind == F8_STEPS ? 1 : kind == F16_STEPS || kind == BF16_STEPS ? 2 : REAL_BYTES);
}

// Vector `v` of a step, counted from an even one.
FC_INLINE vreal load_step(step_kind kind, const char *panel, int step, int v) {
#if !FC_WIDE
    const char *pair = panel + step / 2 * 2 * step_bytes(kind);
    if (kind == F16_STEPS) return load_as(FC_F16, panel + step * step_bytes(kind) + v * LANES * 2);
    if (kind == BF16_STEPS) {
        const vu32 both = (vu32)load_vector(pair + v * VECTOR_BYTES);
        return (vreal)(step % 2 ? both << 16 : both & 0xFFFF0000);
    }
    if (kind == F8_STEPS) {
        // Shifted into an f16, a code stands for its value over 256.
        const vu16 both = (vu16)load_vector(pair + v / 2 * VECTOR_BYTES);
        const vu16 codes = (vu16)((VECTOR(int16_t, VECTOR_BYTES))(step % 2 ? both << 8 : both) >> 1) & 0xBF80;
        return widen_f16(half_of(codes, v % 2)) * 256;
    }
#endif
    return (vreal)load_vector(panel + step * step_bytes(kind) + v * VECTOR_BYTES);
}

// A step that has no other to pair with.
FC_INLINE vreal load_lone_step(step_kind kind, const char *panel, int v) {
    if (kind != BF16_STEPS && kind != F8_STEPS) return load_step(kind, panel, 0, v);
    return load_some(kind == BF16_STEPS ? FC_BF16 : FC_F8E4M3, panel, v * LANES, LANES);
}

// A word must keep its bits, which even subtracting zero from it as a float would not promise.
FC_INLINE vreal splat_step(step_kind kind, const real *a) {
    real_int word;
    memcpy(&word, a, sizeof word);
    return kind >= BF16_WORDS ? (vreal)(word + (vint){0}) : splat(*a);
}

FC_INLINE vreal add_step_product(step_kind kind, vreal sums, vreal a, vreal b) {
#if !FC_WIDE
#if HAS_BF16_DOT
    if (kind == BF16_WORDS) return dot_bf16(sums, (vi32)a, (vi32)b);
#endif
#if HAS_MIXED_BYTE_DOT
    if (kind == VNNI_BLOCK) return (vreal)fused_dot_i16((vi32)sums, (vi32)a, (vi32)b);
    if (kind == I8_WORDS) return (vreal)dot_u8_i8((vi32)sums, (vi32)a, (vi32)b);
    if (kind == U8_WORDS) return (vreal)dot_u8_i8((vi32)sums, (vi32)b, (vi32)a);
#elif HAS_BYTE_DOT
    if (kind == I8_WORDS) return (vreal)dot_i8((vi32)sums, (vi32)a, (vi32)b);
    if (kind == U8_WORDS) return (vreal)dot_u8((vi32)sums, (vi32)a, (vi32)b);
#endif
    if (kind == SMALL_U8_WORDS) return (vreal)dot_small_bytes((vi32)sums, (vi32)b, (vi32)a);
    if (kind == I16_WORDS || kind == I16_BLOCK) return (vreal)dot_i16((vi32)sums, (vi32)a, (vi32)b);
#endif
    return add_product(sums, a, b);
}

// One step of a, against some vectors of b.
FC_INLINE void add_row_products(step_kind kind, int vectors, vreal *sums, const real *a, const vreal *b) {
#if defined(FC_ISA_AVX2) && !FC_WIDE
    // The second product takes the register of a's word. With one more, gcc would keep a sum in memory.
    if ((kind == I16_BLOCK || kind == I16_WORDS) && vectors == 2) {
        __asm__ volatile("vpbroadcastd %4, %%ymm15\n\tvpmaddwd %2, %%ymm15, %%ymm14\n\t"
                         "vpmaddwd %3, %%ymm15, %%ymm15\n\tvpaddd %%ymm14, %0, %0\n\tvpaddd %%ymm15, %1, %1"
                         : "+x"(sums[0]), "+x"(sums[1])
                         : "x"(b[0]), "x"(b[1]), "m"(*a)
                         : "xmm14", "xmm15");
        return;
    }
#endif
    const vreal step = splat_step(kind, a);
    UNROLL
    for (int v = 0; v < vectors; v++) sums[v] = add_step_product(kind, sums[v], step, b[v]);
}

FC_INLINE vreal block_sum(vreal sums) { return __builtin_convertvector((vint)sums, vreal); }

FC_INLINE vreal add_sums(step_kind kind, vreal a, vreal b) {
    return kind >= I16_WORDS ? (vreal)((vbits)a + (vbits)b) : a + b;
}
