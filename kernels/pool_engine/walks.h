// Reads the elements that a Pool-engine descriptor visits in one partition.
#pragma once
#include "kernels/routine.h"

#define read_walk FC_NAME(read_walk)

FC_INLINE int64_t walk_length(const fc_lane_walk *w) { return w->nums[0] * w->nums[1] * w->nums[2] * w->nums[3]; }

// Positions [first, first + count) of the walk in `lane`, as f32.
void read_walk(const fc_lane_walk *w, const void *memory, int64_t lane, int64_t first, int64_t count, real *to);
