// Brings queries, keys, values and masks into the working type, and keeps hidden ones out of products.
#include "kernels/attention/attention.h"
#include "kernels/convert.h"
#include "kernels/matmul/pairs.h"

FC_INLINE void scale_row(fc_dtype dtype, real *to, const void *from, int64_t count, real scale) {
    int64_t at = 0;
    for (; at + LANES <= count; at += LANES) store(to + at, load_some(dtype, from, at, LANES) * scale);
    if (at < count) store_some(REAL_DTYPE, to, at, count % LANES, load_some(dtype, from, at, count % LANES) * scale);
}

void stage_query(const attention *call, const void *row, real scale, real *to) {
    const fc_attention_params *p = call->p;
    WITH_DTYPE(p->dtype, scale_row, to, row, p->head_dim, scale);
}

static const real *stage_as_stored(const kv_head *h, const kv_cache *cache, range keys, real *tile) {
    const fc_attention_params *p = h->call->p;
    const int64_t d = cache->width;
    for (int64_t key = keys.begin; key < keys.end;) {
        key_run run = run_from(h, cache, key, keys.end);
        const void *from = run.first;
        if (run.stride == d && run.count == length_of(keys)) return widened(p->kv_dtype, from, run.count * d, tile);
        stage_rows(tile + (key - keys.begin) * d, d, (matrix){from, p->kv_dtype, false, run.stride, 1}, run.count, d);
        key += run.count;
    }
    return tile;
}

const real *stage_cache(const kv_head *h, const kv_cache *cache, range keys, real *tile) {
    const real *staged = stage_as_stored(h, cache, keys, tile);
    if (!FC_UNLIKELY(h->call->shrinks && cache == &h->call->v)) return staged;
    scale_row(REAL_DTYPE, tile, staged, length_of(keys) * cache->width, VALUE_SHRINKING);
    return tile;
}

bool pair_keys(const kv_head *h, range keys, real *words) {
    const int64_t d = h->call->p->head_dim;
    bool no_specials = HAS_BF16_DOT;
    for (int64_t key = keys.begin; no_specials && key < keys.end;) {
        const key_run run = run_from(h, &h->call->k, key, keys.end);
        no_specials = pair_rows(words + (key - keys.begin) * word_row(d), word_row(d),
                                (matrix){run.first, h->call->p->kv_dtype, false, run.stride, 1}, run.count, d);
        key += run.count;
    }
    return no_specials;
}

FC_INLINE void pair_values_of(fc_dtype dtype, const kv_head *h, range keys, real *words) {
    const int64_t d = h->call->v.width;
    for (int64_t key = keys.begin; key < keys.end; key += 2, words += d) {
        const void *earlier = run_from(h, &h->call->v, key, keys.end).first;
        const void *later = key + 1 < keys.end ? run_from(h, &h->call->v, key + 1, keys.end).first : NULL;
        for (int64_t at = 0; at < d; at += LANES) {
            const int64_t lanes = min_i64(LANES, d - at);
            store_some(REAL_DTYPE, words, at, lanes,
                       rounded_steps(load_some(dtype, earlier, at, lanes),
                                     later ? load_some(dtype, later, at, lanes) : splat(0)));
        }
    }
}

void pair_values(const kv_head *h, range keys, real *words) {
    if (CAN_ROUND && h->call->p->kv_dtype == FC_BF16)
        pair_values_of(FC_BF16, h, keys, words);
    else if (CAN_ROUND)
        pair_values_of(FC_F32, h, keys, words);
}

static void widen_flags(real *to, const uint8_t *flags, int64_t count) {
    int64_t at = 0;
#if !FC_WIDE
    for (; at + LANES <= count; at += LANES)
        store(to + at, keep_where(load_bytes_as_i32(flags + at) == 0, splat(-INFINITY)));
#endif
    static const real biases[] = {-INFINITY, 0};
    for (; at < count; at++) to[at] = biases[flags[at] != 0];
}

FC_INLINE const void *mask_at(const kv_head *h, const query *q, int64_t key) {
    const fc_attention_params *p = h->call->p;
    const int64_t shared = p->mask_broadcast;
    int64_t at = shared & 1 ? 0 : h->example;
    if (!(shared & 2)) at = at * p->heads + q->head;
    if (!(shared & 4)) at = at * p->queries + q->position - h->first_position;
    if (!(shared & 8)) at = at * p->keys + key;
    return viewed_at(h->call->mask, at * dtype_size(p->mask_dtype));
}

