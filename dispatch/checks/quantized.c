#include "dispatch/call.h"
#include "dispatch/checks/check.h"
#include "kernels/quantized/geometry.h"

int64_t fc_block_size(fc_block_format format) { return BLOCK_FORMATS[format].size; }
int64_t fc_block_bytes(fc_block_format format, int packed) {
    return packed ? packed_fields_of(BLOCK_FORMATS[format]).bytes : BLOCK_FORMATS[format].bytes;
}

static int64_t weight_bytes(checker *c, int64_t format, int64_t n, int64_t k, bool packed) {
    if (!expect_range(c, "the format", format, FC_Q4_0, FC_TQ2_0)) return 0;
    int64_t size = fc_block_size(format), rows = PRODUCT(c, n);
    REQUIRE(c, k % size == 0, "k is %" PRId64 ", expected a multiple of the block's %" PRId64, k, size);
    return PRODUCT(c, packed ? round_up(rows, fc_quantized_panel_width(FC_BY_QMATMUL)) : rows, k / size,
                   fc_block_bytes(format, packed));
}

static void expect_narrow_or_f32(checker *c, int64_t dtype) { expect_companion(c, "the float operand", dtype, FC_F32); }

// The activations in the first slot, the bias in its own, and the output in the last.
static void expect_layer(checker *c, const fc_qmatmul_params *p, int64_t bias, bool may_be_gated) {
    REQUIRE(c, !p->gated || (may_be_gated && p->packed && p->dtype == FC_F32 && p->n % (fc_vector_bytes() / 2) == 0),
            "this layer cannot be gated");
    expect_narrow_or_f32(c, p->dtype);
    expect_companion(c, "bias", p->bias_dtype, p->dtype);
    expect_range(c, "the activation", p->activation, 0, FC_ACTIVATIONS - 1);
    expect_input(c, 0, PRODUCT(c, p->m, p->k, dtype_size(p->dtype)));
    expect_optional(c, bias, PRODUCT(c, p->n, dtype_size(p->bias_dtype)));
    expect_output(c, c->frame.count - 1, PRODUCT(c, p->m, p->gated ? p->n / 2 : p->n, dtype_size(p->dtype)), 0);
}

void fc_check_qmatmul(checker *c, const fc_qmatmul_params *p) {
    expect_buffers(c, 4);
    expect_input(c, 1, weight_bytes(c, p->format, p->n, p->k, p->packed));
    expect_layer(c, p, 2, false);
}

void fc_check_quantize(checker *c, const fc_quantize_params *p) {
    expect_buffers(c, 2);
    expect_narrow_or_f32(c, p->dtype);
    expect_range(c, "the format", p->format, FC_Q4_0, FC_MXFP4);
    expect_input(c, 0, PRODUCT(c, p->n, p->k, dtype_size(p->dtype)));
    expect_output(c, 1, weight_bytes(c, p->format, p->n, p->k, false), 0);
}

void fc_check_dequantize(checker *c, const fc_dequantize_params *p) {
    expect_buffers(c, 2);
    expect_input(c, 0, weight_bytes(c, p->format, p->n, p->k, false));
    expect_output(c, 1, PRODUCT(c, p->n, p->k, 4), 0);
}

void fc_check_pack_blocks(checker *c, const fc_pack_blocks_params *p) {
    expect_buffers(c, 2);
    expect_input(c, 0, weight_bytes(c, p->format, p->n, p->k, false));
    expect_output(c, 1, weight_bytes(c, p->format, p->n, p->k, true), 0);
}

void fc_check_packed_block_rows(checker *c, const fc_packed_block_rows_params *p) {
    expect_buffers(c, 3);
    expect_input(c, 0, weight_bytes(c, p->format, p->n, p->k, true));
    expect_indices(c, 1, p->index_dtype, p->indices, p->n);
    expect_output(c, 2, weight_bytes(c, p->format, p->indices, p->k, false), 0);
}

// The size of the codes, and in `scales` that of the scales.
static int64_t blockwise_bytes(checker *c, int64_t format, int64_t n, int64_t k, int64_t block_size, bool packed,
                               int64_t *scales) {
    int64_t rows = round_up(PRODUCT(c, n), packed ? fc_quantized_panel_width(FC_BY_BLOCKWISE_MATMUL) : 1);
    expect_range(c, "block_size", block_size, 1, INT64_MAX);
    if (!expect_range(c, "the format", format, FC_NF4, FC_F8E4M3_BLOCKS)) return *scales = 0;
    const int together = codes_in_a_byte(format);
    REQUIRE(c, k > 0 && k % together == 0 && (format == FC_NF4 ? k % block_size == 0 : block_size <= k),
            "k is %" PRId64 ", expected a positive even multiple of block_size, %" PRId64, k, block_size);
    *scales = ok(c) ? PRODUCT(c, rows, (k - 1) / block_size + 1, floats_in_a_block(format), 4) : 0;
    return PRODUCT(c, rows, k / together);
}

