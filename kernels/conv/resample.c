// Average pooling, resizing and their gradients. Along each axis, a result is a weighted sum of a run of inputs. Rows
// are combined with the columns in the lanes, and columns the same way between two transposes.
#include "kernels/conv/resampling.h"
#include "kernels/convert.h"
#include "kernels/move/strided_copy.h"

enum { HEIGHT, WIDTH };
enum { BLOCK_ITEMS = 8192, STRIP = 2 * LANES };

typedef struct {
    const fc_frame *frame;
    axis_map maps[2];
    int64_t planes, rows, bands; // in a block, and the blocks in a plane
    int64_t most_rows;           // that a block reads or writes
    bool rows_first;
} plan;

FC_INLINE void combine(int vectors, const real *weights, int64_t count, const real *from, int64_t stride, real *to,
                       int64_t lanes) {
    vreal sums[4];
    UNROLL
    for (int v = 0; v < vectors; v++)
        sums[v] = count ? load_some(REAL_DTYPE, from, v * LANES, lanes) * weights[0] : splat(0);
    for (int64_t tap = 1; tap < count; tap++) {
        UNROLL
        for (int v = 0; v < vectors; v++)
            sums[v] =
                mul_add(load_some(REAL_DTYPE, from, tap * stride + v * LANES, lanes), splat(weights[tap]), sums[v]);
    }
    UNROLL
    for (int v = 0; v < vectors; v++) store_some(REAL_DTYPE, to, v * LANES, lanes, sums[v]);
}

// Results [begin, end) of the map, from rows of which the first is input `top`.
static void combine_rows(const axis_map *map, int64_t begin, int64_t end, const real *from, int64_t top, int64_t width,
                         real *to) {
    for (int64_t row = begin; row < end; row++, to += width) {
        const int64_t count = count_of(map, row);
        const real *weights = map->weights + map->offsets[row],
                   *first = count ? from + (map->firsts[row] - top) * width : from;
        int64_t at = 0;
        for (; at + 4 * LANES <= width; at += 4 * LANES) combine(4, weights, count, first + at, width, to + at, LANES);
        for (; at + LANES <= width; at += LANES) combine(1, weights, count, first + at, width, to + at, LANES);
        if (at < width && at) combine(1, weights, count, first + width - LANES, width, to + width - LANES, LANES);
        if (!at) combine(1, weights, count, first, width, to, width);
    }
}

static void combine_columns(const axis_map *map, int64_t rows, const real *from, real *to, real *scratch) {
    real *inputs = scratch, *results = inputs + map->inputs * STRIP;
    if (rows < STRIP) memset(inputs, 0, (size_t)map->inputs * STRIP * REAL_BYTES);
    for (int64_t next = 0; next < rows; next += STRIP) {
        const int64_t some = min_i64(STRIP, rows), row = min_i64(next, rows - some);
        transpose(REAL_BYTES, inputs, STRIP * REAL_BYTES, from + row * map->inputs, map->inputs * REAL_BYTES, some,
                  map->inputs);
        for (int64_t at = 0; at < map->results; at++)
            combine(2, map->weights + map->offsets[at], count_of(map, at), inputs + map->firsts[at] * STRIP, STRIP,
                    results + at * STRIP, LANES);
        transpose(REAL_BYTES, to + row * map->results, map->results * REAL_BYTES, results, STRIP * REAL_BYTES,
                  map->results, some);
    }
}

typedef struct {
    int64_t top, rows;
} band;

// The inputs that these results read.
static band band_of(const axis_map *map, int64_t begin, int64_t end) {
    if (end - begin == map->results) return (band){0, map->inputs};
    int64_t top = map->inputs, bottom = 0;
    for (int64_t at = begin; at < end; at++)
        if (count_of(map, at))
            top = min_i64(top, map->firsts[at]), bottom = max_i64(bottom, map->firsts[at] + count_of(map, at));
    return bottom ? (band){top, bottom - top} : (band){0, 0};
}

typedef struct {
    int64_t bytes;
    real *widened, *between, *results, *strips;
} workspace;

