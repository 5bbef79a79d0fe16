// Products with int8 weights. Each row of x is quantised with one scale, and the sums are exact integers, so the result
// has the same bits in any batch, packed or not.
//
// Without a byte dot instruction, two neighbouring products are first added in 16 bits, where they would saturate if
// the two activations added up to over 128. Such a word of x is split: its odd bytes are `spilled`, and multiplied
// afterwards. One word in 30 of Gaussian data is, and fewer where a row has outliers.
#include "kernels/convert.h"
#include "kernels/matmul/block.h"
#include "kernels/quantized/blocks.h"
#include "kernels/quantized/int8.h"
#include "kernels/rows/hadamard.h"

enum { X, CODES, SCALES, BALANCE, BIAS, RESIDUAL, OUT };
enum {
    BLOCK_COLUMNS = 2048,
    STREAMED_BLOCK_COLUMNS = 512,
    RUN = 128 * INT8_PIECE, // an i32 holds the sum of this many products
    FEWEST_SLAB_ROWS = PACKED_SLAB_ROWS * 2 / 5,
};

typedef struct {
    const fc_frame *frame;
    step_kind kind;
    int64_t block_rows, row_blocks, column_blocks, width, word_row;
} plan;

typedef struct {
    uint32_t step; // the bytes before its word's step in a piece of a panel
    real codes;
} spill;

// A block's rows of x, and the room that its product needs.
typedef struct {
    int64_t bytes, rows;
    real *words, *rotated;
    row_scaling *scales;   // [run][row]
    spill *spills;         // in the order of the pieces
    int64_t *spill_starts; // [piece][row], and one more
    real *panel, *sums, *earlier_runs;
} slab;

enum { SUMS_ROW = FINISHED_COLUMNS + ROW_PADDING };

// With no memory, it only measures.
static slab lay_out_slab(const plan *job, int64_t k, char *memory) {
    const int64_t rows = job->block_rows, spills = job->kind == SMALL_U8_WORDS ? rows * job->word_row : 0;
    slab s = {0};
    s.panel = place(memory, &s.bytes, INT8_PIECE * PANEL);
    s.sums = place(memory, &s.bytes, rows * SUMS_ROW * REAL_BYTES);
    s.words = place(memory, &s.bytes, rows * job->word_row * REAL_BYTES);
    s.rotated = place(memory, &s.bytes, operand(job->frame, BALANCE) ? k * REAL_BYTES : 0);
    s.scales = place(memory, &s.bytes, (k / RUN + 1) * rows * (int64_t)sizeof(row_scaling));
    s.spill_starts = place(memory, &s.bytes, ((k / INT8_PIECE + 1) * rows + 1) * 8);
    s.spills = place(memory, &s.bytes, spills * (int64_t)sizeof(spill));
    s.earlier_runs = place(memory, &s.bytes, k > RUN ? rows * SUMS_ROW * REAL_BYTES : 0);
    return s;
}

// It pads the codes with zeros to a whole vector. A NaN scale makes the whole output row NaN.
FC_INLINE real quantize_row(fc_dtype dtype, int8_t *codes, const void *x, int64_t k, const void *next) {
    vreal largest[4] = {{0}}, poison[4] = {{0}}, last[4] = {{0}};
    const int64_t whole = k & -VECTOR_BYTES;
    for (int64_t at = whole; at < k; at += LANES)
        last[(at - whole) / LANES] = load_some(dtype, x, at, min_i64(LANES, k - at));
    UNROLL
    for (int v = 0; v < 4; v++) largest[v] = absolute(last[v]), poison[v] = last[v] * 0;
    for (int64_t at = 0; at < whole; at += VECTOR_BYTES) {
        UNROLL
        for (int v = 0; v < 4; v++) {
            const vreal value = load_some(dtype, x, at + v * LANES, LANES);
            largest[v] = greater_of(absolute(value), largest[v]);
            poison[v] = mul_add(value, splat(0), poison[v]);
        }
    }
    real scale = max_lanes(greater_of(greater_of(largest[0], largest[1]), greater_of(largest[2], largest[3]))) / 127;
    scale += sum_lanes((poison[0] + poison[1]) + (poison[2] + poison[3]));
    const real inverse = 1 / scale;
    if (!isfinite(inverse)) {
        memset(codes, 0, (size_t)round_up(k, VECTOR_BYTES));
        return isinf(inverse) ? 0 : NAN;
    }
    for (int64_t at = 0; at < whole; at += VECTOR_BYTES) {
        vreal values[4];
        fetch_lines(next, at * dtype_size(dtype), VECTOR_BYTES * dtype_size(dtype));
        UNROLL
        for (int v = 0; v < 4; v++) values[v] = load_some(dtype, x, at + v * LANES, LANES) * inverse;
        store_nearest_bytes(codes + at, values);
    }
    for (int v = 0; v < 4; v++) last[v] *= inverse;
    if (whole < k) store_nearest_bytes(codes + whole, last);
    return scale;
}