// Checks the scales in `slot`, and returns the size of the codes.
static int64_t expect_block_scales(checker *c, int64_t slot, const fc_qmatmul_params *p) {
    int64_t scales;
    const int64_t codes = blockwise_bytes(c, p->format, p->n, p->k, p->block_size, p->packed, &scales);
    expect_input(c, slot, scales);
    return codes;
}

void fc_check_blockwise_matmul(checker *c, const fc_blockwise_matmul_params *p) {
    expect_buffers(c, 5);
    expect_input(c, 1, expect_block_scales(c, 2, p));
    expect_layer(c, p, 3, false);
}

void fc_check_nf4_quantize(checker *c, const fc_nf4_quantize_params *p) {
    expect_buffers(c, 3);
    expect_narrow_or_f32(c, p->dtype);
    expect_input(c, 0, PRODUCT(c, p->n, p->k, dtype_size(p->dtype)));
    expect_range(c, "the format", p->format, FC_NF4, FC_NF4);
    expect_output(c, 2, expect_block_scales(c, 1, p), 0);
}

void fc_check_blockwise_dequantize(checker *c, const fc_blockwise_dequantize_params *p) {
    expect_buffers(c, 3);
    expect_input(c, 0, expect_block_scales(c, 1, p));
    expect_output(c, 2, PRODUCT(c, p->n, p->k, 4), 0);
}

static int64_t int8_bytes(checker *c, int64_t n, int64_t k, bool packed) {
    if (PRODUCT(c, n, k) == 0) return 0;
    return packed ? PRODUCT(c, round_up(n, fc_quantized_panel_width(FC_BY_INT8_MATMUL)), round_up(k, 4)) : n * k;
}

void fc_check_int8_matmul(checker *c, const fc_int8_matmul_params *p) {
    if (!expect_buffers(c, 7)) return;
    expect_input(c, 1, int8_bytes(c, p->n, p->k, p->packed));
    expect_input(c, 2, PRODUCT(c, p->n, 4));
    if (c->frame.buffers[3].data) expect_rotation(c, p->block_size, p->k);
    expect_optional(c, 3, PRODUCT(c, p->k, 4));
    REQUIRE(c, !c->frame.buffers[5].data || p->dtype == FC_F32, "a residual takes f32");
    expect_optional(c, 5, PRODUCT(c, p->m, p->n, 4));
    expect_layer(c, p, 4, !c->frame.buffers[5].data);
}

void fc_check_integer_product(checker *c, const fc_integer_product_params *p) {
    enum { X, CODES, X_ZERO, X_SCALE, W_ZERO, OFFSETS, SCALES, BIAS, RESIDUAL, OUT };
    if (!expect_buffers(c, OUT + 1)) return;
    const fc_buffer *given = c->frame.buffers;
    REQUIRE(c, p->code_dtype == FC_U8 || p->code_dtype == FC_I8, "the codes' type is neither u8 nor i8");
    REQUIRE(c, given[SCALES].data || !(given[BIAS].data || given[RESIDUAL].data || p->activation),
            "integer sums take no bias, residual or activation");
    expect_range(c, "the activation", p->activation, 0, FC_ACTIVATIONS - 1);
    expect_range(c, "k", p->k, 1, FC_MOST_INTEGER_PRODUCT_DEPTH);
    expect_input(c, X, PRODUCT(c, p->m, p->k, given[X_SCALE].data ? 4 : 1));
    expect_input(c, CODES, int8_bytes(c, p->n, p->k, p->packed));
    expect_input(c, X_ZERO, 4);
    expect_optional(c, X_SCALE, 4);
    for (int slot = W_ZERO; slot <= BIAS; slot++) expect_optional(c, slot, PRODUCT(c, p->n, 4));
    expect_optional(c, RESIDUAL, PRODUCT(c, p->m, p->n, 4));
    expect_output(c, OUT, PRODUCT(c, p->m, p->n, 4), 0);
}

void fc_check_int8_quantize(checker *c, const fc_int8_quantize_params *p) {
    expect_buffers(c, 3);
    expect_narrow_or_f32(c, p->dtype);
    expect_input(c, 0, PRODUCT(c, p->n, p->k, dtype_size(p->dtype)));
    expect_input(c, 1, PRODUCT(c, p->n, 4));
    expect_output(c, 2, PRODUCT(c, p->n, p->k), 0);
}

void fc_check_int8_dequantize(checker *c, const fc_int8_dequantize_params *p) {
    expect_buffers(c, 3);
    expect_input(c, 0, PRODUCT(c, p->n, p->k));
    expect_input(c, 1, PRODUCT(c, p->n, 4));
    expect_output(c, 2, PRODUCT(c, p->n, p->k, 4), 0);
}

