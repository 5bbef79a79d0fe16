// Draws a token from each row of logits. No filter sorts the row: top-p finds its cut in a histogram of the weights.
#include <stdatomic.h>

#include "kernels/choice/ranking.h"
#include "kernels/convert.h"
#include "native/error.h"
#include "native/math/exp.h"
#include "native/views.h"

enum { LOGITS, UNIFORM, OUT };
enum { BLOCK = 32 * LANES, OCTAVES = 32, MOST_BIN_BITS = 8 };

typedef struct {
    const fc_frame *frame;
    uint32_t *tokens;
    _Atomic int64_t *bad_row;
} plan;

typedef struct {
    int64_t bytes;
    ranking ranks;
    real *weights; // the best is 1. It is padded with zeros to whole blocks
    double *bins, *blocks;
} workspace;

static workspace lay_out_workspace(int64_t width, char *memory) {
    workspace w = {0};
    w.ranks = lay_out_ranking(width, memory, &w.bytes);
    w.weights = place(memory, &w.bytes, (width + BLOCK) * REAL_BYTES);
    w.bins = place(memory, &w.bytes, 8 * ((OCTAVES << MOST_BIN_BITS) + LANES));
    w.blocks = place(memory, &w.bytes, 8 * ceil_div(width, BLOCK));
    return w;
}

// False for a row that gives no distribution. `x` is the weights' place, padded with -inf.
static bool weigh(real *x, int64_t width, double temperature) {
    vreal top = splat(-INFINITY);
    vint nan = {0};
    for (int64_t at = 0; at < width; at += LANES)
        top = greater_of(load(x + at), top), nan |= load(x + at) != load(x + at);
    const real highest = max_lanes(top), inverse = (real)fmin(1 / temperature, BY_TYPE(0x1p127, 0x1p1023));
    if (any_set(nan) || isinf(highest)) return false;
    for (int64_t at = 0; at < width; at += LANES) {
        const vreal gap = load(x + at) - highest;
        store(x + at, keep_where(gap > -INFINITY, exp_nonpositive(gap * inverse, 0)));
    }
    return true;
}

static double sum_blocks(const workspace *w, int64_t width) {
    double total = 0;
    for (int64_t first = 0; first < width; first += BLOCK) {
        vf64 sums[8 / REAL_BYTES] = {{0}};
        for (int64_t at = first; at < first + BLOCK; at += LANES) add_as_f64(sums, load(w->weights + at));
        double block = 0;
        for (int lane = 0; lane < LANES; lane++) block += sums[lane / (VECTOR_BYTES / 8)][lane % (VECTOR_BYTES / 8)];
        total += w->blocks[first / BLOCK] = block;
    }
    return total;
}

// Bin 0 has the best, and the last has all that are more than OCTAVES below it.
FC_INLINE vint bins_of(vreal weights, int bits) {
    const vint bins = ((vint)splat(1) - (vint)weights) >> (FRACTION_BITS - bits), last = (OCTAVES << bits) + (vint){0};
    return (vint)choose(bins < last, (vreal)bins, (vreal)last);
}

// A token stays if those that rank above it weigh less than `mass` together.
static void keep_nucleus(const workspace *w, int64_t width, double mass) {
    const int bits = (int)clamp_i64(ilogb((double)width) - 8, 0, MOST_BIN_BITS), last = OCTAVES << bits;
    memset(w->bins, 0, 8 * (size_t)(last + 1));
    for (int64_t at = 0; at < width; at += LANES) {
        const vint bins = bins_of(load(w->weights + at), bits);
        EACH_SET_LANE (lane, bins < last) w->bins[bins[lane]] += w->weights[at + lane];
    }
    double above = 0;
    int cut = 0;
    for (; cut < last && above + w->bins[cut] < mass; cut++) above += w->bins[cut];
    int64_t count = 0;
    for (int64_t at = 0; at < width; at += LANES) {
        const vreal weights = load(w->weights + at);
        const vint bins = bins_of(weights, bits);
        store(w->weights + at, keep_where(bins <= cut, weights));
        EACH_SET_LANE (lane, (bins == cut) & (weights > 0))
            w->ranks.items[count++] = ranked_as(w->ranks.keys[at + lane], at + lane);
    }
    const ranked *order = sort_items(&w->ranks, count);
    for (int64_t at = 0; at < count; at++) {
        real *weight = w->weights + index_of(order[at]);
        if (above < mass || above == 0)
            above += *weight;
        else
            *weight = 0;
    }
}

