// `where` and `masked_fill`: picks whole elements by a byte mask, so NaN payloads and -0 survive.
#include "kernels/elementwise/broadcast.h"

// Selects `count` elements, at most a vector's worth. It may read VECTOR_BYTES of the mask.
FC_INLINE void select_vector(int size, const span *s, const char *mask, int64_t at, int64_t count) {
    const char *a = (const char *)s->in[1] + (at & s->advance[1]) * size,
               *b = (const char *)s->in[2] + (at & s->advance[2]) * size;
    const int64_t bytes = count * size;
    vu8 unset = (vu8)(load_blocks(mask, 16 / size) == 0);
    UNROLL
    for (int width = 1; width < size; width *= 2) unset = zip_low(width, unset, unset);
    if (bytes == VECTOR_BYTES)
        store_vector((char *)s->out + at * size, (load_vector(a) & ~unset) | (load_vector(b) & unset));
    else
        store_bytes((char *)s->out + at * size, (load_bytes(a, bytes) & ~unset) | (load_bytes(b, bytes) & unset),
                    bytes);
}

FC_INLINE void select_span(int size, const span *given) {
    const span s = *given;
    const char *mask = s.in[0];
    const int64_t step = VECTOR_BYTES / size;
    int64_t at = 0;
    for (; at + VECTOR_BYTES <= s.count; at += step) select_vector(size, &s, mask + (at & s.advance[0]), at, step);
    const vu8 rest[2] = {load_bytes(mask + (at & s.advance[0]), s.count - at)};
    for (mask = (const char *)rest; at < s.count; at += step, mask += step)
        select_vector(size, &s, mask, at, min_i64(step, s.count - at));
}

static void select_1(const span *s) { select_span(1, s); }
static void select_2(const span *s) { select_span(2, s); }
static void select_4(const span *s) { select_span(4, s); }
static void select_8(const span *s) { select_span(8, s); }

fc_status FC_NAME(select)(const fc_frame *frame) {
    static const span_fn by_size[] = {[1] = select_1, [2] = select_2, [4] = select_4, [8] = select_8};
    const fc_select_params *p = frame->params;
    // An element of any other size is taken as several words, over which the mask repeats.
    const int64_t word = min_i64(p->item_bytes & -p->item_bytes, 8);
    return for_each_span(frame, &(elementwise){by_size[word],
                                               NULL,
                                               p->rank,
                                               p->shape,
                                               p->broadcast,
                                               {1, word, word},
                                               word,
                                               traffic_cycles(2 * word),
                                               .words = p->item_bytes / word});
}
