#include "kernels/choice/ranking.h"
#include "native/views.h"

enum { X, VALUES, INDICES };

static void choose_rows(const void *job, int64_t begin, int64_t end, void *scratch) {
    const fc_frame *frame = job;
    const fc_top_k_params *p = frame->params;
    const int64_t size = dtype_size(p->dtype);
    const ranking r = lay_out_ranking(p->width, scratch, &(int64_t){0});
    for (int64_t row = begin; row < end; row++) {
        const char *x = viewed_at(&frame->buffers[X], row * p->width * size);
        if (FC_WIDE && p->of_integers) {
            memcpy(r.keys, x, (size_t)p->width * sizeof *r.keys);
            store_vector(r.keys + p->width, (vu8)(LOWEST_KEY + (vint){0}));
        } else {
            read_keys(&r, p->dtype, x, p->width, p->propagate_nan ? HIGHEST_KEY : LOWEST_KEY);
        }
        const ranked *best = find_best(&r, p->width, p->k);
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
    lay_out_ranking(p->width, NULL, &bytes);
    return fc_parallel(choose_rows, frame, p->rows, 200 + 60 * (double)p->k + 5 * (double)p->width / LANES, bytes);
}