hiding stage_mask(const kv_head *h, const query *queries, int64_t count, range tile, real *biases) {
    const fc_attention_params *p = h->call->p;
    const int64_t keys = length_of(tile), stored = p->mask_broadcast & 8 ? 1 : keys;
    vint hidden = {0}, visible = {0};
    for (const query *q = queries; q < queries + count; q++, biases += KEY_TILE) {
        const void *from = mask_at(h, q, tile.begin);
        if (p->mask_dtype == FC_U8)
            widen_flags(biases, from, stored);
        else
            widen(p->mask_dtype, biases, from, stored);
        for (int64_t key = stored; key % LANES || key < keys; key++) biases[key] = biases[0];
        for (int64_t key = 0; key < keys; key += LANES) {
            hidden |= load(biases + key) == -INFINITY;
            visible |= load(biases + key) != -INFINITY;
        }
    }
    return !any_set(visible) ? HIDES_ALL : any_set(hidden) ? HIDES_SOME : HIDES_NONE;
}

bool trim_padding(const kv_head *h, range *keys) {
    const int64_t shared = h->call->p->mask_broadcast;
    if (!(shared & 4) || (!(shared & 2) && h->call->group > 1)) return false;
    const query first = query_at(h, 0);
    range visible = {keys->end, keys->begin};
    int64_t untouched = 0;
    EACH_TILE (tile, *keys) {
        real biases[KEY_TILE];
        if (stage_mask(h, &first, 1, tile, biases) == HIDES_ALL) continue;
        int64_t begin = 0, end = length_of(tile);
        while (biases[begin] == -INFINITY) begin++;
        while (biases[end - 1] == -INFINITY) end--;
        visible = (range){min_i64(visible.begin, tile.begin + begin), tile.begin + end};
        for (int64_t at = begin; at < end; at++) untouched += biases[at] == 0;
    }
    *keys = visible;
    return untouched == length_of(visible);
}

// The first flag from `at` on that is set, or clear, or else `count`.
FC_INLINE int64_t next_flag(const uint8_t *flags, int64_t at, int64_t count, bool is_set) {
    for (; at + VECTOR_BYTES <= count; at += VECTOR_BYTES) {
        const vi32 found = (vi32)(is_set ? load_vector(flags + at) != 0 : load_vector(flags + at) == 0);
        const uint32_t words = lane_bits(found != 0);
        if (!words) continue;
        at += 4 * __builtin_ctz(words);
        break;
    }
    while (at < count && (flags[at] != 0) != is_set) at++;
    return at;
}

bool mask_as_ranges(const kv_head *h, range rows, range *keys, range visible[QUERY_TILE]) {
    const fc_attention_params *p = h->call->p;
    if (p->mask_dtype != FC_U8 || p->mask_broadcast & 8) return false;
    range all = {keys->end, keys->begin};
    for (int64_t row = rows.begin; row < rows.end; row++, visible++) {
        if (row > rows.begin && p->mask_broadcast & 2 && row % h->call->group) {
            *visible = visible[-1];
            continue;
        }
        const query q = query_at(h, row);
        const range allowed = overlap(q.keys, *keys);
        const uint8_t *flags = mask_at(h, &q, 0);
        visible->begin = next_flag(flags, allowed.begin, allowed.end, true);
        visible->end = next_flag(flags, visible->begin, allowed.end, false);
        if (next_flag(flags, visible->end, allowed.end, true) < allowed.end) return false;
        if (length_of(*visible) > 0) all = (range){min_i64(all.begin, visible->begin), max_i64(all.end, visible->end)};
    }
    *keys = all;
    return true;
}

void multiply_visible(const product *p, const real *scores, bool weights_are_a) {
    for (int64_t row = 0; row < p->rows; row++) {
        for (int64_t column = 0; column < p->columns; column += LANES) {
            const int64_t lanes = min_i64(LANES, p->columns - column), c_at = row * p->c_row + column;
            vreal c = load_some(REAL_DTYPE, p->c, c_at, lanes), sum = p->mode == SUM_RESUME ? c : splat(0);
            for (int64_t step = 0; step < p->depth; step++) {
                int64_t a_at = row * p->a_row + step * p->a_step;
                int64_t b_at = column / PANEL * p->b_panel + step * p->b_step + column % PANEL;
                vreal score = weights_are_a ? splat(scores[a_at]) : load(scores + b_at);
                vreal added = mul_add(splat(p->a[a_at]), load_some(REAL_DTYPE, p->b, b_at, lanes), sum);
                sum = choose(score == -INFINITY, sum, added);
            }
            if (p->mode == SUM_ADD) sum = mul_add(c, p->decay ? load(p->decay + column) : splat(1), sum);
            store_some(REAL_DTYPE, p->c, c_at, lanes, sum);
        }
    }
}
