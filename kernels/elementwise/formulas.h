// One function for each formula in the kernel list. A predicate gives a mask.
#pragma once
#include "native/math/activations.h"
#include "native/math/atan.h"
#include "native/math/periodic.h"
#include "native/math/tanh.h"

typedef struct {
    vreal a, b;          // the inputs
    vreal first, second; // the call's scalars
    int64_t exponent;
} arguments;

// The first two bits are taken outside the loop, which squares and cubes then never enter.
FC_INLINE vreal integer_power(vreal x, int64_t exponent) {
    const int64_t bits = exponent < 0 ? -exponent : exponent;
    const vint one = (vint){0} - (real_int)(bits & 1), two = (vint){0} - (real_int)(bits >> 1 & 1);
    vreal result = choose(one, x, splat(1)), factor = choose(two, x, splat(1));
    result *= factor * factor;
    if ((uint64_t)exponent >= 4) {
        x *= x;
        for (int64_t left = bits >> 2; left; left >>= 1) {
            x *= x;
            if (left & 1) result *= x;
        }
        if (exponent < 0) result = 1 / result;
    }
    return result;
}

// x to the power halves / 2, with the special cases of C's pow. From -5 to 8 halves, and for -6, -8 and 10, it rounds
// at most four times.
FC_INLINE vreal small_power(vreal x, int64_t halves) {
    const int64_t count = halves < 0 ? -halves : halves;
    vreal top = splat(1);
    if (halves < -2) {
        // The denominator must not leave the range before the result does.
        const vreal scale = choose(absolute(x) > 1, splat(BY_TYPE(0x1p-24f, 0x1p-54)), splat(BY_TYPE(0x1p24f, 0x1p54)));
        top = integer_power(scale, count / 2);
        if (count & 1) top *= choose(scale < 1, splat(BY_TYPE(0x1p-12f, 0x1p-27)), splat(BY_TYPE(0x1p12f, 0x1p27)));
        x *= scale;
    }
    if (count & 1) x = choose(x == -INFINITY, -x, x + 0);
    vreal result = integer_power(x, count / 2);
    if (count & 1) result *= square_root(x);
    return halves < 0 ? top / result : result;
}

// The exact remainder makes the dividend a multiple of b, so rounding the quotient only undoes the division's error.
FC_INLINE vreal formula_floor_div(arguments x) {
    const vreal plain = x.a / x.b, rest = floored_remainder(x.a, x.b), whole = round_even((x.a - rest) / x.b);
    const vreal small = choose(rest == x.a, flip_sign(splat(0), sign_of(plain)), splat(-1));
    const vreal found =
        choose(absolute(x.a) < absolute(x.b), small, choose(absolute(whole) < INFINITY, whole, round_down(plain)));
    return with_plain_nan(choose((absolute(x.a) < INFINITY) | (x.b == 0), found, splat(NAN)));
}

FC_INLINE vreal formula_add(arguments x) { return x.a + x.b; }
FC_INLINE vreal formula_sub(arguments x) { return x.a - x.b; }
FC_INLINE vreal formula_mul(arguments x) { return x.a * x.b; }
FC_INLINE vreal formula_div(arguments x) { return x.a / x.b; }
FC_INLINE vreal formula_pow(arguments x) { return with_plain_nan(power(x.a, x.b)); }
FC_INLINE vreal formula_rem(arguments x) { return with_plain_nan(floored_remainder(x.a, x.b)); }
FC_INLINE vreal formula_maximum(arguments x) { return choose(x.b != x.b, x.a, greater_of(x.a, x.b)); }
FC_INLINE vreal formula_minimum(arguments x) { return choose(x.b != x.b, x.a, lesser_of(x.a, x.b)); }
FC_INLINE vreal formula_maximum_propagate(arguments x) { return choose(x.a != x.a, x.a, greater_of(x.a, x.b)); }
FC_INLINE vreal formula_minimum_propagate(arguments x) { return choose(x.a != x.a, x.a, lesser_of(x.a, x.b)); }

FC_INLINE vreal formula_eq(arguments x) { return (vreal)(x.a == x.b); }
FC_INLINE vreal formula_ne(arguments x) { return (vreal)(x.a != x.b); }
FC_INLINE vreal formula_lt(arguments x) { return (vreal)(x.a < x.b); }
FC_INLINE vreal formula_le(arguments x) { return (vreal)(x.a <= x.b); }
FC_INLINE vreal formula_gt(arguments x) { return (vreal)(x.a > x.b); }
FC_INLINE vreal formula_ge(arguments x) { return (vreal)(x.a >= x.b); }

