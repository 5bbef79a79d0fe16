// Cuts an elementwise call over broadcast operands into flat spans, and shares them among the threads.
#pragma once
#include "kernels/routine.h"

enum { SPAN_INPUTS = FC_CHAIN_INPUTS, SPAN_UNROLL_BYTES = 4 * VECTOR_BYTES };

// Input i's element for position `at` is at index (at & advance[i]). One that stays on a single value has
// advance 0, and SPAN_UNROLL_BYTES filled with that value.
typedef struct {
    void *out;
    const void *in[SPAN_INPUTS];
    int64_t advance[SPAN_INPUTS], count;
    const void *params;
    void *scratch;
    bool streaming; // the output is too large for the caches
} span;

typedef void (*span_fn)(const span *);

// The frame's buffers are the inputs and then the output.
typedef struct {
    span_fn apply;
    const void *params;
    int64_t rank;
    const int64_t *shape, *broadcast;
    int64_t item_bytes[SPAN_INPUTS], out_item_bytes;
    double cycles_per_item;
    int64_t scratch_bytes; // for `apply`, on each thread
    int64_t words;         // unless 0, an element of any operand but the first is this many items
} elementwise;

#define for_each_span FC_PASTE(fc_for_each_span, FC_ISA, f32)
fc_status for_each_span(const fc_frame *frame, const elementwise *call);
