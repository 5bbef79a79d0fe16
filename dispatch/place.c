// Gives each block of a plan an offset in one arena, shared with the blocks whose lives do not meet its own.
#include <stdlib.h>

#include "dispatch/call.h"
#include "native/base.h"

enum { ORDERS = 4 };

typedef struct {
    int64_t key, value;
} pair;

static int by_key(const void *left, const void *right) {
    const pair *a = left, *b = right;
    return a->key != b->key ? (a->key > b->key) - (a->key < b->key) : (a->value > b->value) - (a->value < b->value);
}

static int64_t priority(const fc_block *b, int order) {
    int64_t steps = b->last - b->first + 1, area;
    if (__builtin_mul_overflow(b->size, steps, &area)) area = INT64_MAX;
    return order == 0 ? -b->size : order == 1 ? -area : order == 2 ? -steps : b->first;
}

// The start of the smallest gap between `taken` (offset, size) that holds `size`, or else their end.
static int64_t best_fit(pair *taken, int64_t count, int64_t size) {
    qsort(taken, (size_t)count, sizeof *taken, by_key);
    int64_t end = 0, best = -1, best_gap = INT64_MAX;
    for (int64_t at = 0; at < count; at++) {
        int64_t gap = taken[at].key - end;
        if (gap >= size && gap < best_gap) best = end, best_gap = gap;
        end = max_i64(end, taken[at].key + taken[at].value);
    }
    return best < 0 ? end : best;
}

// Lists, from `starts[i]` on, the blocks that are alive with block i. With no `list`, it counts them into `starts`.
static void find_neighbours(const fc_block *blocks, int64_t count, int64_t *starts, int32_t *list) {
    for (int64_t a = 0; a < count; a++)
        for (int64_t b = a + 1; b < count && blocks[b].first <= blocks[a].last; b++) {
            if (list)
                list[--starts[a]] = (int32_t)b, list[--starts[b]] = (int32_t)a;
            else
                starts[a]++, starts[b]++;
        }
    for (int64_t at = 0; !list && at < count; at++) starts[at + 1] += starts[at];
}

int64_t fc_place(fc_block *blocks, int64_t count, int64_t least) {
    int64_t *starts = calloc((size_t)count + 1, 2 * sizeof *starts + 2 * sizeof(pair)), best = -1;
    if (!starts) return -1;
    int64_t *offsets = starts + count + 1;
    pair *sorted = (pair *)(offsets + count + 1), *taken = sorted + count;
    find_neighbours(blocks, count, starts, NULL);
    int32_t *neighbours = malloc((size_t)(starts[count] + 1) * sizeof *neighbours);
    if (neighbours) find_neighbours(blocks, count, starts, neighbours);

    for (int order = 0; neighbours && order < ORDERS && best != least; order++) {
        for (int64_t at = 0; at < count; at++) sorted[at] = (pair){priority(&blocks[at], order), at}, offsets[at] = -1;
        qsort(sorted, (size_t)count, sizeof *sorted, by_key);
        int64_t extent = 0;
        for (const pair *next = sorted; next < sorted + count; next++) {
            int64_t at = next->value, known = 0;
            for (const int32_t *other = neighbours + starts[at]; other < neighbours + starts[at + 1]; other++)
                if (offsets[*other] >= 0) taken[known++] = (pair){offsets[*other], blocks[*other].size};
            offsets[at] = best_fit(taken, known, blocks[at].size);
            extent = max_i64(extent, offsets[at] + blocks[at].size);
        }
        if (best >= 0 && extent >= best) continue;
        best = extent;
        for (int64_t at = 0; at < count; at++) blocks[at].offset = offsets[at];
    }
    free(neighbours);
    free(starts);
    return best;
}
