// What the generic and NEON paths share: 16-byte operations that compilers translate well by themselves.
#pragma once
#ifdef __SSE2__
#include <emmintrin.h>
#endif

typedef VECTOR(int8_t, 4) four_i8;
typedef VECTOR(int16_t, 8) four_i16;

FC_INLINE vreal choose(vint mask, vreal a, vreal b) { return (vreal)((mask & (vint)a) | (~mask & (vint)b)); }
FC_INLINE vreal greater_of(vreal a, vreal b) { return choose(a > b, a, b); }
FC_INLINE vreal lesser_of(vreal a, vreal b) { return choose(a < b, a, b); }
FC_INLINE bool any_set(vint mask) { return ((vu64)mask)[0] | ((vu64)mask)[1]; }
FC_INLINE uint32_t lane_bits(vi32 mask) { return (mask[0] & 1) | (mask[1] & 2) | (mask[2] & 4) | (mask[3] & 8); }

#define SHUFFLE(type, a, b, ...) (vu8) __builtin_shufflevector((type)(a), (type)(b), __VA_ARGS__)

FC_INLINE vu8 swap_blocks(vu8 v, int bytes) {
    return bytes == 8 ? SHUFFLE(vu32, v, v, 2, 3, 0, 1) : SHUFFLE(vu32, v, v, 1, 0, 3, 2);
}

FC_INLINE vu8 zip_low(int size, vu8 a, vu8 b) {
    if (size == 1) return SHUFFLE(vu8, a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    if (size == 2) return SHUFFLE(vu16, a, b, 0, 8, 1, 9, 2, 10, 3, 11);
    return size == 4 ? SHUFFLE(vu32, a, b, 0, 4, 1, 5) : SHUFFLE(vu64, a, b, 0, 2);
}

FC_INLINE vu8 zip_high(int size, vu8 a, vu8 b) {
    if (size == 1) return SHUFFLE(vu8, a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
    if (size == 2) return SHUFFLE(vu16, a, b, 4, 12, 5, 13, 6, 14, 7, 15);
    return size == 4 ? SHUFFLE(vu32, a, b, 2, 6, 3, 7) : SHUFFLE(vu64, a, b, 1, 3);
}

FC_INLINE vu8 load_blocks(const char *address, int64_t stride) {
    vu8 value;
    memcpy(&value, address, sizeof value);
    return value;
}

FC_INLINE vu8 load_bytes(const void *address, int64_t bytes) {
    vu8 value = {0};
    copy_few(&value, address, bytes);
    return value;
}

FC_INLINE void store_bytes(void *address, vu8 value, int64_t bytes) { copy_few(address, &value, bytes); }
FC_INLINE void stream(void *address, vu8 value) { memcpy(address, &value, sizeof value); }
FC_INLINE void finish_streaming(void) {}

FC_INLINE vu32 widen_u16(vhalves x) {
    uint64_t bits;
    memcpy(&bits, &x, sizeof bits);
    return (vu32)zip_low(2, (vu8)(vu64){bits, 0}, (vu8){0});
}

FC_INLINE vhalves narrow_u16(vu32 x) { return __builtin_convertvector(x, vhalves); }

FC_INLINE vhalves load_i8_as_i16(const void *address) {
    four_i8 bytes;
    memcpy(&bytes, address, sizeof bytes);
    return (vhalves) __builtin_convertvector(bytes, four_i16);
}

FC_INLINE void store_u32_as_u8(void *address, vu32 x) {
    four_i8 bytes = __builtin_convertvector(narrow_u16(x), four_i8);
    memcpy(address, &bytes, sizeof bytes);
}

FC_INLINE vi32 dot_i16(vi32 sums, vi32 a, vi32 b) {
#ifdef __SSE2__ // which every x86-64 has, and which has no 32-bit multiply
    return sums + (vi32)_mm_madd_epi16((__m128i)a, (__m128i)b);
#else
    return sums + (a >> 16) * (b >> 16) + ((vi32)((vu32)a << 16) >> 16) * ((vi32)((vu32)b << 16) >> 16);
#endif
}

FC_INLINE vi32 dot_byte_pairs(vi32 sums, vi32 a, vi32 b) {
    typedef VECTOR(int16_t, 16) vi16;
    vu16 even = ((vu16)a & 0xFF) * (vu16)((vi16)((vu16)b << 8) >> 8), odd = ((vu16)a >> 8) * (vu16)((vi16)b >> 8);
    return (vi32)((vu16)sums + even + odd);
}

FC_INLINE vi32 add_i16_pairs(vi32 x) { return (x >> 16) + ((vi32)((vu32)x << 16) >> 16); }
FC_INLINE vi32 load_bytes_as_i32(const void *address) { return (vi32)(widen_u16(load_i8_as_i16(address)) << 16) >> 16; }
