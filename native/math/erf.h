// erf: an odd polynomial near zero, and one minus a decaying tail beyond it.
#pragma once
#include "native/math/exp.h"

#if FC_WIDE
static const real ERF[] = {0x1.06eba8214db68p-3,  -0x1.812746b03799dp-2,  0x1.ce2f21a03f88fp-4,  -0x1.b82ce311a800bp-6,
                           0x1.565bccee8aac6p-8,  -0x1.c02daea6247p-11,   0x1.f9a294a44abd2p-14, -0x1.f4c8079664a65p-17,
                           0x1.b96984b0e8b41p-20, -0x1.5b7f611be8bbfp-23, 0x1.d37664bb5f062p-27, -0x1.a0e30b3109c4p-31};
static const real ERFC[] = {0x1.058671b52c776p-2, 0x1.b57034efd3f5dp0,  0x1.eeea7dc8a78edp1,  0x1.437f0b68cba3ep2,
                            0x1.e947158c01af2p-1, -0x1.ca95ed84d7cf8p2, -0x1.bc258eaffee2dp1, 0x1.016b548b45ee1p4,
                            0x1.6d35c7b34562dp1,  -0x1.6d832e9dd9e7bp5, 0x1.cf7609136460fp4,  0x1.be84fe30ee137p6,
                            -0x1.a86e3904f6d56p7};
#else
static const real ERF[] = {0x1.06eba8p-3f, -0x1.81273ep-2f,  0x1.ce2ce6p-4f, -0x1.b7f71ap-6f,
                           0x1.53f224p-8f, -0x1.a3515ep-11f, 0x1.4772a8p-14f};
static const real LOG_ERFC[] = {-0x1.d97fcp0f,   -0x1.51c97p1f,  -0x1.afba48p-1f,
                                -0x1.50421cp-5f, 0x1.286e06p-7f, -0x1.2f4f66p-10f};
static const real NORMAL_TAIL[] = {-0x1.988464p-1f, 0x1.741db6p-3f,   -0x1.29efecp-5f,
                                   0x1.3e309cp-8f,  -0x1.834854p-15f, -0x1.53a852p-13f,
                                   0x1.4ded4ep-15f, -0x1.2abbcep-18f, 0x1.ad74ep-23f};
#endif

FC_INLINE vreal erf_below_one(vreal x) { return mul_add(x, POLYNOMIAL(x * x, ERF), x); }

FC_INLINE vreal erfc_above_one(vreal x) {
#if FC_WIDE
    return exp_nonpositive(-x * x, 0) * POLYNOMIAL(1 / (x + 2) - 0.25, ERFC);
#else
    return join_exp(split_exp(POLYNOMIAL(lesser_of(splat(4.5f), x) - 1, LOG_ERFC), splat(0)));
#endif
}

FC_INLINE vreal error_function(vreal x) {
    vreal size = absolute(x);
    return flip_sign(choose(size < 1, erf_below_one(size), 1 - erfc_above_one(size)), sign_of(x));
}

// The normal distribution function, in three steps. Taken from the tail, it does not cancel for negative x as 1 + erf
// does.
#if FC_WIDE
FC_INLINE vreal normal_tail_argument(vreal x) { return absolute(x) * 0.70710678118654752440; }
FC_INLINE vreal normal_tail(vreal size) { return choose(size < 1, 1 - erf_below_one(size), erfc_above_one(size)) / 2; }
#else
FC_INLINE vreal normal_tail_argument(vreal x) {
    const vreal size = absolute(x), fitted = lesser_of(splat(6), size);
    return mul_add(fitted, POLYNOMIAL(fitted, NORMAL_TAIL), -0.5f * size * size);
}
FC_INLINE vreal normal_tail(vreal exponent) { return exp_nonpositive(exponent, -1); }
#endif
FC_INLINE vreal normal_cdf_of_tail(vreal x, vreal tail) { return choose(x < 0, tail, 1 - tail); }

FC_INLINE vreal normal_cdf(vreal x) { return normal_cdf_of_tail(x, normal_tail(normal_tail_argument(x))); }
