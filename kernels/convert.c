#include "kernels/convert.h"

#include "native/doubles.h"

#if !FC_WIDE
#define UPPER_HALF(lane) 4 * lane + 1, 4 * lane + 3

// Returns false, having stored nothing, if there is a NaN.
FC_INLINE bool store_bf16_numbers(char *to, const vreal values[4]) {
    // A sum may also be NaN because of infinities, which only costs time.
    const vreal sum = (values[0] + values[1]) + (values[2] + values[3]);
    if (FC_UNLIKELY(any_set(sum != sum))) return false;
    UNROLL
    for (int pair = 0; pair < 2; pair++) {
        vu16 low = (vu16)round_number_to_bf16(values[2 * pair]),
             high = (vu16)round_number_to_bf16(values[2 * pair + 1]);
        store_vector(to + pair * VECTOR_BYTES, (vu8)__builtin_shufflevector(low, high, LANE_LIST(UPPER_HALF)));
    }
    return true;
}
#endif

FC_INLINE void convert(fc_dtype to_dtype, void *to, fc_dtype from_dtype, const void *from, int64_t count) {
    int64_t at = 0;
    for (; at + 4 * LANES <= count; at += 4 * LANES) {
        vreal values[4];
        UNROLL
        for (int part = 0; part < 4; part++) values[part] = load_some(from_dtype, from, at + part * LANES, LANES);
#if !FC_WIDE
        if (to_dtype == FC_BF16 && store_bf16_numbers(element_at(FC_BF16, to, at), values)) continue;
#endif
        UNROLL
        for (int part = 0; part < 4; part++) store_some(to_dtype, to, at + part * LANES, LANES, values[part]);
    }
    for (; at < count; at += LANES) {
        int64_t some = min_i64(LANES, count - at);
        store_some(to_dtype, to, at, some, load_some(from_dtype, from, at, some));
    }
}

FC_INLINE void widen_as(fc_dtype dtype, real *to, const void *from, int64_t count) {
    convert(REAL_DTYPE, to, dtype, from, count);
}
FC_INLINE void narrow_as(fc_dtype dtype, void *to, const real *from, int64_t count) {
    convert(dtype, to, REAL_DTYPE, from, count);
}

void widen(fc_dtype dtype, real *to, const void *from, int64_t count) {
    if (dtype == REAL_DTYPE && count >= 4096)
        memmove(to, from, (size_t)count * REAL_BYTES); // a long copy can skip reading the destination
    else if (!FC_WIDE && dtype == FC_F8E5M2)
        widen_as(FC_F8E5M2, to, from, count);
    else
        WITH_DTYPE(dtype, widen_as, to, from, count);
}

void narrow(fc_dtype dtype, void *to, const real *from, int64_t count) {
    if (!FC_WIDE && dtype == FC_F8E5M2)
        narrow_as(FC_F8E5M2, to, from, count);
    else
        WITH_DTYPE(dtype, narrow_as, to, from, count);
}

bool all_finite(const real *values, int64_t count) {
    vint finite = ~(vint){0};
    int64_t at = 0;
    for (; at + LANES <= count; at += LANES) finite &= absolute(load(values + at)) < INFINITY;
    finite &= absolute(load_some(REAL_DTYPE, values, at, count % LANES)) < INFINITY;
    return !any_set(~finite);
}

#if !FC_WIDE
enum { STAGED = 256 };

void widen_to_f64(fc_dtype dtype, void *to, const void *from, int64_t count) {
    real staged[STAGED];
    if (dtype == FC_F64) memcpy(to, from, (size_t)count * 8);
    for (int64_t at = 0; dtype != FC_F64 && at < count; at += STAGED) {
        int64_t some = min_i64(STAGED, count - at);
        singles_to_doubles((char *)to + 8 * at, widened(dtype, element_at(dtype, from, at), some, staged), some);
    }
}

void narrow_from_f64(fc_dtype dtype, void *to, const void *from, int64_t count) {
    real staged[STAGED];
    if (dtype == FC_F64) memcpy(to, from, (size_t)count * 8);
    for (int64_t at = 0; dtype != FC_F64 && at < count; at += STAGED) {
        int64_t some = min_i64(STAGED, count - at);
        doubles_to_singles(dtype == FC_F32 ? (real *)to + at : staged, (const char *)from + 8 * at, some);
        if (dtype != FC_F32) narrow(dtype, element_at(dtype, to, at), staged, some);
    }
}
#endif
