// Each routine's parameters, under the list of its buffers. `x?` may be absent. cffi reads this file too.
// Sizes count elements unless they are named bytes. In a broadcast mask, bit a says that the operand has
// size 1 on axis a.
#pragma once
#include "kernel_list.h"
#include "native/types.h"

typedef struct {
    int64_t formula, dtype, input_dtypes[2];
    double scalars[2];
    int64_t exponent;
} fc_formula_call;

// inputs..., out
typedef struct {
    fc_formula_call call;
    int64_t rank, shape[FC_MAX_RANK], broadcast[2];
    int64_t from_bool; // as in fc_cast_params
} fc_map_params;

enum { FC_CHAIN_INPUTS = 6, FC_CHAIN_LINKS = 24, FC_CHAIN_TILES = 6, FC_LINK_CONSTANT = -1 };

// A source is the link's constant, an input, or FC_CHAIN_INPUTS plus a tile that an earlier link has filled.
typedef struct {
    fc_formula_call call;
    int64_t sources[2], tile;
    double constant;
} fc_chain_link;

// inputs..., out. The last link writes to out, and not to its tile.
typedef struct {
    int64_t rank, shape[FC_MAX_RANK], broadcast[FC_CHAIN_INPUTS], input_dtypes[FC_CHAIN_INPUTS], length;
    fc_chain_link links[FC_CHAIN_LINKS];
} fc_chain_params;

// input, out
typedef struct {
    int64_t from, to, count, saturate;
    int64_t to_bool;   // the target is u8, and gets 1 for all but zeros
    int64_t from_bool; // the source is u8, and all but zeros count as 1
} fc_cast_params;

// out. Element i is start + i * step. Floats take the real start and step, and are computed in f64.
typedef struct {
    int64_t dtype, count, start, step;
    double real_start, real_step;
} fc_arange_params;

typedef enum { FC_AND, FC_OR, FC_XOR, FC_NOT, FC_SHIFT_LEFT, FC_SHIFT_RIGHT, FC_CONNECTIVES } fc_connective;

// a, b (unless it is FC_NOT), out. All are u8, and any but 0 is true.
typedef struct {
    int64_t op, rank, shape[FC_MAX_RANK], broadcast[2];
} fc_logical_params;

// The same on each bit of integers, and their shifts.
typedef struct {
    int64_t op, dtype, rank, shape[FC_MAX_RANK], broadcast[2];
} fc_bitwise_params;

// flags (u8), out (i64 [size, rank]). Rows after the last flag that is set are -1.
typedef struct {
    int64_t size, rank, shape[FC_MAX_RANK];
} fc_nonzero_params;

// mask (u8), a, b, out
typedef struct {
    int64_t item_bytes, rank, shape[FC_MAX_RANK], broadcast[3];
} fc_select_params;

typedef enum { FC_SUM, FC_MEAN, FC_MAX, FC_MIN, FC_ANY, FC_ALL } fc_reduction;

// input, out. Bit a of `reduced` removes axis a.
typedef struct {
    int64_t op, dtype, propagate_nan, rank, shape[FC_MAX_RANK], reduced;
    int64_t widens;    // a sum of integers has 64 bits
    int64_t from_bool; // as in fc_cast_params, for a sum that widens
} fc_reduce_params;

// x, upstream, out
typedef fc_reduce_params fc_max_backward_params;

// input, out
typedef struct {
    int64_t dtype, outer, length, inner;
    int64_t widens, from_bool; // as in fc_reduce_params
} fc_cumsum_params;

// input, out. The sum of squares is divided by their count less the correction. `root` asks for the standard deviation.
typedef struct {
    int64_t dtype, rank, shape[FC_MAX_RANK], reduced, root;
    double correction;
} fc_variance_params;

// input, out (u32)
typedef struct {
    int64_t dtype, outer, length, inner, minimum, propagate_nan;
    int64_t from_bool; // as in fc_cast_params
} fc_arg_extreme_params;

// input, out
typedef struct {
    int64_t dtype, rows, width, log;
} fc_softmax_params;

// input, out, both [outer, length, inner]. The softmax is along `length`.
typedef struct {
    int64_t dtype, outer, length, inner, log;
} fc_column_softmax_params;

// y, grad, out
typedef fc_softmax_params fc_softmax_backward_params;

typedef enum { FC_LOSS_MEAN, FC_LOSS_SUM, FC_LOSS_NONE } fc_loss_reduction;

