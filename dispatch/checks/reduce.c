#include "dispatch/checks/check.h"

void fc_check_arg_extreme(checker *c, const fc_arg_extreme_params *p) {
    expect_buffers(c, 2);
    expect_number(c, p->dtype);
    expect_bytes_if_bool(c, p->from_bool, p->dtype);
    expect_range(c, "the axis's length", p->length, 1, UINT32_MAX);
    expect_input(c, 0, PRODUCT(c, p->outer, p->length, p->inner, dtype_size(p->dtype)));
    expect_output(c, 1, PRODUCT(c, p->outer, p->inner, 4), 0);
}

// Gives the bytes of each result.
static int64_t expect_widening(checker *c, int64_t dtype, bool sums, int64_t widens, int64_t from_bool) {
    expect_range(c, "widens", widens, from_bool != 0, sums && is_integer(dtype));
    expect_bytes_if_bool(c, from_bool, dtype);
    return widens ? 8 : dtype_size(dtype);
}

static int64_t whole_bytes(checker *c, const fc_reduce_params *p) {
    return PRODUCT(c, checked_product(c, p->shape, p->rank), dtype_size(p->dtype));
}

static int64_t reduced_bytes(checker *c, const fc_reduce_params *p) {
    const int64_t size = expect_widening(c, p->dtype, p->op == FC_SUM, p->widens, p->from_bool);
    return PRODUCT(c, broadcast_count(c, p->shape, p->rank, p->reduced), size);
}

static void expect_terms(checker *c, const int64_t *shape, int64_t rank, int64_t reduced, const char *result) {
    for (int axis = 0; axis < rank; axis++)
        REQUIRE(c, shape[axis] || !(reduced >> axis & 1), "axis %d has size 0, expected at least 1 for %s", axis,
                result);
}

void fc_check_reduce(checker *c, const fc_reduce_params *p) {
    if (!expect_buffers(c, 2) || !expect_number(c, p->dtype) || !expect_rank(c, p->rank)) return;
    expect_range(c, "the reduction", p->op, FC_SUM, p->dtype == FC_U8 ? FC_ALL : FC_MIN);
    if (p->op == FC_MEAN) expect_float(c, p->dtype);
    if (p->op == FC_MEAN) expect_terms(c, p->shape, p->rank, p->reduced, "a mean");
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
    if (!expect_buffers(c, 2) || !expect_number(c, p->dtype)) return;
    const int64_t size = dtype_size(p->dtype), out_size = expect_widening(c, p->dtype, true, p->widens, p->from_bool);
    expect_input(c, 0, PRODUCT(c, p->outer, p->length, p->inner, size));
    expect_output(c, 1, PRODUCT(c, p->outer, p->length, p->inner, out_size), size == out_size);
}

void fc_check_variance(checker *c, const fc_variance_params *p) {
    if (!expect_buffers(c, 2) || !expect_float(c, p->dtype) || !expect_rank(c, p->rank)) return;
    c->wide = true;
    expect_terms(c, p->shape, p->rank, p->reduced, "a variance");
    expect_input(c, 0, PRODUCT(c, checked_product(c, p->shape, p->rank), dtype_size(p->dtype)));
    expect_output(c, 1, PRODUCT(c, broadcast_count(c, p->shape, p->rank, p->reduced), dtype_size(p->dtype)), 0);
}
