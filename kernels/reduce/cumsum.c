// Inclusive prefix sums along the middle axis of [outer, length, inner]. The running total is kept in levels
// (within a block, over blocks, over pieces), so that it does not stall on a long axis. Each level passes on
// exactly the last value that it wrote, which keeps the sums of non-negative numbers from ever decreasing.
#include "kernels/integers/integers.h"
#include "kernels/move/lanes.h"

enum { BLOCK_VECTORS = 128, COLUMNS = 1024, SHORTEST_PIECE = 1 << 16, MOST_PIECES = 64, SHORT_AXIS = 24 };

typedef struct {
    const fc_frame *frame;
    int64_t piece_length, pieces, tile_columns, tiles;
    real *starts; // each piece's starting total, when rows are split among threads
} plan;

// Turns x into its prefix sums, and returns its total in every lane.
FC_INLINE vreal scan_lanes(vreal *x) {
    vreal total = *x;
    UNROLL
    for (int round = 0; round < __builtin_ctz(LANES); round++) {
        vreal other = (vreal)swap_blocks((vu8)total, REAL_BYTES << round);
        *x += keep_where(lanes_with_bit(1 << round), other);
        total += other;
    }
    return total;
}

FC_INLINE vreal scan_vector(fc_dtype dtype, const void *in, void *out, int64_t at, int64_t count, vreal carry,
                            vreal blocks, real start) {
    vreal x = load_some(dtype, in, at, count), total = scan_lanes(&x);
    if (out) store_some(dtype, out, at, count, x + carry + blocks + start);
    return total;
}

// Returns the piece's own total. With no `out` it writes nothing.
FC_INLINE real scan_piece(fc_dtype dtype, const plan *job, int64_t row, int64_t piece, real start, void *out) {
    const fc_cumsum_params *p = job->frame->params;
    const void *in = operand(job->frame, 0);
    int64_t at = row * p->length + piece * job->piece_length,
            end = min_i64(at + job->piece_length, (row + 1) * p->length);
    vreal blocks = splat(0);
    while (at < end) {
        vreal carry = splat(0);
        const int64_t stop = min_i64(at + BLOCK_VECTORS * LANES, end);
        for (; at + LANES <= stop; at += LANES) carry += scan_vector(dtype, in, out, at, LANES, carry, blocks, start);
        if (at < stop) carry += scan_vector(dtype, in, out, at, (stop - at) % LANES, carry, blocks, start);
        at = stop;
        blocks += carry;
    }
    return blocks[0];
}

FC_INLINE void scan_columns(fc_dtype dtype, const plan *job, int64_t item) {
    const fc_cumsum_params *p = job->frame->params;
    const void *in = operand(job->frame, 0);
    void *out = operand(job->frame, 1);
    const int64_t column = item % job->tiles * job->tile_columns, width = min_i64(job->tile_columns, p->inner - column);
    const int64_t length = p->length, inner = p->inner;
    vreal carries[COLUMNS / LANES], blocks[COLUMNS / LANES];
    for (int64_t row = 0, first = item / job->tiles * length * inner + column; row < length; row++, first += inner) {
        if (row % 1024 == 1023 && fc_interrupted()) return;
        for (int64_t vector = 0; row % BLOCK_VECTORS == 0 && vector * LANES < width; vector++) {
            blocks[vector] = row ? blocks[vector] + carries[vector] : splat(0);
            carries[vector] = splat(0);
        }
        for (int64_t at = 0, vector = 0; at < width; at += LANES, vector++) {
            int64_t count = min_i64(LANES, width - at);
            carries[vector] += load_some(dtype, in, first + at, count);
            store_some(dtype, out, first + at, count, carries[vector] + blocks[vector]);
        }
    }
}

