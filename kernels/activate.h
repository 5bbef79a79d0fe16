// The last step of products and convolutions, out of line.
#pragma once
#include "kernels/routine.h"

#define activate_into FC_NAME(activate_into)

// out = activation(sums), in the storage type. It may overwrite `sums`, and `out` may be the same memory.
void activate_into(fc_activation activation, fc_dtype dtype, void *out, real *sums, int64_t count);
