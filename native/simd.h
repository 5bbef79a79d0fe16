// The SIMD vocabulary. A kernel file is compiled once per instruction set (FC_ISA) and working type
// (FC_WIDE), and does its arithmetic on `vreal` with C's operators. One header per instruction set adds what
// they lack:
//
//   mul_add(a, b, c)              a * b + c, fused where HAS_FMA
//   greater_of, lesser_of(a, b)   b if either is NaN
//   choose(mask, a, b)            a where the mask is set, else b
//   square_root, round_even, round_down
//   any_set(mask)                 whether any lane is set
//   lane_bits(mask)               a bit for each word that is
//   swap_blocks(v, bytes)         exchanges neighbouring blocks of 4, 8, 16 or 32 bytes
//   zip_low, zip_high(size, a, b) interleave elements of `size` bytes within each 16-byte block
//   load_blocks(address, stride)  a vector of 16-byte blocks that lie `stride` bytes apart
//   load_bytes, store_bytes       the first bytes of a vector, touching no others
//   stream, finish_streaming      an aligned store that bypasses the caches, and its fence
//   widen_*, narrow_*, load_i8_as_i16, store_u32_as_u8   conversions of values that fit
//   dot_i16(sums, a, b)           adds the products of each word's two i16 to that word of sums
//   fused_dot_i16                 the same in one instruction, which comes with the mixed byte dot
//   dot_u8_i8, dot_i8, dot_u8     the same for four bytes, where HAS_MIXED_BYTE_DOT, or else HAS_BYTE_DOT
//   dot_byte_pairs(sums, u8, i8)  adds two products, which must fit an i16, to each 16 bits of sums
//   multiply_byte_pairs(u8, i8)   the same, added to nothing
//   dot_small_bytes(sums, u8, i8) adds both such sums of a word to that word of sums
//   store_nearest_bytes(address, x[4])   rounds four vectors of f32 that fit a signed byte
//   add_i16_pairs, load_bytes_as_i32 (signed), look_up_bytes(table, indices) within each 16-byte block
//   look_up_words(table, indices) in its place with 64-byte vectors, by the low four bits of each word
//   look_up_in_two(table, indices) the same in 32 words, by the low five bits
//   times_power_of_two(x, n)      with 64-byte vectors, rounded once for any n
//   dot_bf16                      as dot_i16 for two bf16, where HAS_BF16_DOT
//   round_to_halves(low, high)    the bf16 of both vectors, end to end, where that dot is twice as fast as FMAs
//   multiply_byte_matrices        adds a 2 x 2 block, of two rows of eight bytes by two columns, where
//   HAS_BYTE_MATRICES load_two_rows(first, second)  eight bytes of each, for that
#pragma once
#include <math.h>

#include "native/base.h"
#include "native/types.h"

#if defined(FC_ISA_AVX512)
#define VECTOR_BYTES 64
#elif defined(FC_ISA_AVX2)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif

#define VECTOR(type, bytes) type __attribute__((vector_size(bytes)))
typedef VECTOR(float, VECTOR_BYTES) vf32;
typedef VECTOR(double, VECTOR_BYTES) vf64;
typedef VECTOR(int32_t, VECTOR_BYTES) vi32;
typedef VECTOR(int64_t, VECTOR_BYTES) vi64;
typedef VECTOR(uint8_t, VECTOR_BYTES) vu8;
typedef VECTOR(uint16_t, VECTOR_BYTES) vu16;
typedef VECTOR(uint32_t, VECTOR_BYTES) vu32;
typedef VECTOR(uint64_t, VECTOR_BYTES) vu64;
typedef VECTOR(uint16_t, VECTOR_BYTES / 2) vhalves; // as many lanes as vf32

