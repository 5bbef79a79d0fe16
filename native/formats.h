// Loads that widen a storage type to the working type, and stores that round back to nearest even.
// Pass `dtype` as a constant, and each function reduces to that type's few instructions.
#pragma once
#include "native/dtypes.h"
#include "native/simd.h"

#if FC_WIDE

FC_INLINE vreal load_as(fc_dtype dtype, const void *address) { return load(address); }
FC_INLINE void store_as(fc_dtype dtype, void *address, vreal x) { store(address, x); }

// Calls body(dtype, ...) with the storage type as a constant.
#define WITH_DTYPE(dtype, body, ...) ((void)(dtype), body(FC_F64, __VA_ARGS__))

#else

FC_INLINE vhalves load_halves(const void *address) {
    vhalves codes;
    memcpy(&codes, address, sizeof codes);
    return codes;
}

FC_INLINE void store_halves(void *address, vhalves codes) { memcpy(address, &codes, sizeof codes); }

// Leaves the bf16 in the upper half of each word. The carry would turn some NaNs into other values.
FC_INLINE vu32 round_number_to_bf16(vf32 x) { return (vu32)x + 0x7FFF + ((vu32)x >> 16 & 1); }

FC_INLINE vu32 round_to_bf16(vf32 x) {
    return (vu32)choose(x != x, (vf32)((vu32)x | 0x400000), (vf32)round_number_to_bf16(x));
}

// Shifted into an f16, the code stands for its value over 256. Adding one unit carries into the spare
// exponent bit only for the NaN code, which the xor turns into an f16 NaN while clearing the extended sign.
FC_INLINE vf32 widen_e4m3(vhalves sign_extended) {
    vhalves shifted = sign_extended << 7;
    return widen_f16(shifted ^ ((shifted + 0x80) & 0x4000)) * 256;
}

// Encodes an 8-bit float. Magnitudes are limited to `limit` first: the largest value saturates, and the one
// that the next code would stand for overflows into infinity or NaN.
FC_INLINE vu32 encode_fp8(vf32 x, int fraction_bits, float smallest_normal, float limit) {
    const int dropped = 23 - fraction_bits;
    vf32 size = lesser_of(absolute(x), splat(limit));
    vu32 exponent = (vu32)greater_of(size, splat(smallest_normal)) & 0x7F800000;
    // Adding this power of two rounds away the bits that do not fit, and leaves the rest at the bottom.
    vu32 rounder = exponent + ((uint32_t)dropped << 23);
    vu32 code = (vu32)(size + (vf32)rounder) - rounder + ((exponent - (vu32)splat(smallest_normal)) >> dropped);
    return code | (vu32)(x != x) >> 25 | sign_of(x) >> 24;
}

FC_INLINE vu32 encode_e4m3(vf32 x, bool saturate) { return encode_fp8(x, 3, 0x1p-6f, saturate ? 448 : 480); }
FC_INLINE vu32 encode_e5m2(vf32 x, bool saturate) { return encode_fp8(x, 2, 0x1p-14f, saturate ? 57344 : 65536); }

FC_INLINE vreal load_as(fc_dtype dtype, const void *address) {
    switch (dtype) {
    case FC_BF16: return (vf32)(widen_u16(load_halves(address)) << 16);
    case FC_F16: return widen_f16(load_halves(address));
    case FC_F8E4M3: return widen_e4m3(load_i8_as_i16(address));
    case FC_F8E5M2: return widen_f16(load_i8_as_i16(address) << 8);
    default: return load(address);
    }
}

FC_INLINE void store_as(fc_dtype dtype, void *address, vreal x) {
    switch (dtype) {
    case FC_BF16: store_halves(address, narrow_u16(round_to_bf16(x) >> 16)); break;
    case FC_F16: store_halves(address, narrow_f16(x)); break;
    case FC_F8E4M3: store_u32_as_u8(address, encode_e4m3(x, true)); break;
    case FC_F8E5M2: store_u32_as_u8(address, encode_e5m2(x, true)); break;
    default: store(address, x);
    }
}

// Calls body(dtype, ...) with the storage type as a constant.
#define WITH_DTYPE(dtype, body, ...)                                                                                   \
    ((dtype) == FC_F32    ? body(FC_F32, __VA_ARGS__)                                                                  \
     : (dtype) == FC_BF16 ? body(FC_BF16, __VA_ARGS__)                                                                 \
     : (dtype) == FC_F16  ? body(FC_F16, __VA_ARGS__)                                                                  \
                          : body(FC_F8E4M3, __VA_ARGS__))

#endif

// Elements [at, at + count) for count up to LANES. The other lanes are zero, and their memory is not touched.
FC_INLINE vreal load_some(fc_dtype dtype, const void *base, int64_t at, int64_t count) {
    if (count == LANES) return load_as(dtype, element_at(dtype, base, at));
    vu8 raw = load_bytes(element_at(dtype, base, at), count * dtype_size(dtype));
    return load_as(dtype, &raw);
}

FC_INLINE void store_some(fc_dtype dtype, void *base, int64_t at, int64_t count, vreal x) {
    if (count == LANES) {
        store_as(dtype, element_at(dtype, base, at), x);
        return;
    }
    vu8 raw = {0};
    store_as(dtype, &raw, x);
    store_bytes(element_at(dtype, base, at), raw, count * dtype_size(dtype));
}

FC_INLINE real load_one(fc_dtype dtype, const void *base, int64_t at) {
    return dtype == REAL_DTYPE ? ((const real *)base)[at] : load_some(dtype, base, at, 1)[0];
}

typedef struct {
    vreal halves[2];
} vpair;

// 2 * LANES elements. If they may come `shuffled`, bf16 is split into even and odd ones, which takes no permutes.
FC_INLINE vpair load_pair(fc_dtype dtype, const void *base, int64_t at, bool shuffled) {
    if (dtype == FC_BF16 && shuffled) {
        vu32 both = (vu32)load_vector(element_at(dtype, base, at));
        return (vpair){{(vreal)(both << 16), (vreal)(both & 0xFFFF0000)}};
    }
    return (vpair){{load_some(dtype, base, at, LANES), load_some(dtype, base, at + LANES, LANES)}};
}

// The reverse of a shuffled load_pair. Any NaN must have come from that load or from arithmetic, so that its low
// bits are zero.
FC_INLINE void store_shuffled_pair(fc_dtype dtype, void *base, int64_t at, vpair x) {
#if !FC_WIDE
    if (dtype == FC_BF16) {
        vu32 even = round_number_to_bf16(x.halves[0]), odd = round_number_to_bf16(x.halves[1]);
        store_vector(element_at(dtype, base, at), (vu8)(even >> 16 | (odd & 0xFFFF0000)));
        return;
    }
#endif
    store_some(dtype, base, at, LANES, x.halves[0]);
    store_some(dtype, base, at + LANES, LANES, x.halves[1]);
}
