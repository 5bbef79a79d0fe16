#include "dispatch/checks/check.h"

void fc_check_matrix_unit(checker *c, const fc_matrix_unit_params *p) {
    if (!expect_buffers(c, 4) || !expect_float(c, FC_F64)) return;
    expect_range(c, "block", p->block, 1, FC_MOST_TERMS_IN_A_STEP);
    expect_range(c, "window", p->window, 1, 48);
    expect_range(c, "kept", p->kept, 1, 23);
    expect_range(c, "chain_terms", p->chain_terms, 1, INT64_MAX / 2);
    expect_range(c, "split_terms", p->split_terms, 1, INT64_MAX / 2);
    expect_range(c, "k", p->k, 0, INT64_MAX / 2);
    const int64_t exponents[] = {p->a_least_exponent, p->b_least_exponent, p->sum_least_exponent,
                                 p->least_top_exponent};
    for (int at = 0; at < 4; at++) expect_range(c, "a least exponent", exponents[at], -300, 0);
    expect_input(c, 0, PRODUCT(c, p->matrices, p->m, p->k, sizeof(float)));
    expect_input(c, 1, PRODUCT(c, p->matrices, p->k, p->n, sizeof(float)));
    expect_input(c, 2, PRODUCT(c, p->matrices, p->m, p->n, sizeof(float)));
    expect_output(c, 3, PRODUCT(c, p->matrices, p->m, p->n, sizeof(float)), 0);
}
