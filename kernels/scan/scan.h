// What the two state-space scans share. They are compiled for f64 alone, whatever their operands' type.
#pragma once
#include "kernels/convert.h"
#include "kernels/routine.h"
#include "native/doubles.h"

enum { X, STEP, RATE, B, C, INITIAL, Y, LAST };

// Elements [at, at + count) of an input.
FC_INLINE void read_input(const fc_frame *frame, int slot, int64_t at, int64_t count, real *to) {
    const fc_dtype dtype = ((const fc_scan_params *)frame->params)->dtype;
    if (dtype == FC_F32)
        singles_to_doubles((char *)to, (const single *)operand(frame, slot) + at, count);
    else
        widen_to_f64(dtype, to, element_at(dtype, operand(frame, slot), at), count);
}

FC_INLINE void write_y(const fc_frame *frame, int64_t at, int64_t count, const real *from) {
    const fc_dtype dtype = ((const fc_scan_params *)frame->params)->dtype;
    if (dtype == FC_F32)
        doubles_to_singles((single *)operand(frame, Y) + at, (const char *)from, count);
    else
        narrow_from_f64(dtype, element_at(dtype, operand(frame, Y), at), from, count);
}

FC_INLINE void read_state(const fc_frame *frame, int64_t at, int64_t count, real *to) {
    const fc_dtype dtype = ((const fc_scan_params *)frame->params)->initial_dtype;
    if (operand(frame, INITIAL))
        widen_to_f64(dtype, to, element_at(dtype, operand(frame, INITIAL), at), count);
    else
        memset(to, 0, (size_t)count * REAL_BYTES);
}

// With no buffer of its own, the last state follows y, in y's type.
FC_INLINE void write_state(const fc_frame *frame, int64_t at, int64_t count, const real *from) {
    const fc_scan_params *p = frame->params;
    const fc_dtype working = p->dtype == FC_F64 ? FC_F64 : FC_F32;
    if (frame->count > LAST)
        narrow_from_f64(working, element_at(working, operand(frame, LAST), at), from, count);
    else
        write_y(frame, p->batch * p->length * p->heads * p->head_dim + at, count, from);
}

FC_INLINE void fetch_input(const fc_frame *frame, int slot, int64_t at, int64_t count) {
    const int64_t size = dtype_size(((const fc_scan_params *)frame->params)->dtype);
    fetch_run(operand(frame, slot), at * size, count * size);
}

// For SSD: where a step's x and y start, and where its b and c do.
FC_INLINE int64_t head_at(const fc_scan_params *p, int64_t time, int64_t head) {
    return (time * p->heads + head) * p->head_dim;
}

FC_INLINE int64_t group_at(const fc_scan_params *p, int64_t time, int64_t head) {
    return (time * p->groups + head / (p->heads / p->groups)) * p->state_dim;
}

#define ssd_by_steps FC_NAME(ssd_by_steps)
fc_status ssd_by_steps(const fc_frame *frame);
