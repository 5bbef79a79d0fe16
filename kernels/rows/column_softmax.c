// Softmax and log-softmax along an axis that is not the last. Each lane takes a column.
#include "kernels/rows/exponentials.h"
#include "native/math/log.h"

enum { STRIP_VECTORS = 16, STRIP = STRIP_VECTORS * LANES, SUMMED_IN_A_RUN = 16 };

#define EACH_VECTOR for (int64_t v = 0, some; (some = min_i64(LANES, columns - v * LANES)) > 0; v++)

FC_INLINE void soften_strip(fc_dtype dtype, const fc_column_softmax_params *p, const void *x, void *out,
                            int64_t columns) {
    const int64_t end = p->length * p->inner;
    // Wherever it lies, a result of the working type can hold the exponentials.
    const bool keeps = dtype == REAL_DTYPE && !p->log;
    vreal tops[STRIP_VECTORS], runs[STRIP_VECTORS], sums[STRIP_VECTORS];
    EACH_VECTOR tops[v] = splat(-INFINITY), runs[v] = sums[v] = splat(0);
    for (int64_t at = 0; at < end; at += p->inner)
        EACH_VECTOR tops[v] = greater_of(load_some(dtype, x, at + v * LANES, some), tops[v]);
    for (int64_t row = 0, at = 0; at < end; row++, at += p->inner) {
        EACH_VECTOR {
            const vreal power = exp_nonpositive(load_some(dtype, x, at + v * LANES, some) - tops[v], BOOST);
            if (keeps) store_some(dtype, out, at + v * LANES, some, power);
            runs[v] += power;
        }
        if ((row + 1) % SUMMED_IN_A_RUN && row + 1 < p->length) continue;
        EACH_VECTOR { // What the sum loses of a run starts the next.
            const vreal sum = sums[v] + runs[v];
            runs[v] -= sum - sums[v], sums[v] = sum;
        }
    }
    EACH_VECTOR runs[v] = p->log ? logarithm(sums[v] * (real)UNBOOST) : 1 / sums[v];
    for (int64_t at = 0; at < end; at += p->inner) {
        EACH_VECTOR {
            const vreal given = load_some(dtype, keeps ? out : x, at + v * LANES, some);
            const vreal y = keeps    ? given * runs[v]
                            : p->log ? given - tops[v] - runs[v]
                                     : exp_nonpositive(given - tops[v], BOOST) * runs[v];
            store_some(dtype, out, at + v * LANES, some, with_plain_nan(y));
        }
    }
}

static void soften_strips(const void *frame, int64_t begin, int64_t end, void *scratch) {
    const fc_column_softmax_params *p = ((const fc_frame *)frame)->params;
    const int64_t strips = ceil_div(p->inner, STRIP);
    for (int64_t item = begin; item < end; item++) {
        const int64_t column = item % strips * STRIP, first = item / strips * p->length * p->inner + column;
        WITH_DTYPE(p->dtype, soften_strip, p, element_at(p->dtype, operand(frame, 0), first),
                   element_at(p->dtype, operand(frame, 1), first), min_i64(STRIP, p->inner - column));
    }
}

fc_status FC_NAME(column_softmax)(const fc_frame *frame) {
    const fc_column_softmax_params *p = frame->params;
    return fc_parallel(soften_strips, frame, p->outer * ceil_div(p->inner, STRIP),
                       row_cycles(p->length * min_i64(STRIP, p->inner)) * 2, 0);
}