// logits, targets, out (f32)
typedef struct {
    int64_t dtype, index_dtype, rows, width, reduction, ignore_index;
} fc_cross_entropy_params;

// logits, targets, out (like the logits)
typedef fc_cross_entropy_params fc_cross_entropy_backward_params;

// input, residual?, weight?, bias?, out
typedef struct {
    int64_t dtype, weight_dtype, bias_dtype, rows, width, centred;
    double eps;
} fc_norm_params;

// x, grad, out
typedef fc_norm_params fc_norm_backward_params;

// x, grad, the weight's gradient, and if wanted the bias's. Both are in the working type.
typedef struct {
    int64_t dtype, rows, width, centred;
    double eps;
} fc_norm_weights_backward_params;

// For x [outer, channels, inner]. The mean and the variance share a type, as do the weight and the bias. Further
// results are in the working type.
typedef struct {
    int64_t dtype, statistics_dtype, weight_dtype, outer, channels, inner, groups;
    double eps;
} fc_channel_norm_params;

typedef fc_channel_norm_params fc_batch_norm_params;          // x, mean, var, weight?, bias?, out
typedef fc_channel_norm_params fc_group_norm_params;          // x, weight?, bias?, out
typedef fc_channel_norm_params fc_batch_norm_training_params; // x, weight?, bias?, out, and if wanted mean and var
typedef fc_channel_norm_params fc_batch_norm_backward_params; // x, grad, mean, var, weight?, the three gradients

// input, values, and if wanted indices (u32). With `of_integers`, the 64 bits of an f64 hold an i64.
typedef struct {
    int64_t dtype, rows, width, k, propagate_nan, of_integers;
} fc_top_k_params;

// logits, uniform, out (u32). A `top_k` of 0 is none.
typedef struct {
    int64_t dtype, uniform_dtype, rows, width, top_k;
    double temperature, top_p, min_p;
} fc_sample_params;

// logits, bias?, ids (u32), and if wanted weights (f32)
typedef struct {
    int64_t dtype, bias_dtype, rows, width, k, sigmoid, groups, keep, normalise;
    double scale;
} fc_route_params;

// x, cos, sin, positions?, out. `shape` is x's without the last axis.
typedef struct {
    int64_t dtype, rank, shape[FC_MAX_RANK], head_dim, table_rows, interleaved;
    int64_t index_dtype, positions_broadcast;
} fc_rope_params;

// x [rows, width], scale? [width], out
typedef struct {
    int64_t dtype, rows, width, size;
} fc_hadamard_params;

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

// source, indices (one for each element of out), out
typedef fc_index_select_params fc_gather_params;

// source, indices, dest
typedef struct {
    int64_t row_bytes, index_dtype, length, indices;
} fc_write_rows_params;

// base, indices, source, out. There is an index for each slice of the source, or `per_element`.
typedef struct {
    int64_t dtype, index_dtype, outer, length, indices, inner, per_element;
    int64_t reduction, skips_base; // only for scatter_reduce. An element that no index names always keeps its base
} fc_index_add_params;
typedef fc_index_add_params fc_scatter_reduce_params;

// table [rows, width], indices, offsets?, weights? [indices], grad?, out [bags, width]. Without offsets the bags are of
// one size. With a grad, out is that of each index's row, [indices, width] in the working type. A `gathered` table
// holds just those rows.
typedef struct {
    int64_t dtype, index_dtype, offsets_dtype, reduction, rows, width, indices, offsets, bags, padding, gathered;
} fc_embedding_bag_params;

// input, out
typedef struct {
    int64_t item_bytes, outer, length, inner, shift;
} fc_roll_params;

// inputs..., out. Each is `outer` rows, and its length gives their size.
typedef struct {
    int64_t outer;
} fc_concat_params;

// input, out
typedef struct {
    int64_t item_bytes, batch, rows, columns, diagonal, keep_upper;
} fc_triangular_params;

typedef enum { FC_PAD_CONSTANT, FC_PAD_REFLECT, FC_PAD_REPLICATE } fc_pad_mode;

// input, fill? (one element, for the constant mode), out. `shape` is the unpadded one.
typedef struct {
    int64_t item_bytes, dtype, mode, rank, shape[FC_MAX_RANK], before[FC_MAX_RANK], after[FC_MAX_RANK];
} fc_pad_params;

// grad_out, grad_in. It reads `dtype` in place of `item_bytes`.
typedef fc_pad_params fc_pad_backward_params;

typedef enum { FC_IDENTITY, FC_RELU, FC_SILU, FC_GELU_TANH, FC_GELU_ERF, FC_ACTIVATIONS } fc_activation;

