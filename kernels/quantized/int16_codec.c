// To and from int16 weights.
#include <stdatomic.h>

#include "kernels/convert.h"
#include "kernels/matmul/int16.h"
#include "native/error.h"

typedef struct {
    const fc_frame *frame;
    atomic_bool *failed;
} plan;

static void encode_rows(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    const fc_int16_quantize_params *p = job->frame->params;
    real tile[FC_INT16_BLOCK], *words = (real *)operand(job->frame, 1) + begin * int16_words(p->k, p->block_size);
    for (int64_t row = begin; row < end; row++) {
        for (int64_t step = 0, count; step < p->k; step += count, words += (count + 1) / 2 + 1) {
            count = min_i64(p->block_size, p->k - step);
            const void *weights = element_at(p->dtype, operand(job->frame, 0), row * p->k + step);
            if (!code_weights(words, widened(p->dtype, weights, count, tile), count)) *job->failed = true;
        }
    }
}

fc_status FC_NAME(int16_quantize)(const fc_frame *frame) {
    const fc_int16_quantize_params *p = frame->params;
    atomic_bool failed = false;
    const fc_status status = fc_parallel(encode_rows, &(plan){frame, &failed}, p->n, (double)p->k, 0);
    return failed ? fc_fail(frame->error, FC_BAD_VALUE, 0, "holds NaN or infinity, expected finite weights") : status;
}

static void decode_rows(const void *frame, int64_t begin, int64_t end, void *scratch) {
    const fc_int16_dequantize_params *p = ((const fc_frame *)frame)->params;
    const real *words = (real *)operand(frame, 0) + begin * int16_words(p->k, p->block_size);
    for (int64_t row = begin; row < end; row++) {
        for (int64_t step = 0, count; step < p->k; step += count, words += (count + 1) / 2 + 1) {
            count = min_i64(p->block_size, p->k - step);
            int16_t codes[FC_INT16_BLOCK + LANES] = {0};
            memcpy(codes, words, (size_t)count * sizeof *codes);
            const real scale = load_one(FC_F32, words, (count + 1) / 2);
            for (int64_t at = 0; at < count; at += LANES) {
                const vi32 wide = (vi32)(widen_u16(load_halves(codes + at)) << 16) >> 16;
                store_some(FC_F32, operand(frame, 1), row * p->k + step + at, min_i64(LANES, count - at),
                           __builtin_convertvector(wide, vreal) * scale);
            }
        }
    }
}

fc_status FC_NAME(int16_dequantize)(const fc_frame *frame) {
    const fc_int16_dequantize_params *p = frame->params;
    return fc_parallel(decode_rows, frame, p->n, traffic_cycles(6 * p->k), 0);
}
