// Converts and inspects runs of elements, out of line.
#pragma once
#include "native/formats.h"

#define widen FC_NAME(widen)
#define narrow FC_NAME(narrow)
#define all_finite FC_NAME(all_finite)

bool all_finite(const real *values, int64_t count);
void widen(fc_dtype dtype, real *to, const void *from, int64_t count);
void narrow(fc_dtype dtype, void *to, const real *from, int64_t count);

// The run in the working type: where it lies if it has that type already, or else in `tile`.
FC_INLINE const real *widened(fc_dtype dtype, const void *from, int64_t count, real *tile) {
    if (dtype == REAL_DTYPE) return from;
    widen(dtype, tile, from, count);
    return tile;
}

// The same for kernels that work in f64 whatever their storage type. Narrow types are reached by way of f32.
#define widen_to_f64 FC_PASTE(fc_widen_to_f64, FC_ISA, f32)
#define narrow_from_f64 FC_PASTE(fc_narrow_from_f64, FC_ISA, f32)

void widen_to_f64(fc_dtype dtype, void *to, const void *from, int64_t count);
void narrow_from_f64(fc_dtype dtype, void *to, const void *from, int64_t count);