// What the factors of a product may be rounded to.
typedef enum { FC_EXACT, FC_TO_BF16, FC_TO_INT16 } fc_rounding;

// The most int16 codes that share a scale. Winograd's method magnifies errors, so filters have shorter blocks.
enum { FC_INT16_BLOCK = 256, FC_INT16_FILTER_BLOCK = 128 };

// The strides of one operand of a batched product.
typedef struct {
    int64_t row, column, batch[FC_MAX_RANK];
} fc_matrix_strides;

// a [m, k], b [k, n], bias? [n], residual? [m, n], out [batch..., m, n]. A packed b is one matrix, and its strides are
// unused. A residual is added before the activation, to one matrix of the working type.
typedef struct {
    int64_t dtype, b_dtype, bias_dtype, activation, b_packed;
    int64_t b_no_specials; // as `pack` found it
    int64_t rounding;      // an f32 a may be rounded to a packed b's bf16, where that is faster
    int64_t m, n, k, rank, batch[FC_MAX_RANK];
    fc_matrix_strides a, b;
    double b_scale; // 0 for none
} fc_matmul_params;

typedef enum {
    FC_Q4_0,
    FC_Q4_1,
    FC_Q5_0,
    FC_Q5_1,
    FC_Q8_0,
    FC_Q8_1,
    FC_Q2_K,
    FC_Q3_K,
    FC_Q4_K,
    FC_Q5_K,
    FC_Q6_K,
    FC_IQ4_NL,
    FC_IQ4_XS,
    FC_MXFP4,
    FC_NVFP4,
    FC_TQ1_0,
    FC_TQ2_0
} fc_block_format;

// The blockwise formats, which keep their f32 scales apart from their codes. An element is its code's level times its
// block's scale. In the affine formats the level is the code less a zero point, which follows each scale. Except in
// NF4, a row's last block may be short.
typedef enum { FC_NF4, FC_FP4, FC_E2M1, FC_AFFINE4, FC_AFFINE8, FC_F8E4M3_BLOCKS } fc_blockwise_format;

// x [m, k], blocks [n, k], bias? [n], out [m, n]. The routines below read only the fields that concern them.
//
// A packed int8 or int16 layer in f32 may be `gated`. Its rows are then by turns a vector's worth of gates and one of
// values, and out is silu(gate) * value, [m, n / 2].
typedef struct {
    int64_t format, block_size, packed, n, k;
    int64_t dtype, bias_dtype, activation, m;
    int64_t index_dtype, indices, gated;
} fc_qmatmul_params;

typedef fc_qmatmul_params fc_quantize_params;             // w, blocks
typedef fc_qmatmul_params fc_dequantize_params;           // blocks, out (f32)
typedef fc_qmatmul_params fc_pack_blocks_params;          // blocks, packed
typedef fc_qmatmul_params fc_packed_block_rows_params;    // packed, indices, blocks
typedef fc_qmatmul_params fc_blockwise_matmul_params;     // x, codes, scales, bias?, out
typedef fc_qmatmul_params fc_nf4_quantize_params;         // w, absmax, codes
typedef fc_qmatmul_params fc_blockwise_dequantize_params; // codes, scales, out (f32)
typedef fc_qmatmul_params fc_int8_quantize_params;        // w, scales, codes
typedef fc_qmatmul_params fc_int8_dequantize_params;      // codes, scales, out (f32)
typedef fc_qmatmul_params fc_int8_pack_params;            // codes, packed
typedef fc_qmatmul_params fc_int8_rows_params;            // packed, indices, codes
typedef fc_qmatmul_params fc_int16_quantize_params;       // w, blocks
typedef fc_qmatmul_params fc_int16_dequantize_params;     // blocks, out (f32)
typedef fc_qmatmul_params fc_int16_matmul_params;         // x, blocks, bias?, residual?, out

// x, codes, scales [n], balance? [k], bias?, residual?, out. With a balance, x is first multiplied by it and rotated as
// `hadamard` does, in runs of `block_size`.
typedef fc_qmatmul_params fc_int8_matmul_params;

enum { FC_MOST_INTEGER_PRODUCT_DEPTH = 1 << 17 };