// Callers' buffers may start at any byte, so `real` promises no alignment. With `may_alias` too, gcc 14 for Arm
// crashes.
#if FC_WIDE
typedef double real __attribute__((aligned(1)));
typedef int64_t real_int;
typedef vf64 vreal;
typedef vi64 vint;
typedef vu64 vbits;
#define REAL_DTYPE FC_F64
#define REAL_NAME f64
#define BY_TYPE(single, wide) wide
#else
typedef float real __attribute__((aligned(1)));
typedef int32_t real_int;
typedef vf32 vreal;
typedef vi32 vint;
typedef vu32 vbits;
#define REAL_DTYPE FC_F32
#define REAL_NAME f32
#define BY_TYPE(single, wide) single
#endif

// The linker's name for this compilation's copy of a function.
#define FC_NAME(name) FC_PASTE(fc_##name, FC_ISA, REAL_NAME)

enum {
    REAL_BYTES = sizeof(real),
    LANES = VECTOR_BYTES / REAL_BYTES,
    FRACTION_BITS = BY_TYPE(23, 52),
    EXPONENT_BIAS = BY_TYPE(127, 1023),
};

// Subtracting zero, unlike adding it, keeps the sign of -0.
FC_INLINE vreal splat(real value) { return value - (vreal){0}; }

// Copies less than a vector with a few fixed-size moves.
FC_INLINE void copy_few(void *to, const void *from, int64_t bytes) {
    int64_t at = 0;
    UNROLL
    for (int size = VECTOR_BYTES / 2; size > 0; size /= 2) {
        if (bytes & size) {
            memcpy((char *)to + at, (const char *)from + at, (size_t)size);
            at += size;
        }
    }
}

#if defined(FC_ISA_AVX512)
#include "native/simd/avx512.h"
#elif defined(FC_ISA_AVX2)
#include "native/simd/avx2.h"
#elif defined(FC_ISA_NEON)
#include "native/simd/neon.h"
#else
#include "native/simd/generic.h"
#endif

#ifndef FC_ISA_AVX2
FC_INLINE vi32 multiply_byte_pairs(vi32 a, vi32 b) { return dot_byte_pairs((vi32){0}, a, b); }

FC_INLINE vi32 dot_small_bytes(vi32 sums, vi32 a, vi32 b) {
    return (vi32)((vu32)sums + (vu32)add_i16_pairs(multiply_byte_pairs(a, b)));
}
#endif

#if VECTOR_BYTES == 16
FC_INLINE void store_nearest_bytes(void *address, const vf32 x[4]) {
    UNROLL
    for (int v = 0; v < 4; v++)
        store_u32_as_u8((char *)address + v * VECTOR_BYTES / 4, (vu32)(x[v] + 0x1.8p23f) & 0xFF);
}
#endif

FC_INLINE vu8 load_vector(const void *address) {
    vu8 value;
    memcpy(&value, address, sizeof value);
    return value;
}

FC_INLINE void store_vector(void *address, vu8 value) { memcpy(address, &value, sizeof value); }
FC_INLINE vreal load(const real *address) { return (vreal)load_vector(address); }
FC_INLINE void store(real *address, vreal value) { store_vector(address, (vu8)value); }

FC_INLINE vhalves half_of(vu16 x, int upper) {
    const union {
        vu16 all;
        vhalves halves[2];
    } both = {x};
    return both.halves[upper];
}

FC_INLINE vbits sign_of(vreal x) { return (vbits)x & (vbits)splat(-0.0f); }
FC_INLINE vreal flip_sign(vreal x, vbits sign) { return (vreal)((vbits)x ^ sign); }
FC_INLINE vreal absolute(vreal x) { return (vreal)((vbits)x & ~(vbits)splat(-0.0f)); }
FC_INLINE vreal keep_where(vint mask, vreal x) { return (vreal)(mask & (vint)x); }

// Where two NaNs meet, the order of the operands picks one, and the compiler may order each inlined copy its own way.
FC_INLINE vreal with_plain_nan(vreal x) { return choose(x != x, splat(NAN), x); }

FC_INLINE vreal lane_numbers(void) {
    static const real numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load(numbers);
}

