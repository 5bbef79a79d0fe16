// The coordinates and weights are PyTorch's.
#include "kernels/conv/resampling.h"

static int64_t most_weights(const fc_resample_params *p, int axis) {
    const int64_t size = p->size[axis], count = p->resampled[axis];
    return count * min_i64(p->method == FC_AVERAGE    ? p->kernel[axis]
                           : p->method == FC_ADAPTIVE ? size / count + 2
                                                      : 4,
                           size);
}

int64_t map_bytes(const fc_resample_params *p, int axis) {
    return 16 * (p->size[axis] + p->resampled[axis]) + 2 * most_weights(p, axis) * REAL_BYTES + 8 * CACHE_LINE;
}

static axis_map new_map(int64_t inputs, int64_t results, int64_t weights, char **memory) {
    axis_map map = {inputs, results};
    map.firsts = carve(memory, 8 * results);
    map.offsets = carve(memory, 8 * (results + 1));
    map.weights = carve(memory, weights * REAL_BYTES);
    map.offsets[0] = 0;
    return map;
}

static real *add_run(axis_map *map, int64_t result, int64_t first, int64_t end, double weight) {
    map->firsts[result] = first;
    map->offsets[result + 1] = map->offsets[result] + end - first;
    for (int64_t at = map->offsets[result]; at < map->offsets[result + 1]; at++) map->weights[at] = (real)weight;
    return map->weights + map->offsets[result];
}

// Keys' cubic, with a = -0.75.
static double cubic(double distance) {
    const double a = -0.75, x = fabs(distance);
    return x <= 1 ? ((a + 2) * x - (a + 3)) * x * x + 1 : ((a * x - 5 * a) * x + 8 * a) * x - 4 * a;
}

// Taps past an edge fall on the last input before it.
static void add_interpolation(const fc_resample_params *p, axis_map *map, int64_t result) {
    const double size = (double)map->inputs, count = (double)map->results, at = (double)result;
    double source = !p->align_corners ? (at + 0.5) * size / count - 0.5 : count > 1 ? at * (size - 1) / (count - 1) : 0;
    if (p->method == FC_BILINEAR) source = fmax(source, 0);
    const int64_t reach = p->method == FC_BICUBIC ? 2 : 1, low = (int64_t)floor(source) + 1 - reach,
                  last = map->inputs - 1;
    const int64_t first = clamp_i64(low, 0, last), end = clamp_i64(low + 2 * reach - 1, 0, last) + 1;
    double sums[4] = {0};
    for (int64_t tap = low; tap < low + 2 * reach; tap++)
        sums[clamp_i64(tap, 0, last) - first] +=
            reach == 2 ? cubic(source - (double)tap) : 1 - fabs(source - (double)tap);
    real *weights = add_run(map, result, first, end, 0);
    for (int64_t tap = 0; tap < end - first; tap++) weights[tap] = (real)sums[tap];
}

static void add_result(const fc_resample_params *p, int axis, axis_map *map, int64_t result) {
    const int64_t size = map->inputs, count = map->results;
    if (p->method == FC_AVERAGE) {
        const int64_t start = result * p->stride[axis] - p->padding[axis];
        const int64_t first = max_i64(start, 0), end = min_i64(start + p->kernel[axis], size);
        add_run(map, result, first, end, 1 / (double)(p->counts_padding ? p->kernel[axis] : end - first));
    } else if (p->method == FC_ADAPTIVE) {
        const int64_t first = result * size / count, end = ceil_div((result + 1) * size, count);
        add_run(map, result, first, end, 1 / (double)(end - first));
    } else if (p->method == FC_NEAREST) {
        const int64_t first = min_i64((int64_t)((float)result * ((float)size / (float)count)), size - 1);
        add_run(map, result, first, first + 1, 1);
    } else {
        add_interpolation(p, map, result);
    }
}

// Both ends of the runs only ever rise, so the results that read an input are a run too.
static axis_map transposed(const axis_map *map, char **memory) {
    axis_map back = new_map(map->results, map->inputs, map->offsets[map->results], memory);
    for (int64_t input = 0, first = 0, end = 0; input < map->inputs; input++) {
        while (first < map->results && map->firsts[first] + count_of(map, first) <= input) first++;
        while (end < map->results && map->firsts[end] <= input) end++;
        real *weights = add_run(&back, input, first, end, 0);
        for (int64_t at = first; at < end; at++) *weights++ = map->weights[map->offsets[at] + input - map->firsts[at]];
    }
    return back;
}

axis_map make_map(const fc_resample_params *p, int axis, char **memory) {
    axis_map map = new_map(p->size[axis], p->resampled[axis], most_weights(p, axis), memory);
    for (int64_t result = 0; result < map.results; result++) add_result(p, axis, &map, result);
    return p->transposed ? transposed(&map, memory) : map;
}
