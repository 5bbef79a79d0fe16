// The angle of a point, from the nearest of 0, pi/4 and pi/2, with one division.
#pragma once
#include "native/math/polynomial.h"

#if FC_WIDE
static const real ATAN[] = {-0x1.5555555555518p-2, 0x1.99999999914d8p-3, -0x1.249249216fdc3p-3, 0x1.c71c70968927dp-4,
                            -0x1.745cf54e58461p-4, 0x1.3b1145440988ap-4, -0x1.10f3674ac342bp-4, 0x1.dfed1280e619p-5,
                            -0x1.a3a7950ccf909p-5, 0x1.571e4796aa91cp-5, -0x1.c1fbd7a60673cp-6, 0x1.4c2a0f010c38p-7};
#else
static const real ATAN[] = {-0x1.555514p-2f, 0x1.997bb2p-3f, -0x1.22527p-3f, 0x1.a053dap-4f, -0x1.a50a3cp-5f};
#endif

#define QUARTER_PI_HIGH BY_TYPE(0x1.921fbp-1f, 0x1.921fb54442d18p-1) // its multiples up to 4 are exact
#define QUARTER_PI_LOW BY_TYPE(0x1.5110b4p-23f, 0x1.1a62633145c07p-55)

// quarters * pi/4 + atan(r). Where the two sides are within a factor of 2, their difference is exact.
typedef struct {
    vreal quarters, r;
} angle_parts;

FC_INLINE angle_parts split_angle(vreal rise, vreal run) {
    const vint flat = rise + rise <= run, steep = rise > run + run;
    const vreal above = choose(flat, rise, choose(steep, -run, rise - run));
    const vreal below = choose(flat, run, choose(steep, rise, rise + run));
    return (angle_parts){choose(flat, splat(0), choose(steep, splat(2), splat(1))), above / below};
}

FC_INLINE vreal join_angle(angle_parts parts) {
    const vreal r = parts.r, z = r * r, small = mul_add(r * z, POLYNOMIAL(z, ATAN), parts.quarters * QUARTER_PI_LOW);
    return mul_add(parts.quarters, splat(QUARTER_PI_HIGH), r + small);
}

FC_INLINE vreal arc_tangent(vreal x) {
    return with_plain_nan(flip_sign(join_angle(split_angle(absolute(x), splat(1))), sign_of(x)));
}

FC_INLINE vreal angle_of(vreal y, vreal x) {
    vreal rise = absolute(y), run = absolute(x);
    // Equal sides stand for 1 and 1, or for 0 and 1 if they are zeros. Huge ones are scaled so that sums are finite.
    const vint equal = rise == run;
    const vreal scale = choose(lesser_of(rise, run) > BY_TYPE(0x1p120f, 0x1p1000), splat(0.25f), splat(1));
    rise = choose(equal, keep_where(rise > 0, splat(1)), rise * scale);
    run = choose(equal, splat(1), run * scale);
    angle_parts parts = split_angle(rise, run);
    const vint behind = (vint)x < 0;
    parts.quarters = choose(behind, 4 - parts.quarters, parts.quarters);
    parts.r = flip_sign(parts.r, sign_of(x));
    return flip_sign(join_angle(parts), sign_of(y));
}
