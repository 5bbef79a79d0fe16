// What the attention paths share. The query heads of one KV head are taken together, as the rows of one
// product: row r is query r / group of that KV head's query head r % group.
//
// A hidden key gets a score of -inf, and takes no part in any sum, even if it or its value is NaN.
#pragma once
#include "kernels/convert.h"
#include "kernels/matmul/panels.h"
#include "native/indices.h"
#include "native/math/tanh.h"
#include "native/views.h"

enum {
    // Up to this many rows, the head dimension fills the lanes. Beyond it the rows do.
    FEW_QUERY_ROWS = PANEL < 32 ? 8 : 16,
    KEY_TILE = 16 * TILE_ROWS,
    QUERY_TILE = PANEL == 64 ? 384 : 192,
};

typedef struct {
    int64_t begin, end;
} range;

// Strides count elements. `outer` is that of a sequence, or of a block.
typedef struct {
    const void *data;
    int64_t width, outer, head, key;
} kv_cache;

typedef struct {
    const fc_attention_params *p;
    kv_cache k, v;
    const fc_buffer *q, *mask; // the mask may be absent,
    const void *slopes;        // and so may these
    int64_t group;
    const void *table, *sinks, *lengths;
    bool shrinks; // the values are multiplied by VALUE_SHRINKING as they are staged
} attention;

// Then a row's weighted values cannot overflow before they are divided by the sum of the weights.
#define VALUE_SHRINKING 0x1p-48f

// One KV head of one sequence.
typedef struct {
    const attention *call;
    int64_t example, index, rows, live_keys, first_position;
    int64_t first_query, head_step, query_step; // where its queries lie among all the call's
    const range *visible; // if given, the keys that the mask leaves to each row from `first_row` on
    int64_t first_row;
} kv_head;

typedef struct {
    int64_t index, head, position; // `index` is among all the call's queries
    range keys;                    // that it may see
} query;

// The running softmax of some rows: their sums of weighted values [rows][value_dim], maxima, and sums of weights.
typedef struct {
    real *results, *maxima, *sums;
} partial;

FC_INLINE partial state_at(real *items, int64_t rows, int64_t d) {
    return (partial){items, items + rows * d, items + rows * (d + 1)};
}

FC_INLINE int64_t length_of(range r) { return r.end - r.begin; }
FC_INLINE range overlap(range a, range b) { return (range){max_i64(a.begin, b.begin), min_i64(a.end, b.end)}; }

// Tiles start at fixed keys, so a row's sums do not depend on which rows share its tile.
FC_INLINE range tile_from(int64_t first, range keys) {
    return (range){first, min_i64((first / KEY_TILE + 1) * KEY_TILE, keys.end)};
}
#define EACH_TILE(tile, keys)                                                                                          \
    for (range tile = tile_from((keys).begin, keys); tile.begin < tile.end && !fc_interrupted();                       \
         tile = tile_from(tile.end, keys))

FC_INLINE kv_cache cache_of(const fc_attention_params *p, const fc_buffer *buffer, int64_t width) {
    const int64_t dense[] = {p->batch, p->kv_heads, p->keys, width},
                  paged[] = {p->blocks, p->block_size, p->kv_heads, width}, size = dtype_size(p->kv_dtype);
    int64_t strides[4];
    strides_along(buffer, p->block_size ? paged : dense, 4, 0, size, strides);
    return (kv_cache){buffer->data, width, strides[0] / size, strides[p->block_size ? 2 : 1] / size,
                      strides[p->block_size ? 1 : 2] / size};
}

// Row `index` of q, or of anything shaped like it.
FC_INLINE void *query_row(const fc_attention_params *p, const fc_buffer *rows, int64_t index) {
    return viewed_at(rows, index * p->head_dim * dtype_size(p->dtype));
}

FC_INLINE attention attention_of(const fc_frame *frame) {
    const fc_attention_params *p = frame->params;
    return (attention){p,
                       cache_of(p, &frame->buffers[1], p->head_dim),
                       cache_of(p, &frame->buffers[2], p->value_dim),
                       &frame->buffers[0],
                       operand(frame, 4) ? &frame->buffers[4] : NULL,
                       operand(frame, 3),
                       .group = p->heads / p->kv_heads};
}

