// log x = n ln 2 + log m, with m near 1. pow takes that sum to twice the working precision, because the
// exponent magnifies its error.
#pragma once
#include "native/math/exp.h"

#if FC_WIDE
static const real ATANH[] = {0x1.9999999999b3p-2, 0x1.2492492457d61p-2, 0x1.c71c722d6682p-3, 0x1.745ce9e322856p-3,
                             0x1.3b1eec1d2225p-3, 0x1.0f7fe746faa01p-3, 0x1.0e42c7cc172ddp-3};
#else
static const real ATANH[] = {0x1.999ap-2f, 0x1.24528p-2f, 0x1.dfa10ep-3f};
static const real LOG[] = {-0x1.ffffd6p-2f, 0x1.5554fcp-2f, -0x1.00145p-2f,  0x1.99d3a8p-3f,
                           -0x1.503884p-3f, 0x1.1ea94cp-3f, -0x1.3b0e5cp-3f, 0x1.1f23f4p-3f};
#endif

#define SMALLEST_NORMAL BY_TYPE(0x1p-126f, 0x1p-1022)
#define SQRT_HALF ((real)0.70710678118654752440)

// x = 2^n * (1 + f)
typedef struct {
    vreal n, f;
} log_parts;

// For a positive normal x. 1 + f lies in [lowest, 2 * lowest).
FC_INLINE log_parts split_log(vreal x, real lowest) {
    vbits moved = (vbits)x + ((vbits)splat(1) - (vbits)splat(lowest));
    vreal n = (vreal)(moved >> FRACTION_BITS | (vbits)splat(INTEGER_SHIFT)) - (INTEGER_SHIFT + EXPONENT_BIAS);
    return (log_parts){n, (vreal)((moved & ((vbits)splat(SMALLEST_NORMAL) - 1)) + (vbits)splat(lowest)) - 1};
}

FC_INLINE log_parts split_log_of_subnormal(vreal x, real lowest) {
    vint subnormal = x < SMALLEST_NORMAL;
    log_parts parts = split_log(choose(subnormal, x * 0x1p64f, x), lowest);
    parts.n -= keep_where(subnormal, splat(64));
    return parts;
}

FC_INLINE vint not_positive_normal(vreal x) { return ~((x >= SMALLEST_NORMAL) & (x < INFINITY)); }

FC_INLINE vreal with_special_logs(vreal x, vreal ordinary) {
    vreal special = choose(x == 0, splat(-INFINITY), choose(x > 0, x, splat(NAN)));
    return choose((x > 0) & (x < INFINITY), ordinary, special);
}

#define LOG_LOWEST BY_TYPE(2.0f / 3, SQRT_HALF)

// log(1 + f) - f + small
FC_INLINE vreal add_log_curve(vreal f, vreal small) {
#if FC_WIDE
    vreal s = f / (f + 2), z = s * s;
    return mul_add(s, mul_add(z, mul_add(z, POLYNOMIAL(z, ATANH), splat(2.0 / 3)), -f), small);
#else
    return mul_add(f * f, POLYNOMIAL(f, LOG), small);
#endif
}

// `tail` is a small correction, added before the last roundings.
FC_INLINE vreal join_log(log_parts parts, vreal tail) {
    vreal small = add_log_curve(parts.f, mul_add(parts.n, splat(LN2_LOW), tail));
    return mul_add(parts.n, splat(LN2_HIGH), parts.f + small);
}

FC_NOINLINE vreal log_anywhere(vreal x) {
    return with_special_logs(x, join_log(split_log_of_subnormal(x, LOG_LOWEST), splat(0)));
}

FC_INLINE vreal logarithm(vreal x) {
    if (FC_UNLIKELY(any_set(not_positive_normal(x)))) return log_anywhere(x);
    return join_log(split_log(x, LOG_LOWEST), splat(0));
}

// The logarithms of e and of 2 in some base. Each has a high part of few digits, and a small rest.
typedef struct {
    double e, e_high;
    real two_high, two_low;
} log_base;

static const log_base BASE_TWO = {1.44269504088896340736, 1.5, 1, 0};
static const log_base BASE_TEN = {0.43429448190325182765, 0.5, BY_TYPE(0x1.344p-2f, 0x1.34413509f8p-2),
                                  BY_TYPE(0x1.3509f8p-18f, -0x1.80433b83b532ap-44)};