// Replaces the lanes from `count` on, to keep a tail's padding out of a sum or maximum.
FC_INLINE vreal pad_tail(vreal x, int64_t count, real padding) {
    return count == LANES ? x : choose(lane_numbers() < splat((real)count), x, splat(padding));
}

#if VECTOR_BYTES >> FC_WIDE == 64
#define LANE_LIST(X)                                                                                                   \
    X(0), X(1), X(2), X(3), X(4), X(5), X(6), X(7), X(8), X(9), X(10), X(11), X(12), X(13), X(14), X(15)
#elif VECTOR_BYTES >> FC_WIDE == 32
#define LANE_LIST(X) X(0), X(1), X(2), X(3), X(4), X(5), X(6), X(7)
#elif VECTOR_BYTES >> FC_WIDE == 16
#define LANE_LIST(X) X(0), X(1), X(2), X(3)
#else
#define LANE_LIST(X) X(0), X(1)
#endif
#define EVEN_LANE(lane) 2 * lane
#define LOW_PAIRS(lane) lane / 2 + lane % 2 * LANES
#define HIGH_PAIRS(lane) LOW_PAIRS(lane) + LANES / 2

// Every other element of the two vectors, end to end.
FC_INLINE vreal even_lanes(vreal low, vreal high) { return __builtin_shufflevector(low, high, LANE_LIST(EVEN_LANE)); }

FC_INLINE void store_interleaved(real *address, vreal even, vreal odd) {
    store(address, __builtin_shufflevector(even, odd, LANE_LIST(LOW_PAIRS)));
    store(address + LANES, __builtin_shufflevector(even, odd, LANE_LIST(HIGH_PAIRS)));
}

typedef vreal (*combiner)(vreal, vreal);

FC_INLINE vreal sum_of(vreal a, vreal b) { return a + b; }
FC_INLINE vreal greater_keeping_nan(vreal x, vreal top) { return (vreal)((vint)greater_of(x, top) | (x != x)); }

FC_INLINE real fold_lanes(combiner combine, vreal x) {
    UNROLL
    for (int bytes = VECTOR_BYTES / 2; bytes >= REAL_BYTES; bytes /= 2)
        x = combine(x, (vreal)swap_blocks((vu8)x, bytes));
    return x[0];
}

FC_INLINE real sum_lanes(vreal x) { return fold_lanes(sum_of, x); }
FC_INLINE real max_lanes(vreal x) { return fold_lanes(greater_of, x); }

FC_INLINE vint lanes_with_bit(int bit) {
    static const real_int numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return ((vint)load_vector(numbers) & bit) != 0;
}

// Lane i of the result folds the lanes of vectors[i], at a third of fold_lanes' cost. It overwrites `vectors`.
FC_INLINE vreal fold_each(combiner combine, vreal vectors[LANES]) {
    UNROLL
    for (int round = 1; round <= __builtin_ctz(LANES); round++) {
        const int half = LANES >> round;
        vint upper = lanes_with_bit(half);
        UNROLL
        for (int at = 0; at < half; at++) {
            vreal low = vectors[at], high = vectors[at + half];
            vectors[at] =
                combine(choose(upper, high, low), (vreal)swap_blocks((vu8)choose(upper, low, high), half * REAL_BYTES));
        }
    }
    return vectors[0];
}

// As many f64 lanes as vreal has lanes.
typedef VECTOR(double, 8 * LANES) vdoubles;
FC_INLINE vdoubles to_doubles(vreal x) { return __builtin_convertvector(x, vdoubles); }

// sums += x, where the LANES f64 sums fill one vector or two.
FC_INLINE void add_as_f64(vf64 *sums, vreal x) {
    union {
        vdoubles all;
        vf64 parts[8 / REAL_BYTES];
    } wide = {to_doubles(x)};
    UNROLL
    for (int part = 0; part < 8 / REAL_BYTES; part++) sums[part] += wide.parts[part];
}
