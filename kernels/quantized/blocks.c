// Writes GGML blocks, decodes them, and moves them to and from the packed layout.
//
// A packed panel is LANES rows. Each 32-bit lane holds four consecutive codes of one row, so a dot instruction
// leaves one output column in each lane, and nothing is summed across lanes. blocks.h says how such vectors share
// their bits.
#include "kernels/quantized/blocks.h"

#include "native/indices.h"
#include "native/transpose.h"

static void write_ternary(uint8_t *block, const uint8_t *codes) {
    int numbers[52] = {0};
    for (int at = 0; at < LARGEST_BLOCK; at++) numbers[ternary_byte(at)] += codes[at] * 81 / ternary_power(at);
    for (int at = 0; at < 52; at++) block[at] = (uint8_t)ceil_div(numbers[at] * 256, 243);
}

FC_INLINE void write_plane(bit_plane p, int below, uint8_t *restrict block, const uint8_t *restrict codes, int size) {
    const int run = (int)min_i64(p.width, 16);
    for (int element = 0; element < size; element += run)
        for (int at = 0; at < run; at++)
            block[plane_byte(p, element) + at] |=
                (uint8_t)((codes[element + at] >> below & ((1 << p.bits) - 1)) << plane_shift(p, element));
}

FC_INLINE void write_block_as(fc_block_format format, uint8_t *block, const plain_block *from) {
    const block_format f = BLOCK_FORMATS[format];
    uint8_t *s = block + max_i64(f.scales_at, 0);
    memset(block, 0, (size_t)f.bytes);
    if (f.low.width)
        write_plane(f.low, 0, block, from->codes, f.size);
    else
        write_ternary(block, from->codes);
    if (f.high.bits) write_plane(f.high, f.low.bits, block, from->codes, f.size);
    if (has_d(f)) memcpy(block + f.d_at, &from->d, 2);
    if (has_mins(f)) memcpy(block + f.dmin_at, &from->dmin, 2);
    int sum = 0;
    for (int at = 0; f.low.bits == 8 && at < f.size; at++) sum += (int8_t)(block[f.low.at + at] ^= 0x80);
    if (format == FC_Q8_1) memcpy(block + 2, &(uint16_t){to_f16(from_f16(from->d) * (float)sum)}, 2);
    for (int g = 0; f.scales != NO_SCALES && g < groups_of(f); g++) {
        uint8_t scale = (uint8_t)(from->scales[g] + (f.scales == SIX_BIT_SCALES || f.scales == SPLIT_SCALES ? 32 : 0)),
                min = has_mins(f) ? from->mins[g] : 0;
        if (f.scales == SIX_BIT_SCALES) {
            s[g % 8] |= (uint8_t)((scale & 15) << g / 8 * 4);
            s[8 + g % 4] |= (uint8_t)(scale >> 4 << g / 4 * 2);
        } else if (f.scales == SPLIT_SCALES) {
            s[2 + g / 2] |= (uint8_t)((scale & 15) << g % 2 * 4);
            s[g / 4] |= (uint8_t)(scale >> 4 << g % 4 * 2);
        } else if (f.scales != SIX_BIT_PAIRS) {
            s[g] = (uint8_t)(scale | min << 4);
        } else if (g < 4) {
            s[g] = scale;
            s[g + 4] = min;
        } else {
            s[g + 4] = (uint8_t)((scale & 15) | min << 4);
            s[g - 4] |= (uint8_t)(scale >> 4 << 6);
            s[g] |= (uint8_t)(min >> 4 << 6);
        }
    }
}