// Only the last sum rounds by much, so a power of the base gives its exponent exactly.
FC_INLINE vreal join_log_in_base(log_parts parts, const log_base *base) {
    vreal small = mul_add(parts.f, splat((real)(base->e - base->e_high)), parts.n * base->two_low);
    small = mul_add(add_log_curve(parts.f, splat(0)), splat((real)base->e), small);
    return mul_add(parts.n, splat(base->two_high), mul_add(parts.f, splat((real)base->e_high), small));
}

FC_NOINLINE vreal log_in_base_anywhere(vreal x, const log_base *base) {
    return with_special_logs(x, join_log_in_base(split_log_of_subnormal(x, LOG_LOWEST), base));
}

FC_INLINE vreal log_in_base(vreal x, const log_base *base) {
    if (FC_UNLIKELY(any_set(not_positive_normal(x)))) return log_in_base_anywhere(x, base);
    return join_log_in_base(split_log(x, LOG_LOWEST), base);
}

// log(1 + x) for x in [0, 1]. The tail gives back what rounding 1 + x has dropped.
FC_INLINE vreal log_one_plus(vreal x) {
    vreal sum = x + 1;
    return join_log(split_log(sum, LOG_LOWEST), (x - (sum - 1)) / sum);
}

// The unevaluated sum high + low.
typedef struct {
    vreal high, low;
} extended;

// Exact if |large| >= |small|, or large is 0.
FC_INLINE extended ordered_sum(vreal large, vreal small) {
    vreal sum = large + small;
    return (extended){sum, large - sum + small};
}

FC_INLINE extended extended_product(extended a, vreal b) {
    vreal product = a.high * b;
    return (extended){product, mul_add(a.low, b, fused(a.high, b, -product))};
}

// log(1 + f) = 2 atanh(s), with s = f / (f + 2).
FC_INLINE extended extended_log(log_parts parts) {
    const real third_high = (real)(2.0 / 3), third_low = BY_TYPE(-0x1.555556p-26f, 0x1.5555555555555p-55);
    extended divisor = ordered_sum(splat(2), parts.f);
    vreal inverse = 1 / divisor.high, s = parts.f * inverse, z = s * s;
    vreal s_low = mul_add(-s, divisor.low, fused(-s, divisor.high, parts.f)) * inverse;
    extended cube = extended_product((extended){z, fused(s, s, -z)}, s),
             cubic = extended_product(cube, splat(third_high));
    extended first = ordered_sum(parts.n * LN2_HIGH, s + s), second = ordered_sum(first.high, cubic.high);
    vreal low = mul_add(mul_add(s_low, z, s_low), splat(2), mul_add(parts.n, splat(LN2_LOW), cubic.low));
    low = mul_add(cube.high, mul_add(z, POLYNOMIAL(z, ATANH), splat(third_low)), low + (first.low + second.low));
    return ordered_sum(second.high, low);
}

FC_NOINLINE vreal pow_anywhere(vreal x, vreal y) {
    vreal size = absolute(x);
    extended log = extended_log(split_log_of_subnormal(size, SQRT_HALF));
    log.high = with_special_logs(size, log.high);
    extended exponent = extended_product(log, y);
    vreal result = choose(size == 1, splat(1), exp_anywhere(exponent.high, exponent.low));
    vint integral = round_even(y) == y, odd = integral & (round_even(y / 2) != y / 2);
    result = flip_sign(result, sign_of(x) & (vbits)odd);
    result = choose((x < 0) & (x > -INFINITY) & ~integral, splat(NAN), result);
    return choose(y == 0, splat(1), result);
}

FC_INLINE vreal power(vreal x, vreal y) {
    if (FC_UNLIKELY(any_set(not_positive_normal(x)))) return pow_anywhere(x, y);
    extended exponent = extended_product(extended_log(split_log(x, SQRT_HALF)), y);
    if (FC_UNLIKELY(any_set(beyond_normal_exp(exponent.high) | (exponent.low != exponent.low))))
        return pow_anywhere(x, y);
    return join_exp(split_exp_sum(exponent.high, exponent.low, splat(0)));
}
