// Applies one formula to broadcast operands. Bodies and tails share their arithmetic, so a value never depends
// on its position. Cheap formulas have a loop for each 16-bit type; all else goes through widened tiles.
#include "kernels/elementwise/map.h"
#include "kernels/integers/integers.h"

#include "kernels/convert.h"
#include "kernels/elementwise/formulas.h"

enum { TILE = 512, UNROLLED_CYCLES = 2, CHEAP_CYCLES = 5, STORAGE_TYPES = FC_F16 + 1 };

typedef struct {
    vreal (*compute)(arguments);
    int inputs, pairs; // a loop's round takes this many pairs of vectors
    bool predicate;
} formula;

FC_INLINE void store_mask(uint8_t *to, int64_t count, vreal mask) {
    vu8 bytes = {0};
#if FC_WIDE
    UNROLL
    for (int lane = 0; lane < LANES; lane++)
        ((uint8_t *)(count == LANES ? to : (uint8_t *)&bytes))[lane] = ((vbits)mask)[lane] & 1;
#else
    store_u32_as_u8(count == LANES ? to : (uint8_t *)&bytes, (vbits)mask >> 31);
#endif
    if (count < LANES) store_bytes(to, bytes, count);
}

FC_INLINE void store_result(formula f, fc_dtype dtype, void *out, int64_t at, int64_t count, vreal result) {
    if (f.predicate)
        store_mask((uint8_t *)out + at, count, result);
    else
        store_some(dtype, out, at, count, result);
}

FC_INLINE void map_pair(formula f, fc_dtype dtype, const span *s, arguments x, int64_t at, int64_t ahead,
                        bool streaming) {
    // A mask's lanes must be in order.
    bool shuffled = !f.predicate;
    vpair a = load_pair(dtype, s->in[0], (at & s->advance[0]) + ahead, shuffled), b = a, result;
    if (f.inputs > 1) b = load_pair(dtype, s->in[1], (at & s->advance[1]) + ahead, shuffled);
    UNROLL
    for (int half = 0; half < 2; half++) {
        x.a = a.halves[half];
        x.b = b.halves[half];
        result.halves[half] = f.compute(x);
    }
    if (shuffled && !streaming) {
        store_shuffled_pair(dtype, s->out, at + ahead, result);
        return;
    }
    UNROLL
    for (int half = 0; half < 2; half++) {
        if (streaming)
            stream((real *)s->out + at + ahead + half * LANES, (vu8)result.halves[half]);
        else
            store_result(f, dtype, s->out, at + ahead + half * LANES, LANES, result.halves[half]);
    }
}

// store_shuffled_pair needs NaNs without a payload.
FC_INLINE vreal splat_scalar(double value) { return splat(isnan(value) ? NAN : (real)value); }

FC_INLINE void map_span(formula f, fc_dtype dtype, const span *given) {
    const span s = {given->out,
                    {given->in[0], given->in[1]},
                    {given->advance[0], given->advance[1]},
                    given->count,
                    given->params,
                    NULL,
                    given->streaming};
    const fc_formula_call *p = s.params;
    arguments x = {
        .first = splat_scalar(p->scalars[0]), .second = splat_scalar(p->scalars[1]), .exponent = p->exponent};
    const int64_t block = f.pairs * 2 * LANES, size = dtype_size(dtype);
    // A few short steps first bring the accesses onto vector boundaries.
    int64_t head = s.count < 1024 ? 0 : (int64_t)(-(uintptr_t)(f.predicate ? s.in[0] : s.out) % VECTOR_BYTES) / size;
    bool streaming = dtype == REAL_DTYPE && !f.predicate && s.streaming &&
                     ((uintptr_t)s.out + (uintptr_t)(head * size)) % VECTOR_BYTES == 0;
    for (int64_t at = 0, count; at < s.count; at += count) {
        if (at == head) {
            for (; at + block <= s.count; at += block) {
                UNROLL
                for (int pair = 0; pair < f.pairs; pair++) map_pair(f, dtype, &s, x, at, pair * 2 * LANES, streaming);
            }
            if (at == s.count) break;
        }
        count = min_i64(LANES, (at < head ? head : s.count) - at);
        x.a = load_some(dtype, s.in[0], at & s.advance[0], count);
        if (f.inputs > 1) x.b = load_some(dtype, s.in[1], at & s.advance[1], count);
        store_result(f, dtype, s.out, at, count, f.compute(x));
    }
}

#define DEFINE_SPAN(name, inputs, cycles, predicate, dtype)                                                            \
    FC_NOINLINE void name##_##dtype(const span *s) {                                                                   \
        if (dtype == REAL_DTYPE || cycles <= CHEAP_CYCLES)                                                             \
            map_span((formula){formula_##name, inputs, dtype == REAL_DTYPE && cycles <= UNROLLED_CYCLES ? 2 : 1,       \
                               predicate},                                                                             \
                     dtype, s);                                                                                        \
    }

