// One function for each formula in the kernel list. A predicate gives a mask.
#pragma once
#include "native/math/activations.h"

typedef struct {
    vreal a, b;          // the inputs
    vreal first, second; // the call's scalars
    int64_t exponent;
} arguments;

FC_INLINE vreal formula_add(arguments x) { return x.a + x.b; }
FC_INLINE vreal formula_mul(arguments x) { return x.a * x.b; }
FC_INLINE vreal formula_silu(arguments x) { return silu(x.a); }
FC_INLINE vreal formula_silu_mul(arguments x) { return silu(x.a) * x.b; }
