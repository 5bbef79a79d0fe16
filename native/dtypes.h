// Sizes of the element types, and addressing by element.
#pragma once
#include "native/base.h"
#include "native/types.h"

FC_INLINE int64_t dtype_size(fc_dtype dtype) {
    switch (dtype) {
    case FC_F64:
    case FC_U64:
    case FC_I64: return 8;
    case FC_F32:
    case FC_U32:
    case FC_I32: return 4;
    case FC_BF16:
    case FC_F16:
    case FC_U16:
    case FC_I16: return 2;
    default: return 1;
    }
}

FC_INLINE bool is_integer(int64_t dtype) { return dtype >= FC_U8 && dtype <= FC_I64; }

// Like strchr, this leaves constness to the caller.
FC_INLINE void *element_at(fc_dtype dtype, const void *base, int64_t index) {
    return (char *)base + index * dtype_size(dtype);
}

// Moves one element. Common sizes avoid a call to memcpy even when `size` is not a constant.
FC_INLINE void copy_item(void *to, const void *from, int64_t size) {
    switch (size) {
    case 1: memcpy(to, from, 1); break;
    case 2: memcpy(to, from, 2); break;
    case 4: memcpy(to, from, 4); break;
    case 8: memcpy(to, from, 8); break;
    default: memcpy(to, from, (size_t)size);
    }
}

// Calls body(size, ...) with the common element sizes as constants.
#define WITH_ITEM_SIZE(size, body, ...)                                                                                \
    ((size) == 4   ? body(4, __VA_ARGS__)                                                                              \
     : (size) == 2 ? body(2, __VA_ARGS__)                                                                              \
     : (size) == 8 ? body(8, __VA_ARGS__)                                                                              \
     : (size) == 1 ? body(1, __VA_ARGS__)                                                                              \
                   : body(size, __VA_ARGS__))
