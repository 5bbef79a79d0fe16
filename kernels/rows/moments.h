// A row's mean and variance, taken from centred values, and the normalised row.
#pragma once
#include "kernels/rows/short_rows.h"

// `squares` is the sum of squared distances from the mean. Both are those of the row times `prescale`.
typedef struct {
    double count, mean, squares, prescale;
} moments;

// The value that is normalised: x, plus a residual if `adds` says so.
FC_INLINE vreal shifted(const row *r, fc_dtype dtype, int64_t at, int64_t count, bool adds) {
    vreal x = input(r, dtype, at, count);
    return mul_add(adds ? x + other(r, dtype, at, count) : x, r->prescale, -r->shift);
}

// `distance` gives the value less `r->shift`, and `square` its square. An RMS norm is not centred: its mean is 0.
FC_INLINE moments measure(row_term distance, row_term square, row *r, fc_dtype dtype, bool centred) {
    moments m = {(double)r->width, 0, 0, r->prescale[0]};
    r->shift = splat(0);
    if (centred) {
        // Distances from the first element stay small under a large mean, and are exactly 0 in a constant row.
        r->shift = splat(distance(r, dtype, 0, 1)[0]);
        m.mean = r->shift[0] + row_sum(distance, r, dtype) / m.count;
        r->shift = splat((real)m.mean);
    }
    double rounding = m.mean - r->shift[0], squares = row_sum(square, r, dtype) - m.count * rounding * rounding;
    m.squares = squares < 0 ? 0 : squares;
    return m;
}

// From the sums of the values and of their squares, which one pass gives. False if the mean is so large beside the
// deviation that those would cancel, and `measure` is needed.
FC_INLINE bool moments_from_sums(double count, double sum, double squares, moments *m) {
    *m = (moments){count, sum / count, squares - sum / count * sum, 1};
    return m->squares > 0.75 * squares && squares < INFINITY;
}

FC_INLINE moments merge_moments(moments a, moments b) {
    double count = a.count + b.count, gap = b.mean - a.mean;
    return (moments){count, a.mean + gap * b.count / count,
                     a.squares + b.squares + gap * gap * a.count * b.count / count, a.prescale};
}

// Below this, squares that underflow would matter.
#define LEAST_VARIANCE BY_TYPE(0x1p-100f, 0x1p-960)

FC_INLINE bool is_out_of_range(double variance, double eps) {
    return !(variance < INFINITY && variance + eps >= LEAST_VARIANCE);
}

FC_INLINE vreal magnitude(const row *r, fc_dtype dtype, int64_t at, int64_t count, bool adds) {
    return absolute(adds ? input(r, dtype, at, count) + other(r, dtype, at, count) : input(r, dtype, at, count));
}

// Brings the largest magnitude near 1. A row that holds an infinity, or only zeros, is left alone.
FC_INLINE real prescale_for(double largest, double eps) {
    largest = fmax(largest, sqrt(eps));
    if (!(largest > 0 && largest < INFINITY)) return 1;
    return (real)ldexp(1, (int)clamp_i64(-ilogb(largest), 1 - EXPONENT_BIAS, EXPONENT_BIAS - 1));
}

// Afterwards the normalised value is (x - shift) * scale + offset, where the offset makes up for rounding the mean.
FC_INLINE void prepare_normalising(row *r, moments m, double eps) {
    double scale = 1 / sqrt(m.squares / m.count + (real)eps * m.prescale * m.prescale),
           rounding = m.mean - (real)m.mean;
    r->prescale = splat((real)m.prescale);
    r->shift = splat((real)m.mean);
    r->scale = splat((real)scale);
    r->offset = splat(rounding == 0 ? -0.0f : (real)(-rounding * scale));
}

FC_INLINE vreal leading_distances(row_term distance, const row *group, int64_t rows) {
    real firsts[LANES] = {0};
    for (int64_t index = 0; index < rows; index++) {
        const row r = member(group, index);
        firsts[index] = distance(&r, REAL_DTYPE, 0, 1)[0];
    }
    return load(firsts);
}

// `measure` and `prepare_normalising` for a group of short rows, in the working type.
FC_INLINE void prepare_group(row_term distance, row_term square, row_term size, row *group, int64_t rows,
                             const fc_norm_params *p) {
    const real count = (real)group->width;
    group->prescale = splat(1);
    for (bool scaled = false;; scaled = true) {
        vreal rounding = group->shift = splat(0);
        if (p->centred) {
            const vreal first = group->shift = leading_distances(distance, group, rows);
            const vreal gap = group_sum(distance, group, rows) / count;
            group->shift = first + gap;
            rounding = gap - (group->shift - first);
        }
        const vreal variance = greater_of(splat(0), group_sum(square, group, rows) / count - rounding * rounding);
        const vreal padded = variance + (real)p->eps * group->prescale * group->prescale;
        const vint in_range = (padded < INFINITY) & (padded >= LEAST_VARIANCE);
        if (scaled || !FC_UNLIKELY(any_set(~in_range))) {
            group->scale = 1 / square_root(padded);
            group->offset = choose(rounding == 0, splat(-0.0f), -rounding * group->scale);
            return;
        }
        const vreal largest = fold_members(greater_of, 0, size, group, rows);
        for (int lane = 0; lane < rows; lane++)
            if (!in_range[lane]) group->prescale[lane] = prescale_for(largest[lane], (real)p->eps);
    }
}
