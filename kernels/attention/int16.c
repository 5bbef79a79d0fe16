// Both of attention's products in int16. Queries and keys are coded as any layer's input is.
//
// Values are summed across keys, but a key that a row cannot see must not affect it, even through a scale. So each
// key's values have their own scale, which its weights take over. The 1-norm of a row's weights then bounds its sums.
#include "kernels/matmul/int16.h"
#include "kernels/attention/band.h"
#include "kernels/move/strided_copy.h"

// Their product is under 2^31, with room for what rounding adds.
enum { LARGEST_VALUE = 8191, WEIGHTS_TOTAL = 262000 };

void code_queries(band *b, const real *dense, real *rows) {
    const int64_t d = b->h->call->p->head_dim;
    memset(rows + b->columns * word_row(d), 0, (size_t)((PANEL - b->columns) * word_row(d)) * REAL_BYTES);
    code_inputs(rows, word_row(d), (matrix){dense, FC_F32, false, d, 1}, b->columns, d, FC_INT16_BLOCK);
    transpose(REAL_BYTES, b->words, PANEL * REAL_BYTES, rows, word_row(d) * REAL_BYTES, PANEL, d / 2 + 1);
}

void code_keys(const kv_head *h, range keys, real *words) {
    const int64_t d = h->call->p->head_dim;
    for (int64_t key = keys.begin; key < keys.end;) {
        const key_run run = run_from(h, &h->call->k, key, keys.end);
        code_inputs(words + (key - keys.begin) * word_row(d), word_row(d),
                    (matrix){run.first, h->call->p->kv_dtype, false, run.stride, 1}, run.count, d, FC_INT16_BLOCK);
        key += run.count;
    }
}

// Of magnitudes, among which NaN is the greatest.
FC_INLINE vreal greater_bits(vreal a, vreal b) { return choose((vi32)a > (vi32)b, a, b); }

FC_INLINE vreal both_codes(vbits earlier, vbits later) { return (vreal)((earlier & 0xFFFF) | later << 16); }

bool code_values(const kv_head *h, range tile, real *words, real *magnitudes, real *room) {
    const key_run run = run_from(h, &h->call->v, tile.begin, tile.end);
    const int64_t keys = length_of(tile), d = h->call->v.width;
    const bool in_place = h->call->p->kv_dtype == FC_F32 && run.count == keys;
    const int64_t stride = in_place ? run.stride : d;
    const real *values = in_place ? run.first : stage_cache(h, &h->call->v, tile, room);
    vint finite = ~(vint){0};
    for (int64_t first = 0; first < keys; first += LANES, values += LANES * stride) {
        const int64_t some = min_i64(LANES, keys - first);
        vreal parts[LANES];
        for (int64_t key = 0; key < LANES; key++) {
            vreal top = splat(0);
            for (int64_t at = 0; key < some && at < d; at += LANES)
                top = greater_bits(absolute(load_some(FC_F32, values, key * stride + at, min_i64(LANES, d - at))), top);
            parts[key] = top;
        }
        const vreal largest = fold_each(greater_bits, parts);
        real factors[LANES];
        store(factors, (real)LARGEST_VALUE / greater_of(splat(1e-34f), largest)), store(magnitudes + first, largest);
        finite &= largest < INFINITY;
        for (int64_t key = 0; key < some; key += 2, words += d) {
            const real *earlier = values + key * stride, *later = key + 1 < some ? earlier + stride : earlier;
            const vreal factor = splat(factors[key]), next = splat(key + 1 < some ? factors[key + 1] : 0);
            for (int64_t at = 0; at < d; at += LANES) {
                const int64_t lanes = min_i64(LANES, d - at);
                store_some(FC_F32, words, at, lanes,
                           both_codes(nearest_codes(load_some(FC_F32, earlier, at, lanes), factor),
                                      nearest_codes(load_some(FC_F32, later, at, lanes), next)));
            }
        }
    }
    return !any_set(~finite);
}

#define EACH_VECTOR                                                                                                    \
    UNROLL                                                                                                             \
    for (int v = 0, at = 0; v < PANEL_VECTORS; v++, at += LANES)

void code_band_weights(real *weights, const real *magnitudes, int64_t count, const real *scores) {
    vreal totals[PANEL_VECTORS] = {0}, tops[PANEL_VECTORS] = {0}, factors[PANEL_VECTORS];
    for (int64_t key = 0; key < count; key++) {
        EACH_VECTOR {
            vreal weight = load(weights + key * PANEL + at) * magnitudes[key];
            if (FC_UNLIKELY(scores)) weight = keep_where(load(scores + key * PANEL + at) != -INFINITY, weight);
            store(weights + key * PANEL + at, weight);
            totals[v] += weight, tops[v] = greater_of(weight, tops[v]);
        }
    }
    EACH_VECTOR {
        const vreal unit = greater_of(totals[v] * (1.0f / WEIGHTS_TOTAL), tops[v] * (1.0f / (INT16_MAX - 1)));
        factors[v] = 1 / greater_of(splat(1e-37f), unit);
        totals[v] = mul_add(unit, splat(1.0f / LARGEST_VALUE), totals[v] - totals[v]);
    }
    real *words = weights;
    for (int64_t key = 0; key < count; key += 2, weights += 2 * PANEL, words += PANEL) {
        EACH_VECTOR {
            const vbits later = key + 1 < count ? nearest_codes(load(weights + PANEL + at), factors[v]) : (vbits){0};
            store(words + at, both_codes(nearest_codes(load(weights + at), factors[v]), later));
        }
    }
    EACH_VECTOR store(words + at, totals[v]);
}
