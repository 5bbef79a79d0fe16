// To and from int8 weights, and their packed layout.
#include <stdatomic.h>

#include "kernels/convert.h"
#include "kernels/move/strided_copy.h"
#include "kernels/quantized/blocks.h"
#include "kernels/quantized/int8.h"
#include "native/error.h"
#include "native/indices.h"

enum { TILE = 1024 };

typedef struct {
    const fc_frame *frame;
    atomic_bool *failed;
} plan;

static void encode_rows(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    const fc_int8_quantize_params *p = job->frame->params;
    real tile[TILE];
    uint8_t codes[TILE];
    vint bad = {0};
    for (int64_t row = begin; row < end; row++) {
        const real scale = ((real *)operand(job->frame, 1))[row];
        for (int64_t first = row * p->k, count; first < (row + 1) * p->k; first += count) {
            count = min_i64(TILE, (row + 1) * p->k - first);
            const real *x = widened(p->dtype, element_at(p->dtype, operand(job->frame, 0), first), count, tile);
            for (int64_t at = 0; at < count; at += LANES) {
                const vreal steps = load_some(FC_F32, x, at, min_i64(LANES, count - at)) / (scale == 0 ? 1 : scale);
                bad |= steps != steps;
                // A subnormal scale may have been rounded far down.
                const vi32 nearest = nearest_integers(lesser_of(greater_of(steps, splat(-127)), splat(127)));
                store_u32_as_u8(codes + at, (vu32)nearest & 0xFF);
            }
            memcpy((uint8_t *)operand(job->frame, 2) + first, codes, (size_t)count);
        }
    }
    if (any_set(bad)) *job->failed = true;
}

fc_status FC_NAME(int8_quantize)(const fc_frame *frame) {
    const fc_int8_quantize_params *p = frame->params;
    atomic_bool failed = false;
    fc_status status = fc_parallel(encode_rows, &(plan){frame, &failed}, p->n, (double)p->k, 0);
    return failed ? fc_fail(frame->error, FC_BAD_VALUE, 0, "holds NaN or infinity, expected finite weights") : status;
}

static void decode_rows(const void *frame, int64_t begin, int64_t end, void *scratch) {
    const int64_t k = ((const fc_int8_dequantize_params *)((const fc_frame *)frame)->params)->k;
    for (int64_t row = begin; row < end; row++) {
        const int8_t *codes = (int8_t *)operand(frame, 0) + row * k;
        const real scale = ((real *)operand(frame, 1))[row];
        real *out = (real *)operand(frame, 2) + row * k;
        int64_t at = 0;
        for (; at + LANES <= k; at += LANES) store(out + at, to_floats(load_bytes_as_i32(codes + at)) * scale);
        for (; at < k; at++) out[at] = codes[at] * scale;
    }
}

fc_status FC_NAME(int8_dequantize)(const fc_frame *frame) {
    const fc_int8_dequantize_params *p = frame->params;
    return fc_parallel(decode_rows, frame, p->n, traffic_cycles(5 * p->k), 0);
}

void stage_codes(real *panel, const uint8_t *codes, int64_t stride, int64_t rows, int64_t depth) {
    const int64_t whole = depth / 4, words = ceil_div(depth, 4), cleared = rows < PANEL ? 0 : whole;
    const int64_t flipped = CODE_OFFSET > 0 ? words * PANEL : 0;
    memset(panel + cleared * PANEL, 0, (size_t)(words - cleared) * PANEL * REAL_BYTES);
    transpose(4, panel, PANEL * REAL_BYTES, codes, stride, rows, whole);
    for (int64_t row = 0; whole < words && row < rows; row++)
        copy_few(panel + whole * PANEL + row, codes + row * stride + 4 * whole, depth % 4);
    UNROLL_BY_4
    for (int64_t at = 0; at < flipped; at += LANES) store_vector(panel + at, load_vector(panel + at) ^ CODE_OFFSET);
}

static void pack_panels(const void *frame, int64_t begin, int64_t end, void *scratch) {
    const fc_int8_pack_params *p = ((const fc_frame *)frame)->params;
    for (int64_t row = begin * PANEL; row < end * PANEL; row += PANEL)
        for (int64_t step = 0; step < p->k; step += INT8_PIECE)
            stage_codes((real *)operand(frame, 1) + row * ceil_div(p->k, 4) + step / 4 * PANEL,
                        (uint8_t *)operand(frame, 0) + row * p->k + step, p->k, min_i64(PANEL, p->n - row),
                        min_i64(INT8_PIECE, p->k - step));
}

fc_status FC_NAME(int8_pack)(const fc_frame *frame) {
    const fc_int8_pack_params *p = frame->params;
    return fc_parallel(pack_panels, frame, ceil_div(p->n, PANEL), traffic_cycles(4 * PANEL * p->k), 0);
}

static void extract_rows(const void *frame, int64_t begin, int64_t end, void *scratch) {
    const fc_int8_rows_params *p = ((const fc_frame *)frame)->params;
    const int64_t k = p->k;
    for (int64_t at = begin; at < end; at++) {
        const int64_t row = index_at(p->index_dtype, operand(frame, 1), at);
        const uint8_t *from = (uint8_t *)operand(frame, 0) + row / PANEL * PANEL * round_up(k, 4) + row % PANEL * 4;
        uint8_t *to = (uint8_t *)operand(frame, 2) + at * k;
        int64_t step = 0;
        for (uint32_t word; step + 4 <= k; step += 4) {
            memcpy(&word, from + step * PANEL, 4);
            word ^= CODE_OFFSET * 0x01010101u;
            memcpy(to + step, &word, 4);
        }
        for (; step < k; step++) to[step] = from[step / 4 * 4 * PANEL + step % 4] ^ CODE_OFFSET;
    }
}

fc_status FC_NAME(int8_rows)(const fc_frame *frame) {
    const fc_int8_rows_params *p = frame->params;
    return fc_parallel(extract_rows, frame, p->indices, 2.0 * (double)p->k, 0);
}
