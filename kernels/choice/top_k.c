#include "kernels/choice/ranking.h"
#include "native/views.h"

enum { X, VALUES, INDICES };
enum { PIECE = 16384, MOST_KEPT = PIECE / 16 };

// A long row is searched in pieces, which stay in the cache.
static int64_t piece_width(const fc_top_k_params *p) { return p->k <= MOST_KEPT ? min_i64(p->width, PIECE) : p->width; }

static const ranked *best_of_piece(const ranking *r, const fc_top_k_params *p, const char *x, int64_t width) {
    if (FC_WIDE && p->of_integers) {
        memcpy(r->keys, x, (size_t)width * sizeof *r->keys);
        store_vector(r->keys + width, (vu8)(LOWEST_KEY + (vint){0}));
    } else {
        read_keys(r, p->dtype, x, width, p->propagate_nan ? HIGHEST_KEY : LOWEST_KEY);
    }
    return find_best(r, width, min_i64(p->k, width));
}

static const ranked *best_of_row(const ranking *r, const fc_top_k_params *p, const char *x) {
    const int64_t piece = piece_width(p), k = p->k;
    const ranked *best = best_of_piece(r, p, x, piece);
    ranked kept[MOST_KEPT];
    for (int64_t first = piece; first < p->width; first += piece) {
        const int64_t width = min_i64(piece, p->width - first), count = min_i64(k, width);
        memcpy(kept, best, (size_t)k * sizeof *kept);
        best = best_of_piece(r, p, x + first * dtype_size(p->dtype), width);
        for (int64_t at = 0; at < count; at++) r->items[at] = best[at] + first;
        memcpy(r->items + count, kept, (size_t)k * sizeof *kept);
        best = sort_items(r, count + k);
    }
    return best;
}

static void choose_rows(const void *job, int64_t begin, int64_t end, void *scratch) {
    const fc_frame *frame = job;
    const fc_top_k_params *p = frame->params;
    const int64_t size = dtype_size(p->dtype);
    const ranking r = lay_out_ranking(piece_width(p), scratch, &(int64_t){0});
    for (int64_t row = begin; row < end; row++) {
        const char *x = viewed_at(&frame->buffers[X], row * p->width * size);
        const ranked *best = best_of_row(&r, p, x);
        for (int64_t at = row * p->k; at < (row + 1) * p->k; at++, best++) {
            const uint32_t index = index_of(*best);
            copy_item((char *)operand(frame, VALUES) + at * size, x + index * size, size);
            if (frame->count > INDICES) memcpy((char *)operand(frame, INDICES) + 4 * at, &index, 4);
        }
    }
}

fc_status FC_NAME(top_k)(const fc_frame *frame) {
    const fc_top_k_params *p = frame->params;
    int64_t bytes = 0;
    lay_out_ranking(piece_width(p), NULL, &bytes);
    return fc_parallel(choose_rows, frame, p->rows, 200 + 60 * (double)p->k + 5 * (double)p->width / LANES, bytes);
}
