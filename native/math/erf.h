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
#elif VECTOR_BYTES == 64
static const float TAIL_PIECES[][32] = {{0x1p-1f,         0x1.9aecbap-2f,  0x1.3bf144p-2f,  0x1.d022p-3f,
                                         0x1.44ed0cp-3f,  0x1.b0bdd2p-4f,  0x1.11a46ep-4f,  0x1.482a26p-5f,
                                         0x1.74bcfap-6f,  0x1.90925p-7f,   0x1.96f4e4p-8f,  0x1.86903cp-9f,
                                         0x1.61de12p-10f, 0x1.2e86e6p-11f, 0x1.e7db8ap-13f, 0x1.72d908p-14f,
                                         0x1.09ad24p-15f, 0x1.66a51p-17f,  0x1.c805eap-19f, 0x1.11046p-20f,
                                         0x1.33c88cp-22f, 0x1.469f12p-24f, 0x1.4639d8p-26f, 0x1.329f8p-28f,
                                         0x1.0f2c8p-30f,  0x1.c342bap-33f, 0x1.6136f4p-35f, 0x1.040eecp-37f,
                                         0x1.682d68p-40f, 0x1.d52684p-43f, 0x1.1f5738p-45f, 0},
                                        {-0x1.988448p-2f,  -0x1.8bf296p-2f,  -0x1.6883bep-2f,  -0x1.345d5ep-2f,
                                         -0x1.ef8e82p-3f,  -0x1.7610f4p-3f,  -0x1.0940cp-3f,   -0x1.6164a4p-4f,
                                         -0x1.ba4b98p-5f,  -0x1.0402fp-5f,   -0x1.1f2ed4p-6f,  -0x1.29f9a6p-7f,
                                         -0x1.2270bcp-8f,  -0x1.09f176p-9f,  -0x1.c983e6p-11f, -0x1.71b29ep-12f,
                                         -0x1.18a2ap-13f,  -0x1.903dbp-15f,  -0x1.0c1df8p-16f, -0x1.517372p-18f,
                                         -0x1.8efa92p-20f, -0x1.bb2404p-22f, -0x1.ce5dacp-24f, -0x1.c53116p-26f,
                                         -0x1.a14842p-28f, -0x1.68ef7p-30f,  -0x1.254742p-32f, -0x1.bfb9a8p-35f,
                                         -0x1.410b24p-37f, -0x1.b082b6p-40f, -0x1.11af34p-42f, 0},
                                        {-0x1.b81d24p-17f, 0x1.8bf6e8p-5f,  0x1.68831ep-4f,  0x1.ce8c96p-4f,
                                         0x1.ef8d0cp-4f,   0x1.d3935ep-4f,  0x1.8ddfacp-4f,  0x1.353688p-4f,
                                         0x1.ba4a2ap-5f,   0x1.24833p-5f,   0x1.66fc04p-6f,  0x1.99bbeep-7f,
                                         0x1.b3b212p-8f,   0x1.b0370ep-9f,  0x1.906782p-10f, 0x1.5ab042p-11f,
                                         0x1.18bdf6p-12f,  0x1.a978b6p-14f, 0x1.2dd496p-15f, 0x1.910f36p-17f,
                                         0x1.f33f68p-19f,  0x1.23304cp-20f, 0x1.3e6156p-22f, 0x1.465ab2p-24f,
                                         0x1.39ad44p-26f,  0x1.1abe66p-28f, 0x1.de17bap-31f, 0x1.7b2b6ap-33f,
                                         0x1.1a1eeap-35f,  0x1.89e75ep-38f, 0x1.0208d2p-40f, 0},
                                        {0x1.11a54cp-4f,   0x1.eda636p-5f,   0x1.67d4f2p-5f,   0x1.67c254p-6f,
                                         0x1.49783ap-14f,  -0x1.16a91p-6f,   -0x1.b839dep-6f,  -0x1.e4924ap-6f,
                                         -0x1.b9977ep-6f,  -0x1.5ff4d4p-6f,  -0x1.f6fbb8p-7f,  -0x1.469e7p-7f,
                                         -0x1.84a74p-8f,   -0x1.aa08fap-9f,  -0x1.afd92ep-10f, -0x1.95e3f2p-11f,
                                         -0x1.62782p-12f,  -0x1.20189cp-13f, -0x1.b460f2p-15f, -0x1.3446bp-16f,
                                         -0x1.969f0ap-18f, -0x1.f50db2p-20f, -0x1.2090dap-21f, -0x1.36d9p-23f,
                                         -0x1.394a04p-25f, -0x1.2786b2p-27f, -0x1.04ff92p-29f, -0x1.afbd42p-32f,
                                         -0x1.4e7f48p-34f, -0x1.e5a12ep-37f, -0x1.4a5b18p-39f, 0},
                                        {-0x1.8d0c1ep-9f, -0x1.85fbb4p-7f, -0x1.49600ap-6f, -0x1.777414p-6f,
                                         -0x1.489848p-6f, -0x1.bcce98p-7f, -0x1.89dd64p-8f, 0x1.d2203p-12f,
                                         0x1.279844p-8f,  0x1.914524p-8f,  0x1.831932p-8f,  0x1.35937ep-8f,
                                         0x1.b05d4p-9f,   0x1.0de4e6p-9f,  0x1.31751p-10f,  0x1.3bd8bap-11f,
                                         0x1.2c269ap-12f, 0x1.071e5ap-13f, 0x1.aad4cp-15f,  0x1.410a6p-16f,
                                         0x1.c0a2a2p-18f, 0x1.23979ep-19f, 0x1.60fe16p-21f, 0x1.8e56c6p-23f,
                                         0x1.a356aep-25f, 0x1.9c1a4p-27f,  0x1.7a4742p-29f, 0x1.447d2ep-31f,
                                         0x1.043afcp-33f, 0x1.865f1p-36f,  0x1.11ee94p-38f, 0}};

// Permutes pick a polynomial for each quarter, which needs no exponential. From 7.625 on the tail is 0.
FC_INLINE vreal normal_tail_argument(vreal x) { return lesser_of(absolute(x), splat(7.75f)); }
FC_INLINE vreal normal_tail(vreal size) {
    const vreal shift = splat(INTEGER_SHIFT / 4), piece = size + shift, r = size - (piece - shift);
    vreal sum = look_up_in_two(TAIL_PIECES[4], (vi32)piece);
    UNROLL
    for (int power = 3; power >= 0; power--) sum = mul_add(sum, r, look_up_in_two(TAIL_PIECES[power], (vi32)piece));
    return sum;
}
#else
FC_INLINE vreal normal_tail_argument(vreal x) {
    const vreal size = absolute(x), fitted = lesser_of(splat(6), size);
    return mul_add(fitted, POLYNOMIAL(fitted, NORMAL_TAIL), -0.5f * size * size);
}
FC_INLINE vreal normal_tail(vreal exponent) { return exp_nonpositive(exponent, -1); }
#endif
FC_INLINE vreal normal_cdf_of_tail(vreal x, vreal tail) { return choose(x < 0, tail, 1 - tail); }

FC_INLINE vreal normal_cdf(vreal x) { return normal_cdf_of_tail(x, normal_tail(normal_tail_argument(x))); }
