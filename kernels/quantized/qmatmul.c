// Products with GGML weights. Activations are quantised to 8 bits in blocks of 32. One group of a packed panel is
// decoded into registers and then serves every row: integer dots within the group, f32 across groups, in order.
// So a row's bits do not depend on its batch. Raw blocks are packed on the way, a few at a time.
#include "kernels/quantized/qmatmul.h"

enum { STREAM_AHEAD = 3072 }; // bytes

// A chunk of a block of rows' activations stays in the cache while a task's panels pass over it.
enum {
    CHUNK = 512,
    MANY_ROWS_COLUMNS = 128,
    FEW_ROWS_CHUNK = 4096,
    ROWS_AT_ONCE = 8 * BLOCK_ROWS,
    ROWS_TOGETHER = 4,
    HALFWORD_ROWS = 4
};

// One group of one panel. An element is slope * (code - centre) - offset.
typedef struct {
    vu32 quads[SPAN / 4];
    vreal slope, offset;
} decoded_group;

FC_INLINE vreal slopes_of(block_format f, const uint8_t *block, int64_t group) {
    const packed_fields at = packed_fields_of(f);
    if (f.scales == NO_SCALES) return load_as(FC_F16, block + at.d * LANES);
    const vi32 scales = load_bytes_as_i32(block + (at.scales + group) * LANES);
    if (!has_d(f)) return lone_scales(f, scales);
    return load_as(FC_F16, block + at.d * LANES) * to_floats(f.scales == NIBBLE_SCALES ? scales & 15 : scales);
}

// Group `part` of a span.
FC_INLINE void decode_group(block_format f, bool wide, const uint8_t *block, int64_t span, int part,
                            decoded_group *to) {
    const packed_fields at = packed_fields_of(f);
    const int64_t group = span * (SPAN / f.group) + part;
    UNROLL
    for (int quad = 0; quad < f.group / 4; quad++) {
        const vu32 codes = levels_of(
            f, read_quad(code_bits(f), block + span * code_bits(f) * VECTOR_BYTES, part * f.group / 4 + quad));
        to->quads[quad] = has_byte_levels(f) && !centre_of(f, wide) ? codes ^ 0x80808080 : codes;
    }
    to->slope = slopes_of(f, block, group);
    to->offset = has_mins(f) ? load_as(FC_F16, block + at.dmin * LANES) : splat(0);
    const uint8_t *scales = block + (at.scales + group) * LANES;
    if (f.scales == NO_SCALES) to->offset = -to->offset;
    if (f.scales == NIBBLE_SCALES) to->offset *= to_floats(load_bytes_as_i32(scales) >> 4 & 15);
    if (f.scales == SIX_BIT_PAIRS) to->offset *= to_floats(load_bytes_as_i32(block + (at.mins + group) * LANES));
    if (has_mins(f) && centre_of(f, wide))
        to->offset = mul_add(to->slope, splat((float)-centre_of(f, wide)), to->offset);
}

// A run of blocks of two panels, against a block of rows. `sums` is [rows][2] vectors.
typedef struct {
    const uint8_t *panels[2];
    const char *activations;
    vreal *sums;
    int64_t rows, blocks, fetch_ahead;
} sweep;

FC_INLINE void add_scaled(block_format f, const decoded_group *weights, const group_head *head, vi32 dot, vreal *sum) {
    *sum = mul_add(to_floats(dot) * weights->slope, splat(head->scale),
                   has_mins(f) ? mul_add(-weights->offset, splat(head->sum), *sum) : *sum);
}