FC_INLINE int32_t sum_words(vi32 words) {
    UNROLL
    for (int bytes = VECTOR_BYTES / 2; bytes >= 4; bytes /= 2) words += (vi32)swap_blocks((vu8)words, bytes);
    return words[0];
}

FC_INLINE int32_t sum_codes(const real *words, int64_t count) {
    vi32 total = {0};
    for (int64_t at = 0; at < count; at += LANES)
        total += add_i16_pairs(multiply_byte_pairs(0x01010101 + (vi32){0}, (vi32)load_vector(words + at)));
    return sum_words(total);
}

// Sums some words of a row, and spills from those that need it.
FC_INLINE int32_t scan_words(real *words, int64_t count, spill **spills) {
    vi32 total = {0};
    for (int64_t first = 0; first < count; first += 64) {
        uint64_t large = 0;
        for (int64_t at = 0; at < min_i64(64, count - first); at += LANES) {
            const vi32 pairs = multiply_byte_pairs(0x01010101 + (vi32){0}, (vi32)load_vector(words + first + at));
            total += add_i16_pairs(pairs);
            large |= (uint64_t)lane_bits((vi32)((vu16)pairs + 128 > 256) != 0) << at;
        }
        for (; large; large &= large - 1, ++*spills) {
            const int64_t at = first + __builtin_ctzll(large);
            uint32_t word;
            memcpy(&word, words + at, 4);
            memcpy(words + at, &(uint32_t){word & 0x00FF00FF}, 4);
            memcpy(&(*spills)->codes, &(uint32_t){word & 0xFF00FF00}, 4);
            (*spills)->step = (uint32_t)at * PANEL * REAL_BYTES;
        }
    }
    return sum_words(total);
}

static real quantize_input(const fc_frame *frame, const slab *s, int64_t row, int8_t *codes) {
    const fc_int8_matmul_params *p = frame->params;
    const void *x = element_at(p->dtype, operand(frame, X), row * p->k), *next = element_at(p->dtype, x, p->k);
    if (!operand(frame, BALANCE)) return WITH_DTYPE(p->dtype, quantize_row, codes, x, p->k, next);
    rotate_runs(p->block_size, widened(p->dtype, x, p->k, s->rotated), operand(frame, BALANCE), s->rotated, p->k);
    return quantize_row(FC_F32, codes, s->rotated, p->k, next);
}

static void quantize_slab(const plan *job, slab *s, int64_t first) {
    const int64_t k = ((const fc_int8_matmul_params *)job->frame->params)->k;
    for (int64_t row = 0; row < s->rows; row++) {
        real *words = s->words + row * job->word_row;
        const real scale = quantize_input(job->frame, s, first + row, (int8_t *)words);
        for (int64_t step = 0; step == 0 || step < k; step += RUN) {
            const int64_t count = job->kind == U8_WORDS ? ceil_div(min_i64(RUN, k - step), 4) : 0;
            s->scales[step / RUN * s->rows + row] =
                (row_scaling){CODE_OFFSET * (uint32_t)sum_codes(words + step / 4, count), scale < 1 ? scale : 1,
                              scale < 1 ? 1 : scale};
        }
    }
    spill *spills = s->spills;
    int64_t *starts = s->spill_starts;
    *starts = 0;
    for (int64_t step = 0; job->kind == SMALL_U8_WORDS && step < k; step += INT8_PIECE) {
        const int64_t count = ceil_div(min_i64(INT8_PIECE, k - step), 4);
        for (int64_t row = 0; row < s->rows; row++) {
            s->scales[step / RUN * s->rows + row].excess +=
                CODE_OFFSET * (uint32_t)scan_words(s->words + row * job->word_row + step / 4, count, &spills);
            *++starts = spills - s->spills;
        }
    }
}

