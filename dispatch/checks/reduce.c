#include "dispatch/checks/check.h"

void fc_check_arg_extreme(checker *c, const fc_arg_extreme_params *p) {
    expect_buffers(c, 2);
    expect_number(c, p->dtype);
    expect_range(c, "the axis's length", p->length, 1, UINT32_MAX);
    expect_input(c, 0, PRODUCT(c, p->outer, p->length, p->inner, dtype_size(p->dtype)));
    expect_output(c, 1, PRODUCT(c, p->outer, p->inner, 4), 0);
}

static int64_t whole_bytes(checker *c, const fc_reduce_params *p) {
    return PRODUCT(c, checked_product(c, p->shape, p->rank), dtype_size(p->dtype));
}

static int64_t reduced_bytes(checker *c, const fc_reduce_params *p) {
    return PRODUCT(c, broadcast_count(c, p->shape, p->rank, p->reduced), dtype_size(p->dtype));
}

void fc_check_reduce(checker *c, const fc_reduce_params *p) {
    if (!expect_buffers(c, 2) || !expect_number(c, p->dtype) || !expect_rank(c, p->rank)) return;
    expect_range(c, "the reduction", p->op, FC_SUM, p->dtype == FC_U8 ? FC_ALL : FC_MIN);
    if (p->op == FC_MEAN) expect_float(c, p->dtype);
    for (int axis = 0; p->op == FC_MEAN && axis < p->rank; axis++)
        REQUIRE(c, p->shape[axis] || !(p->reduced >> axis & 1), "axis %d has size 0, expected at least 1 for a mean",
                axis);
    expect_input(c, 0, whole_bytes(c, p));
    expect_view(c, 0, p->shape, p->rank, 0, dtype_size(p->dtype));
    expect_output(c, 1, reduced_bytes(c, p), 0);
}

void fc_check_max_backward(checker *c, const fc_max_backward_params *p) {
    if (!expect_buffers(c, 3) || !expect_float(c, p->dtype) || !expect_rank(c, p->rank)) return;
    expect_input(c, 0, whole_bytes(c, p));
    expect_input(c, 1, reduced_bytes(c, p));
    expect_output(c, 2, whole_bytes(c, p), 0);
}

void fc_check_cumsum(checker *c, const fc_cumsum_params *p) {
    expect_number(c, p->dtype);
    expect_same_size(c, 1, PRODUCT(c, p->outer, p->length, p->inner, dtype_size(p->dtype)), true);
}