// Several rows go together, since the chain of one is too long for the CPU to overlap it with the next.
FC_INLINE void apply_group(block_format f, bool wide, int panels, int rows, const decoded_group *weights,
                           const char *entries, vreal *sums) {
    vi32 dots[ROWS_TOGETHER][2];
    UNROLL
    for (int quad = 0; quad < f.group / 4; quad++) {
        UNROLL
        for (int row = 0; row < rows; row++) {
            const group_head *head = (const group_head *)(entries + row * entry_bytes(f));
            const vi32 activations = ((const int32_t *)(head + 1))[quad] + (vi32){0};
            const vi32 start = (centre_of(f, wide) ? head->start : 0) + (vi32){0};
            UNROLL
            for (int panel = 0; panel < panels; panel++) {
                const vu32 codes = weights[panel].quads[quad];
                dots[row][panel] = !quad && !wide && !centre_of(f, wide)
                                       ? multiply_byte_pairs((vi32)codes, activations)
                                       : add_quad(wide, quad ? dots[row][panel] : start, codes, activations);
            }
            if (rows > 1) __asm__ volatile("" ::: "memory"); // or gcc does all the loads first, and spills them
        }
    }
    UNROLL
    for (int row = 0; row < rows; row++) {
        const group_head *head = (const group_head *)(entries + row * entry_bytes(f));
        UNROLL
        for (int panel = 0; panel < panels; panel++) {
            const vi32 dot = wide ? dots[row][panel] : add_i16_pairs(dots[row][panel]);
            add_scaled(f, &weights[panel], head, dot, sums + 2 * row + panel);
        }
    }
}

// All the rows, two at a time, with the same bits. Each quad of the weights becomes eight steps of two columns.
FC_INLINE void apply_by_matrices(block_format f, decoded_group weights[2], const char *entries, int64_t rows,
                                 vreal *sums) {
#if HAS_BYTE_MATRICES
    UNROLL
    for (int at = 0; at < f.group / 4; at++) {
        vu32 *quads = weights[at % 2].quads + at / 2 * 2;
        const vu8 early = (vu8)quads[0], late = (vu8)quads[1];
        quads[0] = (vu32)zip_low(4, early, late), quads[1] = (vu32)zip_high(4, early, late);
    }
    for (; rows > 0; rows -= 2, entries += 2 * entry_bytes(f), sums += 4) {
        const group_head *upper = (const group_head *)entries;
        const group_head *lower = (const group_head *)(entries + (rows > 1) * entry_bytes(f));
        const vi32 start =
            centre_of(f, true) ? (vi32){upper->start, upper->start, lower->start, lower->start} : (vi32){0};
        vf32 blocks[4] = {(vf32)start, (vf32)start, (vf32)start, (vf32)start};
        UNROLL
        for (int quad = 0; quad < f.group / 4; quad += 2) {
            const vi32 pair = load_two_rows((const int32_t *)(upper + 1) + quad, (const int32_t *)(lower + 1) + quad);
            UNROLL
            for (int at = 0; at < 4; at++)
                blocks[at] = multiply_byte_matrices(true, blocks[at], pair, (vi32)weights[at / 2].quads[quad + at % 2]);
        }
        UNROLL
        for (int panel = 0; panel < 2; panel++) {
            const vu8 left = (vu8)blocks[2 * panel], right = (vu8)blocks[2 * panel + 1];
            add_scaled(f, &weights[panel], upper, (vi32)zip_low(8, left, right), sums + panel);
            if (rows > 1) add_scaled(f, &weights[panel], lower, (vi32)zip_high(8, left, right), sums + 2 + panel);
        }
    }
#endif
}