FC_NOINLINE void add_spills(const panel_product *p, const spill *spills, const int64_t *starts) {
    const int64_t rows = starts[0] < starts[p->rows] ? p->rows : 0;
    for (int64_t column = 0; column < p->columns; column += PANEL) {
        const char *b = (const char *)p->b + column / PANEL * p->b_panel;
        const spill *at = spills + starts[0];
        real *c = p->c + column;
        for (int64_t row = 0; row < rows; row++, c += SUMS_ROW) {
            vreal sums[PANEL_VECTORS];
            UNROLL
            for (int v = 0; v < PANEL_VECTORS; v++) sums[v] = load(c + v * LANES);
            for (const spill *end = spills + starts[row + 1]; at < end; at++) {
                const vreal codes = splat_step(SMALL_U8_WORDS, &at->codes);
                UNROLL
                for (int v = 0; v < PANEL_VECTORS; v++)
                    sums[v] =
                        add_step_product(SMALL_U8_WORDS, sums[v], codes, load_step(SMALL_U8_WORDS, b + at->step, 0, v));
            }
            UNROLL
            for (int v = 0; v < PANEL_VECTORS; v++) store(c + v * LANES, sums[v]);
        }
    }
}

// Steps [first, last) of `columns` columns, which are up to a panel or else as many as stream together. `ending` says
// where their sums go, and how the last piece finishes them.
static void sum_run(const plan *job, const slab *s, int64_t column, int64_t columns, int64_t first, int64_t last,
                    const panel_product *ending) {
    const fc_int8_matmul_params *params = job->frame->params;
    const int64_t row_bytes = params->packed ? round_up(params->k, 4) : params->k;
    const uint8_t *codes = (uint8_t *)operand(job->frame, CODES) + column * row_bytes;
    const bool streams = params->packed && s->rows <= STREAMED_ROWS;
    for (int64_t step = first; step < last; step += INT8_PIECE) {
        const int64_t depth = min_i64(INT8_PIECE, last - step);
        panel_product p = step + depth == last ? *ending : (panel_product){.c = ending->c, .c_row = ending->c_row};
        p.kind = job->kind, p.rows = s->rows, p.columns = round_up(columns, PANEL);
        p.a_row = job->word_row, p.b_panel = PANEL * row_bytes;
        p.a = s->words + step / 4, p.depth = ceil_div(depth, 4), p.adds = step > first;
        p.b = params->packed ? (const void *)(codes + step * PANEL) : s->panel;
        if (!params->packed)
            stage_codes(s->panel, codes + step, row_bytes, columns, depth);
        else
            p.fetch = streams ? fetch_streamed(&p)
                              : fetch_evenly((const real *)p.b + p.depth * PANEL,
                                             min_i64(INT8_PIECE, row_bytes) * PANEL, p.rows, p.depth);
        (streams ? stream_panels : multiply_panel)(&p);
        if (job->kind == SMALL_U8_WORDS) add_spills(&p, s->spills, s->spill_starts + step / INT8_PIECE * s->rows);
    }
}

// Turns a run's integers into floats, in the block's sums. The last run gets the scales and the bias.
FC_NOINLINE void settle_run(const slab *s, const block *work, int64_t run, const real *scales, const real *bias) {
    const bool is_only = work->k <= RUN, is_last = (run + 1) * RUN >= work->k;
    const int64_t columns = work->columns;
    for (int64_t row = 0; row < work->rows; row++) {
        const real *dots = s->sums + row * SUMS_ROW;
        const row_scaling scaling = s->scales[run * s->rows + row];
        real *to = work->sums + row * work->sums_row;
        fetch_lines(to, 4 * work->sums_row * REAL_BYTES, FINISHED_COLUMNS * REAL_BYTES + 1);
        UNROLL_BY_4
        for (int64_t at = 0; at < columns; at += LANES) {
            vreal sum = sum_as_floats(load(dots + at), &scaling);
            if (FC_UNLIKELY(!is_only)) {
                real *earlier = s->earlier_runs + row * SUMS_ROW + at;
                store(earlier, sum += run ? load(earlier) : splat(0));
                if (!is_last) continue;
            }
            store(to + at, scale_sum(sum, &scaling, load(scales + at)) + load(bias + at));
        }
    }
}

