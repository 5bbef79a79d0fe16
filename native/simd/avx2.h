// AVX2 with FMA and F16C. simd.h describes each function.
#pragma once
#include <immintrin.h>

#define HAS_FMA 1
#define HAS_BYTE_DOT 1
#define HAS_MIXED_BYTE_DOT 1
#define HAS_BYTE_MATRICES 0
#define HAS_BF16_DOT 0
#define VECTOR_REGISTERS 16
#define TYPED(name) BY_TYPE(_mm256_##name##_ps, _mm256_##name##_pd)

FC_INLINE vreal mul_add(vreal a, vreal b, vreal c) { return TYPED(fmadd)(a, b, c); }
FC_INLINE vreal greater_of(vreal a, vreal b) { return TYPED(max)(a, b); }
FC_INLINE vreal lesser_of(vreal a, vreal b) { return TYPED(min)(a, b); }
FC_INLINE vreal square_root(vreal x) { return TYPED(sqrt)(x); }
FC_INLINE vreal round_even(vreal x) { return TYPED(round)(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }
FC_INLINE vreal round_down(vreal x) { return TYPED(round)(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC); }
FC_INLINE bool any_set(vint mask) { return TYPED(movemask)((vreal)mask); }
FC_INLINE uint32_t lane_bits(vi32 mask) { return (uint32_t)_mm256_movemask_ps((vf32)mask); }

FC_INLINE vreal choose(vint mask, vreal a, vreal b) {
    __asm__("" : "+x"(mask)); // or gcc 12 adds a second comparison, to test the mask's sign
    return TYPED(blendv)(b, a, (vreal)mask);
}

FC_INLINE vu8 swap_blocks(vu8 v, int bytes) {
    if (bytes == 16) return (vu8)_mm256_permute2x128_si256((__m256i)v, (__m256i)v, 1);
    return (vu8)(bytes == 8 ? _mm256_shuffle_epi32((__m256i)v, 0x4E) : _mm256_shuffle_epi32((__m256i)v, 0xB1));
}

#define ZIP(half, size, a, b)                                                                                          \
    (size == 1   ? _mm256_unpack##half##_epi8(a, b)                                                                    \
     : size == 2 ? _mm256_unpack##half##_epi16(a, b)                                                                   \
     : size == 4 ? _mm256_unpack##half##_epi32(a, b)                                                                   \
                 : _mm256_unpack##half##_epi64(a, b))
FC_INLINE vu8 zip_low(int size, vu8 a, vu8 b) { return (vu8)ZIP(lo, size, (__m256i)a, (__m256i)b); }
FC_INLINE vu8 zip_high(int size, vu8 a, vu8 b) { return (vu8)ZIP(hi, size, (__m256i)a, (__m256i)b); }

FC_INLINE vu8 load_blocks(const char *address, int64_t stride) {
    return (vu8)_mm256_loadu2_m128i((const void *)(address + stride), (const void *)address);
}

FC_INLINE vu8 load_bytes(const void *address, int64_t bytes) {
    const vi32 word = {0, 1, 2, 3, 4, 5, 6, 7};
    int32_t whole = (int32_t)(bytes >> 2);
    vi32 value = (vi32)_mm256_maskload_epi32(address, (__m256i)(word < whole));
    if (bytes & 3) {
        const uint8_t *rest = (const uint8_t *)address + (bytes & ~3);
        int32_t last = rest[0] | (bytes & 2 ? rest[1] << 8 : 0) | ((bytes & 3) == 3 ? rest[2] << 16 : 0);
        value |= (word == whole) & last;
    }
    return (vu8)value;
}

// The masked store takes over 40 micro-ops on Zen.
FC_INLINE void store_bytes(void *address, vu8 value, int64_t bytes) { copy_few(address, &value, bytes); }
FC_INLINE void stream(void *address, vu8 value) { _mm256_stream_si256(address, (__m256i)value); }
FC_INLINE void finish_streaming(void) { _mm_sfence(); }

FC_INLINE vf32 widen_f16(vhalves codes) { return _mm256_cvtph_ps((__m128i)codes); }
FC_INLINE vhalves narrow_f16(vf32 x) { return (vhalves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
FC_INLINE vu32 widen_u16(vhalves x) { return (vu32)_mm256_cvtepu16_epi32((__m128i)x); }

FC_INLINE vhalves narrow_u16(vu32 x) {
    return (vhalves)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
}

FC_INLINE vhalves load_i8_as_i16(const void *address) { return (vhalves)_mm_cvtepi8_epi16(_mm_loadu_si64(address)); }

FC_INLINE void store_u32_as_u8(void *address, vu32 x) {
    __m128i halves = (__m128i)narrow_u16(x);
    _mm_storeu_si64(address, _mm_packus_epi16(halves, halves));
}

// The dots are assembly because gcc 12 would gather the products first, and then spill.
FC_INLINE vi32 dot_i16(vi32 sums, vi32 a, vi32 b) {
    vi32 products;
    __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sums), "=&x"(products) : "x"(a), "x"(b));
    return sums;
}

// AVX-VNNI, which callers must ask has_byte_dot() for. As assembly it needs no compiler flag, so the compiler can never
// use it on its own. A test build has a model in its place.
FC_INLINE vi32 dot_u8_i8(vi32 sums, vi32 a, vi32 b) {
#ifdef FC_EMULATE_AVX512
    typedef VECTOR(int16_t, 32) vi16;
    sums = dot_i16(sums, (vi32)((vu16)a & 0xFF), (vi32)((vi16)((vu16)b << 8) >> 8));
    return dot_i16(sums, (vi32)((vu16)a >> 8), (vi32)((vi16)b >> 8));
#else
    __asm__ volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
    return sums;
#endif
}

FC_INLINE vi32 fused_dot_i16(vi32 sums, vi32 a, vi32 b) {
#ifdef FC_EMULATE_AVX512
    return dot_i16(sums, a, b);
#else
    __asm__ volatile("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
    return sums;
#endif
}

FC_INLINE vi32 dot_byte_pairs(vi32 sums, vi32 a, vi32 b) {
    vi32 products;
    __asm__("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+x"(sums), "=&x"(products) : "x"(a), "x"(b));
    return sums;
}

FC_INLINE vi32 multiply_byte_pairs(vi32 a, vi32 b) { return (vi32)_mm256_maddubs_epi16((__m256i)a, (__m256i)b); }

// The ones are read from memory, since a tile has no register left for them.
FC_INLINE vi32 dot_small_bytes(vi32 sums, vi32 a, vi32 b) {
    static const vu16 ones = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};
    vi32 products;
    __asm__ volatile("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
                     : "+x"(sums), "=&x"(products)
                     : "x"(a), "x"(b), "m"(ones));
    return sums;
}

FC_INLINE void store_nearest_bytes(void *address, const vf32 x[4]) {
    const __m256i low = _mm256_packs_epi32(_mm256_cvtps_epi32(x[0]), _mm256_cvtps_epi32(x[1]));
    const __m256i high = _mm256_packs_epi32(_mm256_cvtps_epi32(x[2]), _mm256_cvtps_epi32(x[3]));
    const vi32 words = (vi32)_mm256_packs_epi16(low, high);
    _mm256_storeu_si256(address, (__m256i)__builtin_shufflevector(words, words, 0, 4, 1, 5, 2, 6, 3, 7));
}

FC_INLINE vi32 add_i16_pairs(vi32 x) { return (vi32)_mm256_madd_epi16((__m256i)x, _mm256_set1_epi16(1)); }
FC_INLINE vi32 load_bytes_as_i32(const void *address) { return (vi32)_mm256_cvtepi8_epi32(_mm_loadu_si64(address)); }
FC_INLINE vu8 look_up_bytes(vu8 table, vu8 indices) {
    return (vu8)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
}