FC_INLINE void decode_blocks_as(fc_block_format format, const fc_frame *frame, int64_t begin, int64_t end) {
    const block_format f = BLOCK_FORMATS[format];
    for (int64_t index = begin; index < end; index++) {
        const uint8_t *block = (uint8_t *)operand(frame, 0) + index * f.bytes;
        plain_block b;
        read_codes(f, block, b.codes);
        replace_by_levels(f, b.codes, f.size);
        read_scales(f, block, &b);
        for (int at = 0; at < f.size; at += LANES) {
            vreal value = to_floats((load_bytes_as_i32(b.codes + at) & 0xFF) - f.zero) * slope_of(f, &b, at / f.group);
            store((real *)operand(frame, 1) + index * f.size + at,
                  has_mins(f) ? value - offset_of(f, &b, at / f.group) : value);
        }
    }
}

FC_INLINE void write_span(int bits, uint8_t *span, const vu32 *quads) {
    UNROLL
    for (int vector = 0; vector < bits; vector++) {
        vu32 joined = {0};
        UNROLL
        for (int quad = 0; quad < SPAN / 4; quad++) {
            const code_field field = field_of(bits, quad, vector);
            joined |= (quads[quad] & field.mask * 0x01010101) << (field.in_byte - field.in_code);
        }
        store_vector(span + vector * VECTOR_BYTES, (vu8)joined);
    }
}

FC_INLINE void interleave_as(fc_block_format format, uint8_t *panel, const uint8_t *rows, int64_t row_bytes,
                             int64_t count, int64_t blocks) {
    const block_format f = BLOCK_FORMATS[format];
    const packed_fields at = packed_fields_of(f);
    for (; blocks > 0; blocks--, rows += f.bytes, panel += at.bytes * LANES) {
        plain_block plain[LANES];
        vu32 quads[LARGEST_BLOCK / 4];
        for (int lane = 0; lane < LANES; lane++) {
            const uint8_t *block = rows + min_i64(lane, count - 1) * row_bytes;
            plain_block *b = &plain[lane];
            read_codes(f, block, b->codes);
            read_scales(f, block, b);
            if (has_d(f)) memcpy(panel + at.d * LANES + 2 * lane, &b->d, 2);
            if (has_mins(f)) memcpy(panel + at.dmin * LANES + 2 * lane, &b->dmin, 2);
            for (int g = 0; f.scales != NO_SCALES && g < groups_of(f); g++) {
                panel[(at.scales + g) * LANES + lane] =
                    (uint8_t)(b->scales[g] | (f.scales == NIBBLE_SCALES ? b->mins[g] << 4 : 0));
                if (f.scales == SIX_BIT_PAIRS) panel[(at.mins + g) * LANES + lane] = b->mins[g];
            }
        }
        transpose_items(4, (char *)quads, VECTOR_BYTES, (char *)plain, sizeof *plain, LANES, f.size / 4);
        for (int span = 0; span < f.size / SPAN; span++)
            write_span(code_bits(f), panel + span * code_bits(f) * VECTOR_BYTES, quads + span * SPAN / 4);
    }
}

// The reverse of interleave_as, for one row.
FC_INLINE void extract_row_as(fc_block_format format, uint8_t *row, const uint8_t *panel, int64_t lane,
                              int64_t blocks) {
    const block_format f = BLOCK_FORMATS[format];
    const packed_fields at = packed_fields_of(f);
    for (; blocks > 0; blocks--, row += f.bytes, panel += at.bytes * LANES) {
        plain_block b;
        for (int span = 0; span < f.size / SPAN; span++) {
            vu32 quads[SPAN / 4];
            UNROLL
            for (int quad = 0; quad < SPAN / 4; quad++)
                quads[quad] = read_quad(code_bits(f), panel + span * code_bits(f) * VECTOR_BYTES, quad);
            UNROLL
            for (int quad = 0; quad < SPAN / 4; quad++)
                memcpy(b.codes + span * SPAN + 4 * quad, (char *)&quads[quad] + 4 * lane, 4);
        }
        if (has_d(f)) memcpy(&b.d, panel + at.d * LANES + 2 * lane, 2);
        if (has_mins(f)) memcpy(&b.dmin, panel + at.dmin * LANES + 2 * lane, 2);
        for (int g = 0; f.scales != NO_SCALES && g < groups_of(f); g++) {
            uint8_t byte = panel[(at.scales + g) * LANES + lane];
            b.scales[g] = (int8_t)(f.scales == NIBBLE_SCALES ? byte & 15 : byte);
            b.mins[g] = f.scales == SIX_BIT_PAIRS ? panel[(at.mins + g) * LANES + lane] : byte >> 4;
        }
        write_block(format, row, &b);
    }
}

