#include "dispatch/checks/check.h"
#include "native/indices.h"

static int64_t rows_bytes(checker *c, int64_t dtype, int64_t rows, int64_t width) {
    expect_float(c, dtype);
    expect_rows(c, ~0u, width, dtype);
    return PRODUCT(c, rows, width, dtype_size(dtype));
}

static void expect_eps(checker *c, double eps) { REQUIRE(c, eps >= 0, "eps is %g, expected at least 0", eps); }

void fc_check_softmax(checker *c, const fc_softmax_params *p) {
    expect_same_size(c, 1, rows_bytes(c, p->dtype, p->rows, p->width), true);
}

void fc_check_column_softmax(checker *c, const fc_column_softmax_params *p) {
    expect_same_size(c, 1, rows_bytes(c, p->dtype, PRODUCT(c, p->outer, p->length), p->inner), true);
}

void fc_check_softmax_backward(checker *c, const fc_softmax_backward_params *p) {
    expect_same_size(c, 2, rows_bytes(c, p->dtype, p->rows, p->width), true);
}

static void expect_logits_and_targets(checker *c, const fc_cross_entropy_params *p) {
    expect_buffers(c, 3);
    expect_integer(c, p->index_dtype);
    expect_range(c, "reduction_tag", p->reduction, FC_LOSS_MEAN, FC_LOSS_NONE);
    expect_input(c, 0, rows_bytes(c, p->dtype, p->rows, p->width));
    expect_input(c, 1, PRODUCT(c, p->rows, dtype_size(p->index_dtype)));
    if (ok(c) && p->width > 0) c->status = fc_check_indices(&c->frame, 1, p->index_dtype, p->width, &p->ignore_index);
}

void fc_check_cross_entropy(checker *c, const fc_cross_entropy_params *p) {
    expect_logits_and_targets(c, p);
    expect_output(c, 2, PRODUCT(c, p->reduction == FC_LOSS_NONE ? p->rows : 1, 4), 0);
}

void fc_check_cross_entropy_backward(checker *c, const fc_cross_entropy_backward_params *p) {
    expect_logits_and_targets(c, p);
    expect_output(c, 2, rows_bytes(c, p->dtype, p->rows, p->width), 1);
}

void fc_check_norm_backward(checker *c, const fc_norm_backward_params *p) {
    expect_eps(c, p->eps);
    expect_same_size(c, 2, rows_bytes(c, p->dtype, p->rows, p->width), true);
}

void fc_check_norm(checker *c, const fc_norm_params *p) {
    expect_buffers(c, 5);
    expect_companion(c, "weight", p->weight_dtype, p->dtype);
    expect_companion(c, "bias", p->bias_dtype, p->dtype);
    expect_eps(c, p->eps);
    int64_t bytes = rows_bytes(c, p->dtype, p->rows, p->width);
    expect_input(c, 0, bytes);
    expect_optional(c, 1, bytes);
    expect_optional(c, 2, PRODUCT(c, p->width, dtype_size(p->weight_dtype)));
    expect_optional(c, 3, PRODUCT(c, p->width, dtype_size(p->bias_dtype)));
    expect_output(c, 4, bytes, 3);
}

void expect_rotation(checker *c, int64_t size, int64_t width) {
    REQUIRE(c, (size == 32 || size == 64 || size == 128) && width % size == 0,
            "size is %" PRId64 ", expected 32, 64 or 128, and a divisor of the rows' %" PRId64, size, width);
}

void fc_check_hadamard(checker *c, const fc_hadamard_params *p) {
    expect_buffers(c, 3);
    expect_rotation(c, p->size, p->width);
    const int64_t bytes = rows_bytes(c, p->dtype, p->rows, p->width);
    expect_input(c, 0, bytes);
    expect_optional(c, 1, PRODUCT(c, p->width, dtype_size(p->dtype)));
    expect_output(c, 2, bytes, 1);
}

void fc_check_rope(checker *c, const fc_rope_params *p) {
    if (!expect_buffers(c, 5) || !expect_float(c, p->dtype) || !expect_range(c, "the rank", p->rank, 1, FC_MAX_RANK))
        return;
    REQUIRE(c, p->head_dim % 2 == 0, "head_dim is %" PRId64 ", expected an even number", p->head_dim);
    int64_t bytes = PRODUCT(c, checked_product(c, p->shape, p->rank), p->head_dim, dtype_size(p->dtype));
    int64_t table_bytes = PRODUCT(c, p->table_rows, p->head_dim, dtype_size(p->dtype)), seq = p->shape[p->rank - 1];
    expect_input(c, 0, bytes);
    expect_rows(c, ~0u, p->head_dim, p->dtype);
    expect_input(c, 1, table_bytes);
    expect_input(c, 2, table_bytes);
    if (c->frame.buffers[3].data)
        expect_indices(c, 3, p->index_dtype, broadcast_count(c, p->shape, p->rank, p->positions_broadcast),
                       p->table_rows);
    else
        REQUIRE(c, bytes == 0 || p->table_rows == seq, "the tables have %" PRId64 " rows, expected %" PRId64,
                p->table_rows, seq);
    expect_output(c, 4, bytes, 1);
}
