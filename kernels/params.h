// Each routine's parameters, under the list of its buffers. `x?` may be absent. cffi reads this file too.
// Sizes count elements unless they are named bytes. In a broadcast mask, bit a says that the operand has
// size 1 on axis a.
#pragma once
#include "kernel_list.h"
#include "native/types.h"

// inputs..., out
typedef struct {
    int64_t formula, dtype, input_dtypes[2];
    int64_t rank, shape[FC_MAX_RANK], broadcast[2];
    double scalars[2];
    int64_t exponent;
} fc_map_params;

// input, out
typedef struct {
    int64_t from, to, count, saturate;
} fc_cast_params;

// input, out (u32)
typedef struct {
    int64_t dtype, outer, length, inner, minimum, propagate_nan;
} fc_arg_extreme_params;

// input, out
typedef struct {
    int64_t dtype, rows, width, log;
} fc_softmax_params;

// input, residual?, weight?, bias?, out
typedef struct {
    int64_t dtype, weight_dtype, bias_dtype, rows, width, centred;
    double eps;
} fc_norm_params;

// x, cos, sin, positions?, out. `shape` is x's without the last axis.
typedef struct {
    int64_t dtype, rank, shape[FC_MAX_RANK], head_dim, table_rows, interleaved;
    int64_t index_dtype, positions_broadcast;
} fc_rope_params;

// input, out
typedef struct {
    int64_t item_bytes, rank, shape[FC_MAX_RANK], stride_bytes[FC_MAX_RANK], offset_bytes;
} fc_contiguize_params;

// source, dest. On `ring_axis`, unless it is -1, `start` may be any position and wraps at `modulus`.
typedef struct {
    int64_t item_bytes, rank, shape[FC_MAX_RANK], stride_bytes[FC_MAX_RANK];
    int64_t start[FC_MAX_RANK], extent[FC_MAX_RANK], ring_axis, modulus;
} fc_write_slice_params;

// source, indices, out
typedef struct {
    int64_t item_bytes, index_dtype, outer, length, indices, inner;
} fc_index_select_params;

typedef enum { FC_IDENTITY, FC_RELU, FC_SILU, FC_GELU_TANH, FC_GELU_ERF, FC_ACTIVATIONS } fc_activation;

// The strides of one operand of a batched product.
typedef struct {
    int64_t row, column, batch[FC_MAX_RANK];
} fc_matrix_strides;

// a [m, k], b [k, n], bias? [n], out [batch..., m, n]. A packed b is one matrix, and its strides are unused.
typedef struct {
    int64_t dtype, b_dtype, bias_dtype, activation, b_packed;
    int64_t m, n, k, rank, batch[FC_MAX_RANK];
    fc_matrix_strides a, b;
} fc_matmul_params;

// weight [n, k], packed. With `unpack`, the two change places.
typedef struct {
    int64_t dtype, n, k, unpack;
} fc_pack_params;

// packed, indices, out (in the working type)
typedef struct {
    int64_t dtype, index_dtype, n, k, indices;
} fc_packed_rows_params;

// q, k, v, out. Query i is at position first_position + i. A window of -1 is no limit.
typedef struct {
    int64_t dtype, kv_dtype;
    int64_t batch, heads, kv_heads, queries, keys, head_dim, live_keys;
    int64_t first_position, window_left, window_right;
    double scale;
} fc_attention_params;