FC_INLINE kv_head dense_head(const attention *call, int64_t example, int64_t index) {
    const fc_attention_params *p = call->p;
    const int64_t keys =
        call->lengths ? index_at(p->lengths_dtype, call->lengths, example * p->lengths_step) : p->live_keys;
    const int64_t last_aligned = keys - p->queries;
    return (kv_head){call,
                     example,
                     index,
                     call->group * p->queries,
                     keys,
                     .first_position = p->alignment == FC_BOTTOM_RIGHT ? last_aligned
                                       : p->alignment == FC_TOP_LEFT   ? 0
                                                                       : max_i64(last_aligned, 0),
                     .first_query = example * p->heads * p->queries,
                     .head_step = p->queries,
                     .query_step = 1};
}

FC_INLINE query query_at(const kv_head *h, int64_t row) {
    const fc_attention_params *p = h->call->p;
    const int64_t group = h->call->group, number = group == 1 ? row : row / group;
    const int64_t head = h->index * group + row - number * group, position = h->first_position + number;
    const range windows = {p->window_left < 0 ? 0 : clamp_i64(position - p->window_left, 0, h->live_keys),
                           p->window_right < 0 ? h->live_keys
                                               : clamp_i64(position + p->window_right + 1, 0, h->live_keys)};
    return (query){h->first_query + head * h->head_step + number * h->query_step, head, position,
                   h->visible ? h->visible[row - h->first_row] : windows};
}

// Where a sequence's rows lie in q or in the result, which spares each row the divisions of viewed_at.
typedef struct {
    char *first;
    int64_t head, query; // in bytes
} row_places;

FC_INLINE row_places places_of(const kv_head *h, const fc_buffer *rows, int64_t width) {
    const int64_t bytes = width * dtype_size(h->call->p->dtype);
    char *first = viewed_at(rows, h->first_query * bytes);
    return (row_places){
        first, h->call->p->heads > 1 ? viewed_at(rows, (h->first_query + h->head_step) * bytes) - first : 0,
        h->rows > h->call->group ? viewed_at(rows, (h->first_query + h->query_step) * bytes) - first : 0};
}

FC_INLINE char *place_of(const kv_head *h, row_places at, const query *q) {
    return at.first + q->head * at.head + (q->position - h->first_position) * at.query;
}

// All that any of these rows may see.
FC_INLINE range keys_of(const kv_head *h, range rows) {
    return (range){query_at(h, rows.begin).keys.begin, query_at(h, rows.end - 1).keys.end};
}

// Keys that lie evenly spaced in the cache. The stride counts elements.
typedef struct {
    const void *first;
    int64_t stride, count;
} key_run;

FC_INLINE key_run run_from(const kv_head *h, const kv_cache *cache, int64_t first, int64_t end) {
    const fc_attention_params *p = h->call->p;
    int64_t outer = h->example, slot = first, count = end - first;
    if (p->block_size) {
        outer = index_at(p->table_dtype, h->call->table, h->example * p->table_width + first / p->block_size);
        slot = first % p->block_size;
        count = min_i64(count, p->block_size - slot);
    }
    return (key_run){
        element_at(p->kv_dtype, cache->data, outer * cache->outer + h->index * cache->head + slot * cache->key),
        cache->key, count};
}

// Nothing, if the hardware will follow them.
FC_INLINE spaced_rows keys_to_fetch(const kv_head *h, const kv_cache *cache, range tile, const char *starts[KEY_TILE]) {
    if (length_of(tile) <= 0 || cache->key == cache->width) return (spaced_rows){0};
    const int64_t size = dtype_size(h->call->p->kv_dtype);
    for (int64_t key = tile.begin; key < tile.end;) {
        const key_run run = run_from(h, cache, key, tile.end);
        if (run.count == length_of(tile))
            return (spaced_rows){run.first, run.stride * size, cache->width * size, run.count};
        for (int64_t at = 0; at < run.count; at++)
            starts[key++ - tile.begin] = (const char *)run.first + at * run.stride * size;
    }
    return (spaced_rows){.bytes = cache->width * size, .rows = length_of(tile), .starts = starts};
}

FC_INLINE real slope_of(const attention *call, int64_t head) {
    return call->slopes ? load_one(call->p->dtype, call->slopes, head) : 0;
}

FC_INLINE vreal with_mask(vreal score, vreal bias) { return choose(bias == -INFINITY, bias, score + bias); }

