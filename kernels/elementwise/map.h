// The loop that applies one formula to a span, whose `params` is the call.
#pragma once
#include "kernels/elementwise/broadcast.h"

typedef struct {
    span_fn apply;
    int inputs, cycles; // per vector
    int64_t out_item_bytes;
} formula_loop;

#define loop_of FC_NAME(loop_of)
formula_loop loop_of(const fc_formula_call *call);
