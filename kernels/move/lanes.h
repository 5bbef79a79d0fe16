// Gives each of a set of short rows a lane, so that work along a row takes whole vectors and no shuffles.
#pragma once
#include "kernels/routine.h"

enum { SET_VECTORS = 4, SET_ROWS = SET_VECTORS * LANES, LONGEST_LANE_ROW = 128 };

// One element of every row in a set. Arrays of these have LONGEST_LANE_ROW items.
typedef vreal lane_set[SET_VECTORS];

#define rows_to_lanes FC_NAME(rows_to_lanes)
#define lanes_to_rows FC_NAME(lanes_to_rows)

// Widens a set from the `left` rows that remain, which lie `stride` elements apart. Spare lanes are zero.
void rows_to_lanes(fc_dtype dtype, lane_set *to, const void *from, int64_t stride, int64_t left, int64_t length);

// The reverse, into up to SET_ROWS dense rows.
void lanes_to_rows(fc_dtype dtype, void *to, lane_set *from, int64_t rows, int64_t length);
