#include "dispatch/checks/check.h"
#include "native/indices.h"

enum { QUERY, KEY, VALUE, SLOPES, MASK, SINKS, LENGTHS };

static void check_options(checker *c, const fc_attention_params *p) {
    const int64_t far = INT64_C(1) << 61;
    expect_float(c, p->dtype);
    expect_companion(c, "the cache", p->kv_dtype, p->dtype);
    REQUIRE(c, p->kv_heads >= 1 && p->heads % p->kv_heads == 0,
            "there are %" PRId64 " KV heads, expected a divisor of the %" PRId64 " query heads", p->kv_heads, p->heads);
    expect_range(c, "the alignment", p->alignment, 0, FC_BOTTOM_RIGHT_IF_KEYS_SUFFICE);
    expect_range(c, "the left window", p->window_left, -1, far);
    expect_range(c, "the right window", p->window_right, -1, far);
    REQUIRE(c, p->softcap >= 0 && p->softcap < 0x1p128, "softcap is %g, expected a positive finite f32", p->softcap);
    expect_optional(c, SLOPES, PRODUCT(c, p->heads, dtype_size(p->dtype)));
}

static int64_t query_bytes(checker *c, const fc_attention_params *p, int64_t width) {
    return PRODUCT(c, p->ragged ? 1 : p->batch, p->heads, p->queries, width, dtype_size(p->dtype));
}

// `results` has a bit for each operand whose rows are as wide as the values.
static void check_operands(checker *c, const fc_attention_params *p, uint32_t results) {
    expect_input(c, QUERY, query_bytes(c, p, p->head_dim));
    expect_rows(c, 1u << QUERY, p->head_dim, p->dtype);
    expect_rows(c, results, p->value_dim, p->dtype);
    for (int slot = KEY; slot <= VALUE; slot++) {
        const int64_t width = slot == KEY ? p->head_dim : p->value_dim, size = dtype_size(p->kv_dtype);
        const int64_t dense[] = {p->batch, p->kv_heads, p->keys, width},
                      paged[] = {p->blocks, p->block_size, p->kv_heads, width};
        const int64_t *shape = p->block_size ? paged : dense;
        expect_input(c, slot, PRODUCT(c, shape[0], shape[1], shape[2], width, size));
        expect_view(c, slot, shape, 4, 0, size);
    }
}

static void check_sinks(checker *c, const fc_attention_params *p) {
    if (!ok(c) || !c->frame.buffers[SINKS].data) return;
    expect_companion(c, "sinks", p->sinks_dtype, c->wide ? FC_F64 : FC_F32);
    expect_input(c, SINKS, PRODUCT(c, p->heads, dtype_size(p->sinks_dtype)));
}

// The sum of `count` lengths, each in [0, limit].
static int64_t checked_lengths(checker *c, int64_t slot, int64_t dtype, int64_t count, int64_t limit, const char *why) {
    if (!expect_integer(c, dtype)) return 0;
    expect_input(c, slot, PRODUCT(c, count, dtype_size(dtype)));
    int64_t total = 0;
    for (int64_t at = 0; ok(c) && at < count; at++) {
        int64_t length = index_at(dtype, c->frame.buffers[slot].data, at);
        if (REQUIRE_AS(c, FC_BAD_VALUE, slot, length >= 0 && length <= limit,
                       "holds %" PRId64 " at position %" PRId64 ", expected 0 to %" PRId64 ", %s", length, at, limit,
                       why))
            total = min_i64(total + length, limit + 1);
    }
    return total;
}

static void check_dense(checker *c, const fc_attention_params *p, uint32_t results) {
    REQUIRE(c, !p->block_size && !p->ragged, "the cache is paged, expected a dense one");
    check_options(c, p);
    check_operands(c, p, results);
    expect_range(c, "k_len", p->live_keys, 0, p->keys);
    if (!ok(c) || !c->frame.buffers[MASK].data) return;
    if (p->mask_dtype != FC_U8) expect_range(c, "the mask's dtype code", p->mask_dtype, p->dtype, p->dtype);
    int64_t count = broadcast_count(c, (int64_t[]){p->batch, p->heads, p->queries, p->keys}, 4, p->mask_broadcast);
    expect_input(c, MASK, PRODUCT(c, count, dtype_size(p->mask_dtype)));
    expect_rows(c, 1u << MASK, p->mask_broadcast & 8 ? 1 : p->keys, p->mask_dtype);
}