FC_INLINE vreal formula_neg(arguments x) { return -x.a; }
FC_INLINE vreal formula_abs(arguments x) { return absolute(x.a); }
FC_INLINE vreal formula_sqr(arguments x) { return x.a * x.a; }
FC_INLINE vreal formula_sqrt(arguments x) { return square_root(x.a); }
FC_INLINE vreal formula_recip(arguments x) { return 1 / x.a; }
FC_INLINE vreal formula_rsqrt(arguments x) { return 1 / square_root(x.a); }
FC_INLINE vreal formula_relu(arguments x) { return relu(x.a); }
FC_INLINE vreal formula_step(arguments x) { return keep_where(x.a > 0, splat(1)); }
FC_INLINE vreal formula_sign(arguments x) { return keep_where(absolute(x.a) > 0, flip_sign(splat(1), sign_of(x.a))); }
FC_INLINE vreal formula_floor(arguments x) { return round_down(x.a); }
FC_INLINE vreal formula_ceil(arguments x) { return -round_down(-x.a); }
FC_INLINE vreal formula_round(arguments x) { return round_even(x.a); }

FC_INLINE vreal formula_exp(arguments x) { return exponential(x.a); }
FC_INLINE vreal formula_log(arguments x) { return logarithm(x.a); }
FC_INLINE vreal formula_exp2(arguments x) { return with_plain_nan(power_of_two(x.a)); }
FC_INLINE vreal formula_expm1(arguments x) { return with_plain_nan(exp_minus_one(x.a)); }
FC_INLINE vreal sixths(vreal x) { return lesser_of(splat(6), greater_of(splat(0), x + 3)); }
FC_INLINE vreal formula_hardsigmoid(arguments x) { return sixths(x.a) / 6; }
FC_INLINE vreal formula_hardswish(arguments x) { return with_plain_nan(x.a * (sixths(x.a) / 6)); }
FC_INLINE vreal formula_log2(arguments x) { return log_in_base(x.a, &BASE_TWO); }
FC_INLINE vreal formula_log10(arguments x) { return log_in_base(x.a, &BASE_TEN); }
FC_INLINE vreal formula_sin(arguments x) { return sine(x.a, false); }
FC_INLINE vreal formula_cos(arguments x) { return sine(x.a, true); }
FC_INLINE vreal formula_atan(arguments x) { return arc_tangent(x.a); }
FC_INLINE vreal formula_atan2(arguments x) { return with_plain_nan(angle_of(x.a, x.b)); }
FC_INLINE vreal formula_tanh(arguments x) { return hyperbolic_tangent(x.a); }
FC_INLINE vreal formula_erf(arguments x) { return BY_TYPE(error_function(x.a), with_plain_nan(error_function(x.a))); }
FC_INLINE vreal formula_sigmoid(arguments x) { return sigmoid(x.a); }
FC_INLINE vreal formula_silu(arguments x) { return silu(x.a); }
FC_INLINE vreal formula_gelu(arguments x) { return gelu_tanh(x.a); }
FC_INLINE vreal formula_gelu_erf(arguments x) { return with_plain_nan(gelu_erf(x.a)); }
FC_INLINE vreal formula_softplus(arguments x) { return with_plain_nan(softplus(x.a)); }

FC_INLINE vreal formula_affine(arguments x) { return mul_add(x.a, x.first, x.second); }
FC_INLINE vreal formula_clamp(arguments x) { return lesser_of(x.second, greater_of(x.first, x.a)); }
FC_INLINE vreal formula_powi(arguments x) { return integer_power(x.a, x.exponent); }

FC_INLINE vreal formula_powi_backward(arguments x) {
    return x.exponent ? with_plain_nan((real)x.exponent * integer_power(x.a, x.exponent - 1) * x.b) : splat(0);
}

FC_INLINE vreal formula_relu_backward(arguments x) { return keep_where(x.a > 0, x.b); }
FC_INLINE vreal formula_silu_backward(arguments x) { return with_plain_nan(gate_slope(x.a, x.a) * x.b); }

FC_INLINE vreal formula_gelu_backward(arguments x) {
    const vreal square = x.a * x.a;
    const vreal u = x.a * mul_add(square, splat((real)(TWICE_ROOT * GELU_CUBE)), splat((real)TWICE_ROOT));
    return with_plain_nan(
        gate_slope(u, x.a * mul_add(square, splat((real)(3 * TWICE_ROOT * GELU_CUBE)), splat((real)TWICE_ROOT))) * x.b);
}

FC_INLINE vreal formula_gelu_erf_backward(arguments x) {
    const vreal density = exp_nonpositive(x.a * x.a * (real)-0.5, 0) * (real)0.39894228040143267794;
    return with_plain_nan(mul_add(x.a, density, normal_cdf(x.a)) * x.b);
}

FC_INLINE vreal formula_silu_mul(arguments x) { return with_plain_nan(silu(x.a) * x.b); }
FC_INLINE vreal formula_bias_gelu(arguments x) { return with_plain_nan(gelu_tanh(x.a + x.b)); }
FC_INLINE vreal formula_bias_gelu_erf(arguments x) { return with_plain_nan(gelu_erf(x.a + x.b)); }
