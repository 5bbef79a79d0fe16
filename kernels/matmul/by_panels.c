// The loop nest of large products and convolutions. A slab of a stays in the L2 cache, and b passes it one piece at a
// time: DEPTH_BLOCK steps of a panel. A packed b is read in place. Any other is staged, a few panels at a time.
#include "kernels/matmul/block.h"
#include "kernels/matmul/pairs.h"

enum {
    PIECES_BETWEEN_CHECKS = 64,
};

// Steps [first, last) of a, in the forms that have been wanted so far.
typedef struct {
    int64_t first, last;
    const real *reals, *words;
    int64_t row, word_row;
} slab;

typedef struct {
    int64_t step, depth, column, columns;
} piece;

static void make_reals(const block *work, slab *s) {
    const matrix a = corner(work->a, 0, s->first);
    const int64_t depth = s->last - s->first;
    const bool in_place = a.dtype == REAL_DTYPE && a.column == 1;
    s->reals = in_place ? a.data : work->staging;
    s->row = in_place ? a.row : padded_stride(depth);
    if (!in_place) stage_rows(work->staging, s->row, a, work->rows, depth);
}

static slab slab_at(const block *work, int64_t first, int64_t last, bool dots) {
    slab s = {first, last};
    if (work->gathers) {
        s.reals = work->gathers->reals, s.words = work->gathers->words;
    } else if (HAS_BF16_DOT && dots) {
        real *words = work->staging + STAGED_SLAB_ITEMS;
        s.word_row = padded_stride(ceil_div(last - first, 2));
        s.words = pair_rows(words, s.word_row, corner(work->a, 0, first), work->rows, last - first) ? words : NULL;
    }
    return s;
}

FC_INLINE bool finishes_in_tiles(const block *work) {
    return work->out == work->sums && work->columns % PANEL == 0 && !work->scale && !work->row_bias;
}

// All of a panel's product but its b.
static panel_product product_of(const block *work, slab *s, piece part, step_kind kind) {
    const gathering *g = work->gathers;
    panel_product p = {kind, .c = work->sums + part.column, .rows = work->rows, .columns = part.columns};
    p.c_row = work->sums_row, p.adds = part.step > 0;
    if (work->bias && !work->scale && part.step + part.depth == work->k) p.bias = work->bias + part.column;
    if (finishes_in_tiles(work) && part.step + part.depth == work->k) {
        p.residual = work->residual ? work->residual + part.column : NULL;
        p.rectifies = work->activation == FC_RELU;
    }
    if (g) p.starts = g->starts;
    if (kind == BF16_WORDS) {
        p.a = g ? s->words : s->words + (part.step - s->first) / 2, p.a_row = s->word_row, p.depth = part.depth / 2;
        if (g) p.offsets = g->word_offsets + part.step / 2;
        return p;
    }
    if (!s->reals) make_reals(work, s);
    p.a = g ? s->reals : s->reals + (part.step - s->first), p.a_row = s->row, p.depth = part.depth;
    if (g) p.offsets = g->offsets + part.step;
    return p;
}

// Few rows are bound by memory, and take b as it comes.
static void stream_packed(const block *work, slab *s, piece part, step_kind kind) {
    panel_product p = product_of(work, s, part, kind);
    p.b = corner(work->b, part.step, part.column).data;
    p.b_panel = work->b.column * dtype_size(work->b.dtype);
    p.fetch = fetch_streamed(&p);
    stream_panels(&p);
}

static void multiply_packed(const block *work, slab *s, piece part, piece next) {
    const matrix b = corner(work->b, part.step, part.column);
    const bool dots = s->words && part.depth % 2 == 0 &&
                      (work->no_specials || work->in_bf16 ||
                       (work->rows > STREAMED_ROWS && has_no_specials(FC_BF16, b.data, part.depth * PANEL)));
    if (work->rows <= STREAMED_ROWS && !work->gathers && (b.dtype != FC_F8E4M3 || work->no_specials)) {
        stream_packed(work, s, part, dots ? BF16_WORDS : widened_kind(b.dtype));
        return;
    }
    panel_product p = product_of(work, s, part, dots ? BF16_WORDS : REAL_STEPS);
    p.b = dots || b.dtype == REAL_DTYPE ? b.data : staged_b(work);
    if (p.b != b.data) widen_panel(staged_b(work), b, part.depth, work->no_specials);
    // After the last piece, the next block's first follows.
    const void *from = next.depth ? corner(work->b, next.step, next.column).data : corner(b, part.depth, 0).data;
    p.fetch = fetch_evenly(
        from, (next.depth ? next.depth : min_i64(work->k, DEPTH_BLOCK)) * PANEL * dtype_size(b.dtype), p.rows, p.depth);
    multiply_panel(&p);
}

