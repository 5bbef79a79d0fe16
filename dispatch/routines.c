// One instruction set's table for one working type. Routines that only move bytes exist once, beside f32's.
#include "dispatch/isa.h"
#include "kernels/matmul/micro.h"

#define LIST_ROUTINE(name) [FC_ROUTINE_##name] = FC_NAME(name),

const fc_routines FC_NAME(routines) = {{BY_TYPE(FC_F32_ROUTINES, FC_F64_ROUTINES)(LIST_ROUTINE)}, PANEL, VECTOR_BYTES};
