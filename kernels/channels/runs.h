// The two passes of the norms over channels, on a run of elements that share their coefficients, or on one whose
// elements each have their own. Sums are in f64 and from a shift, so they neither overflow nor cancel.
#pragma once
#include "kernels/routine.h"

// Of d = x - shift, and of a gradient g.
typedef struct {
    double shift, distances, squares, gradients, products; // the last is of g * d
} sums;

// result = (x - shift) * scale + offset + g * slope
typedef struct {
    double shift, scale, offset, slope;
} line;

FC_INLINE bool fits_working_type(double factor) {
    return FC_WIDE || !(fabs(factor) > 0x1p100 || (fabs(factor) < 0x1p-120 && factor != 0));
}

// Otherwise it is applied in f64, since a coefficient or a term may leave the range of f32 where the result does not.
FC_INLINE bool is_ordinary_line(const line *l) {
    return fabs(l->shift) < BY_TYPE(0x1p100, INFINITY) && fits_working_type(l->scale) && fits_working_type(l->slope);
}

enum { COLUMNS = 256 };

typedef struct {
    double shifts[COLUMNS], firsts[COLUMNS], seconds[COLUMNS]; // the sums of d and its square, or with g of g and g * d
} column_sums;

typedef struct {
    real shifts[COLUMNS], scales[COLUMNS], offsets[COLUMNS], slopes[COLUMNS];
} column_lines;

#define add_run FC_NAME(add_run)
#define add_columns FC_NAME(add_columns)
#define apply_to_run FC_NAME(apply_to_run)
#define apply_to_columns FC_NAME(apply_to_columns)

// `g` may be NULL. With one, only the last two sums are taken, and otherwise the first two.
void add_run(sums *to, fc_dtype dtype, const void *x, const void *g, int64_t count);
void add_columns(column_sums *to, fc_dtype dtype, const void *x, const void *g, int64_t count);
void apply_to_run(line l, fc_dtype dtype, void *out, const void *x, const void *g, int64_t count);
void apply_to_columns(const column_lines *l, fc_dtype dtype, void *out, const void *x, const void *g, int64_t count);

typedef struct {
    double mean, variance;
} statistics;

FC_INLINE statistics statistics_of(sums s, double count) {
    const double gap = s.distances / count, variance = s.squares / count - gap * gap;
    return (statistics){s.shift + gap, variance < 0 ? 0 : variance};
}

// The offset makes up for rounding the mean.
FC_INLINE line normalising(statistics s, double eps, double weight, double bias) {
    const double scale = weight / sqrt(s.variance + eps), rounding = s.mean - (real)s.mean;
    return (line){(real)s.mean, scale, rounding == 0 || !isfinite(rounding * scale) ? bias : bias - rounding * scale};
}

// f64 data has no wider type for its sums, so it takes them again, from the mean.
enum { PASSES = BY_TYPE(1, 2) };

FC_INLINE statistics measure_run(fc_dtype dtype, const void *x, int64_t count) {
    statistics found = {load_one(dtype, x, 0)};
    for (int pass = 0; pass < PASSES; pass++) {
        sums s = {found.mean};
        add_run(&s, dtype, x, NULL, count);
        found = statistics_of(s, (double)count);
    }
    return found;
}

// An element of a vector that may be absent.
FC_INLINE double given_or(const fc_frame *frame, int64_t slot, fc_dtype dtype, int64_t at, double usual) {
    return operand(frame, slot) ? load_one(dtype, operand(frame, slot), at) : usual;
}
