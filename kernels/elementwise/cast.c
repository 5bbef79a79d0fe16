// Casts between the six float types, rounded once. Every type but f64 fits f32 exactly, so casts go through
// it. Those between an integer and a narrow float take two steps.
#include "kernels/convert.h"
#include "kernels/elementwise/broadcast.h"
#include "kernels/integers/integers.h"
#include "native/doubles.h"

enum { TILE = 1024 };

// Rounding to odd keeps a trace of the dropped bits, so that a second, coarser rounding gives what a single one would.
// The 12 bits of fraction that stay are two more than f16 has, and fit an f32 wherever a narrow type is not zero.
FC_INLINE vsingles round_to_odd(vu64 bits) {
    const uint64_t dropped = (UINT64_C(1) << 40) - 1;
    return __builtin_convertvector((vf64)((bits | ((bits & dropped) + dropped)) & ~dropped), vsingles);
}

static void from_f64(real *tile, const char *from, int64_t count) {
    for (int64_t at = 0; at < count; at += WIDE_LANES) {
        fetch_lines(from, 8 * (at + TILE / 4), CACHE_LINE);
        vu8 x = at + WIDE_LANES <= count ? load_vector(from + 8 * at) : load_bytes(from + 8 * at, 8 * (count - at));
        vsingles rounded = round_to_odd((vu64)x);
        memcpy(tile + at, &rounded, sizeof rounded);
    }
}

static void narrow_overflowing(fc_dtype dtype, char *to, const real *from, int64_t count) {
    for (int64_t at = 0; at < count; at += LANES) {
        int64_t some = min_i64(LANES, count - at);
        vreal x = load_some(FC_F32, from, at, some);
        vu32 codes = dtype == FC_F8E4M3 ? encode_e4m3(x, false) : encode_e5m2(x, false);
        vu8 raw = {0};
        store_u32_as_u8(some == LANES ? to + at : (char *)&raw, codes);
        if (some < LANES) store_bytes(to + at, raw, some);
    }
}

static void cast_tile(const fc_cast_params *p, void *to, const void *from, int64_t count) {
    _Alignas(CACHE_LINE) float tile[TILE];
    const real *values = p->from == FC_F32 ? from : p->to == FC_F32 ? to : tile;
    if (p->from == FC_F64 && p->to == FC_F32)
        narrow_from_f64(FC_F32, to, from, count);
    else if (p->from == FC_F64)
        from_f64(tile, from, count);
    else if (p->from != FC_F32)
        widen(p->from, (real *)values, from, count);

    if (p->to == FC_F64)
        widen_to_f64(FC_F32, to, values, count);
    else if (dtype_size(p->to) == 1 && !p->saturate)
        narrow_overflowing(p->to, to, values, count);
    else if (p->to != FC_F32)
        narrow(p->to, to, values, count);
}

static void cast_integer_tile(const fc_cast_params *p, void *to, const void *from, int64_t count) {
    _Alignas(CACHE_LINE) double tile[TILE];
    fc_cast_params first = *p, second = *p;
    if (p->from > FC_F64 && !is_integer(p->from)) {
        widen(p->from, (real *)tile, from, count);
        second.from = FC_F32;
        cast_integers(&second, false, to, tile, count);
    } else if (p->to > FC_F64 && !is_integer(p->to)) {
        first.to = second.from = dtype_size(p->from) <= 2 ? FC_F32 : FC_F64;
        cast_integers(&first, true, tile, from, count);
        cast_tile(&second, to, tile, count);
    } else {
        cast_integers(p, false, to, from, count);
    }
}

static void cast_span(const span *s) {
    const fc_cast_params *p = s->params;
    // An infinity of e5m2 saturates even on its way to e5m2.
    const bool unchanged = p->from == p->to && !p->to_bool && !p->from_bool && !(p->to == FC_F8E5M2 && p->saturate);
    const int64_t most = !s->advance[0] ? SPAN_UNROLL_BYTES / dtype_size(p->from) : unchanged ? s->count : TILE;
    for (int64_t at = 0; at < s->count; at += most) {
        const int64_t count = min_i64(most, s->count - at);
        void *from = element_at(p->from, s->in[0], at & s->advance[0]), *to = element_at(p->to, s->out, at);
        if (unchanged)
            memmove(to, from, (size_t)(count * dtype_size(p->to)));
        else if (is_integer(p->from) || is_integer(p->to))
            cast_integer_tile(p, to, from, count);
        else
            cast_tile(p, to, from, count);
    }
}

fc_status FC_NAME(cast)(const fc_frame *frame) {
    const fc_cast_params *p = frame->params;
    const fc_view *view = frame->buffers[!frame->buffers[0].view].view;
    return for_each_span(frame, &(elementwise){cast_span,
                                               p,
                                               view ? view->rank : 1,
                                               view ? view->shape : &p->count,
                                               &(int64_t){0},
                                               {dtype_size(p->from)},
                                               dtype_size(p->to),
                                               3.0 / LANES});
}
