// tanh(n ln 2 / 2 + r) by the addition formula, where the first term's tanh is (2^n - 1) / (2^n + 1).
#pragma once
#include "native/math/exp.h"

#if FC_WIDE
static const real TANH[] = {-0x1.55555555554bdp-2, 0x1.11111110e0d76p-3,  -0x1.ba1ba1175c7a5p-5,
                            0x1.664eca27deb69p-6,  -0x1.223c875914e57p-7, 0x1.c3874ce4aa591p-9};
#else
static const real TANH[] = {-0x1.554ffp-2f, 0x1.0c820ap-3f};
#endif

// The slope fades as n grows, so one step of reduction is enough.
FC_INLINE vreal hyperbolic_tangent(vreal x) {
    const vreal shift = splat(INTEGER_SHIFT + EXPONENT_BIAS);
    vreal size = lesser_of(splat(20), absolute(x)), shifted = mul_add(size, splat(2 * LOG2_E), shift);
    vreal r = mul_add(shift - shifted, splat(LN2 / 2), size), z = r * r, near = mul_add(r * z, POLYNOMIAL(z, TANH), r);
    vreal power = (vreal)((vbits)shifted << FRACTION_BITS), below = power - 1, above = power + 1;
    return flip_sign(mul_add(above, near, below) / mul_add(below, near, above), sign_of(x));
}
