// Reads or writes whole rows by index: out[o, j, :] = source[o, indices[j], :], and dest[indices[j], :] = source[j, :].
#include "kernels/move/strided_copy.h"
#include "native/indices.h"

// Rows lie anywhere, so the hardware cannot guess the next one.
enum { ROWS_AHEAD = 4, FETCHED_BYTES = 512 };
enum { ROW_OWNERS = 16 };

FC_INLINE void select_items(int64_t size, fc_dtype index_dtype, char *to, const char *from, const void *indices,
                            int64_t first, int64_t last) {
    for (int64_t at = first; at < last; at++, to += size) {
        const char *row = from + index_at(index_dtype, indices, at) * size;
        if (__builtin_constant_p(size)) {
            copy_item(to, row, size);
            continue;
        }
        const char *later = from + index_at(index_dtype, indices, min_i64(at + ROWS_AHEAD, last - 1)) * size;
        for (int64_t line = 0; line < min_i64(size, FETCHED_BYTES); line += CACHE_LINE)
            __builtin_prefetch(later + line);
        copy_run(to, row, size);
    }
}

FC_INLINE void select_rows_as(fc_dtype index_dtype, const fc_frame *frame, int64_t begin, int64_t end) {
    const fc_index_select_params *p = frame->params;
    const int64_t row_bytes = p->inner * p->item_bytes;
    for (int64_t outer = begin / p->indices, first = begin % p->indices; begin < end; outer++, first = 0) {
        int64_t last = min_i64(p->indices, first + end - begin);
        const char *from = (char *)operand(frame, 0) + outer * p->length * row_bytes;
        char *to = (char *)operand(frame, 2) + begin * row_bytes;
        WITH_ITEM_SIZE(row_bytes, select_items, index_dtype, to, from, operand(frame, 1), first, last);
        begin += last - first;
    }
}

static void select_rows(const void *job, int64_t begin, int64_t end, void *scratch) {
    const fc_index_select_params *p = ((const fc_frame *)job)->params;
    WITH_INDEX_DTYPE(p->index_dtype, select_rows_as, job, begin, end);
}

fc_status FC_NAME(index_select)(const fc_frame *frame) {
    const fc_index_select_params *p = frame->params;
    return fc_parallel(select_rows, frame, p->outer * p->indices, 2 + traffic_cycles(2 * p->inner * p->item_bytes), 0);
}

// Each task owns the destination rows of one residue and takes the indices in order, so the last write wins.
static void write_owned_rows(const void *job, int64_t begin, int64_t end, void *scratch) {
    const fc_frame *frame = job;
    const fc_write_rows_params *p = frame->params;
    for (int64_t at = 0; at < p->indices; at++) {
        int64_t row = index_at(p->index_dtype, operand(frame, 1), at);
        if (row % ROW_OWNERS >= begin && row % ROW_OWNERS < end)
            copy_run((char *)operand(frame, 2) + row * p->row_bytes, (char *)operand(frame, 0) + at * p->row_bytes,
                     p->row_bytes);
    }
}

fc_status FC_NAME(write_rows)(const fc_frame *frame) {
    const fc_write_rows_params *p = frame->params;
    // Short rows cost less to copy than to sort among the owners.
    double cycles = p->row_bytes < 1024 ? 0 : traffic_cycles(2 * p->indices * p->row_bytes) / ROW_OWNERS;
    return fc_parallel(write_owned_rows, frame, ROW_OWNERS, cycles, 0);
}

static void read_panel_rows(const void *job, int64_t begin, int64_t end, void *scratch) {
    const fc_frame *frame = job;
    const fc_panel_rows_params *p = frame->params;
    const int64_t size = p->item_bytes, step = p->width * size;
    for (int64_t at = begin; at < end; at++) {
        const int64_t row = index_at(p->index_dtype, operand(frame, 1), at);
        const char *from = (char *)operand(frame, 0) + row / p->width * p->k * step + row % p->width * size;
        char *to = (char *)operand(frame, 2) + at * p->k * size;
        for (int64_t item = 0; item < p->k; item++) copy_item(to + item * size, from + item * step, size);
    }
}

fc_status FC_NAME(panel_rows)(const fc_frame *frame) {
    const fc_panel_rows_params *p = frame->params;
    return fc_parallel(read_panel_rows, frame, p->indices, 3.0 * (double)p->k, 0);
}