// Each panel prefetches its place in the next piece, with the strips taking turns.
static fetching fetch_unpacked(const block *work, piece next, int64_t at, int64_t depth) {
    const int64_t size = dtype_size(work->b.dtype), rounds = depth / UNROLLED_STEPS;
    if (work->decode || at >= next.columns || !next.depth || !rounds) return (fetching){0};
    const matrix b = corner(work->b, next.step, next.column + at);
    if (b.column == 1) // A row that starts within a cache line shares that with the panel before.
        return (fetching){(const char *)b.data + CACHE_LINE - 1, b.row * size, rounds * b.row * size,
                          ceil_div(next.depth, rounds), PANEL * size};
    return (fetching){b.data, ceil_div(next.depth * size, rounds), b.column * size, b.row == 1 ? PANEL : 0,
                      ceil_div(next.depth * size, rounds)};
}

static void multiply_unpacked(const block *work, slab *s, piece part, piece next) {
    const matrix b = work->decode ? work->b : corner(work->b, part.step, part.column);
    const int64_t stride = panel_stride(part.depth);
    real *panels = staged_b(work);
    bool dots = HAS_BF16_DOT && s->words && part.depth % 2 == 0;
    for (int64_t at = 0; HAS_BF16_DOT && dots && at < part.columns; at += PANEL) {
        pair_steps(panels + at / PANEL * stride, corner(b, 0, at), part.depth, min_i64(PANEL, part.columns - at));
        dots = has_no_specials(FC_BF16, panels + at / PANEL * stride, part.depth * PANEL);
    }
    if (work->decode)
        work->decode(work, panels, part.step, part.depth, part.column, part.columns);
    else if (!dots)
        stage_panels(panels, b, part.depth, part.columns);
    for (int64_t at = 0; at < part.columns; at += PANEL, panels += stride) {
        const piece one = {part.step, part.depth, part.column + at, min_i64(PANEL, part.columns - at)};
        panel_product p = product_of(work, s, one, dots ? BF16_WORDS : REAL_STEPS);
        p.b = panels;
        p.fetch = fetch_unpacked(work, next, at, p.depth);
        multiply_panel(&p);
    }
}

// Past the last step, it is empty.
static piece piece_at(const block *work, int64_t step, int64_t column, int64_t width) {
    const int64_t *ends = work->gathers ? work->gathers->run_ends : NULL, left = work->columns - column;
    const int64_t end = step == work->k ? step : ends ? ends[step] : min_i64(step + DEPTH_BLOCK, work->k);
    // Panels that stream side by side must all be whole.
    return (piece){step, end - step, column, left >= width ? width : work->b.packed ? min_i64(PANEL, left) : left};
}

static void finish_columns(const block *work, int64_t begin, int64_t end) {
    block part = *work;
    part.columns = end - begin;
    part.sums += begin;
    part.out = element_at(work->a.dtype, work->out, begin);
    if (work->residual) part.residual += begin;
    part.bias = work->bias && work->scale ? work->bias + begin : NULL;
    if (finishes_in_tiles(work)) leave_to_tiles(&part);
    finish_rows(&part, 0, work->rows);
}

static int64_t piece_width(const block *work) {
    if (!work->b.packed) return work->decode || work->b.column == 1 ? STAGED_COLUMNS : PANEL;
    return work->gathers || (work->b.dtype == FC_F8E4M3 && !work->no_specials) ? PANEL : streamed_columns(work->rows);
}

void compute_by_panels(const block *work) {
    const bool dots = work->in_bf16 || (HAS_BF16_DOT && work->a.dtype == FC_BF16 && work->b.dtype == FC_BF16 &&
                                        !work->decode && work->rows > 2 && has_bf16_dot());
    const int64_t width = piece_width(work),
                  deepest = work->gathers ? work->gathers->slab_depth : slab_depth(work->rows);
    for (int64_t first = 0, done = 0, finished = 0; first < work->k; first += deepest) {
        slab s = slab_at(work, first, min_i64(first + deepest, work->k), dots);
        for (piece part = piece_at(work, first, 0, width), next; part.step < s.last; part = next) {
            const int64_t step = part.step + part.depth, column = part.column + part.columns;
            next = step < s.last            ? piece_at(work, step, part.column, width)
                   : column < work->columns ? piece_at(work, first, column, width)
                                            : piece_at(work, s.last, 0, width);
            (work->b.packed ? multiply_packed : multiply_unpacked)(work, &s, part, next);
            if (++done % PIECES_BETWEEN_CHECKS == 0 && fc_interrupted()) return;
            if (step < work->k || !work->out || (column - finished < FINISHED_COLUMNS && column < work->columns))
                continue;
            finish_columns(work, finished, column);
            finished = column;
        }
    }
}
