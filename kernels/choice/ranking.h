// Finds the best elements of a row, in order. The lowest index wins a tie.
#pragma once
#include "kernels/routine.h"

// An element's key and index in one integer, which is less for a better element.
typedef BY_TYPE(int64_t, __int128) ranked;

#define LOWEST_KEY BY_TYPE(INT32_MIN, INT64_MIN)
#define HIGHEST_KEY BY_TYPE(INT32_MAX, INT64_MAX)

// Integers in the order of the floats, with both zeros alike.
FC_INLINE vint keys_of(vreal x, real_int of_nan) {
    const vint bits = (vint)(x + 0), keys = bits ^ (vint)((vbits)(bits < 0) >> 1);
    return (vint)choose(x != x, (vreal)(of_nan + (vint){0}), (vreal)keys);
}

FC_INLINE ranked ranked_as(real_int key, int64_t index) { return (ranked)~key * ((ranked)1 << 32) + index; }
FC_INLINE uint32_t index_of(ranked item) { return (uint32_t)item; }
FC_INLINE real_int key_of(ranked item) { return ~(real_int)(item >> 32); }

// Runs the statement that follows for each lane that is set, with its number in `lane`.
#define EACH_SET_LANE(lane, mask)                                                                                      \
    for (uint32_t bits_ = lane_bits((vi32)(mask)) & BY_TYPE(0xFFFF, 0x5555), lane;                                     \
         bits_ && (lane = (uint32_t)__builtin_ctz(bits_) >> FC_WIDE, true); bits_ &= bits_ - 1)

// For a row of `width` elements.
typedef struct {
    real_int *keys;
    ranked *items, *spare;
} ranking;

#define lay_out_ranking FC_NAME(lay_out_ranking)
#define read_keys FC_NAME(read_keys)
#define sort_items FC_NAME(sort_items)
#define find_best FC_NAME(find_best)

// With no memory, it only measures.
ranking lay_out_ranking(int64_t width, char *memory, int64_t *used);

void read_keys(const ranking *r, fc_dtype dtype, const void *row, int64_t width, real_int of_nan);

// These give the list that they sorted, which is `items` or `spare`. The second begins with the best k.
const ranked *sort_items(const ranking *r, int64_t count);
const ranked *find_best(const ranking *r, int64_t width, int64_t k);
