// A few rows against raw GGML blocks, where packing on the way would cost more than the product. Each weight row
// is decoded to bytes a chunk at a time, and then each lane takes one group.
#include "kernels/quantized/qmatmul.h"
#include "native/transpose.h"

enum { CHUNK = 1024, CHUNK_GROUPS = CHUNK / 16 };

typedef struct {
    _Alignas(CACHE_LINE) uint8_t codes[CHUNK];
    uint16_t d[CHUNK_GROUPS], dmin[CHUNK_GROUPS];
    int8_t scales[CHUNK_GROUPS];
    uint8_t mins[CHUNK_GROUPS];
} chunk;

FC_INLINE void read_chunk(block_format f, const uint8_t *blocks, int64_t groups, chunk *to) {
    for (int64_t first = 0; first < groups; first += groups_of(f), blocks += f.bytes) {
        plain_block b;
        fetch_lines(blocks, 2048, f.bytes);
        read_codes(f, blocks, to->codes + first * f.group);
        read_scales(f, blocks, &b);
        for (int g = 0; has_d(f) && g < groups_of(f); g++) to->d[first + g] = b.d;
        for (int g = 0; has_mins(f) && g < groups_of(f); g++) to->dmin[first + g] = b.dmin;
        if (f.scales != NO_SCALES) memcpy(to->scales + first, b.scales, (size_t)groups_of(f));
        if (f.scales != NO_SCALES && has_mins(f)) memcpy(to->mins + first, b.mins, (size_t)groups_of(f));
    }
    replace_by_levels(f, to->codes, groups * f.group);
}

// The dots of LANES groups' unsigned codes. Each 16-byte block of a vector works on one group.
FC_INLINE vi32 dot_groups(block_format f, const uint8_t *codes, const char *entries, int64_t stride) {
    vi32 dots[4];
    UNROLL
    for (int g = 0; g < 4; g++) {
        vi32 low = {0}, high = {0};
        UNROLL
        for (int at = 0; at < f.group; at += 16) {
            vu32 weights = (vu32)load_blocks((const char *)codes + g * f.group + at, 4 * f.group);
            vi32 activations = (vi32)load_blocks(entries + g * stride + sizeof(group_head) + at, 4 * stride);
            low = add_quad(false, low, has_byte_levels(f) ? weights & 0x0F0F0F0F : weights, activations);
            if (has_byte_levels(f)) high = add_quad(false, high, weights >> 4 & 0x0F0F0F0F, activations);
        }
        dots[g] = add_i16_pairs(low) + (has_byte_levels(f) ? add_i16_pairs(high) * 16 : high);
    }
    for (int g = 0; g < 2; g++)
        dots[g] = (vi32)zip_low(4, (vu8)dots[2 * g], (vu8)dots[2 * g + 1]) +
                  (vi32)zip_high(4, (vu8)dots[2 * g], (vu8)dots[2 * g + 1]);
    return (vi32)zip_low(8, (vu8)dots[0], (vu8)dots[1]) + (vi32)zip_high(8, (vu8)dots[0], (vu8)dots[1]);
}

FC_INLINE vreal add_groups(block_format f, const chunk *c, int64_t first, int64_t count, const char *entries,
                           int64_t stride, vreal total) {
    vu8 head[16];
    load_columns(4, entries, stride, head);
    vreal scale = (vreal)head[offsetof(group_head, scale) / 4], sum = (vreal)head[offsetof(group_head, sum) / 4];
    vreal slope = load_as(FC_F16, c->d + first), offset = load_as(FC_F16, c->dmin + first);
    if (!has_d(f))
        slope = lone_scales(f, load_bytes_as_i32(c->scales + first));
    else if (f.scales != NO_SCALES)
        slope *= to_floats(load_bytes_as_i32(c->scales + first));
    offset = !has_mins(f)            ? slope * (float)f.zero
             : f.scales == NO_SCALES ? -offset
                                     : offset * to_floats(load_bytes_as_i32(c->mins + first));
    vreal dots = to_floats(dot_groups(f, c->codes + first * f.group, entries, stride));
    return total + pad_tail(mul_add(dots * slope, scale, -offset * sum), count, 0);
}

FC_INLINE void multiply_raw_as(fc_block_format format, const plan *job, int64_t column, int64_t columns) {
    const block_format f = BLOCK_FORMATS[format];
    const int64_t k = ((const fc_qmatmul_params *)job->frame->params)->k, rows = job->rows,
                  stride = rows * entry_bytes(f);
    real results[RAW_ROWS][TASK_COLUMNS];
    chunk c = {0};
    for (int64_t at = 0; at < columns; at++) {
        vreal totals[RAW_ROWS] = {{0}};
        for (int64_t step = 0; step < k; step += CHUNK) {
            const int64_t groups = min_i64(CHUNK, k - step) / f.group;
            read_chunk(f, (uint8_t *)operand(job->frame, WEIGHT) + ((column + at) * k + step) / f.size * f.bytes,
                       groups, &c);
            for (int64_t row = 0; row < rows; row++) {
                const char *entries = job->activations + step / f.group * stride + row * entry_bytes(f);
                for (int64_t g = 0; g < groups; g += LANES)
                    totals[row] =
                        add_groups(f, &c, g, min_i64(LANES, groups - g), entries + g * stride, stride, totals[row]);
            }
        }
        for (int64_t row = 0; row < rows; row++) results[row][at] = sum_lanes(totals[row]);
    }
    for (int64_t row = 0; row < rows; row++) finish_sums(job, results[row], row, column, columns);
}

#define MULTIPLY(format)                                                                                               \
    case format: multiply_raw_as(format, job, column, min_i64(job->block_columns, p->n - column)); break;

void multiply_raw_rows(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    const fc_qmatmul_params *p = job->frame->params;
    for (int64_t column = begin * job->block_columns; column < end * job->block_columns; column += job->block_columns) {
        switch (p->format) { EACH_BLOCK_FORMAT(MULTIPLY) }
    }
}
