// RMS norm and layer norm, with an optional residual, weight and bias. A long row is measured in pieces that
// depend on its width alone, so the bits are the same whether one thread takes them all or several share them.
#include "kernels/convert.h"
#include "kernels/rows/moments.h"

enum { X, RESIDUAL, WEIGHT, BIAS, OUT };
enum { CHUNK = 16384, MOST_PIECES = 64 };

typedef struct {
    const fc_frame *frame;
    int64_t piece_width, pieces;
    moments *partial; // [rows][pieces], when threads share rows
} plan;

FC_INLINE vreal distance(const row *r, fc_dtype dtype, int64_t at, int64_t count) {
    return shifted(r, dtype, at, count, r->other);
}

FC_INLINE vreal square(const row *r, fc_dtype dtype, int64_t at, int64_t count) {
    vreal x = distance(r, dtype, at, count);
    return x * x;
}

FC_INLINE void add_powers(const row *r, fc_dtype dtype, int64_t at, int64_t count, vreal *sums) {
    const vreal x = pad_tail(
        r->other ? input(r, dtype, at, count) + other(r, dtype, at, count) : input(r, dtype, at, count), count, 0);
    sums[0] = mul_add(x, x, sums[0]);
    sums[1] += x;
}

FC_INLINE vreal size(const row *r, fc_dtype dtype, int64_t at, int64_t count) {
    return magnitude(r, dtype, at, count, r->other);
}

FC_INLINE vreal normalised(const row *r, fc_dtype dtype, int64_t at, int64_t count) {
    fetch_ahead(r, dtype, r->x, at);
    vreal y = mul_add(distance(r, dtype, at, count), r->scale, r->offset);
    if (r->weight) y *= load_some(REAL_DTYPE, r->weight, at, count);
    return r->bias ? y + load_some(REAL_DTYPE, r->bias, at, count) : y;
}

FC_INLINE vreal scaled_and_weighted(const row *r, fc_dtype dtype, int64_t at, int64_t count) {
    fetch_ahead(r, dtype, r->x, at);
    return input(r, dtype, at, count) * r->scale * load_some(REAL_DTYPE, r->weight, at, count);
}

FC_INLINE vreal weighted_and_biased(const row *r, fc_dtype dtype, int64_t at, int64_t count) {
    fetch_ahead(r, dtype, r->x, at);
    return mul_add(mul_add(distance(r, dtype, at, count), r->scale, r->offset),
                   load_some(REAL_DTYPE, r->weight, at, count), load_some(REAL_DTYPE, r->bias, at, count));
}

// An RMS norm whose weight is bf16 too. Both widen fastest as even and odd elements apart.
FC_INLINE void store_by_pairs(row *r, const void *weight) {
    const int64_t paired = r->width / (2 * LANES) * (2 * LANES);
    for (int64_t at = 0; at < paired; at += 2 * LANES) {
        fetch_ahead(r, FC_BF16, r->x, at);
        const vpair x = load_pair(FC_BF16, r->x, at, true), w = load_pair(FC_BF16, weight, at, true);
        store_shuffled_pair(FC_BF16, r->out, at,
                            (vpair){{x.halves[0] * r->scale * w.halves[0], x.halves[1] * r->scale * w.halves[1]}});
    }
    r->x = element_at(FC_BF16, r->x, paired), r->out = element_at(FC_BF16, r->out, paired);
    r->weight += paired, r->width -= paired;
}

// Points at part of a row.
FC_INLINE void aim(row *r, fc_dtype dtype, const fc_frame *frame, bool adds, int64_t index, int64_t column,
                   int64_t width) {
    const fc_norm_params *p = frame->params;
    r->x = row_of(frame, X, dtype, index * p->width + column);
    r->other = adds ? row_of(frame, RESIDUAL, dtype, index * p->width + column) : NULL;
    r->out = row_of(frame, OUT, dtype, index * p->width + column);
    r->width = min_i64(width, p->width - column);
    r->ahead = p->width * dtype_size(dtype);
}

FC_INLINE moments measure_piece_as(fc_dtype dtype, bool adds, const plan *job, int64_t index, int64_t piece,
                                   real prescale) {
    const fc_norm_params *p = job->frame->params;
    row r = {.prescale = splat(prescale)};
    aim(&r, dtype, job->frame, adds, index, piece * job->piece_width, job->piece_width);
    if (adds && !r.other) __builtin_unreachable();
    double sums[2];
    moments m;
    if (prescale == 1 && p->centred) {
        row_sums(add_powers, 2, &r, dtype, sums);
        if (moments_from_sums((double)r.width, sums[1], sums[0], &m)) return m;
    } else if (prescale == 1) {
        row_sums(add_powers, 1, &r, dtype, sums);
        return (moments){(double)r.width, 0, sums[0], 1};
    }
    return measure(distance, square, &r, dtype, p->centred);
}

static moments measure_piece(const plan *job, int64_t index, int64_t piece, real prescale) {
    const fc_norm_params *p = job->frame->params;
    if (operand(job->frame, RESIDUAL)) return WITH_DTYPE(p->dtype, measure_piece_as, true, job, index, piece, prescale);
    return WITH_DTYPE(p->dtype, measure_piece_as, false, job, index, piece, prescale);
}

// The widened weight and bias of the chunk that starts at `column`.
typedef struct {
    int64_t column;
    const real *weight, *bias;
} coefficients;

