// To NF4, and from any blockwise format, a tile of one row at a time.
#include <stdatomic.h>

#include "kernels/convert.h"
#include "kernels/quantized/blockwise.h"
#include "native/error.h"

enum { TILE = 1024 };

typedef struct {
    const fc_frame *frame;
    atomic_bool *failed;
} plan;

// Multiplies or divides columns [first, first + count) by their blocks' scales, after taking off any zero points.
FC_INLINE void rescale(const fc_qmatmul_params *p, real *to, const real *from, const real *scales, int64_t row,
                       int64_t first, int64_t count, bool divides) {
    const int floats = floats_in_a_block(p->format);
    scales += row * ceil_div(p->k, p->block_size) * floats;
    for (int64_t block = first / p->block_size, at = 0; at < count; block++) {
        const real scale = scales[block * floats], zero = floats == 2 ? scales[2 * block + 1] : 0;
        const real factor = divides && scale == 0 ? 1 : scale;
        for (int64_t end = min_i64((block + 1) * p->block_size - first, count), some; at < end; at += some) {
            vreal x = load_some(FC_F32, from, at, some = min_i64(LANES, end - at)) - zero;
            store_some(FC_F32, to, at, some, divides ? x / factor : x * factor);
        }
    }
}

static void decode_rows(const void *job, int64_t begin, int64_t end, void *scratch) {
    const fc_frame *frame = job;
    const fc_blockwise_dequantize_params *p = frame->params;
    const level_tables tables = make_level_tables(p->format);
    const int together = codes_in_a_byte(p->format);
    uint8_t codes[TILE] = {0};
    vreal values[TILE / LANES];
    for (int64_t row = begin; row < end; row++) {
        for (int64_t first = 0; first < p->k; first += TILE) {
            const int64_t count = min_i64(TILE, p->k - first);
            const uint8_t *bytes = (uint8_t *)operand(frame, 0) + (row * p->k + first) / together;
            if (together == 1) {
                memcpy(codes, bytes, (size_t)count);
                for (int64_t at = 0; at < count; at += LANES) values[at / LANES] = byte_levels(p->format, codes + at);
            } else {
                for (int64_t at = 0; at < count / 2; at++)
                    memcpy(codes + 2 * at, &(uint16_t){(uint16_t)(bytes[at] | bytes[at] >> 4 << 8)}, 2);
                for (int64_t at = 0; at < count; at += VECTOR_BYTES)
                    look_up_levels(&tables, load_codes_for_lookup(codes + at, false), false, values + at / LANES);
            }
            rescale(p, (real *)operand(frame, 2) + row * p->k + first, (real *)values, operand(frame, 1), row, first,
                    count, false);
        }
    }
}

fc_status FC_NAME(blockwise_dequantize)(const fc_frame *frame) {
    const fc_blockwise_dequantize_params *p = frame->params;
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
            rescale(p, tile, x, operand(job->frame, 1), row, first, count, true);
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
