// AVX-512 F, DQ, BW and VL. simd.h describes each function.
#pragma once
#ifndef FC_EMULATE_AVX512
#include <immintrin.h>
#endif

#define HAS_FMA 1
#define HAS_BYTE_DOT 1
#define HAS_MIXED_BYTE_DOT 1
#define HAS_BYTE_MATRICES 0
#define HAS_BF16_DOT 1
#define VECTOR_REGISTERS 32
#define TYPED(name) BY_TYPE(_mm512_##name##_ps, _mm512_##name##_pd)

FC_INLINE vreal mul_add(vreal a, vreal b, vreal c) { return TYPED(fmadd)(a, b, c); }
FC_INLINE vreal greater_of(vreal a, vreal b) { return TYPED(max)(a, b); }
FC_INLINE vreal lesser_of(vreal a, vreal b) { return TYPED(min)(a, b); }
FC_INLINE vreal square_root(vreal x) { return TYPED(sqrt)(x); }
FC_INLINE vreal round_even(vreal x) { return TYPED(roundscale)(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }
FC_INLINE vreal round_down(vreal x) { return TYPED(roundscale)(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC); }
FC_INLINE vreal times_power_of_two(vreal x, vreal n) { return TYPED(scalef)(x, n); }
FC_INLINE bool any_set(vint mask) { return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask); }
FC_INLINE uint32_t lane_bits(vi32 mask) { return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask); }
FC_INLINE vreal choose(vint mask, vreal a, vreal b) { return (vreal)((mask & (vint)a) | (~mask & (vint)b)); }

FC_INLINE vu8 swap_blocks(vu8 v, int bytes) {
    const vi32 word = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (vu8)_mm512_permutexvar_epi32((__m512i)(word ^ (bytes / 4)), (__m512i)v);
}

