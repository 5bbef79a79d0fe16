// `where` and `masked_fill`: picks whole elements by a byte mask, so NaN payloads and -0 survive.
#include "kernels/elementwise/broadcast.h"

// Blocks of a fixed size, in local arrays, are what compilers vectorise best.
#define DEFINE_SELECT(type)                                                                                            \
    static void select_##type(const span *given) {                                                                     \
        enum { BLOCK = SPAN_UNROLL_BYTES / sizeof(type) };                                                             \
        typedef type item __attribute__((aligned(1)));                                                                 \
        const span s = *given;                                                                                         \
        for (int64_t at = 0; at < s.count; at += BLOCK) {                                                              \
            const uint8_t *mask = (const uint8_t *)s.in[0] + (at & s.advance[0]);                                      \
            const item *a = (const item *)s.in[1] + (at & s.advance[1]),                                               \
                       *b = (const item *)s.in[2] + (at & s.advance[2]);                                               \
            item *out = (item *)s.out + at;                                                                            \
            type picked[BLOCK];                                                                                        \
            if (at + BLOCK > s.count) {                                                                                \
                for (int i = 0; i < s.count - at; i++) out[i] = mask[i] ? a[i] : b[i];                                 \
                return;                                                                                                \
            }                                                                                                          \
            for (int i = 0; i < BLOCK; i++) picked[i] = b[i] ^ ((a[i] ^ b[i]) & (type) - (type)(mask[i] != 0));        \
            for (int i = 0; i < SPAN_UNROLL_BYTES; i += VECTOR_BYTES)                                                  \
                store_vector((char *)out + i, load_vector((char *)picked + i));                                        \
        }                                                                                                              \
    }

DEFINE_SELECT(uint8_t)
DEFINE_SELECT(uint16_t)
DEFINE_SELECT(uint32_t)
DEFINE_SELECT(uint64_t)

fc_status FC_NAME(select)(const fc_frame *frame) {
    static const span_fn by_size[] = {
        [1] = select_uint8_t, [2] = select_uint16_t, [4] = select_uint32_t, [8] = select_uint64_t};
    const fc_select_params *p = frame->params;
    // An element of any other size becomes one more axis, of words, along which the mask repeats.
    int64_t word = min_i64(p->item_bytes & -p->item_bytes, 8), shape[FC_MAX_RANK + 1], last = INT64_C(1) << p->rank;
    memcpy(shape, p->shape, sizeof p->shape);
    shape[p->rank] = p->item_bytes / word;
    int64_t broadcast[] = {p->broadcast[0] | last, p->broadcast[1] & ~last, p->broadcast[2] & ~last};
    return for_each_span(
        frame,
        &(elementwise){by_size[word], p->rank + 1, shape, broadcast, {1, word, word}, word, traffic_cycles(2 * word)});
}