#if FC_WIDE
#define DEFINE_SPANS(...) DEFINE_SPAN(__VA_ARGS__, FC_F64)
#define LIST_SPANS(name, inputs, cycles, predicate) {inputs, cycles, predicate, {[FC_F64] = name##_FC_F64}},
#else
#define DEFINE_SPANS(...)                                                                                              \
    DEFINE_SPAN(__VA_ARGS__, FC_F32) DEFINE_SPAN(__VA_ARGS__, FC_BF16) DEFINE_SPAN(__VA_ARGS__, FC_F16)
#define LIST_SPANS(name, inputs, cycles, predicate)                                                                    \
    {inputs, cycles, predicate, {[FC_F32] = name##_FC_F32, [FC_BF16] = name##_FC_BF16, [FC_F16] = name##_FC_F16}},
#endif

// pow has loops of its own for a call whose `exponent` is twice its b. They are listed from LEAST_HALVES up.
enum { LEAST_HALVES = -8, MOST_HALVES = 10 };
// clang-format off
#define SMALL_POWERS(X) \
    X(m8, -8) X(m7, -7) X(m6, -6) X(m5, -5) X(m4, -4) X(m3, -3) X(m2, -2) X(m1, -1) X(p0, 0) X(p1, 1) \
    X(p2, 2) X(p3, 3) X(p4, 4) X(p5, 5) X(p6, 6) X(p7, 7) X(p8, 8) X(p9, 9) X(p10, 10)
// clang-format on
#define DEFINE_POWER(name, halves)                                                                                     \
    FC_INLINE vreal formula_power_##name(arguments x) { return with_plain_nan(small_power(x.a, halves)); }             \
    DEFINE_SPANS(power_##name, 1, 4, 0)
#define LIST_POWER(name, halves) LIST_SPANS(power_##name, 1, 4, 0)

FC_FORMULAS(DEFINE_SPANS)
SMALL_POWERS(DEFINE_POWER)

static const struct {
    int inputs, cycles;
    bool predicate;
    span_fn spans[STORAGE_TYPES];
} formulas[] = {FC_FORMULAS(LIST_SPANS) SMALL_POWERS(LIST_POWER)};

FC_INLINE int64_t loops_for(const fc_formula_call *p) {
    const bool small =
        p->formula == FC_FORMULA_POW && p->exponent && p->exponent >= LEAST_HALVES && p->exponent <= MOST_HALVES;
    return small ? FC_FORMULA_COUNT + p->exponent - LEAST_HALVES : p->formula;
}

static void map_widened(const span *s) {
    const fc_formula_call *p = s->params;
    const bool predicate = formulas[p->formula].predicate;
    _Alignas(CACHE_LINE) real tiles[3][TILE];
    span wide = {.advance = {s->advance[0], s->advance[1]}, .params = p};
    for (int64_t at = 0; at < s->count; at += TILE) {
        wide.count = min_i64(TILE, s->count - at);
        wide.out = predicate ? (char *)s->out + at : (char *)tiles[2];
        for (int input = 0; input < formulas[p->formula].inputs; input++) {
            fc_dtype dtype = p->input_dtypes[input];
            const void *from = element_at(dtype, s->in[input], at & s->advance[input]);
            wide.in[input] = widened(dtype, from, s->advance[input] ? wide.count : 4 * LANES, tiles[input]);
        }
        formulas[loops_for(p)].spans[REAL_DTYPE](&wide);
        if (!predicate) narrow(p->dtype, element_at(p->dtype, s->out, at), wide.out, wide.count);
    }
}

formula_loop loop_of(const fc_formula_call *p) {
    int inputs = formulas[p->formula].inputs, cycles = formulas[loops_for(p)].cycles;
    bool direct = p->dtype == REAL_DTYPE || (p->dtype < STORAGE_TYPES && cycles <= CHEAP_CYCLES);
    for (int input = 0; input < formulas[loops_for(p)].inputs; input++) direct &= p->input_dtypes[input] == p->dtype;
    return (formula_loop){direct ? formulas[loops_for(p)].spans[p->dtype] : map_widened, inputs, cycles,
                          formulas[p->formula].predicate ? 1 : dtype_size(p->dtype)};
}

fc_status FC_NAME(map)(const fc_frame *frame) {
    const fc_map_params *p = frame->params;
    if (is_integer(p->call.dtype)) return map_integers(frame);
    formula_loop loop = loop_of(&p->call);
    elementwise call = {loop.apply, &p->call, p->rank, p->shape, p->broadcast, .out_item_bytes = loop.out_item_bytes};
    for (int input = 0; input < loop.inputs; input++) call.item_bytes[input] = dtype_size(p->call.input_dtypes[input]);
    call.cycles_per_item = (double)loop.cycles / LANES + traffic_cycles(frame->count * REAL_BYTES) / 2;
    return for_each_span(frame, &call);
}
