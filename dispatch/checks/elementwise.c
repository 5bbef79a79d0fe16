#include "dispatch/checks/check.h"

#define LIST_INPUTS(name, inputs, cycles, predicate) inputs,
static const int formula_inputs[] = {FC_FORMULAS(LIST_INPUTS)};

void fc_check_map(checker *c, const fc_map_params *p) {
    if (!expect_range(c, "the formula", p->formula, 0, FC_FORMULA_COUNT - 1)) return;
    int inputs = formula_inputs[p->formula];
    if (!expect_buffers(c, inputs + 1) || !expect_float(c, p->dtype) || !expect_rank(c, p->rank)) return;
    uint32_t in_place = 0;
    for (int input = 0; input < inputs; input++) {
        int64_t dtype = p->input_dtypes[input];
        // A scalar comes in the working type.
        if (!expect_companion(c, "an input", p->dtype, dtype)) return;
        expect_input(c, input,
                     PRODUCT(c, broadcast_count(c, p->shape, p->rank, p->broadcast[input]), dtype_size(dtype)));
        in_place |= (uint32_t)(dtype == p->dtype) << input;
    }
    expect_output(c, inputs, PRODUCT(c, checked_product(c, p->shape, p->rank), dtype_size(p->dtype)), in_place);
}

void fc_check_cast(checker *c, const fc_cast_params *p) {
    expect_buffers(c, 2);
    expect_range(c, "the source's dtype code", p->from, FC_F32, FC_F8E5M2);
    expect_range(c, "the target's dtype code", p->to, FC_F32, FC_F8E5M2);
    expect_input(c, 0, PRODUCT(c, p->count, dtype_size(p->from)));
    expect_output(c, 1, PRODUCT(c, p->count, dtype_size(p->to)), 1);
}
