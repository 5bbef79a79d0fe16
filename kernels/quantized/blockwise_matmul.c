// Products with weights in a blockwise format, in f32 throughout. Those with a table keep the dense driver's order, so
// a row's bits do not depend on its batch. A packed panel is VECTOR_BYTES rows of the weight, transposed: a vector of
// codes for each byte of a row, and apart from them VECTOR_BYTES scales, and then any zero points, for each block.
// Raw weights are transposed on the way.
#include "kernels/convert.h"
#include "kernels/matmul/block.h"
#include "kernels/move/strided_copy.h"
#include "kernels/quantized/blockwise.h"

enum { X, CODES, SCALES, BIAS, OUT };
enum { WIDTH = VECTOR_BYTES, BLOCK_COLUMNS = 512, DIRECT_ROWS = 3 };

typedef struct {
    const fc_frame *frame;
    int64_t block_rows, block_columns, column_blocks;
} plan;

typedef struct {
    _Alignas(CACHE_LINE) real staging[STAGING_ITEMS];
    const fc_frame *frame;
    int64_t column;
    real bias[BLOCK_COLUMNS], scales[2 * (DEPTH_BLOCK + 1) * WIDTH];
    uint8_t codes[DEPTH_BLOCK * WIDTH];
    level_tables tables;
    _Alignas(CACHE_LINE) real sums[];
} workspace;

// Up to DEPTH_BLOCK steps of one panel.
typedef struct {
    const uint8_t *codes;
    const real *scales;
    int64_t depth, block_size, left_in_block;
} piece;

static piece piece_at(const fc_frame *frame, workspace *w, int64_t column, int64_t step) {
    const fc_blockwise_matmul_params *p = frame->params;
    const int64_t floats = floats_in_a_block(p->format), shift = codes_in_a_byte(p->format) - 1;
    const int64_t blocks = ceil_div(p->k, p->block_size), first = step / p->block_size, lanes = p->packed ? WIDTH : 1;
    piece part = {(uint8_t *)operand(frame, CODES) + ((column * p->k + step * lanes) >> shift),
                  (real *)operand(frame, SCALES) + (column * blocks + first * lanes) * floats,
                  min_i64(DEPTH_BLOCK, p->k - step), p->block_size, (first + 1) * p->block_size - step};
    if (p->packed) return part;
    const int64_t rows = min_i64(WIDTH, p->n - column),
                  touched = ((step + part.depth - 1) / p->block_size - first + 1) * floats;
    if (rows < WIDTH) memset(w->scales, 0, (size_t)touched * WIDTH * REAL_BYTES);
    transpose(1, w->codes, WIDTH, part.codes, p->k >> shift, rows, part.depth >> shift);
    transpose(REAL_BYTES, w->scales, WIDTH * REAL_BYTES, part.scales, blocks * floats * REAL_BYTES, rows, touched);
    part.codes = w->codes;
    part.scales = w->scales;
    return part;
}

// Nibbles are converted where they lie in their halfwords, so `sums` [half][v] has every fourth column, times a power
// of 16. This leaves the columns' sums in order in the first four.
FC_INLINE void gather_nibbles(vreal sums[2][4]) {
    vu8 dealt[4];
    UNROLL
    for (int v = 0; v < 4; v++)
        dealt[v] = (vu8)(mul_add(sums[1][v], splat(1.f / 16), sums[0][v]) * (v % 2 ? 1.f / 256 : 1));
    const vu8 low[] = {zip_low(4, dealt[0], dealt[1]), zip_low(4, dealt[2], dealt[3])};
    const vu8 high[] = {zip_high(4, dealt[0], dealt[1]), zip_high(4, dealt[2], dealt[3])};
    const vu8 blocks[] = {zip_low(8, low[0], low[1]), zip_high(8, low[0], low[1]), zip_low(8, high[0], high[1]),
                          zip_high(8, high[0], high[1])};
    UNROLL
    for (int v = 0; v < 4; v++)
        sums[0][v] = (vreal)load_blocks((const char *)&blocks[v * LANES / 4 % 4] + v * LANES / 16 * 16, VECTOR_BYTES);
}