FC_INLINE void store_chunk_as(fc_dtype dtype, bool adds, const fc_frame *frame, int64_t index, const coefficients *c,
                              moments m) {
    const fc_norm_params *p = frame->params;
    row r = {.weight = c->weight, .bias = c->bias};
    aim(&r, dtype, frame, adds, index, c->column, CHUNK);
    prepare_normalising(&r, m, p->eps);
    if (adds && !r.other) __builtin_unreachable();
    // The usual forms get loops that test nothing.
    if (!adds && !p->centred && m.prescale == 1 && r.weight && !r.bias) {
        if (dtype == FC_BF16) store_by_pairs(&r, row_of(frame, WEIGHT, dtype, c->column));
        row_store(scaled_and_weighted, &r, dtype);
    } else if (r.weight && r.bias) {
        row_store(weighted_and_biased, &r, dtype);
    } else {
        row_store(normalised, &r, dtype);
    }
}

static void store_columns(const fc_frame *frame, int64_t index, int64_t begin, int64_t end, moments m, coefficients *c,
                          real *scratch) {
    const fc_norm_params *p = frame->params;
    for (int64_t column = begin; column < min_i64(end, p->width); column += CHUNK) {
        if (c->column != column) {
            int64_t count = min_i64(CHUNK, p->width - column);
            const void *weight = row_of(frame, WEIGHT, p->weight_dtype, column),
                       *bias = row_of(frame, BIAS, p->bias_dtype, column);
            *c = (coefficients){column, weight ? widened(p->weight_dtype, weight, count, scratch) : NULL,
                                bias ? widened(p->bias_dtype, bias, count, scratch + round_up(count, LANES)) : NULL};
        }
        if (operand(frame, RESIDUAL))
            WITH_DTYPE(p->dtype, store_chunk_as, true, frame, index, c, m);
        else
            WITH_DTYPE(p->dtype, store_chunk_as, false, frame, index, c, m);
    }
}

FC_INLINE moments merged_moments(const plan *job, int64_t index, const moments *known, real prescale) {
    moments all = {0};
    for (int64_t piece = 0; piece < job->pieces; piece++) {
        moments m = known ? known[index * job->pieces + piece] : measure_piece(job, index, piece, prescale);
        all = piece ? merge_moments(all, m) : m;
    }
    return all;
}

FC_INLINE real largest_as(fc_dtype dtype, const fc_frame *frame, int64_t index) {
    row r = {0};
    aim(&r, dtype, frame, operand(frame, RESIDUAL), index, 0, INT64_MAX);
    return row_max(size, &r, dtype);
}

static moments row_moments(const plan *job, int64_t index) {
    const fc_norm_params *p = job->frame->params;
    const moments all = merged_moments(job, index, job->partial, 1);
    if (!FC_UNLIKELY(is_out_of_range(all.squares / all.count, (real)p->eps))) return all;
    const real prescale = prescale_for(WITH_DTYPE(p->dtype, largest_as, job->frame, index), (real)p->eps);
    return prescale == 1 ? all : merged_moments(job, index, NULL, prescale);
}

static void norm_rows(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    coefficients c = {-1};
    for (int64_t index = begin; index < end; index++)
        store_columns(job->frame, index, 0, INT64_MAX, row_moments(job, index), &c, scratch);
}

static void measure_pieces(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    for (int64_t item = begin; item < end; item++)
        job->partial[item] = measure_piece(job, item / job->pieces, item % job->pieces, 1);
}

static void store_pieces(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    coefficients c = {-1};
    for (int64_t item = begin; item < end; item++) {
        int64_t index = item / job->pieces, column = item % job->pieces * job->piece_width;
        store_columns(job->frame, index, column, column + job->piece_width, job->partial[index * job->pieces], &c,
                      scratch);
    }
}

FC_INLINE void norm_group(const void *params, row *group, int64_t rows) {
    prepare_group(distance, square, size, group, rows, params);
    group_store(normalised, group, rows);
}

static void norm_short_rows(const void *context, int64_t begin, int64_t end, void *scratch) {
    const fc_frame *frame = context;
    const fc_norm_params *p = frame->params;
    real weight[SHORT_ROW], bias[SHORT_ROW];
    row all = {.width = p->width};
    if (operand(frame, WEIGHT)) all.weight = widened(p->weight_dtype, operand(frame, WEIGHT), p->width, weight);
    if (operand(frame, BIAS)) all.bias = widened(p->bias_dtype, operand(frame, BIAS), p->width, bias);
    for_each_group(norm_group, p, p->dtype, frame, operand(frame, RESIDUAL), all, begin, end);
}

fc_status FC_NAME(norm)(const fc_frame *frame) {
    const fc_norm_params *p = frame->params;
    if (p->width <= SHORT_ROW) return fc_parallel(norm_short_rows, frame, p->rows, short_row_cycles(p->width, 4), 0);

    plan job = {frame, round_up(ceil_div(p->width, MOST_PIECES), CHUNK)};
    job.pieces = ceil_div(p->width, job.piece_width);
    int64_t scratch_bytes = 2 * round_up(min_i64(CHUNK, p->width), LANES) * REAL_BYTES;
    double cycles = 80 + traffic_cycles(2 * min_i64(p->width, job.piece_width) * REAL_BYTES);
    if (job.pieces == 1 || p->rows >= fc_get_num_threads())
        return fc_parallel(norm_rows, &job, p->rows, cycles * (double)job.pieces, scratch_bytes);

    if (!(job.partial = fc_scratch(SCRATCH_SHARED, p->rows * job.pieces * (int64_t)sizeof(moments))))
        return FC_NO_MEMORY;
    fc_status status = fc_parallel(measure_pieces, &job, p->rows * job.pieces, cycles, 0);
    if (status) return status;
    for (int64_t index = 0; index < p->rows; index++) job.partial[index * job.pieces] = row_moments(&job, index);
    return fc_parallel(store_pieces, &job, p->rows * job.pieces, cycles, scratch_bytes);
}
