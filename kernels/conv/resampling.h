// What each result along one axis of a pooling or a resizing is made of.
#pragma once
#include "kernels/routine.h"

// Result i is the sum over t of weights[offsets[i] + t] * input[firsts[i] + t].
typedef struct {
    int64_t inputs, results;
    int64_t *firsts, *offsets;
    real *weights;
} axis_map;

FC_INLINE int64_t count_of(const axis_map *map, int64_t result) {
    return map->offsets[result + 1] - map->offsets[result];
}

#define map_bytes FC_NAME(map_bytes)
#define make_map FC_NAME(make_map)

int64_t map_bytes(const fc_resample_params *p, int axis);
axis_map make_map(const fc_resample_params *p, int axis, char **memory);
