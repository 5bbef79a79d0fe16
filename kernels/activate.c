#include "kernels/activate.h"

#include "kernels/convert.h"
#include "native/math/activations.h"

FC_INLINE void apply(vreal (*function)(vreal), real *to, const real *from, int64_t count) {
    int64_t at = 0;
    for (; at + 2 * LANES <= count; at += 2 * LANES) {
        vreal low = function(load(from + at)), high = function(load(from + at + LANES));
        store(to + at, low);
        store(to + at + LANES, high);
    }
    for (; at < count; at += LANES) {
        int64_t lanes = min_i64(LANES, count - at);
        store_some(REAL_DTYPE, to, at, lanes, function(load_some(REAL_DTYPE, from, at, lanes)));
    }
}

FC_INLINE vreal plain_gelu_erf(vreal x) { return with_plain_nan(gelu_erf(x)); }

// Each step has a loop of its own. In one, the chain is too long for the CPU to overlap enough vectors.
static void apply_gelu_erf(real *to, const real *from, int64_t count) {
    if (LANES == 16) { // whose tables make it short
        apply(plain_gelu_erf, to, from, count);
        return;
    }
    vreal steps[16];
    for (int64_t vectors; (vectors = min_i64(count / LANES, 16)) > 0; count -= vectors * LANES) {
        for (int64_t v = 0; v < vectors; v++) steps[v] = normal_tail_argument(load(from + v * LANES));
        for (int64_t v = 0; v < vectors; v++) steps[v] = normal_tail(steps[v]);
        for (int64_t v = 0; v < vectors; v++, from += LANES, to += LANES)
            store(to, with_plain_nan(load(from) * normal_cdf_of_tail(load(from), steps[v])));
    }
    if (count) store_some(REAL_DTYPE, to, 0, count, plain_gelu_erf(load_some(REAL_DTYPE, from, 0, count)));
}

void activate_into(fc_activation activation, fc_dtype dtype, void *out, real *sums, int64_t count) {
    real *to = dtype == REAL_DTYPE ? out : sums;
    switch (activation) {
    case FC_RELU: apply(relu, to, sums, count); break;
    case FC_SILU: apply(silu, to, sums, count); break;
    case FC_GELU_TANH: apply(gelu_tanh, to, sums, count); break;
    case FC_GELU_ERF: apply_gelu_erf(to, sums, count); break;
    default: to = sums;
    }
    if (to != out) narrow(dtype, out, to, count);
}