static void filter(const fc_sample_params *p, const workspace *w) {
    real *weights = w->weights;
    if (p->top_k && p->top_k < p->width) {
        const real_int floor = key_of(find_best(&w->ranks, p->width, p->top_k)[p->top_k - 1]);
        for (int64_t at = 0; at < p->width; at += LANES)
            store(weights + at, keep_where((vint)load_vector(w->ranks.keys + at) >= floor, load(weights + at)));
    }
    if (p->top_p < 1) keep_nucleus(w, p->width, p->top_p * sum_blocks(w, p->width));
    for (int64_t at = 0; p->min_p > 0 && at < p->width; at += LANES)
        store(weights + at, keep_where(load(weights + at) >= (real)p->min_p, load(weights + at)));
}

// Where rounding leaves the running sum short, the last token that has any weight is taken.
static int64_t draw(const workspace *w, int64_t width, double uniform) {
    const double target = uniform * sum_blocks(w, width);
    double before = 0, running = 0;
    int64_t block = 0, token = 0;
    for (int64_t at = 0; at * BLOCK < width && !(running > target); running += w->blocks[at++])
        if (w->blocks[at] > 0) block = at, before = running;
    for (int64_t at = block * BLOCK; at < (block + 1) * BLOCK && !(before > target); before += w->weights[at++])
        if (w->weights[at] > 0) token = at;
    return token;
}

FC_INLINE double uniform_at(const fc_frame *frame, int64_t row) {
    const fc_sample_params *p = frame->params;
    const void *at = element_at(p->uniform_dtype, operand(frame, UNIFORM), row);
    union {
        float single;
        double wide;
    } value;
    copy_item(&value, at, dtype_size(p->uniform_dtype));
    return p->uniform_dtype == FC_F32 ? value.single : value.wide;
}

static void sample_rows(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    const fc_sample_params *p = job->frame->params;
    const workspace w = lay_out_workspace(p->width, scratch);
    for (int64_t row = begin; row < end; row++) {
        const void *logits = viewed_at(&job->frame->buffers[LOGITS], row * p->width * dtype_size(p->dtype));
        if (p->top_k || p->top_p < 1 || p->temperature == 0)
            read_keys(&w.ranks, p->dtype, logits, p->width, LOWEST_KEY);
        if (p->temperature == 0) {
            job->tokens[row] = index_of(*find_best(&w.ranks, p->width, 1));
            continue;
        }
        memset(w.weights + p->width, 0, BLOCK * REAL_BYTES);
        widen(p->dtype, w.weights, logits, p->width);
        for (int64_t at = p->width; at % LANES; at++) w.weights[at] = -INFINITY;
        if (weigh(w.weights, p->width, p->temperature)) {
            filter(p, &w);
            job->tokens[row] = (uint32_t)draw(&w, p->width, uniform_at(job->frame, row));
            continue;
        }
        for (int64_t seen = *job->bad_row; row < seen && !atomic_compare_exchange_weak(job->bad_row, &seen, row);)
            continue;
    }
}

fc_status FC_NAME(sample)(const fc_frame *frame) {
    const fc_sample_params *p = frame->params;
    for (int64_t row = 0; row < p->rows; row++)
        if (!(uniform_at(frame, row) >= 0 && uniform_at(frame, row) < 1))
            return fc_fail(frame->error, FC_BAD_VALUE, UNIFORM, "holds %g, expected numbers in [0, 1)",
                           uniform_at(frame, row));
    _Atomic int64_t bad_row = p->rows;
    const plan job = {frame, fc_scratch(SCRATCH_SHARED, 4 * p->rows), &bad_row};
    if (!job.tokens) return FC_NO_MEMORY;
    const fc_status status =
        fc_parallel(sample_rows, &job, p->rows, 600 + 4 * (double)p->width, lay_out_workspace(p->width, NULL).bytes);
    if (status) return status;
    if (bad_row < p->rows)
        return fc_fail(frame->error, FC_BAD_VALUE, LOGITS,
                       "holds NaN, +inf or only -inf in row %lld, expected some finite logit and no other than -inf",
                       (long long)bad_row);
    memcpy(operand(frame, OUT), job.tokens, 4 * (size_t)p->rows);
    return FC_OK;
}
