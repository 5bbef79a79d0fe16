// A product for a mixture of experts. The (token, slot) pairs are sorted by expert, and each expert that has some runs
// its format's own product on their rows. So a row has the bits that `linear` gives it.
#include "kernels/move/strided_copy.h"
#include "native/indices.h"

enum { X, WEIGHT, EXTRA, BIAS, IDS, OUT };
enum { MOST_ROWS = 480, GATHERED_BYTES = 8 << 20 };

// Rows of some pairs, to or from their dense copy.
typedef struct {
    char *dense, *spread;
    const int64_t *pairs;
    int64_t bytes, pairs_in_a_row;
    bool gathers;
} transfer;

static void move_rows(const void *context, int64_t begin, int64_t end, void *scratch) {
    const transfer *t = context;
    for (int64_t at = begin; at < end; at++) {
        char *dense = t->dense + at * t->bytes, *spread = t->spread + t->pairs[at] / t->pairs_in_a_row * t->bytes;
        copy_run(t->gathers ? dense : spread, t->gathers ? spread : dense, t->bytes);
    }
}

static fc_buffer share_of(const fc_frame *frame, int64_t slot, int64_t expert) {
    const fc_buffer whole = frame->buffers[slot];
    const int64_t bytes = whole.bytes / ((const fc_grouped_linear_params *)frame->params)->experts;
    return (fc_buffer){whole.data ? (char *)whole.data + expert * bytes : NULL, bytes};
}

static fc_status multiply_rows(const fc_frame *frame, int64_t expert, void *x, void *out, int64_t rows) {
    const fc_grouped_linear_params *p = frame->params;
    const int64_t size = dtype_size(p->dtype);
    const fc_buffer input = {x, rows * p->k * size}, result = {out, rows * p->n * size};
    const fc_buffer weight = share_of(frame, WEIGHT, expert), bias = share_of(frame, BIAS, expert);
#if !FC_WIDE
    const fc_buffer extra = share_of(frame, EXTRA, expert), blocks[] = {input, weight, bias, result};
    const fc_buffer scaled[] = {input, weight, extra, bias, result},
                    bytes[] = {input, weight, extra, {0}, bias, {0}, result};
    const fc_qmatmul_params coded = {p->format, p->block_size, p->packed,     p->n,
                                     p->k,      p->dtype,      p->bias_dtype, .m = rows};
    const fc_buffer pairs[] = {input, weight, bias, {0}, result};
    if (p->product == FC_BY_INT16_MATMUL) return FC_NAME(int16_matmul)(&(fc_frame){pairs, 5, &coded, frame->error});
    if (p->product == FC_BY_QMATMUL) return FC_NAME(qmatmul)(&(fc_frame){blocks, 4, &coded, frame->error});
    if (p->product == FC_BY_BLOCKWISE_MATMUL)
        return FC_NAME(blockwise_matmul)(&(fc_frame){scaled, 5, &coded, frame->error});
    if (p->product == FC_BY_INT8_MATMUL) return FC_NAME(int8_matmul)(&(fc_frame){bytes, 7, &coded, frame->error});
#endif
    const fc_buffer plain[] = {input, weight, bias, {0}, result};
    const fc_matmul_params dense = {p->dtype,
                                    p->weight_dtype,
                                    p->bias_dtype,
                                    .b_packed = p->packed,
                                    .b_no_specials = p->no_specials,
                                    .m = rows,
                                    .n = p->n,
                                    .k = p->k,
                                    .a = {p->k, 1},
                                    .b = {1, p->k},
                                    .b_scale = p->scale,
                                    .rounding = p->rounding};
    return FC_NAME(matmul)(&(fc_frame){plain, 5, &dense, frame->error});
}

// A counting sort, which leaves in `ends` where each expert's pairs end.
static void sort_pairs(const fc_frame *frame, int64_t count, int64_t *ids, int64_t *pairs, int64_t *ends) {
    const fc_grouped_linear_params *p = frame->params;
    memset(ends, 0, 8 * (size_t)(p->experts + 1));
    for (int64_t at = 0; at < count; at++) {
        ids[at] = clamp_i64(index_at(p->index_dtype, operand(frame, IDS), at), 0, p->experts - 1);
        ends[ids[at] + 1]++;
    }
    for (int64_t expert = 0; expert < p->experts; expert++) ends[expert + 1] += ends[expert];
    for (int64_t at = 0; at < count; at++) pairs[ends[ids[at]]++] = at;
}

fc_status FC_NAME(grouped_linear)(const fc_frame *frame) {
    const fc_grouped_linear_params *p = frame->params;
    const int64_t count = p->tokens * p->slots, x_bytes = p->k * dtype_size(p->dtype),
                  out_bytes = p->n * dtype_size(p->dtype);
    const int64_t most = min_i64(clamp_i64(GATHERED_BYTES / (x_bytes + out_bytes), 1, MOST_ROWS), count);
    char *memory =
        fc_scratch(SCRATCH_OUTER, 8 * (2 * count + p->experts) + most * (x_bytes + out_bytes) + 6 * CACHE_LINE);
    if (!memory) return FC_NO_MEMORY;
    int64_t *ids = carve(&memory, 8 * count), *pairs = carve(&memory, 8 * count),
            *ends = carve(&memory, 8 * (p->experts + 1));
    transfer x = {carve(&memory, most * x_bytes), operand(frame, X), NULL, x_bytes, p->own_rows ? 1 : p->slots, true};
    transfer out = {memory, operand(frame, OUT), NULL, out_bytes, 1, false};
    sort_pairs(frame, count, ids, pairs, ends);
    fc_status status = FC_OK;
    for (int64_t expert = 0, first = 0, rows; expert < p->experts; expert++) {
        for (; !status && first < ends[expert]; first += rows) {
            rows = even_part(ends[expert] - first, most, 1);
            x.pairs = out.pairs = pairs + first;
            if (rows == 1) {
                status = multiply_rows(frame, expert, x.spread + *x.pairs / x.pairs_in_a_row * x_bytes,
                                       out.spread + *out.pairs * out_bytes, 1);
                continue;
            }
            status = fc_parallel(move_rows, &x, rows, 20 + traffic_cycles(6 * x_bytes), 0);
            if (!status) status = multiply_rows(frame, expert, x.dense, out.dense, rows);
            if (!status) status = fc_parallel(move_rows, &out, rows, 20 + traffic_cycles(6 * out_bytes), 0);
        }
    }
    return status;
}
