#include "dispatch/checks/check.h"

void fc_check_arg_extreme(checker *c, const fc_arg_extreme_params *p) {
    expect_buffers(c, 2);
    expect_float(c, p->dtype);
    expect_range(c, "the axis's length", p->length, 1, UINT32_MAX);
    expect_input(c, 0, PRODUCT(c, p->outer, p->length, p->inner, dtype_size(p->dtype)));
    expect_output(c, 1, PRODUCT(c, p->outer, p->inner, 4), 0);
}
