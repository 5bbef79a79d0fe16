#include "dispatch/checks/check.h"

void fc_check_attention(checker *c, const fc_attention_params *p) {
    const int64_t far = INT64_C(1) << 61;
    expect_buffers(c, 4);
    expect_float(c, p->dtype);
    expect_companion(c, "the cache", p->kv_dtype, p->dtype);
    REQUIRE(c, p->kv_heads >= 1 && p->heads % p->kv_heads == 0,
            "there are %" PRId64 " KV heads, expected a divisor of the %" PRId64 " query heads", p->kv_heads, p->heads);
    expect_range(c, "k_len", p->live_keys, 0, p->keys);
    expect_range(c, "the first position", p->first_position, -far, far);
    expect_range(c, "the left window", p->window_left, -1, far);
    expect_range(c, "the right window", p->window_right, -1, far);
    int64_t query_bytes = PRODUCT(c, p->batch, p->heads, p->queries, p->head_dim, dtype_size(p->dtype));
    int64_t cache_bytes = PRODUCT(c, p->batch, p->kv_heads, p->keys, p->head_dim, dtype_size(p->kv_dtype));
    expect_input(c, 0, query_bytes);
    expect_input(c, 1, cache_bytes);
    expect_input(c, 2, cache_bytes);
    expect_output(c, 3, query_bytes, 0);
}
