// Activation functions. Each lane's result depends on that lane alone, whichever branch its vector takes.
#pragma once
#include "native/math/erf.h"
#include "native/math/log.h"

// 1 + power is exact where it matters, so the denominator is rounded once.
FC_INLINE vreal over_one_plus_exp(vreal numerator, vreal exponent) {
    exp_parts parts = split_exp(exponent, splat(0));
    return numerator / mul_add(parts.power, parts.excess, parts.power + 1);
}

// Far below zero e^-x overflows, yet the result, numerator * e^x, may still be a normal number. NaN comes here too.
FC_NOINLINE vreal times_sigmoid_far(vreal numerator, vreal x) {
    const vreal limit = splat(EXP_NORMAL_LIMIT);
    vreal near = over_one_plus_exp(numerator, -lesser_of(limit, greater_of(-limit, x)));
    // Masks make -inf and the like common, and their exponential is plainly 0.
    const vint low = x < -limit;
    const vreal tiny = any_set(low & (x > -2 * limit)) ? exp_nonpositive(x, 64) : splat(0);
    return with_plain_nan(choose(low, numerator * tiny * (real)0x1p-64, near));
}

FC_INLINE vreal times_sigmoid(vreal numerator, vreal x) {
    if (FC_UNLIKELY(any_set(~(absolute(x) <= EXP_NORMAL_LIMIT)))) return times_sigmoid_far(numerator, x);
    return over_one_plus_exp(numerator, -x);
}

FC_INLINE vreal silu(vreal x) { return times_sigmoid(x, x); }
FC_INLINE vreal relu(vreal x) { return greater_of(splat(0), x); }
FC_INLINE vreal sigmoid(vreal x) { return times_sigmoid(splat(1), x); }
FC_INLINE vreal gelu_erf(vreal x) { return x * normal_cdf(x); }

#define TWICE_ROOT 1.59576912160573071176 // 2 sqrt(2 / pi)
#define GELU_CUBE 0.044715

// (1 + tanh u) / 2 is the sigmoid of 2u, which does not cancel.
FC_INLINE vreal gelu_tanh(vreal x) {
    return times_sigmoid(x, x * mul_add(x * x, splat((real)(TWICE_ROOT * GELU_CUBE)), splat((real)TWICE_ROOT)));
}

// The derivative of x * sigmoid(u), given x * du/dx. Both sigmoids come from the smaller exponential, so neither
// cancels.
FC_INLINE vreal gate_slope(vreal u, vreal stretch) {
    const vreal small = exp_nonpositive(-absolute(u), 0), upper = 1 / (1 + small), lower = small * upper;
    const vreal bend = keep_where(lower != 0, stretch * (lower * upper));
    return choose(u < 0, lower, upper) + bend;
}

FC_INLINE vreal softplus(vreal x) { return relu(x) + log_one_plus(exponential(-absolute(x))); }