void fc_check_int8_pack(checker *c, const fc_int8_pack_params *p) {
    expect_buffers(c, 2);
    expect_input(c, 0, PRODUCT(c, p->n, p->k));
    expect_output(c, 1, int8_bytes(c, p->n, p->k, true), 0);
}

void fc_check_int8_rows(checker *c, const fc_int8_rows_params *p) {
    expect_buffers(c, 3);
    expect_input(c, 0, int8_bytes(c, p->n, p->k, true));
    expect_indices(c, 1, p->index_dtype, p->indices, p->n);
    expect_output(c, 2, PRODUCT(c, p->indices, p->k), 0);
}

static int64_t int16_bytes(checker *c, int64_t n, int64_t k, int64_t block_size, bool packed) {
    REQUIRE(c, block_size == FC_INT16_BLOCK || block_size == FC_INT16_FILTER_BLOCK,
            "block_size is %" PRId64 ", expected %d or %d", block_size, FC_INT16_FILTER_BLOCK, FC_INT16_BLOCK);
    if (PRODUCT(c, n, k) == 0 || !ok(c)) return 0;
    return PRODUCT(c, round_up(n, packed ? fc_quantized_panel_width(FC_BY_INT16_MATMUL) : 1),
                   int16_words(k, block_size), 4);
}

void fc_check_int16_matmul(checker *c, const fc_int16_matmul_params *p) {
    if (!expect_buffers(c, 5)) return;
    expect_input(c, 1, int16_bytes(c, p->n, p->k, p->block_size, p->packed));
    REQUIRE(c, !c->frame.buffers[3].data || p->dtype == FC_F32, "a residual takes f32");
    expect_optional(c, 3, PRODUCT(c, p->m, p->n, 4));
    expect_layer(c, p, 2, !c->frame.buffers[3].data);
}

void fc_check_int16_quantize(checker *c, const fc_int16_quantize_params *p) {
    expect_buffers(c, 2);
    expect_narrow_or_f32(c, p->dtype);
    expect_input(c, 0, PRODUCT(c, p->n, p->k, dtype_size(p->dtype)));
    expect_output(c, 1, int16_bytes(c, p->n, p->k, p->block_size, false), 0);
}

void fc_check_int16_dequantize(checker *c, const fc_int16_dequantize_params *p) {
    expect_buffers(c, 2);
    expect_input(c, 0, int16_bytes(c, p->n, p->k, p->block_size, false));
    expect_output(c, 1, PRODUCT(c, p->n, p->k, 4), 0);
}

// One expert's codes, and in `extra` its scales.
static int64_t expert_bytes(checker *c, const fc_grouped_linear_params *p, int64_t *extra) {
    if (p->product == FC_BY_MATMUL) {
        expect_companion(c, "w", p->weight_dtype, p->dtype == FC_BF16 || p->dtype == FC_F16 ? FC_F32 : p->dtype);
        const int64_t rows = round_up(PRODUCT(c, p->n), ok(c) && p->packed ? fc_panel_width(p->weight_dtype) : 1);
        return PRODUCT(c, rows, p->k, dtype_size(p->weight_dtype));
    }
    expect_narrow_or_f32(c, p->dtype);
    if (p->product == FC_BY_QMATMUL) return weight_bytes(c, p->format, p->n, p->k, p->packed);
    if (p->product == FC_BY_BLOCKWISE_MATMUL)
        return blockwise_bytes(c, p->format, p->n, p->k, p->block_size, p->packed, extra);
    if (p->product == FC_BY_INT16_MATMUL) return int16_bytes(c, p->n, p->k, p->block_size, p->packed);
    *extra = PRODUCT(c, p->n, 4);
    return int8_bytes(c, p->n, p->k, p->packed);
}

void fc_check_grouped_linear(checker *c, const fc_grouped_linear_params *p) {
    if (!expect_buffers(c, 6) || !expect_float(c, p->dtype)) return;
    if (!expect_range(c, "the product", p->product, FC_BY_MATMUL, FC_BY_INT16_MATMUL)) return;
    expect_companion(c, "bias", p->bias_dtype, p->dtype);
    int64_t extra = 0;
    const int64_t pairs = PRODUCT(c, p->tokens, p->slots), bytes = expert_bytes(c, p, &extra);
    expect_input(c, 0, PRODUCT(c, p->own_rows ? pairs : p->tokens, p->k, dtype_size(p->dtype)));
    expect_input(c, 1, PRODUCT(c, p->experts, bytes));
    (extra ? expect_input : expect_optional)(c, 2, PRODUCT(c, p->experts, extra));
    expect_optional(c, 3, PRODUCT(c, p->experts, p->n, dtype_size(p->bias_dtype)));
    expect_indices(c, 4, p->index_dtype, pairs, p->experts);
    expect_output(c, 5, PRODUCT(c, pairs, p->n, dtype_size(p->dtype)), 0);
}
