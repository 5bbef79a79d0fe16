#include "dispatch/call.h"
#include "dispatch/checks/check.h"

static void check_scan(checker *c, const fc_scan_params *p, int64_t rates_per_head) {
    enum { X, STEP, RATE, B, C, INITIAL, Y, LAST };
    if (!expect_buffers(c, c->frame.count > LAST ? LAST + 1 : LAST) || !expect_float(c, p->dtype)) return;
    const int64_t size = dtype_size(p->dtype), working = c->wide ? FC_F64 : FC_F32;
    c->wide = true;
    if (p->initial_dtype != working) expect_range(c, "the state's dtype code", p->initial_dtype, p->dtype, p->dtype);
    REQUIRE(c, p->heads == 0 || (p->groups >= 1 && p->heads % p->groups == 0),
            "there are %" PRId64 " groups, expected a divisor of the %" PRId64 " heads", p->groups, p->heads);
    const int64_t x_bytes = PRODUCT(c, p->batch, p->length, p->heads, p->head_dim, size);
    const int64_t state_items = PRODUCT(c, p->batch, p->heads, p->head_dim, p->state_dim);
    expect_input(c, X, x_bytes);
    expect_input(c, STEP, PRODUCT(c, p->batch, p->length, p->heads, size));
    expect_input(c, RATE, PRODUCT(c, p->heads, rates_per_head, size));
    expect_input(c, B, PRODUCT(c, p->batch, p->length, p->groups, p->state_dim, size));
    expect_input(c, C, c->frame.buffers[B].bytes);
    expect_optional(c, INITIAL, PRODUCT(c, state_items, dtype_size(p->initial_dtype)));
    expect_output(c, Y, x_bytes + (c->frame.count > LAST ? 0 : PRODUCT(c, state_items, size)), 0);
    if (c->frame.count > LAST) expect_output(c, LAST, PRODUCT(c, state_items, dtype_size(working)), 0);
}

void fc_check_selective_scan(checker *c, const fc_scan_params *p) {
    expect_range(c, "head_dim", p->head_dim, 1, 1);
    expect_range(c, "the number of groups", p->groups, 1, 1);
    check_scan(c, p, p->state_dim);
}

void fc_check_ssd_scan(checker *c, const fc_scan_params *p) { check_scan(c, p, 1); }

void fc_check_causal_conv(checker *c, const fc_causal_conv_params *p) {
    if (!expect_buffers(c, 5) || !expect_float(c, p->dtype) || !expect_range(c, "kernel", p->taps, 1, INT64_C(1) << 60))
        return;
    const int64_t size = dtype_size(p->dtype), history = p->padded ? 0 : p->taps - 1;
    expect_range(c, "the activation", p->activation, 0, FC_ACTIVATIONS - 1);
    expect_input(c, 0, PRODUCT(c, p->batch, p->channels, PRODUCT(c, p->length) + p->taps - 1 - history, size));
    expect_input(c, 1, PRODUCT(c, p->channels, p->taps, size));
    expect_optional(c, 2, PRODUCT(c, p->channels, size));
    expect_optional(c, 3, PRODUCT(c, p->batch, p->channels, history, size));
    expect_output(c, 4, PRODUCT(c, p->batch, p->channels, p->length, size), 0);
}

void fc_check_delta_rule(checker *c, const fc_delta_rule_params *p) {
    if (!expect_results(c, 6, 2) || !expect_float(c, p->dtype)) return;
    expect_widenable(c, "g", p->gate_dtype);
    expect_widenable(c, "beta", p->beta_dtype);
    REQUIRE(c, p->key_heads >= 1 && p->heads % p->key_heads == 0,
            "q has %" PRId64 " heads, expected a divisor of v's %" PRId64, p->key_heads, p->heads);
    const int64_t rows = PRODUCT(c, p->batch, p->length, p->heads), size = dtype_size(p->dtype);
    const int64_t state = PRODUCT(c, p->batch, p->heads, p->key_dim, p->value_dim, c->wide ? 8 : 4);
    for (int slot = 0; slot < 2; slot++)
        expect_input(c, slot, PRODUCT(c, p->batch, p->length, p->key_heads, p->key_dim, size));
    expect_input(c, 2, PRODUCT(c, rows, p->value_dim, size));
    expect_input(c, 3, PRODUCT(c, rows, dtype_size(p->gate_dtype)));
    expect_input(c, 4, PRODUCT(c, rows, dtype_size(p->beta_dtype)));
    expect_optional(c, 5, state);
    expect_output(c, 6, PRODUCT(c, rows, p->value_dim, size), 0);
    expect_further(c, 7, state);
}

void fc_check_recurrence(checker *c, const fc_recurrence_params *p) {
    enum { INPUTS, WEIGHT, BIAS, FIRST_H, FIRST_C, LENGTHS, OUT, LAST_H, LAST_C };
    if (!expect_range(c, "the cell", p->cell, FC_LSTM, FC_GRU_RESET_FIRST) ||
        !expect_results(c, OUT, p->cell == FC_LSTM ? 3 : 2) || !expect_float(c, p->dtype) ||
        !expect_widenable(c, "the inputs", p->input_dtype))
        return;
    expect_range(c, "the number of directions", p->directions, 1, p->reverse ? 1 : 2);
    const int64_t size = dtype_size(p->dtype), gates = PRODUCT(c, p->cell == FC_LSTM ? 4 : 3, p->hidden);
    const int64_t state = PRODUCT(c, p->directions, p->batch, p->hidden, size);
    expect_input(c, INPUTS, PRODUCT(c, p->length, p->batch, p->directions, gates, dtype_size(p->input_dtype)));
    expect_input(c, WEIGHT,
                 PRODUCT(c, p->directions, round_up(gates, p->packed ? fc_panel_width(p->dtype) : 1), p->hidden, size));
    expect_optional(c, BIAS, PRODUCT(c, p->directions, gates, size));
    expect_optional(c, FIRST_H, state);
    expect_optional(c, FIRST_C, state);
    if (c->frame.buffers[LENGTHS].data) expect_indices(c, LENGTHS, p->index_dtype, p->batch, PRODUCT(c, p->length) + 1);
    expect_output(c, OUT, PRODUCT(c, p->length, state), 0);
    expect_further(c, LAST_H, state);
    expect_further(c, LAST_C, state);
}