FC_INLINE void sweep_rows(block_format f, bool wide, bool is_one_row, bool by_matrices, sweep s) {
    const int block_bytes = packed_fields_of(f).bytes * LANES, span_bytes = block_bytes * SPAN / f.size;
    // Many rows take as many panels at once as leave half the registers free.
    const int together = is_one_row || f.group > VECTOR_REGISTERS ? 1 : 2;
    const int tall = VECTOR_REGISTERS == 16 ? ROWS_TOGETHER / together : ROWS_TOGETHER;
    for (int64_t offset = 0; offset < s.blocks * block_bytes; offset += block_bytes) {
        for (int64_t span = 0; span < f.size / SPAN; span++) {
            for (int panel = 0; panel < 2; panel++)
                fetch_lines(s.panels[panel], offset + span * span_bytes + s.fetch_ahead, span_bytes);
            UNROLL
            for (int part = 0; part < SPAN / f.group; part++, s.activations += s.rows * entry_bytes(f)) {
                UNROLL
                for (int first = 0; first < 2 / together; first++) {
                    decoded_group weights[2];
                    UNROLL
                    for (int panel = 0; panel < together; panel++)
                        decode_group(f, wide, s.panels[first + panel] + offset, span, part, &weights[panel]);
                    const char *entry = s.activations, *end = entry + s.rows * entry_bytes(f);
                    vreal *sums = s.sums + first;
                    if (by_matrices) {
                        apply_by_matrices(f, weights, entry, s.rows, sums);
                        continue;
                    }
                    for (; !is_one_row && entry + tall * entry_bytes(f) <= end;
                         entry += tall * entry_bytes(f), sums += 2 * tall)
                        apply_group(f, wide, together, tall, weights, entry, sums);
                    if (is_one_row) apply_group(f, wide, together, 1, weights, entry, sums);
                    for (; !is_one_row && entry < end; entry += entry_bytes(f), sums += 2)
                        apply_group(f, wide, together, 1, weights, entry, sums);
                }
            }
        }
    }
}

// One span of 8-bit levels, as its even and its odd bytes.
FC_INLINE vi32 halfwords_of(block_format f, const uint8_t *span, int step) {
    vu16 codes = (vu16)levels_of(f, read_quad(code_bits(f), span, step / 2));
    return (vi32)(step % 2 ? codes >> 8 : codes & 0xFF);
}

// Several rows read the weights as `decoded`, and one takes them straight from the blocks.
FC_INLINE void apply_halfwords(block_format f, int rows, const uint8_t *const blocks[2], const vi32 (*decoded)[2],
                               const vreal slopes[2], const char *entries, vreal *sums) {
    vi32 dots[HALFWORD_ROWS][2];
    UNROLL
    for (int row = 0; row < rows; row++)
        dots[row][0] = dots[row][1] = ((const group_head *)(entries + row * HALFWORD_ENTRY_BYTES))->start + (vi32){0};
    UNROLL
    for (int step = 0; step < SPAN / 2; step++) {
        vi32 weights[2];
        UNROLL
        for (int panel = 0; panel < 2; panel++)
            weights[panel] = blocks ? halfwords_of(f, blocks[panel], step) : decoded[step][panel];
        UNROLL
        for (int row = 0; row < rows; row++) {
            vi32 pair =
                ((const int32_t *)(entries + row * HALFWORD_ENTRY_BYTES + sizeof(group_head)))[step] + (vi32){0};
            UNROLL
            for (int panel = 0; panel < 2; panel++) dots[row][panel] = dot_i16(dots[row][panel], weights[panel], pair);
            __asm__ volatile("" ::: "memory"); // or gcc does all the loads first, and spills them
        }
    }
    UNROLL
    for (int at = 0; at < 2 * rows; at++)
        sums[at] = mul_add(to_floats(dots[at / 2][at % 2]) * slopes[at % 2],
                           splat(((const group_head *)(entries + at / 2 * HALFWORD_ENTRY_BYTES))->scale), sums[at]);
}

FC_INLINE void sweep_halfwords(block_format f, sweep s) {
    const int spans = f.size / SPAN, block_bytes = packed_fields_of(f).bytes * LANES;
    for (uint64_t span = 0; span < (uint64_t)(s.blocks * spans); span++) {
        const uint64_t offset = span / spans * block_bytes, codes = offset + span % spans * code_bits(f) * VECTOR_BYTES;
        const uint8_t *const blocks[2] = {s.panels[0] + codes, s.panels[1] + codes};
        vreal slopes[2];
        vi32 decoded[SPAN / 2][2];
        UNROLL
        for (int panel = 0; panel < 2; panel++) {
            fetch_lines(s.panels[panel], (int64_t)span * (block_bytes / spans) + s.fetch_ahead, block_bytes / spans);
            slopes[panel] = slopes_of(f, s.panels[panel] + offset, span % spans);
        }
        int64_t row = 0;
        if (s.rows >= HALFWORD_ROWS) {
            UNROLL
            for (int step = 0; step < SPAN; step++)
                decoded[step / 2][step % 2] = halfwords_of(f, blocks[step % 2], step / 2);
            for (; row + HALFWORD_ROWS <= s.rows; row += HALFWORD_ROWS)
                apply_halfwords(f, HALFWORD_ROWS, NULL, decoded, slopes, s.activations + row * HALFWORD_ENTRY_BYTES,
                                s.sums + 2 * row);
        }
        for (; row < s.rows; row++)
            apply_halfwords(f, 1, blocks, NULL, slopes, s.activations + row * HALFWORD_ENTRY_BYTES, s.sums + 2 * row);
        s.activations += s.rows * HALFWORD_ENTRY_BYTES;
    }
}

