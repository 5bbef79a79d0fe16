#include "dispatch/checks/check.h"

void fc_check_softmax(checker *c, const fc_softmax_params *p) {
    expect_buffers(c, 2);
    expect_float(c, p->dtype);
    int64_t bytes = PRODUCT(c, p->rows, p->width, dtype_size(p->dtype));
    expect_input(c, 0, bytes);
    expect_output(c, 1, bytes, 1);
}

void fc_check_norm(checker *c, const fc_norm_params *p) {
    expect_buffers(c, 5);
    expect_float(c, p->dtype);
    expect_companion(c, "weight", p->weight_dtype, p->dtype);
    expect_companion(c, "bias", p->bias_dtype, p->dtype);
    REQUIRE(c, p->eps >= 0, "eps is %g, expected at least 0", p->eps);
    int64_t bytes = PRODUCT(c, p->rows, p->width, dtype_size(p->dtype));
    expect_input(c, 0, bytes);
    expect_optional(c, 1, bytes);
    expect_optional(c, 2, PRODUCT(c, p->width, dtype_size(p->weight_dtype)));
    expect_optional(c, 3, PRODUCT(c, p->width, dtype_size(p->bias_dtype)));
    expect_output(c, 4, bytes, 3);
}

void fc_check_rope(checker *c, const fc_rope_params *p) {
    if (!expect_buffers(c, 5) || !expect_float(c, p->dtype) || !expect_range(c, "the rank", p->rank, 1, FC_MAX_RANK))
        return;
    REQUIRE(c, p->head_dim % 2 == 0, "head_dim is %" PRId64 ", expected an even number", p->head_dim);
    int64_t bytes = PRODUCT(c, checked_product(c, p->shape, p->rank), p->head_dim, dtype_size(p->dtype));
    int64_t table_bytes = PRODUCT(c, p->table_rows, p->head_dim, dtype_size(p->dtype)), seq = p->shape[p->rank - 1];
    expect_input(c, 0, bytes);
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