FC_INLINE void scan_items_as(fc_dtype dtype, const plan *job, int64_t begin, int64_t end, void *out) {
    const fc_cumsum_params *p = job->frame->params;
    for (int64_t item = begin; item < end; item++) {
        if (p->inner > 1) {
            scan_columns(dtype, job, item);
            continue;
        }
        int64_t row = job->starts ? item / job->pieces : item, piece = job->starts ? item % job->pieces : 0;
        real total = job->starts && out ? job->starts[item] : 0;
        do total += scan_piece(dtype, job, row, piece, total, out);
        while (!job->starts && ++piece < job->pieces && !fc_interrupted());
        if (!out) job->starts[item] = total;
    }
}

static void scan_items(const plan *job, int64_t begin, int64_t end, void *out) {
    const fc_cumsum_params *p = job->frame->params;
    WITH_DTYPE(p->dtype, scan_items_as, job, begin, end, out);
}

static void total_pieces(const void *job, int64_t begin, int64_t end, void *scratch) {
    scan_items(job, begin, end, NULL);
}

static void write_sums(const void *job, int64_t begin, int64_t end, void *scratch) {
    scan_items(job, begin, end, operand(((const plan *)job)->frame, 1));
}

// Each lane takes an index of the outer axis.
static void scan_sets(const void *frame, int64_t begin, int64_t end, void *scratch) {
    const fc_cumsum_params *p = ((const fc_frame *)frame)->params;
    const int64_t inner = p->inner, width = p->length * inner;
    lane_set *x = scratch;
    for (int64_t first = begin * SET_ROWS; first < end * SET_ROWS; first += SET_ROWS) {
        rows_to_lanes(p->dtype, x, element_at(p->dtype, operand(frame, 0), first * width), width, p->outer - first,
                      width);
        for (int64_t column = 0; column < inner; column++) {
            lane_set totals = {0};
            for (int64_t at = column; at < width; at += inner) {
                UNROLL
                for (int v = 0; v < SET_VECTORS; v++) x[at][v] = totals[v] += x[at][v];
            }
        }
        lanes_to_rows(p->dtype, element_at(p->dtype, operand(frame, 1), first * width), x,
                      min_i64(SET_ROWS, p->outer - first), width);
    }
}

fc_status FC_NAME(cumsum)(const fc_frame *frame) {
    const fc_cumsum_params *p = frame->params;
    if (is_integer(p->dtype)) return cumsum_integers(frame);
    // Short columns are summed in the same order either way, but a short row is not, so its batch must not choose.
    const int64_t width = p->length * p->inner;
    if (p->length <= SHORT_AXIS && (p->inner == 1 || (p->outer >= LANES && 2 * width <= LONGEST_LANE_ROW)))
        return fc_parallel(scan_sets, frame, ceil_div(p->outer, SET_ROWS), 60 + (double)(SET_ROWS * width) / 2,
                           LONGEST_LANE_ROW * sizeof(lane_set));

    const int threads = fc_get_num_threads();
    plan job = {frame, round_up(ceil_div(p->length, MOST_PIECES), SHORTEST_PIECE)};
    job.pieces = ceil_div(p->length, job.piece_length);
    job.tile_columns = clamp_i64(round_up(ceil_div(p->inner, ceil_div(threads, p->outer)), 64), 64, COLUMNS);
    job.tiles = ceil_div(p->inner, job.tile_columns);
    double cycles = 10 + 5.0 * (double)p->length * (double)min_i64(p->inner, job.tile_columns) / LANES;
    // Splitting a row reads it twice, so it pays only when most threads would be idle.
    if (p->inner > 1 || job.pieces == 1 || 2 * p->outer >= threads)
        return fc_parallel(write_sums, &job, p->outer * job.tiles, cycles, 0);

    if (!(job.starts = fc_scratch(SCRATCH_SHARED, p->outer * job.pieces * REAL_BYTES))) return FC_NO_MEMORY;
    fc_parallel(total_pieces, &job, p->outer * job.pieces, cycles / (double)job.pieces, 0);
    real running = 0;
    for (int64_t item = 0; item < p->outer * job.pieces; item++) {
        real total = job.starts[item];
        job.starts[item] = item % job.pieces ? running : 0;
        running = job.starts[item] + total;
    }
    return fc_parallel(write_sums, &job, p->outer * job.pieces, cycles / (double)job.pieces, 0);
}