FC_INLINE void sweep_as(fc_block_format format, bool wide, sweep s) {
    if (has_byte_levels(BLOCK_FORMATS[format]) && !wide) {
        sweep_halfwords(BLOCK_FORMATS[format], s);
        return;
    }
    if (s.rows > 3 && has_byte_matrices()) {
        sweep_rows(BLOCK_FORMATS[format], wide, false, true, s);
        return;
    }
    if (s.rows > 1) {
        sweep_rows(BLOCK_FORMATS[format], wide, false, false, s);
        return;
    }
    vreal sums[2] = {s.sums[0], s.sums[1]};
    sweep_rows(BLOCK_FORMATS[format], wide, true, false,
               (sweep){{s.panels[0], s.panels[1]}, s.activations, sums, 1, s.blocks, s.fetch_ahead});
    s.sums[0] = sums[0];
    s.sums[1] = sums[1];
}

// A function for each, where the choice is made at run time.
#define DEFINE_SWEEP(format)                                                                                           \
    FC_NOINLINE void sweep_##format(const sweep *s) { sweep_as(format, HAS_BYTE_DOT && !HAS_MIXED_BYTE_DOT, *s); }     \
    FC_NOINLINE void sweep_mixed_##format(const sweep *s) { sweep_as(format, true, *s); }
#define LIST_SWEEP(format) [format] = {sweep_##format, HAS_MIXED_BYTE_DOT ? sweep_mixed_##format : sweep_##format},

EACH_BLOCK_FORMAT(DEFINE_SWEEP)
static void (*const sweeps[][2])(const sweep *) = {EACH_BLOCK_FORMAT(LIST_SWEEP)};

typedef struct {
    vreal sums[MANY_ROWS_COLUMNS / LANES * BLOCK_ROWS]; // [pair of panels][row][2]
    real row[TASK_COLUMNS];
    uint8_t packed[2][LANES * FEW_ROWS_CHUNK / SPAN * 34];
} workspace;

void finish_sums(const plan *job, real *sums, int64_t row, int64_t column, int64_t columns) {
    const fc_qmatmul_params *p = job->frame->params;
    real bias[TASK_COLUMNS];
    block last = {.a.dtype = p->dtype, .columns = columns, .sums = sums, .activation = p->activation};
    if (operand(job->frame, BIAS))
        last.bias = widened(p->bias_dtype, element_at(p->bias_dtype, operand(job->frame, BIAS), column), columns, bias);
    last.out = element_at(p->dtype, operand(job->frame, OUT), (job->first_row + row) * p->n + column);
    finish_rows(&last, 0, 1);
}

