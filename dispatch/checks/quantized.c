#include "dispatch/call.h"
#include "dispatch/checks/check.h"
#include "kernels/quantized/geometry.h"

int64_t fc_block_size(fc_block_format format) { return BLOCK_FORMATS[format].size; }
int64_t fc_block_bytes(fc_block_format format, int packed) {
    return packed ? packed_fields_of(BLOCK_FORMATS[format]).bytes : BLOCK_FORMATS[format].bytes;
}

static int64_t weight_bytes(checker *c, int64_t format, int64_t n, int64_t k, bool packed) {
    if (!expect_range(c, "the format", format, FC_Q4_0, FC_Q6_K)) return 0;
    int64_t size = fc_block_size(format), rows = PRODUCT(c, n);
    REQUIRE(c, k % size == 0, "k is %" PRId64 ", expected a multiple of the block's %" PRId64, k, size);
    return PRODUCT(c, packed ? round_up(rows, fc_vector_bytes() / 4) : rows, k / size, fc_block_bytes(format, packed));
}

static void expect_narrow_or_f32(checker *c, int64_t dtype) { expect_companion(c, "the float operand", dtype, FC_F32); }

// The activations in slot 0, and the bias and output in the last two.
static void expect_layer(checker *c, const fc_qmatmul_params *p) {
    expect_narrow_or_f32(c, p->dtype);
    expect_companion(c, "bias", p->bias_dtype, p->dtype);
    expect_range(c, "the activation", p->activation, 0, FC_ACTIVATIONS - 1);
    expect_input(c, 0, PRODUCT(c, p->m, p->k, dtype_size(p->dtype)));
    expect_optional(c, c->frame.count - 2, PRODUCT(c, p->n, dtype_size(p->bias_dtype)));
    expect_output(c, c->frame.count - 1, PRODUCT(c, p->m, p->n, dtype_size(p->dtype)), 0);
}

void fc_check_qmatmul(checker *c, const fc_qmatmul_params *p) {
    expect_buffers(c, 4);
    expect_input(c, 1, weight_bytes(c, p->format, p->n, p->k, p->packed));
    expect_layer(c, p);
}

void fc_check_quantize(checker *c, const fc_quantize_params *p) {
    expect_buffers(c, 2);
    expect_narrow_or_f32(c, p->dtype);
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

// Checks the scales in `slot`, and returns the size of the codes.
static int64_t expect_absmax(checker *c, int64_t slot, const fc_qmatmul_params *p) {
    int64_t rows = round_up(PRODUCT(c, p->n), p->packed ? fc_vector_bytes() : 1);
    expect_range(c, "block_size", p->block_size, 1, INT64_MAX);
    REQUIRE(c, p->k > 0 && p->k % 2 == 0 && p->k % p->block_size == 0,
            "k is %" PRId64 ", expected a positive even multiple of block_size, %" PRId64, p->k, p->block_size);
    if (ok(c)) expect_input(c, slot, PRODUCT(c, rows, p->k / p->block_size, 4));
    return PRODUCT(c, rows, p->k / 2);
}

void fc_check_nf4_matmul(checker *c, const fc_nf4_matmul_params *p) {
    expect_buffers(c, 5);
    expect_input(c, 1, expect_absmax(c, 2, p));
    expect_layer(c, p);
}

void fc_check_nf4_quantize(checker *c, const fc_nf4_quantize_params *p) {
    expect_buffers(c, 3);
    expect_narrow_or_f32(c, p->dtype);
    expect_input(c, 0, PRODUCT(c, p->n, p->k, dtype_size(p->dtype)));
    expect_output(c, 2, expect_absmax(c, 1, p), 0);
}

void fc_check_nf4_dequantize(checker *c, const fc_nf4_dequantize_params *p) {
    expect_buffers(c, 3);
    expect_input(c, 0, expect_absmax(c, 1, p));
    expect_output(c, 2, PRODUCT(c, p->n, p->k, 4), 0);
}

static int64_t int8_bytes(checker *c, int64_t n, int64_t k, bool packed) {
    if (PRODUCT(c, n, k) == 0) return 0;
    return packed ? PRODUCT(c, round_up(n, fc_panel_width(FC_F32)), round_up(k, 4)) : n * k;
}

void fc_check_int8_matmul(checker *c, const fc_int8_matmul_params *p) {
    expect_buffers(c, 5);
    expect_input(c, 1, int8_bytes(c, p->n, p->k, p->packed));
    expect_input(c, 2, PRODUCT(c, p->n, 4));
    expect_layer(c, p);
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
