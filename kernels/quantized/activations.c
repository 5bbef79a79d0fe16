// Quantises activations to 8 bits, in blocks of 32 with an f32 scale.
#include "kernels/quantized/qmatmul.h"

void quantize_rows(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    const fc_qmatmul_params *p = job->frame->params;
    const block_format f = BLOCK_FORMATS[p->format];
    const int centre = centre_of(f, job->wide);
    const int64_t row_bytes = p->k / f.group * job->entry_bytes;
    for (int64_t row = begin; row < end; row++) {
        const int64_t first = row / BLOCK_ROWS * BLOCK_ROWS,
                      stride = min_i64(BLOCK_ROWS, job->rows - first) * job->entry_bytes;
        const real *x = widened(p->dtype, element_at(p->dtype, operand(job->frame, X), (job->first_row + row) * p->k),
                                p->k, scratch);
        char *entry = job->activations + first * row_bytes + (row - first) * job->entry_bytes;
        for (const real *stop = x + p->k; x < stop; x += SPAN) {
            vint not_finite = {0};
            vreal largest = splat(0);
            UNROLL
            for (int at = 0; at < SPAN; at += LANES) {
                not_finite |= ~(absolute(load(x + at)) < INFINITY);
                largest = greater_of(absolute(load(x + at)), largest);
            }
            // A NaN scale makes the whole output row NaN.
            float scale = any_set(not_finite) ? NAN : max_lanes(largest) / 127, inverse = 1 / scale;
            int8_t codes[SPAN] = {0};
            if (isinf(inverse)) scale = 0;
            for (int at = 0; scale > 0 && at < SPAN; at += LANES)
                store_u32_as_u8(codes + at, (vu32)nearest_integers(load(x + at) * inverse) & 0xFF);
            for (const int8_t *q = codes; q < codes + SPAN; entry += stride) {
                int low = 0, high = 0;
                for (int part = 0; part < f.group; part += 16, q += 16) {
                    if (job->halfwords) {
                        VECTOR(int8_t, 16) bytes;
                        memcpy(&bytes, q, 16);
                        bytes =
                            __builtin_shufflevector(bytes, bytes, 0, 2, 1, 3, 4, 6, 5, 7, 8, 10, 9, 11, 12, 14, 13, 15);
                        VECTOR(int16_t, 32) halfwords = __builtin_convertvector(bytes, VECTOR(int16_t, 32));
                        memcpy(entry + sizeof(group_head) + 2 * part, &halfwords, 32);
                    } else {
                        memcpy(entry + sizeof(group_head) + part, q, 16);
                    }
                    UNROLL
                    for (int at = 0; at < 16; at += 4) low += q[at] + q[at + 1], high += q[at + 2] + q[at + 3];
                }
                uint32_t halves = (uint16_t)(-centre * low) | (uint32_t)(-centre * high) << 16;
                *(group_head *)entry =
                    (group_head){job->wide || job->halfwords ? -centre * (low + high) : (int32_t)halves, scale,
                                 scale * (float)(low + high)};
            }
        }
    }
}
