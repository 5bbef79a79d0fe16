// A depthwise convolution along time. Long rows have time in the lanes, and short ones channels, with the same sums.
#include "kernels/activate.h"
#include "kernels/convert.h"
#include "kernels/matmul/panels.h"

enum { X, WEIGHT, BIAS, STATE, OUT };
enum { TILE = 1024, VECTORS = 4, CHANNELS = 64, SHORT = 12 };

// Samples [first, first + count) of a row, counted from the start of its history.
static void read_samples(const fc_frame *frame, int64_t row, int64_t first, int64_t count, real *to) {
    const fc_causal_conv_params *p = frame->params;
    const int64_t history = p->padded ? 0 : p->taps - 1, early = clamp_i64(history - first, 0, count);
    if (early && operand(frame, STATE))
        widen(p->dtype, to, element_at(p->dtype, operand(frame, STATE), row * history + first), early);
    else
        memset(to, 0, (size_t)early * REAL_BYTES);
    const int64_t at = row * (p->length + p->taps - 1 - history) + first + early - history;
    widen(p->dtype, to + early, element_at(p->dtype, operand(frame, X), at), count - early);
}

static void convolve_tiles(const void *job, int64_t begin, int64_t end, void *scratch) {
    const fc_frame *frame = job;
    const fc_causal_conv_params *p = frame->params;
    const int64_t tiles = ceil_div(p->length, TILE), taps = p->taps;
    real *sums = scratch, *samples = sums + TILE, *weights = samples + TILE + taps;
    memset(samples, 0, (size_t)(TILE + taps) * REAL_BYTES);
    for (int64_t item = begin; item < end; item++) {
        const int64_t row = item / tiles, first = item % tiles * TILE, count = min_i64(TILE, p->length - first);
        const int64_t channel = row % p->channels;
        const vreal bias = splat(operand(frame, BIAS) ? load_one(p->dtype, operand(frame, BIAS), channel) : 0);
        widen(p->dtype, weights, element_at(p->dtype, operand(frame, WEIGHT), channel * taps), taps);
        read_samples(frame, row, first, count + taps - 1, samples);
        const int64_t size = dtype_size(p->dtype), out_at = row * p->length + first;
        const char *x = element_at(p->dtype, operand(frame, X), out_at + (p->padded ? row * (taps - 1) : 0) + count);
        char *out = element_at(p->dtype, operand(frame, OUT), out_at);
        for (int64_t at = 0; at < count; at += VECTORS * LANES) {
            fetch_lines(x, at * size, VECTORS * VECTOR_BYTES);
            fetch_lines(out, at * size, VECTORS * VECTOR_BYTES);
            vreal totals[VECTORS] = {bias, bias, bias, bias};
            for (int64_t tap = 0; tap < taps; tap++) {
                UNROLL
                for (int v = 0; v < VECTORS; v++)
                    totals[v] = mul_add(splat(weights[tap]), load(samples + at + tap + v * LANES), totals[v]);
            }
            UNROLL
            for (int v = 0; v < VECTORS; v++) store(sums + at + v * LANES, totals[v]);
        }
        activate_into(p->activation, p->dtype, out, sums, count);
    }
}

// Rows [first, first + count) of an operand, turned so that each of their `width` columns fills CHANNELS lanes.
static void read_across(const fc_frame *frame, int slot, int64_t first, int64_t count, int64_t width, real *to) {
    const fc_dtype dtype = ((const fc_causal_conv_params *)frame->params)->dtype;
    if (operand(frame, slot) && width)
        stage_rows(to, CHANNELS,
                   (matrix){element_at(dtype, operand(frame, slot), first * width), dtype, false, 1, width}, width,
                   count);
}

static void convolve_across(const void *job, int64_t begin, int64_t end, void *scratch) {
    const fc_frame *frame = job;
    const fc_causal_conv_params *p = frame->params;
    const int64_t blocks = ceil_div(p->channels, CHANNELS), history = p->padded ? 0 : p->taps - 1;
    const int64_t span = p->length + p->taps - 1;
    real *biases = scratch, *weights = biases + CHANNELS, *samples = weights + p->taps * CHANNELS;
    real *sums = samples + span * CHANNELS, *rows = sums + p->length * CHANNELS;
    memset(scratch, 0, (size_t)(sums - biases) * REAL_BYTES);
    for (int64_t item = begin; item < end; item++) {
        const int64_t channel = item % blocks * CHANNELS, count = min_i64(CHANNELS, p->channels - channel);
        const int64_t row = item / blocks * p->channels + channel;
        read_across(frame, BIAS, channel, count, 1, biases);
        read_across(frame, WEIGHT, channel, count, p->taps, weights);
        read_across(frame, STATE, row, count, history, samples);
        read_across(frame, X, row, count, span - history, samples + history * CHANNELS);
        for (int64_t at = 0; at < p->length * CHANNELS; at += LANES) {
            vreal total = load(biases + at % CHANNELS);
            for (int64_t tap = 0; tap < p->taps * CHANNELS; tap += CHANNELS)
                total = mul_add(load(weights + tap + at % CHANNELS), load(samples + at + tap), total);
            store(sums + at, total);
        }
        if (p->length > 1)
            stage_rows(rows, p->length, (matrix){sums, REAL_DTYPE, false, 1, CHANNELS}, count, p->length);
        activate_into(p->activation, p->dtype, element_at(p->dtype, operand(frame, OUT), row * p->length),
                      p->length > 1 ? rows : sums, count * p->length);
    }
}

fc_status FC_NAME(causal_conv)(const fc_frame *frame) {
    const fc_causal_conv_params *p = frame->params;
    if (p->length <= SHORT && p->taps <= TILE)
        return fc_parallel(convolve_across, frame, p->batch * ceil_div(p->channels, CHANNELS),
                           2.0 * CHANNELS * (double)(p->length + p->taps),
                           (3 * p->length + 2 * p->taps) * CHANNELS * REAL_BYTES);
    return fc_parallel(convolve_tiles, frame, p->batch * p->channels * ceil_div(p->length, TILE),
                       100 + (double)min_i64(p->length, TILE) * (double)(p->taps + 12) / LANES,
                       2 * (TILE + p->taps) * REAL_BYTES);
}
