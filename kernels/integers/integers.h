// The integer forms of routines that also take floats. They are plain loops over each type, which compilers vectorise.
// Sums and products wrap.
#pragma once
#include "kernels/elementwise/broadcast.h"

// With the unsigned type of the same size, one that C does not promote to a signed int, and the limits.
#define EACH_INTEGER(X)                                                                                                \
    X(FC_U8, uint8_t, uint8_t, uint32_t, 0, UINT8_MAX)                                                                 \
    X(FC_I8, int8_t, uint8_t, uint32_t, INT8_MIN, INT8_MAX)                                                            \
    X(FC_U16, uint16_t, uint16_t, uint32_t, 0, UINT16_MAX)                                                             \
    X(FC_I16, int16_t, uint16_t, uint32_t, INT16_MIN, INT16_MAX)                                                       \
    X(FC_U32, uint32_t, uint32_t, uint32_t, 0, UINT32_MAX)                                                             \
    X(FC_I32, int32_t, uint32_t, uint32_t, INT32_MIN, INT32_MAX)                                                       \
    X(FC_U64, uint64_t, uint64_t, uint64_t, 0, UINT64_MAX)                                                             \
    X(FC_I64, int64_t, uint64_t, uint64_t, INT64_MIN, INT64_MAX)

// The row of a table of types, which has bool after the integers. Any byte but 0 is a true bool.
enum { BOOL_ROW = FC_I64 - FC_U8 + 1 };
FC_INLINE int64_t type_row(fc_dtype dtype, bool from_bool) { return from_bool ? BOOL_ROW : (int64_t)dtype - FC_U8; }

// Callers' buffers may start at any byte.
#define LOOSE __attribute__((aligned(1)))

// An output may be the very same elements as an input, which does not stop a loop from taking vectors.
#ifdef __clang__
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif

#define map_integers FC_PASTE(fc_map_integers, FC_ISA, f32)
#define cast_integers FC_PASTE(fc_cast_integers, FC_ISA, f32)
#define reduce_integers FC_PASTE(fc_reduce_integers, FC_ISA, f32)
#define cumsum_integers FC_PASTE(fc_cumsum_integers, FC_ISA, f32)
#define find_extreme_integers FC_PASTE(fc_find_extreme_integers, FC_ISA, f32)

fc_status map_integers(const fc_frame *frame);
fc_status reduce_integers(const fc_frame *frame);
fc_status cumsum_integers(const fc_frame *frame);
fc_status find_extreme_integers(const fc_frame *frame);

// One side is an integer or bool, and the other may also be f32 or f64. `for_narrowing` rounds 64-bit integers so that
// a second rounding of the f64 gives what a single one would.
void cast_integers(const fc_cast_params *p, bool for_narrowing, void *to, const void *from, int64_t count);