// x [m, k], codes (i8 [n, k]), x_zero (f32), x_scale? (f32), w_zero? (i32 [n]), offsets? (i32 [n]), scales? (f32 [n]),
// bias?, residual?, out. The sum of (x - x_zero) * (codes - w_zero), plus the offset, is exact in i32, where it wraps.
// With scales it becomes f32, and is scaled and finished as any layer's is. x holds bytes of `code_dtype`, or with an
// x_scale it is f32, and its codes are round(x / x_scale) + x_zero, saturated.
typedef struct {
    int64_t code_dtype, packed, activation, m, n, k;
} fc_integer_product_params;

// weight [n, k], packed, and if wanted one u8: whether it holds only values that the fast paths take. With `unpack`,
// the first two change places.
typedef struct {
    int64_t dtype, n, k, unpack;
    int64_t row, column; // the strides of a weight to pack
} fc_pack_params;

typedef enum { FC_BY_MATMUL, FC_BY_QMATMUL, FC_BY_BLOCKWISE_MATMUL, FC_BY_INT8_MATMUL, FC_BY_INT16_MATMUL } fc_product;

// x [tokens, k], or with `own_rows` [tokens, slots, k]; each expert's weight, end to end; their scales?; bias?
// [experts, n]; ids [tokens, slots]; out [tokens, slots, n]
typedef struct {
    int64_t product, format, block_size, packed, no_specials, rounding, dtype, weight_dtype, bias_dtype, index_dtype;
    int64_t experts, tokens, slots, own_rows, n, k;
    double scale; // 0 for none
} fc_grouped_linear_params;

// packed, indices, out (in the working type)
typedef struct {
    int64_t dtype, index_dtype, n, k, indices;
} fc_packed_rows_params;

// panels [ceil(n / width), k, width], indices, out [indices, k]
typedef struct {
    int64_t item_bytes, index_dtype, n, k, width, indices;
} fc_panel_rows_params;

// Where query 0 is: so that the last query meets the last live key, at key 0, or at the later of the two.
typedef enum { FC_BOTTOM_RIGHT, FC_TOP_LEFT, FC_BOTTOM_RIGHT_IF_KEYS_SUFFICE } fc_alignment;

// q, k, v, slopes?, mask?, sinks?, each example's live keys?, out, and if wanted lse (in the working type). A window of
// -1 is no limit. A `lengths_step` of 0 gives all the examples the first length.
typedef struct {
    int64_t dtype, kv_dtype;
    int64_t batch, heads, kv_heads, queries, keys, head_dim, value_dim, live_keys;
    int64_t alignment, window_left, window_right, mask_dtype, mask_broadcast, sinks_dtype, lengths_dtype, lengths_step;
    double scale, softcap; // 0 for no cap
    int64_t gradients;     // a bit each for q, k and v
    int64_t rounding;      // an fc_rounding for both products, where that is faster; int16 stands in for bf16
    // For a paged cache, which has a block size. If it is `ragged`, `queries` counts the whole batch's.
    int64_t block_size, blocks, table_width, table_dtype, ragged, query_lengths_dtype;
} fc_attention_params;

typedef fc_attention_params fc_attention_backward_params; // q, k, v, slopes?, mask?, grad, the gradients
// q, k, v, slopes?, table, sinks?, context lengths, query lengths?, out
typedef fc_attention_params fc_paged_attention_params;

// x, steps, rates, b, c, initial state?, y, and the last state (in the working type) unless it follows in y's buffer.
// The selective scan has a head for each channel, and a rate for each element of the state.
typedef struct {
    int64_t dtype, initial_dtype, batch, length, heads, head_dim, state_dim, groups, softplus;
} fc_scan_params;

typedef fc_scan_params fc_selective_scan_params;
typedef fc_scan_params fc_ssd_scan_params;

// q and k [batch, length, key_heads, key_dim], v [batch, length, heads, value_dim], g and beta [batch, length, heads],
// initial state?, out, and if wanted the last state. States are [batch, heads, key_dim, value_dim] in the working type.
typedef struct {
    int64_t dtype, gate_dtype, beta_dtype, batch, length, key_heads, heads, key_dim, value_dim, l2norm;
    double scale;
} fc_delta_rule_params;

// A GRU's reset gate multiplies the state's product, or with FC_GRU_RESET_FIRST the state itself.
typedef enum { FC_LSTM, FC_GRU, FC_GRU_RESET_FIRST } fc_cell;

// inputs [length, batch, directions, gates * hidden], weight [directions, gates * hidden, hidden], bias?, h?, c?,
// lengths?, out [length, batch, directions, hidden], last h?, last c?. The inputs are each gate's terms from x, in
// `input_dtype`. A second direction runs backwards, and with `reverse` so does the only one.
typedef struct {
    int64_t cell, dtype, input_dtype, index_dtype, packed, reverse, length, batch, directions, hidden;
} fc_recurrence_params;

