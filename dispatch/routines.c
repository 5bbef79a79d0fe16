// One instruction set's table for one working type. Routines that only move bytes exist once, beside f32's.
#include "dispatch/isa.h"
#include "kernels/matmul/micro.h"

#define LIST_ROUTINE(name) [FC_ROUTINE_##name] = FC_NAME(name),

#if FC_WIDE
#define EACH_ROUTINE(X) FC_ARITHMETIC_ROUTINES(X)
#else
#define EACH_ROUTINE(X) FC_ARITHMETIC_ROUTINES(X) FC_BYTE_ROUTINES(X)
#endif

const fc_routines FC_NAME(routines) = {{EACH_ROUTINE(LIST_ROUTINE)}, PANEL, VECTOR_BYTES};
