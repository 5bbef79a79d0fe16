// Casts between the six float types, rounded once. Every type but f64 fits f32 exactly, so casts go through
// it.
#include "kernels/convert.h"
#include "kernels/routine.h"

enum { TILE = 1024, HALF_LANES = LANES / 2 };

typedef VECTOR(float, VECTOR_BYTES / 2) vfew;
typedef VECTOR(int32_t, VECTOR_BYTES / 2) vfew_ints;

// Rounding to odd keeps a trace of the dropped bits, so that a second, coarser rounding gives what a single
// one would. Below f32's normal range only bf16 has any bits left, and they are coarser still.
FC_INLINE vfew round_to_odd(vf64 x) {
    vfew nearest = __builtin_convertvector(x, vfew);
    vf64 back;
    for (int lane = 0; lane < HALF_LANES; lane++) back[lane] = nearest[lane];
    vf64 size = (vf64)((vu64)x << 1 >> 1), back_size = (vf64)((vu64)back << 1 >> 1);
    vfew_ints went_up = __builtin_convertvector(back_size > size, vfew_ints);
    vfew_ints inexact = __builtin_convertvector(back_size != size, vfew_ints);
    return (vfew)(((vfew_ints)nearest + went_up) | (inexact & 1));
}

FC_INLINE void from_f64(real *to, const char *from, int64_t count, bool to_odd) {
    for (int64_t at = 0; at < count; at += HALF_LANES) {
        bool whole = at + HALF_LANES <= count;
        vf64 x = (vf64)(whole ? load_vector(from + 8 * at) : load_bytes(from + 8 * at, 8 * (count - at)));
        vfew rounded = to_odd ? round_to_odd(x) : __builtin_convertvector(x, vfew);
        if (whole)
            memcpy(to + at, &rounded, sizeof rounded);
        else
            copy_few(to + at, &rounded, 4 * (count - at));
    }
}

static void to_f64(char *to, const real *from, int64_t count) {
    int64_t at = 0;
    for (; at + HALF_LANES <= count; at += HALF_LANES) {
        vf64 wide;
        UNROLL
        for (int lane = 0; lane < HALF_LANES; lane++) wide[lane] = from[at + lane];
        store_vector(to + 8 * at, (vu8)wide);
    }
    for (; at < count; at++) memcpy(to + 8 * at, &(double){from[at]}, 8);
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
        from_f64(to, from, count, false);
    else if (p->from == FC_F64)
        from_f64(tile, from, count, true);
    else if (p->from != FC_F32)
        widen(p->from, (real *)values, from, count);

    if (p->to == FC_F64)
        to_f64(to, values, count);
    else if (dtype_size(p->to) == 1 && !p->saturate)
        narrow_overflowing(p->to, to, values, count);
    else if (p->to != FC_F32)
        narrow(p->to, to, values, count);
}

static void cast_tiles(const void *job, int64_t begin, int64_t end, void *scratch) {
    const fc_frame *frame = job;
    const fc_cast_params *p = frame->params;
    // An infinity of e5m2 saturates even on its way to e5m2.
    bool unchanged = p->from == p->to && !(p->to == FC_F8E5M2 && p->saturate);
    for (int64_t at = begin * TILE, count; at < min_i64(end * TILE, p->count); at += count) {
        count = min_i64(unchanged ? end * TILE : at + TILE, p->count) - at;
        void *from = element_at(p->from, operand(frame, 0), at), *to = element_at(p->to, operand(frame, 1), at);
        if (unchanged)
            memmove(to, from, (size_t)(count * dtype_size(p->to)));
        else
            cast_tile(p, to, from, count);
    }
}

fc_status FC_NAME(cast)(const fc_frame *frame) {
    const fc_cast_params *p = frame->params;
    return fc_parallel(cast_tiles, frame, ceil_div(p->count, TILE), TILE * 3.0 / LANES, 0);
}