// e^x for x <= 0, and 0 where that is not normal. One step of reduction errs by 2e-9 |x| in f32, far less than the
// rounding of the score that x comes from.
FC_INLINE vreal exp_weight(vreal x) {
#if FC_WIDE || !HAS_FMA
    return exp_nonpositive(x, 0);
#else
    const vreal shift = splat(INTEGER_SHIFT + EXPONENT_BIAS);
    x = greater_of(splat(-EXPONENT_BIAS * LN2), x);
    vreal shifted = mul_add(x, splat(LOG2_E), shift), r = mul_add(shifted - shift, splat(-LN2), x), sum = splat(EXP[4]);
    UNROLL
    for (int term = 3; term >= -2; term--) sum = mul_add(sum, r, splat(term < 0 ? 1 : EXP[term]));
    return sum * (vreal)((vbits)shifted << FRACTION_BITS);
#endif
}

// It errs by 8e-5, far less than the rounding to bf16 that follows.
FC_INLINE vreal rough_exp_weight(vreal x) {
#if VECTOR_BYTES == 64 && !FC_WIDE
    static const real ROUGH_EXP2[] = {0x1.fff632p-1f, 0x1.644452p-1f, 0x1.cefc12p-3f, 0x1.3f9674p-4f};
    const vreal power = greater_of(splat(-200), x * LOG2_E), whole = round_down(power), f = power - whole;
    vreal sum = splat(ROUGH_EXP2[3]);
    UNROLL
    for (int term = 2; term >= 0; term--) sum = mul_add(sum, f, splat(ROUGH_EXP2[term]));
    return times_power_of_two(sum, whole);
#else
    return exp_weight(x);
#endif
}

// While a row has seen nothing its maximum is -inf, and -inf minus itself would be NaN.
FC_INLINE vreal softmax_shift(vreal maximum) { return choose(maximum == -INFINITY, splat(0), maximum); }

typedef enum { HIDES_NONE, HIDES_SOME, HIDES_ALL } hiding;

#define stage_query FC_NAME(stage_query)
#define stage_cache FC_NAME(stage_cache)
#define pair_keys FC_NAME(pair_keys)
#define pair_values FC_NAME(pair_values)
#define stage_mask FC_NAME(stage_mask)
#define trim_padding FC_NAME(trim_padding)
#define mask_as_ranges FC_NAME(mask_as_ranges)
#define multiply_visible FC_NAME(multiply_visible)
#define attend_few_rows FC_NAME(attend_few_rows)
#define attend_in_bands FC_NAME(attend_in_bands)
#define few_rows_scratch FC_NAME(few_rows_scratch)
#define bands_scratch FC_NAME(bands_scratch)

// Widens a row of q, times `scale`.
void stage_query(const attention *call, const void *row, real scale, real *to);

// These keys of `cache` as dense rows of the working type: where they lie if they are so already, or else in `tile`.
const real *stage_cache(const kv_head *h, const kv_cache *cache, range keys, real *tile);

// Keys as rows of bf16 words for the dot instruction, word_row() apart. It says whether they are free of specials.
bool pair_keys(const kv_head *h, range keys, real *words);
FC_INLINE int64_t word_row(int64_t head_dim) { return round_up(head_dim / 2 + 1, LANES); } // with room for a scale

// Values of f32 or bf16 as [key / 2][value_dim] words of bf16, where rounding pays. An odd last key is paired with
// zeros.
void pair_values(const kv_head *h, range keys, real *words);

// The mask of each query over a tile, as terms to add, in rows of KEY_TILE.
hiding stage_mask(const kv_head *h, const query *queries, int64_t count, range tile, real *biases);

// If all a head's rows share one row of the mask, this takes the hidden keys off both ends of `keys`. It says whether
// the mask then does nothing to them.
bool trim_padding(const kv_head *h, range *keys);

// If a mask of flags leaves each of these rows one run of keys, as causal and windowed ones do, this finds the runs and
// narrows `keys` to them.
bool mask_as_ranges(const kv_head *h, range rows, range *keys, range visible[QUERY_TILE]);

// `multiply`, with the same bits, but leaving out hidden keys, where 0 * NaN would leak. `scores` is laid out like
// the operand that holds the weights.
void multiply_visible(const product *p, const real *scores, bool weights_are_a);

// Brings all the rows of `count` neighbouring heads through some keys. Their states lie `stride` apart.
// `width` is the greater of the keys' and the values'.
void attend_few_rows(const kv_head *first, int64_t count, range keys, real *states, int64_t stride, char *scratch);
int64_t few_rows_scratch(int64_t width, int64_t heads);

// The same for up to QUERY_TILE rows of one head. It fills the queue's first two runs itself.
void attend_in_bands(const kv_head *h, range rows, range keys, partial state, fetch_queue *queue, char *scratch);
int64_t bands_scratch(int64_t width);
