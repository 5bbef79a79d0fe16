#include "dispatch/checks/check.h"

#define LIST_FORMULA(name, inputs, cycles, predicate) {inputs, predicate},

static const struct {
    int inputs;
    bool predicate;
} formulas[] = {FC_FORMULAS(LIST_FORMULA)};

// Gives the number of inputs, or 0 if the call is refused.
static int expect_formula(checker *c, const fc_formula_call *p) {
    if (!expect_range(c, "the formula", p->formula, 0, FC_FORMULA_COUNT - 1) || !expect_number(c, p->dtype)) return 0;
    if (p->formula == FC_FORMULA_CLAMP)
        REQUIRE(c, p->scalars[0] <= p->scalars[1], "min is %g and max is %g, expected numbers with min <= max",
                p->scalars[0], p->scalars[1]);
    expect_range(c, "the exponent", p->exponent, INT32_MIN, INT32_MAX);
    // A scalar comes in the working type.
    for (int input = 0; input < formulas[p->formula].inputs; input++)
        expect_companion(c, "an input", p->dtype, p->input_dtypes[input]);
    return ok(c) ? formulas[p->formula].inputs : 0;
}

static int64_t result_dtype(const fc_formula_call *p) { return formulas[p->formula].predicate ? FC_U8 : p->dtype; }

static void expect_broadcast_operands(checker *c, const int64_t *dtypes, const int64_t *masks, const int64_t *shape,
                                      int64_t rank, int64_t out_dtype) {
    if (!expect_rank(c, rank)) return;
    uint32_t in_place = 0;
    int64_t inputs = c->frame.count - 1;
    for (int input = 0; input < inputs; input++) {
        expect_input(c, input, PRODUCT(c, broadcast_count(c, shape, rank, masks[input]), dtype_size(dtypes[input])));
        expect_view(c, input, shape, rank, masks[input], dtype_size(dtypes[input]));
        in_place |= (uint32_t)(dtype_size(dtypes[input]) == dtype_size(out_dtype)) << input;
    }
    expect_view(c, inputs, shape, rank, 0, dtype_size(out_dtype));
    expect_output(c, inputs, PRODUCT(c, checked_product(c, shape, rank), dtype_size(out_dtype)), in_place);
}

void fc_check_map(checker *c, const fc_map_params *p) {
    expect_bytes_if_bool(c, p->from_bool, p->call.dtype);
    if (expect_buffers(c, expect_formula(c, &p->call) + 1))
        expect_broadcast_operands(c, p->call.input_dtypes, p->broadcast, p->shape, p->rank, result_dtype(&p->call));
}

void fc_check_chain(checker *c, const fc_chain_params *p) {
    int64_t inputs = c->frame.count - 1, dtypes[FC_CHAIN_INPUTS + FC_CHAIN_TILES];
    if (!expect_range(c, "the number of inputs", inputs, 1, FC_CHAIN_INPUTS) ||
        !expect_range(c, "the length", p->length, 1, FC_CHAIN_LINKS))
        return;
    // What each source holds so far.
    for (int source = 0; source < FC_CHAIN_INPUTS + FC_CHAIN_TILES; source++)
        dtypes[source] = source < inputs ? p->input_dtypes[source] : -1;
    for (const fc_chain_link *link = p->links; link < p->links + p->length; link++) {
        int sides = expect_formula(c, &link->call);
        expect_float(c, link->call.dtype);
        REQUIRE(c, c->wide == (p->links[0].call.dtype == FC_F64), "the links differ in their working type");
        for (int side = 0; side < sides; side++) {
            int64_t source = link->sources[side];
            if (!expect_range(c, "a source", source, FC_LINK_CONSTANT, FC_CHAIN_INPUTS + FC_CHAIN_TILES - 1)) return;
            int64_t held = source != FC_LINK_CONSTANT ? dtypes[source] : c->wide ? FC_F64 : FC_F32;
            REQUIRE(c, held == link->call.input_dtypes[side], "source %" PRId64 " is empty or has another type",
                    source);
        }
        if (!expect_range(c, "a tile", link->tile, 0, FC_CHAIN_TILES - 1)) return;
        dtypes[FC_CHAIN_INPUTS + link->tile] = result_dtype(&link->call);
    }
    expect_broadcast_operands(c, p->input_dtypes, p->broadcast, p->shape, p->rank,
                              result_dtype(&p->links[p->length - 1].call));
}

void fc_check_cast(checker *c, const fc_cast_params *p) {
    expect_buffers(c, 2);
    expect_range(c, "the source's dtype code", p->from, FC_F32, FC_I64);
    expect_range(c, "the target's dtype code", p->to, p->to_bool ? FC_U8 : FC_F32, p->to_bool ? FC_U8 : FC_I64);
    expect_bytes_if_bool(c, p->from_bool, p->from);
    expect_input(c, 0, PRODUCT(c, p->count, dtype_size(p->from)));
    expect_output(c, 1, PRODUCT(c, p->count, dtype_size(p->to)), 1);
    if (!ok(c)) return;
    const fc_view *view = c->frame.buffers[!c->frame.buffers[0].view].view;
    for (int slot = 0; view && slot < 2; slot++)
        expect_view(c, slot, view->shape, view->rank, 0, dtype_size(slot ? p->to : p->from));
}

void fc_check_arange(checker *c, const fc_arange_params *p) {
    const bool known = p->dtype == FC_I32 || p->dtype == FC_I64 || p->dtype == FC_F32 || p->dtype == FC_F64;
    if (expect_buffers(c, 1) &&
        REQUIRE_AS(c, FC_BAD_DTYPE, -1, known, "the dtype code is %" PRId64 ", expected that of i32, i64, f32 or f64",
                   p->dtype))
        expect_output(c, 0, PRODUCT(c, p->count, dtype_size(p->dtype)), 0);
}

void fc_check_logical(checker *c, const fc_logical_params *p) {
    if (expect_range(c, "the connective", p->op, FC_AND, FC_NOT) && expect_buffers(c, p->op == FC_NOT ? 2 : 3))
        expect_broadcast_operands(c, (int64_t[]){FC_U8, FC_U8}, p->broadcast, p->shape, p->rank, FC_U8);
}

void fc_check_bitwise(checker *c, const fc_bitwise_params *p) {
    if (expect_range(c, "the connective", p->op, 0, FC_CONNECTIVES - 1) && expect_buffers(c, p->op == FC_NOT ? 2 : 3) &&
        expect_integer(c, p->dtype))
        expect_broadcast_operands(c, (int64_t[]){p->dtype, p->dtype}, p->broadcast, p->shape, p->rank, p->dtype);
}

void fc_check_select(checker *c, const fc_select_params *p) {
    if (!expect_buffers(c, 4) || !expect_item_bytes(c, p->item_bytes) || !expect_rank(c, p->rank)) return;
    for (int input = 0; input < 3; input++)
        expect_input(c, input,
                     PRODUCT(c, broadcast_count(c, p->shape, p->rank, p->broadcast[input]), input ? p->item_bytes : 1));
    for (int slot = 0; slot < 4; slot++)
        expect_view(c, slot, p->shape, p->rank, slot < 3 ? p->broadcast[slot] : 0, slot ? p->item_bytes : 1);
    expect_output(c, 3, PRODUCT(c, checked_product(c, p->shape, p->rank), p->item_bytes), p->item_bytes == 1 ? 7 : 6);
}