// Adds one row's products to `to`, for a format with no table. A block's scale and zero point go on its sum, since
// on each weight they would leave the CPU, and not the memory, as the limit. Blocks are whole bytes.
FC_INLINE void add_by_blocks(fc_blockwise_format format, piece part, const real *a, real *to) {
    const int together = codes_in_a_byte(format), floats = floats_in_a_block(format);
    for (int64_t step = 0, end = part.left_in_block; step < part.depth; end += part.block_size) {
        vreal sums[2][4] = {{{0}}}, totals[2] = {{0}};
        for (const int64_t stop = min_i64(end, part.depth); step < stop; step += together, part.codes += WIDTH) {
            fetch_lines(part.codes, 2048, 1);
            const vu32 words = (vu32)load_vector(part.codes);
            UNROLL
            for (int half = 0; half < together; half++) {
                const vreal x = splat(a[step + half]);
                totals[half] += x;
                UNROLL
                for (int v = 0; v < 4; v++) {
                    const vu32 nibble = words >> v / 2 * 16 & 15 << (v % 2 * 8 + half * 4);
                    const vreal level = together == 2 ? __builtin_convertvector((vi32)nibble, vreal)
                                                      : byte_levels(format, part.codes + v * LANES);
                    sums[half][v] = mul_add(x, level, sums[half][v]);
                }
            }
        }
        if (together == 2) gather_nibbles(sums);
        UNROLL
        for (int v = 0; v < 4; v++) {
            vreal sum = sums[0][v];
            if (floats == 2) sum = mul_add(-load(part.scales + WIDTH + v * LANES), totals[0] + totals[1], sum);
            store(to + v * LANES, mul_add(sum, load(part.scales + v * LANES), load(to + v * LANES)));
        }
        part.scales += floats * WIDTH;
    }
}

FC_INLINE void stage_by_blocks(fc_blockwise_format format, piece part, real *to, int64_t stride) {
    const int floats = floats_in_a_block(format);
    for (int64_t step = 0, end = part.left_in_block; step < part.depth; end += part.block_size) {
        vreal scales[4], zeros[4];
        UNROLL
        for (int v = 0; v < 4; v++)
            scales[v] = load(part.scales + v * LANES),
            zeros[v] = floats == 2 ? load(part.scales + WIDTH + v * LANES) : splat(0);
        for (const int64_t stop = min_i64(end, part.depth); step < stop; step++) {
            const uint8_t *codes = part.codes + (step >> (codes_in_a_byte(format) - 1)) * WIDTH;
            fetch_lines(codes, 2048, 1);
            UNROLL
            for (int v = 0; v < 4; v++) {
                const vi32 nibble = load_bytes_as_i32(codes + v * LANES) >> (int)(step & 1) * 4 & 15;
                const vreal level = format == FC_AFFINE4 ? __builtin_convertvector(nibble, vreal)
                                                         : byte_levels(format, codes + v * LANES);
                store(to + v / PANEL_VECTORS * stride + step * PANEL + v % PANEL_VECTORS * LANES,
                      (level - zeros[v]) * scales[v]);
            }
        }
        part.scales += floats * WIDTH;
    }
}

#define BY_FORMAT(function, format, ...)                                                                               \
    (format == FC_AFFINE4   ? function(FC_AFFINE4, __VA_ARGS__)                                                        \
     : format == FC_AFFINE8 ? function(FC_AFFINE8, __VA_ARGS__)                                                        \
                            : function(FC_F8E4M3_BLOCKS, __VA_ARGS__))

// Dealing out the codes would take a fifth of a row's time, so its scales and sums are dealt out instead: vector v has
// block v of each half of the panel.
FC_INLINE bool takes_codes_as_they_lie(int rows) { return VECTOR_BYTES == 32 && rows > 0; }

FC_INLINE void load_scales(int rows, const real *from, vreal scales[4]) {
    UNROLL
    for (int v = 0; v < 4; v++)
        scales[v] = takes_codes_as_they_lie(rows) ? (vreal)load_blocks((const char *)from + 16 * v, 64)
                                                  : load(from + v * LANES);
}

// Decodes a piece. With rows, it adds their products to `to`, [rows][stride]; with none, it stages panels there.
FC_INLINE void decode_piece(int rows, const level_tables *given, piece part, const real *a, real *to, int64_t stride) {
    const level_tables tables = *given;
    vreal sums[DIRECT_ROWS][4] = {{{0}}}, scales[4];
    load_scales(rows, part.scales, scales);
    for (int64_t pair = 0; pair < part.depth; pair += 2, part.codes += WIDTH) {
        const nibble_codes bytes = load_codes_for_lookup(part.codes, takes_codes_as_they_lie(rows));
        fetch_lines(part.codes, 2048, 1);
        UNROLL
        for (int half = 0; half < 2; half++) {
            if (FC_UNLIKELY(part.left_in_block-- == 0)) {
                load_scales(rows, part.scales += WIDTH, scales);
                part.left_in_block = part.block_size - 1;
            }
            vreal values[4];
            look_up_levels(&tables, bytes, half, values);
            UNROLL
            for (int v = 0; v < 4; v++) {
                vreal weights = values[v] * scales[v];
                if (rows == 0)
                    store(to + v / PANEL_VECTORS * stride + (pair + half) * PANEL + v % PANEL_VECTORS * LANES, weights);
                UNROLL
                for (int row = 0; row < rows; row++)
                    sums[row][v] = mul_add(splat(a[row * DEPTH_BLOCK + pair + half]), weights, sums[row][v]);
            }
        }
    }
    UNROLL
    for (int row = 0; row < rows; row++, to += stride) {
        const vreal dealt[4] = {sums[row][0], sums[row][1], sums[row][2], sums[row][3]};
        UNROLL
        for (int v = 0; v < 4; v++) {
            const char *blocks = (const char *)&dealt[v % 2 * 2] + v / 2 * 16;
            store(to + v * LANES,
                  load(to + v * LANES) +
                      (takes_codes_as_they_lie(rows) ? (vreal)load_blocks(blocks, VECTOR_BYTES) : dealt[v]));
        }
    }
}

