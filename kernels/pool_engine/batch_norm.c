// The arithmetic of the batch-norm bundles, evaluated as the simulator writes it, with no fused multiply-add. Sums run
// along a partition in order, so the vectors run across a group of partitions.
#include "kernels/move/strided_copy.h"
#include "kernels/pool_engine/walks.h"

enum { GROUP = 32, VECTORS = GROUP / LANES, TILE = 96 }; // a tile holds whole pairs, triples and groups

typedef vreal across[VECTORS];

typedef struct {
    const fc_frame *frame;
    const fc_bundle_params *p;
    int64_t first, lanes;
} group;

static void read_tile(const group *g, int slot, int64_t position, int64_t count, across *to) {
    const fc_lane_walk *w = slot ? &g->p->dy : &g->p->x;
    if (is_dense_f32(w) && g->lanes == GROUP && !g->p->transposed) {
        const char *from = lane_of(w, operand(g->frame, slot), g->first) + position * REAL_BYTES;
        // The hardware does not follow this many streams.
        for (int64_t lane = 0; lane < GROUP; lane++)
            for (int64_t at = 0; at < count * REAL_BYTES; at += CACHE_LINE)
                __builtin_prefetch(from + lane * w->partition_bytes + TILE * REAL_BYTES + at, 0, 2);
        transpose(REAL_BYTES, to, sizeof *to, from, w->partition_bytes, GROUP, count);
        return;
    }
    _Alignas(CACHE_LINE) real rows[GROUP][TILE];
    for (int64_t lane = 0; lane < g->lanes; lane++)
        read_walk(w, operand(g->frame, slot), g->first + lane, position, count, rows[lane]);
    memset(rows + g->lanes, 0, (size_t)(GROUP - g->lanes) * sizeof *rows);
    if (!g->p->transposed) transpose(REAL_BYTES, to, sizeof *to, rows, sizeof *rows, GROUP, count);
    for (int64_t at = 0; g->p->transposed && at < count; at++)
        memcpy(to + at, rows[at % GROUP] + at / GROUP * GROUP, sizeof *to);
}

static void write_results(const group *g, const across *results, int64_t count) {
    transpose(REAL_BYTES, (real *)operand(g->frame, g->frame->count - 1) + g->first * count, count * REAL_BYTES,
              results, sizeof *results, count, g->lanes);
}

static void find_stats(const group *g) {
    across tile[TILE], results[6] = {0};
    for (int64_t first = 0, length = walk_length(&g->p->x); first < length; first += TILE) {
        const int64_t count = min_i64(TILE, length - first);
        read_tile(g, 0, first, count, tile);
        for (int64_t at = 0; at < count; at++) {
            const real r = 1 / (real)((first + at) / 2 + 1);
            vreal *means = results[at % 2 * 3 + 1], *squares = results[at % 2 * 3 + 2];
            UNROLL
            for (int v = 0; v < VECTORS; v++) {
                vreal x = tile[at][v], mean = (1 - r) * means[v] + r * x;
                squares[v] += (x - mean) * (x - means[v]);
                means[v] = mean;
            }
        }
    }
    for (int v = 0; v < VECTORS; v++)
        results[0][v] = splat((real)g->p->counts[0]), results[3][v] = splat((real)g->p->counts[1]);
    write_results(g, results, 6);
}

static void merge_stats(const group *g) {
    across tile[TILE], results[2] = {0}, seen = {0};
    for (int64_t first = 0, length = walk_length(&g->p->x); first < length; first += TILE) {
        const int64_t count = min_i64(TILE, length - first);
        read_tile(g, 0, first, count, tile);
        for (int64_t at = 0; at < count; at += 3) {
            for (int v = 0; v < VECTORS; v++) {
                const vreal c = tile[at][v], u = tile[at + 1][v], q = tile[at + 2][v], n = seen[v];
                const vreal m = results[0][v], variance = results[1][v], r = 1 / (c + n), d = m - u;
                results[1][v] = choose(c == 0, variance, (variance * n + q) * r + c * n * d * d * r * r);
                results[0][v] = choose(c == 0, m, (m * n + c * u) * r);
                seen[v] += c;
            }
        }
    }
    write_results(g, results, 2);
}

