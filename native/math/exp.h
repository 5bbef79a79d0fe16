// e^x = 2^n * e^r, with n the integer nearest x / ln 2 and a polynomial for e^r - 1.
#pragma once
#include "native/math/polynomial.h"

#if FC_WIDE
static const real EXP[] = {0x1.000000000000ap-1,  0x1.555555555550cp-3,  0x1.55555555507a9p-5,  0x1.111111112480cp-7,
                           0x1.6c16c18436949p-10, 0x1.a01a01379ed4ap-13, 0x1.a0199a12ecbacp-16, 0x1.71df0de976499p-19,
                           0x1.28ad5a5b1f31fp-22, 0x1.ad9d92a941224p-26};
#else
static const real EXP[] = {0x1.fffffcp-2f, 0x1.555492p-3f, 0x1.5558aep-5f, 0x1.12397ep-7f, 0x1.6a4f14p-10f};
#endif

// The high part ends in zeros, so that n times it is exact without FMA too.
#define LN2_HIGH BY_TYPE(0x1.62e4p-1f, 0x1.62e42fee00000p-1)
#define LN2_LOW BY_TYPE(0x1.7f7d1cp-20f, 0x1.a39ef35793c76p-33)
#define LN2 ((real)0.69314718055994530942)
#define LOG2_E ((real)1.44269504088896340736)

// Up to this magnitude, 2^n is a normal number.
#define EXP_NORMAL_LIMIT BY_TYPE(87.0f, 708.0)
// From this magnitude on, e^x rounds to 0 or to infinity.
#define EXP_FLAT_LIMIT BY_TYPE(110.0f, 750.0)

// e^x * 2^boost = power * (1 + excess)
typedef struct {
    vreal power, excess;
} exp_parts;

FC_INLINE vreal expm1_near_zero(vreal r) { return mul_add(r * r, POLYNOMIAL(r, EXP), r); }

// e^(x + tail) for a tiny tail. Valid while 2^(n + boost) is normal. One step below that, `power` is exactly 0.
FC_INLINE exp_parts split_exp_sum(vreal x, vreal tail, vreal boost) {
    vreal shift = INTEGER_SHIFT + EXPONENT_BIAS + boost;
    vreal shifted = mul_add(x, splat(LOG2_E), shift), n = shifted - shift;
    vreal r = mul_add(n, splat(-LN2_LOW), mul_add(n, splat(-LN2_HIGH), x)) + tail;
    return (exp_parts){(vreal)((vbits)shifted << FRACTION_BITS), expm1_near_zero(r)};
}

// A tail of -0 compiles to nothing.
FC_INLINE exp_parts split_exp(vreal x, vreal boost) { return split_exp_sum(x, splat(-0.0f), boost); }

FC_INLINE vreal join_exp(exp_parts parts) { return mul_add(parts.power, parts.excess, parts.power); }

// e^x * 2^boost for x <= 0, as softmax needs it: no branch, and exactly 0 where the result is not normal.
// An even boost keeps the ties of n as they are without one.
FC_INLINE vreal exp_nonpositive(vreal x, real boost) {
    return join_exp(split_exp(greater_of(splat(-(EXPONENT_BIAS + boost) * LN2), x), splat(boost)));
}

FC_INLINE vint beyond_normal_exp(vreal x) { return absolute(x) > EXP_NORMAL_LIMIT; }

// e^(x + tail) for any x. Results near either end of the range are scaled into place by a last multiplication.
FC_NOINLINE vreal exp_anywhere(vreal x, vreal tail) {
    const vreal limit = splat(EXP_FLAT_LIMIT);
    vint low = x<-EXP_NORMAL_LIMIT, high = x> EXP_NORMAL_LIMIT;
    vreal boost = keep_where(low, splat(64)) - keep_where(high, splat(64));
    vreal undo = choose(low, splat(0x1p-64f), choose(high, splat(0x1p64f), splat(1)));
    vreal limited = lesser_of(limit, greater_of(-limit, x));
    return join_exp(split_exp_sum(limited, keep_where(absolute(x) < limit, tail), boost)) * undo;
}

FC_INLINE vreal exponential(vreal x) {
#if VECTOR_BYTES == 64
    x = lesser_of(splat(EXP_FLAT_LIMIT), greater_of(splat(-EXP_FLAT_LIMIT), x));
    const vreal n = mul_add(x, splat(LOG2_E), splat(INTEGER_SHIFT)) - INTEGER_SHIFT;
    return times_power_of_two(1 + expm1_near_zero(mul_add(n, splat(-LN2_LOW), mul_add(n, splat(-LN2_HIGH), x))), n);
#else
    const vint beyond = beyond_normal_exp(x);
    if (FC_UNLIKELY(any_set(beyond))) {
        // Masks make -inf and the like common, and those need no scaling.
        if (any_set(beyond & (absolute(x) < EXP_FLAT_LIMIT))) return exp_anywhere(x, splat(0));
        return choose(beyond, keep_where(x > 0, splat(INFINITY)),
                      join_exp(split_exp(keep_where(~beyond, x), splat(0))));
    }
    return join_exp(split_exp(x, splat(0)));
#endif
}

// The result is exact for a whole x. Two factors reach both ends of the range.
FC_INLINE vreal power_of_two(vreal x) {
    const vreal limit = splat(2 * EXPONENT_BIAS - 4), shift = splat(INTEGER_SHIFT + EXPONENT_BIAS);
    x = lesser_of(limit, greater_of(-limit, x));
    const vreal first = mul_add(x, splat(0.5f), shift), rest = x - (first - shift), second = rest + shift;
    const vreal near_one = 1 + expm1_near_zero((x - ((first - shift) + (second - shift))) * LN2);
    return near_one * (vreal)((vbits)first << FRACTION_BITS) * (vreal)((vbits)second << FRACTION_BITS);
}

FC_INLINE vreal exp_minus_one(vreal x) {
    const exp_parts parts = split_exp(greater_of(splat(-EXP_NORMAL_LIMIT), x), splat(0));
    const vreal result = choose(x == 0, x, mul_add(parts.power, parts.excess, parts.power - 1));
    return FC_UNLIKELY(any_set(x > EXP_NORMAL_LIMIT)) ? choose(x > EXP_NORMAL_LIMIT, exponential(x), result) : result;
}