// x, weight, bias?, state?, out. `length` is the output's. If x is `padded`, it begins with its own history.
typedef struct {
    int64_t dtype, activation, batch, channels, length, taps, padded;
} fc_causal_conv_params;

// The partitions of an accelerator's memory, which the Pool engine and the partition tiles of convolutions model.
enum { FC_PARTITIONS = 128 };

// A 3x3 convolution with fewer input or output channels gains nothing from Winograd's method.
enum { FC_LEAST_WINOGRAD_CHANNELS = 16 };

// x, weight, bias?, Winograd's transformed weight?, the weight's panels?, out. Shapes are in the order batch, channel,
// height, width, and an order lists those axes as they lie, from the outermost. `tile_rows`, unless 0, sums in
// partition tiles.
typedef struct {
    int64_t dtype, activation, transposed, winograd, tile_rows, groups;
    int64_t no_specials; // as `pack` found the panels
    // An fc_rounding that the panels and the transformed weight have had, and that f32 x may have. In bf16 the latter
    // holds pairs of channels. In int16 both hold blocks of channels for each tap or point.
    int64_t rounding;
    int64_t x_shape[4], w_shape[4], out_shape[4], x_order[4], w_order[4], out_order[4];
    int64_t stride[2], before[2], after[2], dilation[2];
} fc_conv_params;

typedef fc_conv_params fc_conv_weight_gradient_params; // x, the output's gradient, the weight's

// weight [outputs, inputs, 3, 3], transformed [16, outputs, inputs] (in the working type), or `packed` for `conv`. With
// that, and if wanted, one u8: whether the weight masks pixels, and so must take the plain sum.
typedef struct {
    int64_t dtype, outputs, inputs, packed;
} fc_winograd_filters_params;

// x, out
typedef struct {
    int64_t dtype, planes, size[2], pooled[2], kernel[2], stride[2], padding[2], propagate_nan;
    int64_t channels; // unless 0, this many planes are interleaved. Not for the gradient
} fc_max_pool_params;

typedef fc_max_pool_params fc_max_pool_backward_params; // x, grad, out

typedef enum { FC_AVERAGE, FC_ADAPTIVE, FC_NEAREST, FC_BILINEAR, FC_BICUBIC } fc_resampling;

// input [planes, size], out [planes, resampled]. If it is `transposed`, they change places, which gives the gradient.
typedef struct {
    int64_t dtype, method, planes, size[2], resampled[2], transposed, align_corners;
    int64_t kernel[2], stride[2], padding[2], counts_padding; // for FC_AVERAGE
} fc_resample_params;

// A walk through each lane's partition of a Pool-engine memory. `offset` is the byte at which the first lane's starts.
typedef struct {
    int64_t dtype, partition_bytes, offset, steps[4], nums[4];
} fc_lane_walk;

// Every buffer but a memory is f32. `counts` are copied into the statistics.
typedef struct {
    int64_t lanes, transposed;
    fc_lane_walk x, dy;
    double counts[2];
} fc_bundle_params;

typedef fc_bundle_params fc_bundle_load_params;      // memory, out [lanes, count]
typedef fc_bundle_params fc_bundle_store_params;     // values [lanes, count], memory
typedef fc_bundle_params fc_bn_stats_params;         // memory, out [lanes, 6]
typedef fc_bundle_params fc_bn_aggregate_params;     // memory, out [lanes, 2]
typedef fc_bundle_params fc_bn_gradient_sums_params; // x's memory, dy's, means and inverses [2, lanes], out [lanes, 3]
typedef fc_bundle_params fc_bn_backprop_params;      // x's memory, dy's, latches [lanes, 5], out [lanes, count]

// data, out [parts, 2] in f64. With `part_bytes` each part reads that much of the data, and otherwise it multiplies.
typedef struct {
    int64_t dtype, integers, parts, part_bytes, rounds;
} fc_probe_params;

enum { FC_MOST_TERMS_IN_A_STEP = 32 };

// a [matrices, m, k], b [matrices, k, n], c and out [matrices, m, n], all f32. fuelcpu/check/_matrix_units.py explains
// the unit's parameters. A sum overflows where a float type with that least exponent does.
typedef struct {
    int64_t matrices, m, n, k, chain_terms, split_terms, a_least_exponent, b_least_exponent;
    int64_t block, window, kept, least_top_exponent, rounds, sum_least_exponent;
} fc_matrix_unit_params;
