// Rows of a packed weight, in the working type. A row has an element in every cache line of its panel, so the rows of
// one panel are taken together, and it is read once for them all.
#include "kernels/convert.h"
#include "kernels/matmul/pairs.h"
#include "native/indices.h"
#include "native/transpose.h"

enum { PANELS, INDICES, OUT };
enum { PIECE = 64, COLUMNS_AT_ONCE = 16 / REAL_BYTES, NONE = -1 };

// An item is a list of places among the indices, which are all in one panel.
typedef struct {
    const fc_frame *frame;
    int64_t *firsts, *nexts;
} plan;

// A piece's steps as words, which are pairs in bf16.
FC_INLINE void transpose_piece(real to[PANEL][PIECE], const char *from, int64_t words, uint32_t wanted) {
    for (int column = 0; column < PANEL; column += COLUMNS_AT_ONCE, wanted >>= 1)
        if (wanted & 1)
            transpose_items(REAL_BYTES, (char *)to[column], sizeof *to, from + column * REAL_BYTES, PANEL * REAL_BYTES,
                            words, COLUMNS_AT_ONCE);
}

static void read_panel(const plan *job, int64_t first) {
    const fc_packed_rows_params *p = job->frame->params;
    const void *indices = operand(job->frame, INDICES);
    const int64_t top = index_at(p->index_dtype, indices, first) / PANEL * PANEL, size = dtype_size(p->dtype);
    const char *panel = element_at(p->dtype, operand(job->frame, PANELS), top * p->k);
    _Alignas(CACHE_LINE) real widened_piece[PIECE * PANEL], rows[PANEL][PIECE];
    uint32_t wanted = 0;
    for (int64_t at = first; at != NONE; at = job->nexts[at])
        wanted |= 1u << index_at(p->index_dtype, indices, at) % PANEL / COLUMNS_AT_ONCE;
    for (int64_t step = 0, depth; step < p->k; step += depth) {
        const bool as_words = p->dtype == FC_BF16 && p->k - step >= 2;
        const char *piece = panel + step * PANEL * size;
        depth = as_words ? min_i64(2 * PIECE, (p->k - step) & -2) : min_i64(PIECE, p->k - step);
        if (p->dtype != REAL_DTYPE && !as_words) {
            widen_panel(widened_piece, (matrix){piece, p->dtype, true}, depth, false);
            piece = (char *)widened_piece;
        }
        fetch_run(panel, (step + depth) * PANEL * size, min_i64(depth, p->k - step - depth) * PANEL * size);
        transpose_piece(rows, piece, depth >> as_words, wanted);
        for (int64_t at = first; at != NONE; at = job->nexts[at]) {
            real *to = (real *)operand(job->frame, OUT) + at * p->k + step;
            const real *row = rows[index_at(p->index_dtype, indices, at) % PANEL];
            int64_t done = 0;
#if !FC_WIDE
            for (; as_words && done + 2 * LANES <= depth; done += 2 * LANES) {
                const vu32 pairs = (vu32)load(row + done / 2);
                store_interleaved(to + done, (vreal)(pairs & 0xFFFF0000), (vreal)(pairs << 16));
            }
            for (; as_words && done < depth; done++) to[done] = load_one(FC_BF16, row, done ^ 1);
#endif
            for (; done + LANES <= depth; done += LANES) store(to + done, load(row + done));
            if (done < depth) store_some(REAL_DTYPE, to, done, depth - done, load(row + done));
        }
    }
}

static void read_panels(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    for (int64_t item = begin; item < end; item++) read_panel(job, job->firsts[item]);
}

fc_status FC_NAME(packed_rows)(const fc_frame *frame) {
    const fc_packed_rows_params *p = frame->params;
    const int64_t panels = ceil_div(p->n, PANEL);
    // A few indices seldom share a panel, and are not worth a table of them all.
    const bool grouped = 8 * p->indices >= panels;
    plan job = {frame, fc_scratch(SCRATCH_SHARED, 8 * (p->indices + (grouped ? panels : p->indices)))};
    if (!job.firsts) return FC_NO_MEMORY;
    int64_t items = grouped ? panels : p->indices, filled = 0;
    job.nexts = job.firsts + items;
    for (int64_t item = 0; item < items; item++) job.firsts[item] = NONE;
    for (int64_t at = p->indices - 1; at >= 0; at--) {
        int64_t *first = job.firsts + (grouped ? index_at(p->index_dtype, operand(frame, INDICES), at) / PANEL : at);
        job.nexts[at] = *first, *first = at;
    }
    for (int64_t item = 0; item < items; item++)
        if (job.firsts[item] != NONE) job.firsts[filled++] = job.firsts[item];
    const double bytes =
        (double)p->k * ((double)(PANEL * dtype_size(p->dtype)) + 4.0 * (double)p->indices / (double)filled);
    return fc_parallel(read_panels, &job, filled, bytes / 12, 0);
}