#define WRITE(format)                                                                                                  \
    case format: write_block_as(format, block, from); break;
#define DECODE(format)                                                                                                 \
    case format: decode_blocks_as(format, job, begin, end); break;
#define INTERLEAVE(format)                                                                                             \
    case format: interleave_as(format, panel, rows, row_bytes, count, blocks); break;
#define EXTRACT(format)                                                                                                \
    case format: extract_row_as(format, to, panel, row % LANES, blocks); break;

void write_block(fc_block_format format, uint8_t *block, const plain_block *from) {
    switch (format) { EACH_BLOCK_FORMAT(WRITE) }
}

void interleave_panel(fc_block_format format, uint8_t *panel, const uint8_t *rows, int64_t row_bytes, int64_t count,
                      int64_t blocks) {
    switch (format) { EACH_BLOCK_FORMAT(INTERLEAVE) }
}

static void decode_blocks(const void *job, int64_t begin, int64_t end, void *scratch) {
    switch (((const fc_dequantize_params *)((const fc_frame *)job)->params)->format) { EACH_BLOCK_FORMAT(DECODE) }
}

fc_status FC_NAME(dequantize)(const fc_frame *frame) {
    const fc_dequantize_params *p = frame->params;
    const int size = BLOCK_FORMATS[p->format].size;
    return fc_parallel(decode_blocks, frame, p->n * p->k / size, size / 2, 0);
}

static void pack_panels(const void *job, int64_t begin, int64_t end, void *scratch) {
    const fc_frame *frame = job;
    const fc_pack_blocks_params *p = frame->params;
    const block_format f = BLOCK_FORMATS[p->format];
    const int64_t blocks = p->k / f.size, row_bytes = blocks * f.bytes;
    for (int64_t row = begin * LANES; row < end * LANES; row += LANES)
        interleave_panel(p->format, (uint8_t *)operand(frame, 1) + row * blocks * packed_fields_of(f).bytes,
                         (uint8_t *)operand(frame, 0) + row * row_bytes, row_bytes, min_i64(LANES, p->n - row), blocks);
}

fc_status FC_NAME(pack_blocks)(const fc_frame *frame) {
    const fc_pack_blocks_params *p = frame->params;
    return fc_parallel(pack_panels, frame, ceil_div(p->n, LANES), (double)(p->k * LANES) / 2, 0);
}

static void extract_rows(const void *job, int64_t begin, int64_t end, void *scratch) {
    const fc_frame *frame = job;
    const fc_packed_block_rows_params *p = frame->params;
    const block_format f = BLOCK_FORMATS[p->format];
    const int64_t blocks = p->k / f.size;
    for (int64_t at = begin; at < end; at++) {
        int64_t row = index_at(p->index_dtype, operand(frame, 1), at);
        const uint8_t *panel = (uint8_t *)operand(frame, 0) + row / LANES * LANES * blocks * packed_fields_of(f).bytes;
        uint8_t *to = (uint8_t *)operand(frame, 2) + at * blocks * f.bytes;
        switch (p->format) { EACH_BLOCK_FORMAT(EXTRACT) }
    }
}

fc_status FC_NAME(packed_block_rows)(const fc_frame *frame) {
    const fc_packed_block_rows_params *p = frame->params;
    return fc_parallel(extract_rows, frame, p->indices, 2.0 * (double)p->k, 0);
}
