// AVX-512 for a CPU that has only AVX2: SIMDe, plus lane loops for what it lacks or gets wrong.
// This tests our tiles and tails, and not the real instructions. Masked accesses touch only their own bytes,
// so they stop at a guard page as the hardware's do.
#pragma once
#include <immintrin.h>
#include <stdint.h>
#include <string.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#define EMULATED static inline __attribute__((unused))
typedef uint32_t words16 __attribute__((vector_size(64)));
typedef int32_t signed_words16 __attribute__((vector_size(64)));
typedef uint16_t halves16 __attribute__((vector_size(32)));
typedef uint8_t bytes16 __attribute__((vector_size(16)));

typedef int8_t signed_bytes16 __attribute__((vector_size(16)));

typedef union {
    __m512 f32;
    __m512d f64;
    __m512i i;
    __m256 f32_half[2];
    __m256d f64_half[2];
    __m256i i_half[2];
    uint8_t bytes[64];
} emulated_vector;

static __attribute__((noinline, unused)) __m512i emulated_masked_load(uint64_t mask, const void *address) {
    emulated_vector v = {0};
    for (int lane = 0; lane < 64; lane++)
        if (mask >> lane & 1) v.bytes[lane] = ((const volatile uint8_t *)address)[lane];
    return v.i;
}

static __attribute__((noinline, unused)) void emulated_masked_store(void *address, uint64_t mask, __m512i value) {
    emulated_vector v = {.i = value};
    for (int lane = 0; lane < 64; lane++)
        if (mask >> lane & 1) ((volatile uint8_t *)address)[lane] = v.bytes[lane];
}

EMULATED void emulated_stream(void *address, __m512i value) {
    if ((uintptr_t)address % 64) __builtin_trap();
    memcpy(address, &value, sizeof value);
}

EMULATED __m512 emulated_cvtph_ps(__m256i codes) {
    emulated_vector v = {.f32_half = {_mm256_cvtph_ps(_mm256_castsi256_si128(codes)),
                                      _mm256_cvtph_ps(_mm256_extracti128_si256(codes, 1))}};
    return v.f32;
}

#define emulated_vpdpwssd simde_mm512_dpwssd_epi32
#define emulated_vpdpbusd simde_mm512_dpbusd_epi32

EMULATED __m512 without_subnormals(words16 bits) {
    return (__m512)(bits & ((words16)((bits & 0x7F800000) != 0) | 0x80000000));
}

// Two FMAs, the upper halves first, with subnormal inputs and outputs taken as zero.
EMULATED __m512 emulated_vdpbf16ps(__m512i sums, __m512i a, __m512i b) {
    for (int shift = 0; shift <= 16; shift += 16)
        sums = (__m512i)_mm512_fmadd_ps(without_subnormals((words16)a << shift & 0xFFFF0000),
                                        without_subnormals((words16)b << shift & 0xFFFF0000),
                                        without_subnormals((words16)sums));
    return without_subnormals((words16)sums);
}

EMULATED words16 emulated_vcvtne2ps2bf16(__m512 high, __m512 low) {
    union {
        words16 all;
        halves16 halves[2];
    } both;
    for (int half = 0; half < 2; half++) {
        const words16 bits = (words16)without_subnormals((words16)(half ? high : low));
        const words16 nan = (words16)((bits & 0x7FFFFFFF) > 0x7F800000), rounded = bits + 0x7FFF + (bits >> 16 & 1);
        both.halves[half] = __builtin_convertvector(((nan & (bits | 0x400000)) | (~nan & rounded)) >> 16, halves16);
    }
    return both.all;
}

// SIMDe's overflows with the power, even where the product would not.
#define SCALED(type, scale)                                                                                            \
    static __attribute__((noinline, unused)) type emulated_##scale(type x, type n) {                                   \
        for (size_t lane = 0; lane < sizeof x / sizeof x[0]; lane++)                                                   \
            x[lane] = n[lane] == n[lane] ? __builtin_##scale(x[lane], (int)n[lane]) : n[lane];                         \
        return x;                                                                                                      \
    }
SCALED(__m512, ldexpf)
SCALED(__m512d, ldexp)

#define BY_HALVES(field, function, x, mode)                                                                            \
    ({                                                                                                                 \
        emulated_vector v_ = {.field = x};                                                                             \
        for (int half = 0; half < 2; half++) v_.field##_half[half] = function(v_.field##_half[half], mode);            \
        v_.field;                                                                                                      \
    })

#undef _mm512_maskz_loadu_epi8
#undef _mm512_mask_storeu_epi8
#undef _mm512_stream_si512
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi32_epi16
#undef _mm512_cvtepi32_epi8
#undef _mm512_cvtepi8_epi32
#undef _mm512_madd_epi16
#undef _mm512_scalef_ps
#undef _mm512_scalef_pd
#undef _mm512_cvtps_epi32
#undef _mm512_roundscale_ps
#undef _mm512_roundscale_pd
#define _mm512_maskz_loadu_epi8 emulated_masked_load
#define _mm512_mask_storeu_epi8 emulated_masked_store
#define _mm512_stream_si512 emulated_stream
#define _mm512_cvtph_ps emulated_cvtph_ps
#define _mm512_cvtps_ph(x, mode)                                                                                       \
    ({                                                                                                                 \
        emulated_vector v_ = {.f32 = x};                                                                               \
        _mm256_set_m128i(_mm256_cvtps_ph(v_.f32_half[1], mode), _mm256_cvtps_ph(v_.f32_half[0], mode));                \
    })
#define _mm512_cvtepu16_epi32(x) ((__m512i) __builtin_convertvector((halves16)(x), words16))
#define _mm512_cvtepi32_epi16(x) ((__m256i) __builtin_convertvector((words16)(x), halves16))
#define _mm512_cvtepi32_epi8(x) ((__m128i) __builtin_convertvector((words16)(x), bytes16))
#define _mm512_cvtepi8_epi32(x) ((__m512i) __builtin_convertvector((signed_bytes16)(x), words16))
#define _mm512_scalef_ps emulated_ldexpf
#define _mm512_scalef_pd emulated_ldexp
#define _mm512_cvtps_epi32(x) ((__m512i) __builtin_convertvector(_mm512_roundscale_ps(x, 8), signed_words16))
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define _mm512_roundscale_ps(x, mode) BY_HALVES(f32, _mm256_round_ps, x, mode)
#define _mm512_roundscale_pd(x, mode) BY_HALVES(f64, _mm256_round_pd, x, mode)
