// Converts runs between f32 and f64, whichever is the working type.
#pragma once
#include "native/simd.h"

typedef float single __attribute__((aligned(1)));
typedef VECTOR(float, VECTOR_BYTES / 2) vsingles; // as many lanes as vf64
enum { WIDE_LANES = VECTOR_BYTES / 8 };

// gcc 12 would convert a vector in two halves.
FC_INLINE vf64 as_doubles(vsingles x) {
    vf64 wide;
    UNROLL
    for (int lane = 0; lane < WIDE_LANES; lane++) wide[lane] = x[lane];
    return wide;
}

FC_INLINE void singles_to_doubles(char *to, const single *from, int64_t count) {
    int64_t at = 0;
    UNROLL_BY_4
    for (vsingles x; at < count / WIDE_LANES * WIDE_LANES; at += WIDE_LANES) {
        memcpy(&x, from + at, sizeof x);
        store_vector(to + 8 * at, (vu8)as_doubles(x));
    }
    for (; at < count; at++) memcpy(to + 8 * at, &(double){from[at]}, 8);
}

FC_INLINE void doubles_to_singles(single *to, const char *from, int64_t count) {
    int64_t at = 0;
    UNROLL_BY_4
    for (; at < count / WIDE_LANES * WIDE_LANES; at += WIDE_LANES) {
        vsingles x = __builtin_convertvector((vf64)load_vector(from + 8 * at), vsingles);
        memcpy(to + at, &x, sizeof x);
    }
    for (double x; at < count; at++) to[at] = (float)*(double *)memcpy(&x, from + 8 * at, 8);
}
