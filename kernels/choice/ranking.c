#include "kernels/choice/ranking.h"

enum { RUN = 16 };

ranking lay_out_ranking(int64_t width, char *memory, int64_t *used) {
    ranking r;
    r.keys = place(memory, used, (width + LANES) * REAL_BYTES);
    r.items = place(memory, used, (width + RUN) * (int64_t)sizeof(ranked));
    r.spare = place(memory, used, (width + RUN) * (int64_t)sizeof(ranked));
    return r;
}

FC_INLINE void read_keys_as(fc_dtype dtype, real_int *keys, const void *row, int64_t width, real_int of_nan) {
    int64_t at = 0;
    for (; at + LANES <= width; at += LANES)
        store_vector(keys + at, (vu8)keys_of(load_some(dtype, row, at, LANES), of_nan));
    if (at == width) return;
    const vint rest = keys_of(load_some(dtype, row, at, width - at), of_nan);
    store_vector(keys + at,
                 (vu8)choose(lane_numbers() < (real)(width - at), (vreal)rest, (vreal)(LOWEST_KEY + (vint){0})));
}

void read_keys(const ranking *r, fc_dtype dtype, const void *row, int64_t width, real_int of_nan) {
    WITH_DTYPE(dtype, read_keys_as, r->keys, row, width, of_nan);
}

// No two items are equal, so an item's place is the number that come before it. Counting those takes no branches.
FC_INLINE void sort_run(ranked *restrict to, const ranked *restrict from, int64_t count) {
    int64_t places[RUN] = {0};
    for (int64_t other = 0; other < count; other++) {
        const ranked item = from[other];
        for (int at = 0; at < RUN; at++) places[at] += from[at] > item;
    }
    for (int64_t at = 0; at < count; at++) to[places[at]] = from[at];
}

FC_INLINE void merge(ranked *to, const ranked *a, const ranked *middle, const ranked *end) {
    const ranked *b = middle;
    while (a < middle && b < end) {
        const bool second = *b < *a;
        *to++ = second ? *b : *a;
        a += !second, b += second;
    }
    while (a < middle) *to++ = *a++;
    while (b < end) *to++ = *b++;
}

const ranked *sort_items(const ranking *r, int64_t count) {
    ranked *from = r->spare, *to = r->items;
    for (int at = 0; at < RUN; at++) to[count + at] = 0;
    for (int64_t at = 0; at < count; at += RUN) sort_run(from + at, to + at, min_i64(RUN, count - at));
    for (int64_t run = RUN; run < count && !(run > 1 << 16 && fc_interrupted()); run *= 2) {
        for (int64_t at = 0; at < count; at += 2 * run)
            merge(to + at, from + at, from + min_i64(at + run, count), from + min_i64(at + 2 * run, count));
        ranked *merged = to;
        to = from, from = merged;
    }
    return from;
}

// The row is dealt into some more than k groups. The k-th best of their maxima is a key that k elements reach.
static real_int find_floor(const ranking *r, int64_t width, int64_t k, int64_t groups) {
    real_int *maxima = (real_int *)r->spare;
    memcpy(maxima, r->keys, (size_t)groups * REAL_BYTES);
    for (int64_t first = groups; first < width; first += groups) {
        const real_int *restrict keys = r->keys + first;
        const int64_t count = min_i64(groups, width - first);
        for (int64_t at = 0; at < count; at += LANES) {
            const vint ours = (vint)load_vector(keys + at), old = (vint)load_vector(maxima + at);
            store_vector(maxima + at, (vu8)choose(ours > old, (vreal)ours, (vreal)old));
        }
    }
    for (int64_t at = 0; at < groups; at++) r->items[at] = ranked_as(maxima[at], at);
    return key_of(sort_items(r, groups)[k - 1]);
}

const ranked *find_best(const ranking *r, int64_t width, int64_t k) {
    const int64_t groups = round_up(2 * k, RUN);
    int64_t count = 0;
    if (2 * groups > width) {
        for (; count < width; count++) r->items[count] = ranked_as(r->keys[count], count);
        return sort_items(r, count);
    }
    // Of the elements that are just on the floor, only the first k can matter.
    const real_int floor = find_floor(r, width, k, groups);
    for (int64_t at = 0, ties = 0; at < width; at += LANES) {
        const vint keys = (vint)load_vector(r->keys + at);
        EACH_SET_LANE (lane, ties < k ? keys >= floor : keys > floor) {
            r->items[count] = ranked_as(r->keys[at + lane], at + lane);
            count += at + lane < width, ties += r->keys[at + lane] == floor;
        }
    }
    return sort_items(r, count);
}
