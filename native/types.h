// The types of the calling convention. cffi reads this file too, without its # lines.
#pragma once
#include <stdint.h>

enum { FC_MAX_RANK = 32 };

typedef enum {
    FC_F32,
    FC_F64,
    FC_BF16,
    FC_F16,
    FC_F8E4M3,
    FC_F8E5M2,
    FC_U8,
    FC_I8,
    FC_U16,
    FC_I16,
    FC_U32,
    FC_I32,
    FC_U64,
    FC_I64,
    FC_DTYPE_COUNT
} fc_dtype;

typedef enum {
    FC_OK,
    FC_BAD_VALUE,
    FC_BAD_DTYPE,
    FC_BAD_INDEX,
    FC_NO_MEMORY,
    FC_OVERLAP,
    FC_NOT_DENSE,
    FC_INTERRUPTED,
} fc_status;

// An array that is neither empty nor dense. Its strides are in bytes.
typedef struct {
    int64_t rank, item_bytes;
    const int64_t *shape, *strides;
} fc_view;

// A run of bytes at any alignment. An optional operand that is absent has no data. With a view, `data` is the first
// element, and `bytes` is the size of a dense copy.
typedef struct {
    void *data;
    int64_t bytes;
    const fc_view *view;
} fc_buffer;

typedef struct {
    int64_t buffer; // the operand that the message is about, or -1
    char message[248];
} fc_error;

// What a routine and its check receive.
typedef struct {
    const fc_buffer *buffers;
    int64_t count;
    const void *params;
    fc_error *error;
} fc_frame;
