// Reads the elements that a Pool-engine descriptor visits in one partition.
#pragma once
#include "kernels/routine.h"

#define read_walk FC_NAME(read_walk)

FC_INLINE int64_t walk_length(const fc_lane_walk *w) { return w->nums[0] * w->nums[1] * w->nums[2] * w->nums[3]; }

FC_INLINE bool is_dense_f32(const fc_lane_walk *w) {
    return w->dtype == FC_F32 && w->steps[0] == 1 && w->nums[0] == walk_length(w);
}

FC_INLINE const char *lane_of(const fc_lane_walk *w, const void *memory, int64_t lane) {
    return (const char *)memory + w->offset + lane * w->partition_bytes;
}

// Positions [first, first + count) of the walk in `lane`, as f32.
void read_walk(const fc_lane_walk *w, const void *memory, int64_t lane, int64_t first, int64_t count, real *to);
