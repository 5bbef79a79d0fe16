#pragma once
#include "kernels/routine.h"

#define rotate_runs FC_NAME(rotate_runs)

// The Walsh-Hadamard transform of x * scale, in runs of 32, 64 or 128. `scale` may be NULL, and y may be x.
void rotate_runs(int64_t size, const real *x, const real *scale, real *y, int64_t count);