static void sum_gradients(const group *g) {
    across x[TILE], dy[TILE], given[2] = {0}, sums[3] = {0};
    for (int row = 0; row < 2; row++)
        memcpy(given[row], (real *)operand(g->frame, 2) + row * g->p->lanes + g->first, (size_t)g->lanes * REAL_BYTES);
    for (int64_t first = 0, length = walk_length(&g->p->x); first < length; first += TILE) {
        const int64_t count = min_i64(TILE, length - first);
        read_tile(g, 0, first, count, x);
        read_tile(g, 1, first, count, dy);
        for (int64_t at = 0; at < count; at++) {
            UNROLL
            for (int v = 0; v < VECTORS; v++) {
                const vreal t = (x[at][v] - given[0][v]) * dy[at][v] * given[1][v];
                sums[0][v] += dy[at][v], sums[1][v] += t * given[1][v], sums[2][v] += t;
            }
        }
    }
    write_results(g, sums, 3);
}

typedef struct {
    const fc_frame *frame;
    void (*compute)(const group *);
} plan;

static void run_groups(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    const fc_bundle_params *p = job->frame->params;
    for (int64_t first = begin * GROUP; first < end * GROUP; first += GROUP)
        job->compute(&(group){job->frame, p, first, min_i64(GROUP, p->lanes - first)});
}

static fc_status for_each_group(const fc_frame *frame, void (*compute)(const group *)) {
    const fc_bundle_params *p = frame->params;
    return fc_parallel(run_groups, &(plan){frame, compute}, ceil_div(p->lanes, GROUP),
                       GROUP * (double)walk_length(&p->x), 0);
}

fc_status FC_NAME(bn_stats)(const fc_frame *frame) { return for_each_group(frame, find_stats); }
fc_status FC_NAME(bn_aggregate)(const fc_frame *frame) { return for_each_group(frame, merge_stats); }
fc_status FC_NAME(bn_gradient_sums)(const fc_frame *frame) { return for_each_group(frame, sum_gradients); }

// Part of a walk, where it lies or else in `room`.
FC_INLINE const real *run_of(const fc_lane_walk *w, const void *memory, int64_t lane, int64_t first, int64_t count,
                             real *room) {
    if (is_dense_f32(w)) return (const real *)lane_of(w, memory, lane) + first;
    read_walk(w, memory, lane, first, count, room);
    return room;
}

// This has no sum, so its vectors can run along the walk.
static void propagate(const void *job, int64_t begin, int64_t end, void *scratch) {
    enum { RUN = 1024 };
    const fc_frame *frame = job;
    const fc_bundle_params *p = frame->params;
    const int64_t length = walk_length(&p->x);
    real staged[2][RUN];
    for (int64_t lane = begin; lane < end; lane++) {
        const real *latch = (real *)operand(frame, 2) + 5 * lane;
        const real n = latch[0], mean = latch[1], scale = latch[2], a = latch[3], b = latch[4];
        for (int64_t first = 0; first < length; first += RUN) {
            const int64_t count = min_i64(RUN, length - first);
            const real *x = run_of(&p->x, operand(frame, 0), lane, first, count, staged[0]);
            const real *dy = run_of(&p->dy, operand(frame, 1), lane, first, count, staged[1]);
            real *out = (real *)operand(frame, 3) + lane * length + first;
            int64_t at = 0;
            for (; at + LANES <= count; at += LANES)
                store(out + at, (load(dy + at) * n - ((load(x + at) - mean) * b + a)) * scale);
            const int64_t rest = count - at;
            if (rest)
                store_some(
                    REAL_DTYPE, out, at, rest,
                    (load_some(REAL_DTYPE, dy, at, rest) * n - ((load_some(REAL_DTYPE, x, at, rest) - mean) * b + a)) *
                        scale);
        }
    }
}

fc_status FC_NAME(bn_backprop)(const fc_frame *frame) {
    const fc_bundle_params *p = frame->params;
    return fc_parallel(propagate, frame, p->lanes, 60 + traffic_cycles(16 * walk_length(&p->x)), 0);
}
