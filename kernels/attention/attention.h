// What the attention paths share. The query heads of one KV head are taken together, as the rows of one
// product: row r is query r / group of that KV head's query head r % group.
//
// A hidden key gets a score of -inf, and a score of -inf takes no part in the sum of values, even if they are
// NaN.
#pragma once
#include "kernels/matmul/panels.h"
#include "native/math/exp.h"

enum { QUERY, KEY, VALUE, RESULT };

// Up to this many rows, the head dimension fills the lanes. Beyond it the rows do.
enum { FEW_QUERY_ROWS = PANEL_VECTORS * LANES < 32 ? 8 : 16 };

typedef struct {
    const fc_frame *frame;
    const fc_attention_params *p;
    int64_t group, rows;
} attention;

typedef struct {
    int64_t index;      // among all the call's queries
    int64_t begin, end; // the keys that its windows let it see
} query;

// `pair` numbers the KV heads of the whole batch.
FC_INLINE query query_at(const attention *call, int64_t pair, int64_t row) {
    const fc_attention_params *p = call->p;
    int64_t number = row / call->group, position = p->first_position + number;
    return (query){
        .index = (pair * call->group + row % call->group) * p->queries + number,
        .begin = p->window_left < 0 ? 0 : clamp_i64(position - p->window_left, 0, p->live_keys),
        .end = p->window_right < 0 ? p->live_keys : clamp_i64(position + p->window_right + 1, 0, p->live_keys),
    };
}

// The keys or values of one KV head, from `first` on.
FC_INLINE const void *cache_at(const attention *call, int slot, int64_t pair, int64_t first) {
    return element_at(call->p->kv_dtype, operand(call->frame, slot),
                      (pair * call->p->keys + first) * call->p->head_dim);
}

// While a row has seen nothing its maximum is -inf, and -inf minus itself would be NaN.
FC_INLINE vreal softmax_shift(vreal maximum) { return choose(maximum == -INFINITY, splat(0), maximum); }

// Only a row that saw nothing has a sum of 0.
FC_INLINE vreal softmax_scale(vreal sum) { return choose(sum == 0, splat(0), 1 / sum); }

#define attend_in_tiles FC_NAME(attend_in_tiles)
#define attend_few_rows FC_NAME(attend_few_rows)

fc_status attend_in_tiles(const attention *call);
fc_status attend_few_rows(const attention *call);
