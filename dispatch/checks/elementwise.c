#include "dispatch/checks/check.h"

#define LIST_FORMULA(name, inputs, cycles, predicate) {inputs, predicate},

static const struct {
    int inputs;
    bool predicate;
} formulas[] = {FC_FORMULAS(LIST_FORMULA)};

void fc_check_map(checker *c, const fc_map_params *p) {
    if (!expect_range(c, "the formula", p->formula, 0, FC_FORMULA_COUNT - 1)) return;
    int inputs = formulas[p->formula].inputs;
    int64_t out_dtype = formulas[p->formula].predicate ? FC_U8 : p->dtype;
    if (!expect_buffers(c, inputs + 1) || !expect_float(c, p->dtype) || !expect_rank(c, p->rank)) return;
    if (p->formula == FC_FORMULA_CLAMP)
        REQUIRE(c, p->scalars[0] <= p->scalars[1], "min is %g and max is %g, expected numbers with min <= max",
                p->scalars[0], p->scalars[1]);
    expect_range(c, "the exponent", p->exponent, INT32_MIN, INT32_MAX);
    uint32_t in_place = 0;
    for (int input = 0; input < inputs; input++) {
        int64_t dtype = p->input_dtypes[input];
        // A scalar comes in the working type.
        if (!expect_companion(c, "an input", p->dtype, dtype)) return;
        expect_input(c, input,
                     PRODUCT(c, broadcast_count(c, p->shape, p->rank, p->broadcast[input]), dtype_size(dtype)));
        in_place |= (uint32_t)(dtype_size(dtype) == dtype_size(out_dtype)) << input;
    }
    expect_output(c, inputs, PRODUCT(c, checked_product(c, p->shape, p->rank), dtype_size(out_dtype)), in_place);
}

void fc_check_cast(checker *c, const fc_cast_params *p) {
    expect_buffers(c, 2);
    expect_range(c, "the source's dtype code", p->from, FC_F32, FC_F8E5M2);
    expect_range(c, "the target's dtype code", p->to, FC_F32, FC_F8E5M2);
    expect_input(c, 0, PRODUCT(c, p->count, dtype_size(p->from)));
    expect_output(c, 1, PRODUCT(c, p->count, dtype_size(p->to)), 1);
}

void fc_check_select(checker *c, const fc_select_params *p) {
    if (!expect_buffers(c, 4) || !expect_item_bytes(c, p->item_bytes) || !expect_rank(c, p->rank)) return;
    for (int input = 0; input < 3; input++)
        expect_input(c, input,
                     PRODUCT(c, broadcast_count(c, p->shape, p->rank, p->broadcast[input]), input ? p->item_bytes : 1));
    expect_output(c, 3, PRODUCT(c, checked_product(c, p->shape, p->rank), p->item_bytes), p->item_bytes == 1 ? 7 : 6);
}
