#include "kernels/matmul/int16.h"

#include <float.h>

#include "kernels/convert.h"
#include "kernels/move/strided_copy.h"

// Rounding may add 8 to the norm of a block's codes. An input's norm also bounds each of its codes.
enum { INPUT_NORM = 32760, WEIGHT_NORM = 65400 };

#define LOW_HALVES(lane) 4 * lane, 4 * lane + 2

FC_INLINE vreal coded_pairs(vreal low, vreal high, vreal factor) {
    return (vreal)__builtin_shufflevector((vu16)nearest_codes(low, factor), (vu16)nearest_codes(high, factor),
                                          LANE_LIST(LOW_HALVES));
}

FC_INLINE vreal load_before(const real *x, int64_t at, int64_t end) {
    return at < end ? load_some(FC_F32, x, at, min_i64(LANES, end - at)) : splat(0);
}

FC_INLINE void write_block(real *words, const real *x, int64_t count, real factor, real scale) {
    int64_t at = 0;
    for (; at + 2 * LANES <= count; at += 2 * LANES)
        store(words + at / 2, coded_pairs(load(x + at), load(x + at + LANES), splat(factor)));
    if (at < count)
        store_some(FC_F32, words, at / 2, (count - at + 1) / 2,
                   coded_pairs(load_before(x, at, count), load_before(x, at + LANES, count), splat(factor)));
    memcpy(words + (count + 1) / 2, &scale, sizeof scale);
}

// It takes any values, since it divides them by the largest first.
FC_NOINLINE bool code_block(real *words, const real *x, int64_t count, real norm) {
    _Alignas(CACHE_LINE) real shares[FC_INT16_BLOCK];
    vreal tops = splat(0), poison = splat(0), squares = splat(0);
    for (int64_t at = 0; at < count; at += LANES) {
        const vreal value = load_before(x, at, count);
        tops = greater_of(absolute(value), tops), poison += value - value;
    }
    const bool is_finite = !any_set(poison != poison);
    const real largest = max_lanes(tops), zero_or_nan = is_finite ? 0 : NAN;
    if (!is_finite || largest == 0) {
        memset(words, 0, (size_t)(count + 1) / 2 * REAL_BYTES);
        memcpy(words + (count + 1) / 2, &zero_or_nan, REAL_BYTES);
        return is_finite;
    }
    for (int64_t at = 0; at < count; at += LANES) {
        const vreal share = load_before(x, at, count) / largest;
        store(shares + at, share), squares = mul_add(share, share, squares);
    }
    const real by_norm = norm / sqrtf(sum_lanes(squares)), factor = by_norm < INT16_MAX ? by_norm : INT16_MAX;
    // The largest code times the scale must not round up to infinity.
    write_block(words, shares, count, factor, largest / factor * (largest > FLT_MAX / 2 ? 1 - 0x1p-15f : 1));
    return true;
}

bool code_weights(real *words, const real *weights, int64_t count) {
    return code_block(words, weights, count, WEIGHT_NORM);
}

FC_INLINE vreal sum_squares(const real *x, int64_t count) {
    vreal even = splat(0), odd = splat(0);
    int64_t at = 0;
    for (; at + 2 * LANES <= count; at += 2 * LANES) {
        const vreal low = load(x + at), high = load(x + at + LANES);
        even = mul_add(low, low, even), odd = mul_add(high, high, odd);
    }
    for (; at < count; at += LANES) even = mul_add(load_before(x, at, count), load_before(x, at, count), even);
    return even + odd;
}

// One block of up to LANES rows, which share their root and division.
static void code_group(real *words, int64_t stride, const real *x, int64_t x_row, int64_t rows, int64_t count) {
    vreal parts[LANES];
    for (int64_t row = 0; row < LANES; row++) parts[row] = row < rows ? sum_squares(x + row * x_row, count) : splat(1);
    const vreal squares = fold_each(sum_of, parts), norms = square_root(squares);
    const uint32_t in_range = lane_bits((squares > 1e-30f) & (squares < INFINITY));
    real factors[LANES], scales[LANES];
    store(factors, (real)INPUT_NORM / norms), store(scales, norms * (1.0f / INPUT_NORM));
    for (int64_t row = 0; row < rows; row++, words += stride, x += x_row) {
        if (FC_UNLIKELY(!(in_range >> row & 1)))
            code_block(words, x, count, INPUT_NORM);
        else
            write_block(words, x, count, factors[row], scales[row]);
    }
}

void code_inputs(real *words, int64_t stride, matrix x, int64_t rows, int64_t k, int64_t block_size) {
    _Alignas(CACHE_LINE) real wide[LANES * FC_INT16_BLOCK];
    for (int64_t first = 0; first < rows; first += LANES) {
        const int64_t some = min_i64(LANES, rows - first);
        real *to = words + first * stride;
        for (int64_t step = 0; step < k; step += block_size, to += block_size / 2 + 1) {
            const int64_t count = min_i64(block_size, k - step);
            const matrix part = corner(x, first, step);
            const bool in_place = x.dtype == FC_F32;
            if (!in_place) stage_rows(wide, FC_INT16_BLOCK, part, some, count);
            code_group(to, stride, in_place ? part.data : wide, in_place ? x.row : FC_INT16_BLOCK, some, count);
        }
    }
}

void multiply_blocks_of_int16(const panel_product *whole, const int16_product *p) {
    panel_product part = *whole;
    part.kind = int16_kind(), part.bias = part.residual = NULL, part.rectifies = false;
    for (int64_t step = 0, word = 0; step < p->k; step += p->block_size, word += part.depth + 1, part.adds = true) {
        part.a = whole->a + word, part.depth = (min_i64(p->block_size, p->k - step) + 1) / 2;
        if (step + p->block_size >= p->k)
            part.bias = whole->bias, part.residual = whole->residual, part.rectifies = whole->rectifies;
        const int64_t words = part.depth + 1;
        if (p->panel) {
            if (p->b_rows < PANEL) memset(p->panel, 0, (size_t)words * PANEL * REAL_BYTES);
            transpose(REAL_BYTES, p->panel, PANEL * REAL_BYTES, (const real *)whole->b + word,
                      int16_words(p->k, p->block_size) * REAL_BYTES, p->b_rows, words);
            part.b = p->panel;
        } else {
            part.b = (const real *)whole->b + word * PANEL;
            part.fetch = p->streams ? fetch_streamed(&part)
                                    : fetch_evenly((const real *)part.b + words * PANEL,
                                                   ((min_i64(p->block_size, p->k) + 1) / 2 + 1) * PANEL * REAL_BYTES,
                                                   part.rows, part.depth);
        }
        (p->streams ? stream_panels : multiply_panel)(&part);
    }
}