#define ZIP(half, size, a, b)                                                                                          \
    (size == 1   ? _mm512_unpack##half##_epi8(a, b)                                                                    \
     : size == 2 ? _mm512_unpack##half##_epi16(a, b)                                                                   \
     : size == 4 ? _mm512_unpack##half##_epi32(a, b)                                                                   \
                 : _mm512_unpack##half##_epi64(a, b))
FC_INLINE vu8 zip_low(int size, vu8 a, vu8 b) { return (vu8)ZIP(lo, size, (__m512i)a, (__m512i)b); }
FC_INLINE vu8 zip_high(int size, vu8 a, vu8 b) { return (vu8)ZIP(hi, size, (__m512i)a, (__m512i)b); }

FC_INLINE vu8 load_blocks(const char *address, int64_t stride) {
    __m512i v = _mm512_castsi128_si512(_mm_loadu_si128((const void *)address));
    v = _mm512_inserti32x4(v, _mm_loadu_si128((const void *)(address + stride)), 1);
    v = _mm512_inserti32x4(v, _mm_loadu_si128((const void *)(address + 2 * stride)), 2);
    return (vu8)_mm512_inserti32x4(v, _mm_loadu_si128((const void *)(address + 3 * stride)), 3);
}

FC_INLINE vu8 load_bytes(const void *address, int64_t bytes) {
    return (vu8)_mm512_maskz_loadu_epi8((UINT64_C(1) << bytes) - 1, address);
}

FC_INLINE void store_bytes(void *address, vu8 value, int64_t bytes) {
    _mm512_mask_storeu_epi8(address, (UINT64_C(1) << bytes) - 1, (__m512i)value);
}

FC_INLINE void stream(void *address, vu8 value) { _mm512_stream_si512(address, (__m512i)value); }
FC_INLINE void finish_streaming(void) { _mm_sfence(); }

FC_INLINE vf32 widen_f16(vhalves codes) { return _mm512_cvtph_ps((__m256i)codes); }
FC_INLINE vhalves narrow_f16(vf32 x) { return (vhalves)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
FC_INLINE vu32 widen_u16(vhalves x) { return (vu32)_mm512_cvtepu16_epi32((__m256i)x); }
FC_INLINE vhalves narrow_u16(vu32 x) { return (vhalves)_mm512_cvtepi32_epi16((__m512i)x); }
FC_INLINE vhalves load_i8_as_i16(const void *address) {
    return (vhalves)_mm256_cvtepi8_epi16(_mm_loadu_si128(address));
}
FC_INLINE void store_u32_as_u8(void *address, vu32 x) { _mm_storeu_si128(address, _mm512_cvtepi32_epi8((__m512i)x)); }

FC_INLINE vi32 dot_i16(vi32 sums, vi32 a, vi32 b) { return sums + (vi32)_mm512_madd_epi16((__m512i)a, (__m512i)b); }

// These three are extensions, which callers must look up in fc_enabled_features(). As assembly they need no compiler
// flag, so the compiler can never use them on its own.
#ifdef FC_EMULATE_AVX512
#define EXTENSION(instruction, sums, a, b)                                                                             \
    sums = (__typeof__(sums))emulated_##instruction((__m512i)sums, (__m512i)a, (__m512i)b)
#else
#define EXTENSION(instruction, sums, a, b) __asm__ volatile(#instruction " %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b))
#endif

FC_INLINE vi32 dot_u8_i8(vi32 sums, vi32 a, vi32 b) {
    EXTENSION(vpdpbusd, sums, a, b);
    return sums;
}

FC_INLINE vi32 fused_dot_i16(vi32 sums, vi32 a, vi32 b) {
    EXTENSION(vpdpwssd, sums, a, b);
    return sums;
}

FC_INLINE vf32 dot_bf16(vf32 sums, vi32 a, vi32 b) {
    EXTENSION(vdpbf16ps, sums, a, b);
    return sums;
}

// It belongs to dot_bf16's extension, rounds to nearest even, and flushes subnormals.
FC_INLINE vu32 round_to_halves(vf32 low, vf32 high) {
#ifdef FC_EMULATE_AVX512
    return emulated_vcvtne2ps2bf16(high, low);
#else
    vu32 halves;
    __asm__ volatile("vcvtne2ps2bf16 %2, %1, %0" : "=v"(halves) : "v"(high), "v"(low));
    return halves;
#endif
}

FC_INLINE vi32 dot_byte_pairs(vi32 sums, vi32 a, vi32 b) {
    return (vi32)((vu16)sums + (vu16)_mm512_maddubs_epi16((__m512i)a, (__m512i)b));
}

FC_INLINE void store_nearest_bytes(void *address, const vf32 x[4]) {
    const __m512i low = _mm512_packs_epi32(_mm512_cvtps_epi32(x[0]), _mm512_cvtps_epi32(x[1]));
    const __m512i high = _mm512_packs_epi32(_mm512_cvtps_epi32(x[2]), _mm512_cvtps_epi32(x[3]));
    const vi32 order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    _mm512_storeu_si512(address, _mm512_permutexvar_epi32((__m512i)order, _mm512_packs_epi16(low, high)));
}

FC_INLINE vi32 add_i16_pairs(vi32 x) { return (vi32)_mm512_madd_epi16((__m512i)x, _mm512_set1_epi16(1)); }
FC_INLINE vi32 load_bytes_as_i32(const void *address) { return (vi32)_mm512_cvtepi8_epi32(_mm_loadu_si128(address)); }
FC_INLINE vu8 look_up_bytes(vu8 table, vu8 indices) {
    return (vu8)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices);
}
FC_INLINE vf32 look_up_words(vf32 table, vi32 indices) { return _mm512_permutexvar_ps((__m512i)indices, table); }
FC_INLINE vf32 look_up_in_two(const float table[32], vi32 indices) {
    return _mm512_permutex2var_ps(_mm512_loadu_ps(table), (__m512i)indices, _mm512_loadu_ps(table + 16));
}
