// sin, cos and the remainder. Lanes too large for the vector reduction, which are rare, go to the C library.
#pragma once
#include "native/math/polynomial.h"

#if FC_WIDE
static const real SIN[] = {-0x1.5555555555555p-3,  0x1.11111111110bbp-7,   -0x1.a01a01a013b36p-13,
                           0x1.71de3a52083f6p-19,  -0x1.ae64548649eeep-26, 0x1.6123b7ee48ce8p-33,
                           -0x1.ae3dc30104b8cp-41, 0x1.87927c45096ddp-49};
#else
static const real SIN[] = {-0x1.55554ap-3f, 0x1.110e7ap-7f, -0x1.9f5dcp-13f, 0x1.5ca9d8p-19f};
#endif

#define TRIG_LIMIT BY_TYPE(0x1p20f, 0x1p40)

// Reduces by a multiple of pi, or for the cosine by an odd multiple of pi/2, with pi in three parts.
FC_INLINE vreal sine_nearby(vreal x, bool cosine) {
    const vreal pi_1 = splat(BY_TYPE(0x1.921fb6p1f, 0x1.921fb54442d18p1));
    const vreal pi_2 = splat(BY_TYPE(-0x1.777a5cp-24f, 0x1.1a62633145c07p-53));
    const vreal pi_3 = splat(BY_TYPE(-0x1.ee59dap-49f, -0x1.f1976b7ed8fbcp-109));
    const vreal inverse_pi = splat((real)0.31830988618379067154);
    vreal size = absolute(x);
    vreal shifted = fused(cosine ? size + pi_1 / 2 : size, inverse_pi, splat(INTEGER_SHIFT));
    vreal back = cosine ? INTEGER_SHIFT - shifted + 0.5f : INTEGER_SHIFT - shifted;
    vreal r = fused(back, pi_3, fused(back, pi_2, fused(back, pi_1, size))), z = r * r;
    vbits sign = (vbits)shifted << (8 * REAL_BYTES - 1);
    return flip_sign(mul_add(r * z, POLYNOMIAL(z, SIN), r), cosine ? sign : sign ^ sign_of(x));
}

FC_COLD vreal sine_anywhere(vreal x, bool cosine) {
    vreal result = sine_nearby(x, cosine);
    for (int lane = 0; lane < LANES; lane++)
        if (fabs(x[lane]) > TRIG_LIMIT && isfinite(x[lane]))
            result[lane] = (real)(cosine ? cos(x[lane]) : sin(x[lane]));
    return result;
}

FC_INLINE vreal sine(vreal x, bool cosine) {
    const vint far = absolute(x) > TRIG_LIMIT;
    if (FC_UNLIKELY(any_set(far)) && any_set(far & (absolute(x) < INFINITY))) return sine_anywhere(x, cosine);
    return sine_nearby(x, cosine);
}

FC_COLD vreal remainder_anywhere(vreal a, vreal b, vint hard, vreal result) {
    for (int lane = 0; lane < LANES; lane++) {
        if (!hard[lane]) continue;
        real truncated = (real)fmod(a[lane], b[lane]);
        result[lane] = truncated != 0 && (truncated < 0) != (b[lane] < 0) ? truncated + b[lane] : truncated;
    }
    return result;
}

// a - floor(a / b) * b, exact until one last rounding.
FC_INLINE vreal floored_remainder(vreal a, vreal b) {
    vreal quotient = round_down(a / b), rest = fused(-quotient, b, a);
    // Rounding can carry a / b up to the next integer, which leaves the rest with the wrong sign.
    vreal result = choose(flip_sign(rest, sign_of(b)) < 0, fused(1 - quotient, b, a), rest);
    vint easy = (absolute(quotient) < BY_TYPE(0x1p22f, 0x1p51)) & (absolute(b) < BY_TYPE(INFINITY, 0x1p900));
    if (FC_WIDE && !HAS_FMA) easy &= absolute(b) > (real)0x1p-900;
    if (!FC_UNLIKELY(any_set(~easy))) return result;
    const vint defined = (absolute(a) < INFINITY) & (absolute(b) > 0), endless = absolute(b) == INFINITY;
    result = choose(endless, choose(flip_sign(a, sign_of(b)) < 0, b, a), result);
    result = choose(defined, result, splat(NAN));
    const vint hard = ~easy & defined & ~endless;
    return any_set(hard) ? remainder_anywhere(a, b, hard, result) : result;
}