static void multiply_blocks(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    const fc_qmatmul_params *p = job->frame->params;
    const block_format f = BLOCK_FORMATS[p->format];
    const int64_t block_bytes = p->packed ? packed_fields_of(f).bytes : f.bytes,
                  row_bytes = p->k / f.size * block_bytes;
    workspace *w = scratch;
    for (int64_t item = begin; item < end; item++) {
        const int64_t row_blocks = ceil_div(job->rows, BLOCK_ROWS), row = item % row_blocks * BLOCK_ROWS,
                      rows = min_i64(BLOCK_ROWS, job->rows - row);
        const int64_t column = item / row_blocks * job->block_columns,
                      columns = min_i64(job->block_columns, p->n - column);
        const int64_t chunk = rows <= 2 && p->packed ? p->k : rows <= 8 ? FEW_ROWS_CHUNK : CHUNK >> job->halfwords;
        // A pair has a panel from each half of the block, which makes two long streams through memory.
        const int64_t pairs = ceil_div(columns, 2 * LANES);
        memset(w->sums, 0, (size_t)(round_up(columns, 2 * LANES) * rows) * REAL_BYTES);
        for (int64_t step = 0; step < p->k; step += chunk) {
            sweep s = {.rows = rows, .blocks = min_i64(chunk, p->k - step) / f.size};
            s.activations = job->activations + (row * p->k + step * rows) / f.group * job->entry_bytes;
            s.fetch_ahead = rows > 8 ? LANES * row_bytes : STREAM_AHEAD;
            for (int64_t pair = 0; pair < pairs; pair++) {
                for (int side = 0; side < 2; side++) {
                    // A last, odd panel is taken twice.
                    int64_t top = column + (pair + ((pair + pairs) * LANES < columns ? side * pairs : 0)) * LANES;
                    s.panels[side] = (uint8_t *)operand(job->frame, WEIGHT) + top * row_bytes +
                                     step / f.size * block_bytes * (p->packed ? LANES : 1);
                    if (p->packed) continue;
                    interleave_panel(p->format, w->packed[side], s.panels[side], row_bytes, min_i64(LANES, p->n - top),
                                     s.blocks);
                    s.panels[side] = w->packed[side];
                }
                s.sums = w->sums + 2 * pair * rows;
                sweeps[p->format][job->wide](&s);
            }
        }
        for (int64_t at = 0; at < rows; at++) {
            for (int side = 0; side < 2; side++)
                for (int64_t pair = 0; pair < pairs; pair++)
                    store(w->row + (side * pairs + pair) * LANES, w->sums[(pair * rows + at) * 2 + side]);
            finish_sums(job, w->row, row + at, column, columns);
        }
    }
}

fc_status FC_NAME(qmatmul)(const fc_frame *frame) {
    const fc_qmatmul_params *p = frame->params;
    const block_format f = BLOCK_FORMATS[p->format];
    plan job = {frame, has_byte_dot()};
    job.block_columns = min_i64(round_up(ceil_div(p->n, 4 * fc_get_num_threads()), 2 * LANES),
                                p->m > 2 ? MANY_ROWS_COLUMNS : TASK_COLUMNS);
    job.column_blocks = ceil_div(p->n, job.block_columns);
    const bool raw = !p->packed && p->m <= RAW_ROWS;
    job.halfwords = has_byte_levels(f) && !job.wide && !raw;
    job.entry_bytes = job.halfwords ? HALFWORD_ENTRY_BYTES : entry_bytes(f);
    // The raw path reads whole vectors of groups, and so a little past the last.
    job.activations =
        fc_scratch(SCRATCH_SHARED, min_i64(p->m, ROWS_AT_ONCE) * (p->k / f.group + LANES) * job.entry_bytes);
    fc_task multiply_task = raw ? multiply_raw_rows : multiply_blocks;
    fc_status status = job.activations ? FC_OK : FC_NO_MEMORY;
    for (; !status && job.first_row < p->m; job.first_row += ROWS_AT_ONCE) {
        job.rows = min_i64(ROWS_AT_ONCE, p->m - job.first_row);
        double cycles = (double)((min_i64(job.rows, BLOCK_ROWS) + 3) * job.block_columns * (p->k + SPAN)) / (6 * LANES);
        status =
            fc_parallel(quantize_rows, &job, job.rows, 2.0 * (double)p->k, p->dtype == FC_F32 ? 0 : p->k * REAL_BYTES);
        if (!status)
            status = fc_parallel(multiply_task, &job, job.column_blocks * ceil_div(job.rows, BLOCK_ROWS), cycles,
                                 sizeof(workspace));
    }
    return status;
}