static void compute_columns(const plan *job, const slab *s, int64_t row, int64_t column, int64_t columns) {
    const fc_int8_matmul_params *p = job->frame->params;
    _Alignas(CACHE_LINE) real scales[FINISHED_COLUMNS] = {0}, bias[FINISHED_COLUMNS];
    block work = {.a.dtype = p->dtype, .rows = s->rows, .columns = columns, .k = p->k, .activation = p->activation};
    work.out = element_at(p->dtype, operand(job->frame, OUT), row * p->n + column), work.out_row = p->n;
    if (operand(job->frame, RESIDUAL)) work.residual = (real *)operand(job->frame, RESIDUAL) + row * p->n + column;
    const bool direct = p->dtype == FC_F32 && columns % LANES == 0;
    work.sums = direct ? work.out : s->sums, work.sums_row = direct ? p->n : SUMS_ROW;
    memcpy(scales, (real *)operand(job->frame, SCALES) + column, (size_t)columns * REAL_BYTES);
    for (int at = 0; at < FINISHED_COLUMNS; at += LANES) store(bias + at, splat(-0.0f));
    if (operand(job->frame, BIAS))
        widen(p->bias_dtype, bias, element_at(p->bias_dtype, operand(job->frame, BIAS), column), columns);
    if (p->k == 0) memset(s->sums, 0, (size_t)s->rows * SUMS_ROW * REAL_BYTES);
    const bool in_tiles = direct && columns % PANEL == 0 && p->k > 0 && p->k <= RUN && job->kind != SMALL_U8_WORDS;
    for (int64_t first = 0; first == 0 || first < p->k; first += RUN) {
        for (int64_t at = 0, width; at < columns; at += width) {
            if (p->k > RUN / 8 && fc_interrupted()) return;
            width = columns - at >= job->width ? job->width : min_i64(PANEL, columns - at);
            panel_product ending = {.c = s->sums + at, .c_row = SUMS_ROW};
            if (in_tiles) {
                ending = (panel_product){.c = work.sums + at, .c_row = p->n, .bias = bias + at};
                ending.row_scales = s->scales, ending.scales = scales + at, ending.rectifies = p->activation == FC_RELU;
                ending.residual = work.residual ? work.residual + at : NULL;
            }
            sum_run(job, s, column + at, width, first, min_i64(first + RUN, p->k), &ending);
        }
        if (!in_tiles) settle_run(s, &work, first / RUN, scales, bias);
    }
    if (in_tiles) leave_to_tiles(&work);
    finish_rows(&work, 0, s->rows);
}

static void compute_blocks(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    const fc_int8_matmul_params *p = job->frame->params;
    slab s = lay_out_slab(job, p->k, scratch);
    for (int64_t item = begin; item < end; item++) {
        const int64_t down = item / job->column_blocks, across = item % job->column_blocks;
        const int64_t row = part_start(p->m, job->row_blocks, TILE_ROWS, down);
        const int64_t last = part_start(p->n, job->column_blocks, job->width, across + 1);
        s.rows = part_start(p->m, job->row_blocks, TILE_ROWS, down + 1) - row;
        if (item == begin || across == 0) quantize_slab(job, &s, row);
        for (int64_t column = part_start(p->n, job->column_blocks, job->width, across);
             column < last && !fc_interrupted(); column += FINISHED_COLUMNS)
            compute_columns(job, &s, row, column, min_i64(FINISHED_COLUMNS, last - column));
    }
}

fc_status FC_NAME(int8_matmul)(const fc_frame *frame) {
    const fc_int8_matmul_params *p = frame->params;
    plan job = {frame, CODE_OFFSET == 0 ? I8_WORDS : has_byte_dot() ? U8_WORDS : SMALL_U8_WORDS};
    job.word_row = padded_stride(ceil_div(p->k, 4));
    job.width = p->packed ? streamed_columns(p->m) : PANEL;
    const int64_t most_rows = clamp_i64(SLAB_ITEMS / 2 / job.word_row, FEWEST_SLAB_ROWS, PACKED_SLAB_ROWS);
    const block_cut cut = cut_product(p->m, p->n, most_rows / TILE_ROWS * TILE_ROWS,
                                      p->m <= STREAMED_ROWS ? STREAMED_BLOCK_COLUMNS : BLOCK_COLUMNS, job.width,
                                      fc_get_num_threads(), p->packed ? row_weight_against(1) : 1);
    job.block_rows = cut.rows;
    job.row_blocks = ceil_div(p->m, cut.rows), job.column_blocks = ceil_div(p->n, cut.columns);
    const double cycles = 100 + (double)(cut.rows + 2) * (double)cut.columns * (double)(p->k + 16) / (4 * LANES);
    return fc_parallel(compute_blocks, &job, job.row_blocks * job.column_blocks, cycles,
                       lay_out_slab(&job, p->k, NULL).bytes);
}