static void compute_direct(const fc_frame *frame, workspace *w, const block *work, int64_t column) {
    enum { SLAB = STAGING_ITEMS / DIRECT_ROWS / DEPTH_BLOCK * DEPTH_BLOCK };
    const fc_blockwise_format format = ((const fc_blockwise_matmul_params *)frame->params)->format;
    memset(work->sums, 0, (size_t)(work->rows * work->sums_row) * REAL_BYTES);
    for (int64_t first = 0; first < work->k; first += SLAB) {
        const int64_t last = min_i64(first + SLAB, work->k);
        for (int64_t step = first; step < last; step += DEPTH_BLOCK)
            stage_rows(w->staging + (step - first) * work->rows, DEPTH_BLOCK, corner(work->a, 0, step), work->rows,
                       min_i64(DEPTH_BLOCK, last - step));
        for (int64_t at = 0; at < work->columns; at += WIDTH) {
            for (int64_t step = first; step < last; step += DEPTH_BLOCK) {
                piece part = piece_at(frame, w, column + at, step);
                const real *a = w->staging + (step - first) * work->rows;
                if (!has_table(format))
                    for (int64_t row = 0; row < work->rows; row++)
                        BY_FORMAT(add_by_blocks, format, part, a + row * DEPTH_BLOCK,
                                  work->sums + row * work->sums_row + at);
                else if (work->rows == 1)
                    decode_piece(1, &w->tables, part, a, work->sums + at, work->sums_row);
                else if (work->rows == 2)
                    decode_piece(2, &w->tables, part, a, work->sums + at, work->sums_row);
                else
                    decode_piece(3, &w->tables, part, a, work->sums + at, work->sums_row);
            }
        }
    }
    finish_rows(work, 0, work->rows);
}

static void decode_panels(const block *work, real *panels, int64_t step, int64_t depth, int64_t column,
                          int64_t columns) {
    workspace *w = (workspace *)work->staging;
    const int64_t stride = panel_stride(depth);
    const fc_blockwise_format format = ((const fc_blockwise_matmul_params *)w->frame->params)->format;
    for (int64_t at = 0; at < columns; at += WIDTH) {
        const piece part = piece_at(w->frame, w, w->column + column + at, step);
        if (has_table(format))
            decode_piece(0, &w->tables, part, NULL, panels + at / PANEL * stride, stride);
        else
            BY_FORMAT(stage_by_blocks, format, part, panels + at / PANEL * stride, stride);
    }
}

static void compute_blocks(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    const fc_frame *frame = job->frame;
    const fc_blockwise_matmul_params *p = frame->params;
    workspace *w = scratch;
    w->frame = frame;
    w->tables = make_level_tables(p->format);
    for (int64_t item = begin; item < end; item++) {
        const int64_t row = item / job->column_blocks * job->block_rows,
                      column = item % job->column_blocks * job->block_columns;
        block work = {.a = corner((matrix){operand(frame, X), p->dtype, false, p->k, 1}, row, 0),
                      .rows = min_i64(job->block_rows, p->m - row),
                      .columns = min_i64(job->block_columns, p->n - column),
                      .k = p->k,
                      .sums = w->sums,
                      .sums_row = job->block_columns + ROW_PADDING,
                      .staging = w->staging,
                      .activation = p->activation,
                      .out = element_at(p->dtype, operand(frame, OUT), row * p->n + column),
                      .out_row = p->n,
                      .decode = decode_panels};
        if (operand(frame, BIAS))
            work.bias =
                widened(p->bias_dtype, element_at(p->bias_dtype, operand(frame, BIAS), column), work.columns, w->bias);
        w->column = column;
        if (work.rows <= DIRECT_ROWS && (p->format != FC_AFFINE4 || p->block_size % 2 == 0))
            compute_direct(frame, w, &work, column);
        else
            compute_by_panels(&work);
    }
}

fc_status FC_NAME(blockwise_matmul)(const fc_frame *frame) {
    const fc_blockwise_matmul_params *p = frame->params;
    plan job = {frame, even_part(p->m, SLAB_ROWS, 1)};
    job.block_columns = shared_part(p->n, BLOCK_COLUMNS, WIDTH, fc_get_num_threads());
    job.column_blocks = ceil_div(p->n, job.block_columns);
    double cycles = (double)((job.block_rows + 4) * job.block_columns * p->k) / (2 * LANES);
    int64_t scratch_bytes =
        (int64_t)sizeof(workspace) + job.block_rows * (job.block_columns + ROW_PADDING) * REAL_BYTES;
    return fc_parallel(compute_blocks, &job, ceil_div(p->m, job.block_rows) * job.column_blocks, cycles, scratch_bytes);
}
