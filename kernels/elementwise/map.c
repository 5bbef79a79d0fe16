// Applies one formula to broadcast operands. Bodies and tails share their arithmetic, so a value never
// depends on its position. Cheap formulas have a loop for each 16-bit type; all else goes through widened
// tiles.
#include "kernels/convert.h"
#include "kernels/elementwise/broadcast.h"
#include "kernels/elementwise/formulas.h"

enum { TILE = 512, CHEAP_CYCLES = 2, STORAGE_TYPES = FC_F16 + 1 };

typedef struct {
    vreal (*compute)(arguments);
    int inputs, unroll;
    bool predicate;
} formula;

FC_INLINE vreal evaluate(formula f, fc_dtype dtype, const span *s, arguments x, int64_t at, int64_t ahead,
                         int64_t count) {
    x.a = load_some(dtype, s->in[0], (at & s->advance[0]) + ahead, count);
    if (f.inputs > 1) x.b = load_some(dtype, s->in[1], (at & s->advance[1]) + ahead, count);
    return f.compute(x);
}

FC_INLINE void map_span(formula f, fc_dtype dtype, const span *given) {
    const span s = *given;
    const fc_map_params *p = s.params;
    const arguments x = {
        .first = splat((real)p->scalars[0]), .second = splat((real)p->scalars[1]), .exponent = p->exponent};
    const int64_t block = f.unroll * LANES;
    // One short step first brings the stores onto vector boundaries.
    int64_t head = s.count < 256 ? 0 : (int64_t)(-(uintptr_t)s.out / (uintptr_t)dtype_size(dtype) % LANES);
    bool streaming =
        dtype == REAL_DTYPE && s.streaming && (uintptr_t)element_at(dtype, s.out, head) % VECTOR_BYTES == 0;
    for (int64_t at = 0; at < s.count;) {
        if (at >= head) {
            for (; at + block <= s.count; at += block) {
                vreal results[4];
                UNROLL
                for (int part = 0; part < f.unroll; part++)
                    results[part] = evaluate(f, dtype, &s, x, at, part * LANES, LANES);
                UNROLL
                for (int part = 0; part < f.unroll; part++) {
                    if (streaming)
                        stream((real *)s.out + at + part * LANES, (vu8)results[part]);
                    else
                        store_some(dtype, s.out, at + part * LANES, LANES, results[part]);
                }
            }
            if (at == s.count) break;
        }
        int64_t count = at < head ? head : min_i64(LANES, s.count - at);
        store_some(dtype, s.out, at, count, evaluate(f, dtype, &s, x, at, 0, count));
        at += count;
    }
}

#define DEFINE_SPAN(name, inputs, cycles, predicate, dtype)                                                            \
    FC_NOINLINE void name##_##dtype(const span *s) {                                                                   \
        if (dtype == REAL_DTYPE || cycles <= CHEAP_CYCLES)                                                             \
            map_span((formula){formula_##name, inputs, cycles <= CHEAP_CYCLES ? 4 : 2, predicate}, dtype, s);          \
    }

#if FC_WIDE
#define DEFINE_SPANS(...) DEFINE_SPAN(__VA_ARGS__, FC_F64)
#define LIST_SPANS(name, inputs, cycles, predicate) {cycles, predicate, {[FC_F64] = name##_FC_F64}},
#else
#define DEFINE_SPANS(...)                                                                                              \
    DEFINE_SPAN(__VA_ARGS__, FC_F32) DEFINE_SPAN(__VA_ARGS__, FC_BF16) DEFINE_SPAN(__VA_ARGS__, FC_F16)
#define LIST_SPANS(name, inputs, cycles, predicate)                                                                    \
    {cycles, predicate, {[FC_F32] = name##_FC_F32, [FC_BF16] = name##_FC_BF16, [FC_F16] = name##_FC_F16}},
#endif

FC_FORMULAS(DEFINE_SPANS)

static const struct {
    int cycles; // per vector
    bool predicate;
    span_fn spans[STORAGE_TYPES];
} formulas[] = {FC_FORMULAS(LIST_SPANS)};

static void map_widened(const span *s) {
    const fc_map_params *p = s->params;
    _Alignas(CACHE_LINE) real tiles[3][TILE];
    span wide = {.out = tiles[2], .advance = {s->advance[0], s->advance[1]}, .params = p};
    for (int64_t at = 0; at < s->count; at += TILE) {
        wide.count = min_i64(TILE, s->count - at);
        for (int input = 0; input < 2 && s->in[input]; input++) {
            fc_dtype dtype = p->input_dtypes[input];
            const void *from = element_at(dtype, s->in[input], at & s->advance[input]);
            wide.in[input] = widened(dtype, from, s->advance[input] ? wide.count : 4 * LANES, tiles[input]);
        }
        formulas[p->formula].spans[REAL_DTYPE](&wide);
        narrow(p->dtype, element_at(p->dtype, s->out, at), wide.out, wide.count);
    }
}

fc_status FC_NAME(map)(const fc_frame *frame) {
    const fc_map_params *p = frame->params;
    int cycles = formulas[p->formula].cycles;
    bool direct = p->dtype == REAL_DTYPE || (p->dtype < STORAGE_TYPES && cycles <= CHEAP_CYCLES);
    elementwise call = {.rank = p->rank, .shape = p->shape, .broadcast = p->broadcast};
    for (int input = 0; input < frame->count - 1; input++) {
        call.item_bytes[input] = dtype_size(p->input_dtypes[input]);
        direct &= p->input_dtypes[input] == p->dtype;
    }
    call.out_item_bytes = dtype_size(p->dtype);
    call.apply = direct ? formulas[p->formula].spans[p->dtype] : map_widened;
    call.cycles_per_item = (double)cycles / LANES + traffic_cycles(frame->count * REAL_BYTES) / 2;
    return for_each_span(frame, &call);
}
