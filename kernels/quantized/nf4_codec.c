// To and from NF4, a tile of one row at a time.
#include <stdatomic.h>

#include "kernels/convert.h"
#include "kernels/quantized/nf4.h"
#include "native/error.h"

enum { TILE = 1024 };

typedef struct {
    const fc_frame *frame;
    atomic_bool *failed;
} plan;

// Multiplies or divides columns [first, first + count) by their blocks' absmax.
FC_INLINE void rescale(real *to, const real *from, const real *absmax, int64_t block_size, int64_t first, int64_t count,
                       bool divides) {
    for (int64_t block = first / block_size, at = 0; at < count; block++) {
        real factor = divides && absmax[block] == 0 ? 1 : absmax[block];
        for (int64_t end = min_i64((block + 1) * block_size - first, count), some; at < end; at += some) {
            vreal x = load_some(FC_F32, from, at, some = min_i64(LANES, end - at));
            store_some(FC_F32, to, at, some, divides ? x / factor : x * factor);
        }
    }
}

static void decode_rows(const void *job, int64_t begin, int64_t end, void *scratch) {
    const fc_frame *frame = job;
    const fc_nf4_dequantize_params *p = frame->params;
    const nf4_tables tables = make_nf4_tables();
    uint8_t codes[TILE] = {0};
    vreal values[TILE / LANES];
    for (int64_t row = begin; row < end; row++) {
        for (int64_t first = 0; first < p->k; first += TILE) {
            const int64_t count = min_i64(TILE, p->k - first);
            const uint8_t *bytes = (uint8_t *)operand(frame, 0) + (row * p->k + first) / 2;
            for (int64_t at = 0; at < count / 2; at++)
                memcpy(codes + 2 * at, &(uint16_t){(uint16_t)(bytes[at] | bytes[at] >> 4 << 8)}, 2);
            for (int64_t at = 0; at < count; at += VECTOR_BYTES)
                look_up_nf4(&tables, load_codes_for_lookup(codes + at, false), false, values + at / LANES);
            rescale((real *)operand(frame, 2) + row * p->k + first, (real *)values,
                    (real *)operand(frame, 1) + row * (p->k / p->block_size), p->block_size, first, count, false);
        }
    }
}

fc_status FC_NAME(nf4_dequantize)(const fc_frame *frame) {
    const fc_nf4_dequantize_params *p = frame->params;
    return fc_parallel(decode_rows, frame, p->n, (double)p->k / 2, 0);
}

static void encode_rows(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    const fc_nf4_quantize_params *p = job->frame->params;
    real tile[TILE] = {0};
    uint8_t codes[TILE];
    for (int64_t row = begin; row < end; row++) {
        for (int64_t first = 0; first < p->k; first += TILE) {
            const int64_t count = min_i64(TILE, p->k - first);
            const real *x =
                widened(p->dtype, element_at(p->dtype, operand(job->frame, 0), row * p->k + first), count, tile);
            rescale(tile, x, (real *)operand(job->frame, 1) + row * (p->k / p->block_size), p->block_size, first, count,
                    true);
            for (int64_t at = 0; at < count; at += LANES) {
                vi32 code = {0};
                UNROLL
                for (int below = 0; below < 15; below++)
                    code -= load(tile + at) > (NF4_VALUES[below] + NF4_VALUES[below + 1]) / 2;
                if (any_set(load(tile + at) != load(tile + at))) *job->failed = true;
                store_u32_as_u8(codes + at, (vu32)code);
            }
            uint8_t *bytes = (uint8_t *)operand(job->frame, 2) + (row * p->k + first) / 2;
            for (int64_t at = 0; at < count / 2; at++) bytes[at] = (uint8_t)(codes[2 * at] | codes[2 * at + 1] << 4);
        }
    }
}

fc_status FC_NAME(nf4_quantize)(const fc_frame *frame) {
    const fc_nf4_quantize_params *p = frame->params;
    atomic_bool failed = false;
    fc_status status = fc_parallel(encode_rows, &(plan){frame, &failed}, p->n, 2.0 * (double)p->k, 0);
    return failed ? fc_fail(frame->error, FC_BAD_VALUE, 0, "holds NaN or infinity, expected finite weights") : status;
}
