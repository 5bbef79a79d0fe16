// One instruction set's table for one working type. Routines that only move bytes exist once, beside f32's.
#include "dispatch/isa.h"
#include "kernels/matmul/int16.h"
#include "kernels/matmul/micro.h"
#include "kernels/matmul/pairs.h"

#define LIST_ROUTINE(name) [FC_ROUTINE_##name] = FC_NAME(name),

static bool ask_if_rounding_pays(void) { return rounding_pays(); }

const fc_routines FC_NAME(routines) = {
    {BY_TYPE(FC_F32_ROUTINES, FC_F64_ROUTINES)(LIST_ROUTINE)}, PANEL, VECTOR_BYTES, INT16_PAYS, ask_if_rounding_pays};