void fc_check_attention(checker *c, const fc_attention_params *p) {
    enum { OUT = LENGTHS + 1, LSE };
    if (!expect_buffers(c, c->frame.count > LSE ? LSE + 1 : LSE)) return;
    check_dense(c, p, 1u << OUT);
    check_sinks(c, p);
    if (ok(c) && c->frame.buffers[LENGTHS].data && expect_range(c, "the lengths' step", p->lengths_step, 0, 1))
        checked_lengths(c, LENGTHS, p->lengths_dtype, p->lengths_step ? p->batch : 1, p->keys, "the keys in k");
    expect_output(c, OUT, query_bytes(c, p, p->value_dim), 0);
    if (c->frame.count > LSE) expect_output(c, LSE, PRODUCT(c, p->batch, p->heads, p->queries, c->wide ? 8 : 4), 0);
}

void fc_check_attention_backward(checker *c, const fc_attention_params *p) {
    if (!expect_range(c, "the set of gradients", p->gradients, 1, 7) ||
        !expect_buffers(c, 6 + __builtin_popcount((unsigned)p->gradients)))
        return;
    check_dense(c, p, ~0u << 5);
    expect_range(c, "k_len", p->live_keys, p->keys, p->keys);
    expect_range(c, "v's width", p->value_dim, p->head_dim, p->head_dim);
    expect_input(c, 5, query_bytes(c, p, p->head_dim));
    for (int which = QUERY, slot = 6; which <= VALUE; which++)
        if (p->gradients >> which & 1) expect_output(c, slot++, c->frame.buffers[which].bytes, 0);
}

void fc_check_paged_attention(checker *c, const fc_attention_params *p) {
    enum { TABLE = MASK, QUERY_LENGTHS = LENGTHS + 1, OUT };
    if (!expect_buffers(c, OUT + 1) || !expect_range(c, "block_size", p->block_size, 1, INT64_MAX)) return;
    check_options(c, p);
    check_operands(c, p, 1u << OUT);
    check_sinks(c, p);
    expect_range(c, "the lengths' step", p->lengths_step, 1, 1);
    expect_range(c, "the alignment", p->alignment, FC_BOTTOM_RIGHT, FC_BOTTOM_RIGHT);
    if (!expect_integer(c, p->table_dtype)) return;
    expect_input(c, TABLE, PRODUCT(c, p->batch, p->table_width, dtype_size(p->table_dtype)));
    checked_lengths(c, LENGTHS, p->lengths_dtype, p->batch, PRODUCT(c, p->table_width, p->block_size),
                    "which is what a row of the block table holds");
    if (p->ragged) {
        int64_t tokens = checked_lengths(c, QUERY_LENGTHS, p->query_lengths_dtype, p->batch, PRODUCT(c, p->queries),
                                         "the tokens in q");
        (void)REQUIRE_AS(c, FC_BAD_VALUE, QUERY_LENGTHS, tokens == p->queries,
                         "adds up to %s, expected the %" PRId64 " tokens in q", tokens > p->queries ? "more" : "fewer",
                         p->queries);
    }
    for (int64_t row = 0; ok(c) && row < p->batch; row++) {
        int64_t used = ceil_div(index_at(p->lengths_dtype, c->frame.buffers[LENGTHS].data, row), p->block_size);
        for (int64_t at = 0; ok(c) && at < used; at++) {
            int64_t block = index_at(p->table_dtype, c->frame.buffers[TABLE].data, row * p->table_width + at);
            (void)REQUIRE_AS(c, FC_BAD_INDEX, TABLE, block >= 0 && block < p->blocks,
                             "holds %" PRId64 " at [%" PRId64 ", %" PRId64 "], expected a block in [0, %" PRId64 ")",
                             block, row, at, p->blocks);
        }
    }
    expect_output(c, OUT, query_bytes(c, p, p->value_dim), 0);
}
