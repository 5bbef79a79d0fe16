// Reading and checking index arrays of any integer type.
#pragma once
#include "native/dtypes.h"

#define READ_AS(type, address)                                                                                         \
    ({                                                                                                                 \
        type value_;                                                                                                   \
        memcpy(&value_, address, sizeof value_);                                                                       \
        (int64_t)value_;                                                                                               \
    })

// A u64 of 2^63 or more comes out negative, and so is out of range like any other negative index.
FC_INLINE int64_t index_at(fc_dtype dtype, const void *indices, int64_t position) {
    const void *address = element_at(dtype, indices, position);
    switch (dtype) {
    case FC_U32: return READ_AS(uint32_t, address);
    case FC_I32: return READ_AS(int32_t, address);
    case FC_U16: return READ_AS(uint16_t, address);
    case FC_I16: return READ_AS(int16_t, address);
    case FC_U8: return READ_AS(uint8_t, address);
    case FC_I8: return READ_AS(int8_t, address);
    default: return READ_AS(int64_t, address);
    }
}

// Calls body(dtype, ...) with the two usual index types as constants.
#define WITH_INDEX_DTYPE(dtype, body, ...)                                                                             \
    ((dtype) == FC_I64   ? body(FC_I64, __VA_ARGS__)                                                                   \
     : (dtype) == FC_U32 ? body(FC_U32, __VA_ARGS__)                                                                   \
                         : body(dtype, __VA_ARGS__))

// Reports the first index of the buffer that is outside [0, limit) and is not `*ignored`.
fc_status fc_check_indices(const fc_frame *frame, int64_t buffer, fc_dtype dtype, int64_t limit,
                           const int64_t *ignored);
