// Building blocks of the vector math. tools/fit_coefficients.py makes the coefficients.
#pragma once
#include "native/simd.h"

// Adding this to a small number rounds it to an integer, and leaves that in the lowest bits.
#define INTEGER_SHIFT BY_TYPE(0x1.8p23f, 0x1.8p52)

FC_INLINE vreal horner(vreal x, const real *coefficients, int terms) {
    vreal sum = splat(coefficients[terms - 1]);
    UNROLL
    for (int power = terms - 2; power >= 0; power--) sum = mul_add(sum, x, splat(coefficients[power]));
    return sum;
}

// Coefficients go from the lowest power up.
#define POLYNOMIAL(x, coefficients) horner(x, coefficients, sizeof coefficients / sizeof *coefficients)
