// Many small products at once, each in a lane. Sums run in the order of k, as in the micro-kernel.
#pragma once
#include "kernels/matmul/panels.h"
#include "native/walk.h"

enum { A, B, BIAS, RESIDUAL, OUT };

// The operands of a call. Its batches that share b have become more rows.
typedef struct {
    const fc_frame *frame;
    walk batch;
    matrix a, b;
    int64_t m;
} products;

#define multiply_in_lanes FC_NAME(multiply_in_lanes)

// Returns false, and does nothing, if the products are too large or too few.
bool multiply_in_lanes(const products *all, fc_status *status);
