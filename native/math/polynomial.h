// Building blocks of the vector math. tools/fit_coefficients.py makes the coefficients.
#pragma once
#include "native/simd.h"

// Adding this to a small number rounds it to an integer, and leaves that in the lowest bits.
#define INTEGER_SHIFT BY_TYPE(0x1.8p23f, 0x1.8p52)

// Horner's rule in x^2 over pairs of terms. These loops are bound by latency, and this halves the chain.
FC_INLINE vreal horner_by_pairs(vreal x, const real *coefficients, int terms) {
    const real *last = coefficients + terms - 1;
    vreal square = x * x, sum = terms % 2 ? splat(*last) : mul_add(splat(*last), x, splat(last[-1]));
    UNROLL
    for (int pair = (terms - 1) / 2 - 1; pair >= 0; pair--)
        sum = mul_add(sum, square, mul_add(splat(coefficients[2 * pair + 1]), x, splat(coefficients[2 * pair])));
    return sum;
}

// Coefficients go from the lowest power up.
#define POLYNOMIAL(x, coefficients) horner_by_pairs(x, coefficients, sizeof coefficients / sizeof *coefficients)

#if !HAS_FMA && FC_WIDE
FC_INLINE vreal upper_half_of_digits(vreal x) {
    vreal spread = x * (0x1p27 + 1);
    return spread - (spread - x);
}
#endif

// a * b + c with the product exact, for where the two nearly cancel. Without FMA it is emulated.
FC_INLINE vreal fused(vreal a, vreal b, vreal c) {
#if HAS_FMA
    return mul_add(a, b, c);
#elif FC_WIDE
    vreal a_high = upper_half_of_digits(a), a_low = a - a_high, b_high = upper_half_of_digits(b), b_low = b - b_high;
    vreal product = a * b;
    return (c + product) + (a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low);
#else
    return __builtin_convertvector(to_doubles(a) * to_doubles(b) + to_doubles(c), vreal);
#endif
}