static workspace lay_out_workspace(const plan *job, char *memory) {
    const fc_resample_params *p = job->frame->params;
    const axis_map *x = &job->maps[WIDTH];
    const int64_t read = job->planes * job->most_rows * REAL_BYTES, written = job->planes * job->rows * REAL_BYTES;
    workspace w = {0};
    w.widened = place(memory, &w.bytes, p->dtype == REAL_DTYPE ? 0 : read * x->inputs);
    w.between = place(memory, &w.bytes, job->rows_first ? written * x->inputs : read * x->results);
    w.results = place(memory, &w.bytes, p->dtype == REAL_DTYPE ? 0 : written * x->results);
    w.strips = place(memory, &w.bytes, (x->inputs + x->results + 1) * STRIP * REAL_BYTES);
    return w;
}

static void resample_blocks(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    const fc_resample_params *p = job->frame->params;
    const axis_map *y = &job->maps[HEIGHT], *x = &job->maps[WIDTH];
    const workspace w = lay_out_workspace(job, scratch);
    for (int64_t item = begin; item < end; item++) {
        const int64_t plane = item / job->bands * job->planes, planes = min_i64(job->planes, p->planes - plane);
        const int64_t first = item % job->bands * job->rows, rows = min_i64(job->rows, y->results - first);
        const band b = band_of(y, first, first + rows);
        const real *from =
            widened(p->dtype, element_at(p->dtype, operand(job->frame, 0), (plane * y->inputs + b.top) * x->inputs),
                    planes * b.rows * x->inputs, w.widened);
        void *out = element_at(p->dtype, operand(job->frame, 1), (plane * y->results + first) * x->results);
        real *results = p->dtype == REAL_DTYPE ? out : w.results;
        const int64_t width = job->rows_first ? x->inputs : x->results;
        if (!job->rows_first) combine_columns(x, planes * b.rows, from, w.between, w.strips);
        for (int64_t at = 0; at < planes; at++)
            combine_rows(y, first, first + rows, (job->rows_first ? from : w.between) + at * b.rows * width, b.top,
                         width, (job->rows_first ? w.between : results) + at * rows * width);
        if (job->rows_first) combine_columns(x, planes * rows, w.between, results, w.strips);
        if (results != out) narrow(p->dtype, out, results, planes * rows * x->results);
    }
}

fc_status FC_NAME(resample)(const fc_frame *frame) {
    const fc_resample_params *p = frame->params;
    plan job = {frame};
    char *memory = fc_scratch(SCRATCH_SHARED, map_bytes(p, HEIGHT) + map_bytes(p, WIDTH));
    if (!memory) return FC_NO_MEMORY;
    for (int axis = HEIGHT; axis <= WIDTH; axis++) job.maps[axis] = make_map(p, axis, &memory);
    const axis_map *y = &job.maps[HEIGHT], *x = &job.maps[WIDTH];
    // Columns cost more, so they are combined on the side that has fewer rows.
    job.rows_first = y->results <= y->inputs;
    const int64_t tall = max_i64(y->inputs, y->results), wide = max_i64(x->inputs, x->results),
                  few = min_i64(y->inputs, y->results);
    job.planes =
        clamp_i64(max_i64(BLOCK_ITEMS / (tall * wide), tall * wide < 4 * BLOCK_ITEMS ? STRIP / few : 1), 1, p->planes);
    job.bands = job.planes > 1 ? 1 : clamp_i64(tall * wide / (4 * BLOCK_ITEMS), 1, max_i64(few / STRIP, 1));
    job.rows = ceil_div(y->results, job.bands), job.bands = ceil_div(y->results, job.rows);
    for (int64_t first = 0; first < y->results; first += job.rows)
        job.most_rows = max_i64(job.most_rows, band_of(y, first, min_i64(first + job.rows, y->results)).rows);
    const double taps = (double)y->offsets[y->results] * (double)wide + (double)x->offsets[x->results] * (double)few;
    return fc_parallel(resample_blocks, &job, ceil_div(p->planes, job.planes) * job.bands,
                       100 + (double)job.planes * (taps + 4 * (double)(few * wide)) / LANES / (double)job.bands,
                       lay_out_workspace(&job, NULL).bytes);
}
