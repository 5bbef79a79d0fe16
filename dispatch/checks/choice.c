#include <math.h>

#include "dispatch/checks/check.h"

static void expect_choices(checker *c, int64_t dtype, int64_t rows, int64_t width) {
    expect_float(c, dtype);
    expect_range(c, "the last axis's length", width, 0, UINT32_MAX);
    expect_input(c, 0, PRODUCT(c, rows, width, dtype_size(dtype)));
    expect_rows(c, 1, width, dtype);
}

void fc_check_top_k(checker *c, const fc_top_k_params *p) {
    if (!expect_results(c, 1, 2)) return;
    expect_choices(c, p->dtype, p->rows, p->width);
    expect_range(c, "k", p->k, 0, p->width);
    REQUIRE(c, !p->of_integers || p->dtype == FC_F64, "integers must have 64 bits");
    expect_output(c, 1, PRODUCT(c, p->rows, p->k, dtype_size(p->dtype)), 0);
    expect_further(c, 2, PRODUCT(c, p->rows, p->k, 4));
}

void fc_check_sample(checker *c, const fc_sample_params *p) {
    if (!expect_buffers(c, 3)) return;
    expect_choices(c, p->dtype, p->rows, p->width);
    expect_range(c, "the last axis's length", p->width, 1, UINT32_MAX);
    REQUIRE(c, p->temperature >= 0 && p->temperature < INFINITY,
            "temperature is %g, expected a finite number of at least 0", p->temperature);
    REQUIRE(c, p->top_p >= 0 && p->top_p <= 1, "top_p is %g, expected a number in [0, 1]", p->top_p);
    REQUIRE(c, p->min_p >= 0 && p->min_p <= 1, "min_p is %g, expected a number in [0, 1]", p->min_p);
    expect_range(c, "top_k", p->top_k, 0, INT64_MAX);
    expect_range(c, "the uniform numbers' dtype code", p->uniform_dtype, FC_F32, FC_F64);
    expect_input(c, 1, PRODUCT(c, p->rows, dtype_size(p->uniform_dtype)));
    expect_output(c, 2, PRODUCT(c, p->rows, 4), 0);
}

void fc_check_route(checker *c, const fc_route_params *p) {
    if (!expect_results(c, 2, 2)) return;
    expect_choices(c, p->dtype, p->rows, p->width);
    expect_widenable(c, "bias", p->bias_dtype);
    REQUIRE(c, p->groups >= 1 && p->width % p->groups == 0,
            "groups is %" PRId64 ", expected a divisor of the %" PRId64 " experts", p->groups, p->width);
    if (!expect_range(c, "keep", p->keep, 1, p->groups)) return;
    expect_range(c, "k", p->k, 1, p->width / p->groups * p->keep);
    expect_optional(c, 1, PRODUCT(c, p->width, dtype_size(p->bias_dtype)));
    expect_output(c, 2, PRODUCT(c, p->rows, p->k, 4), 0);
    expect_further(c, 3, PRODUCT(c, p->rows, p->k, 4));
}
