#include "kernels/convert.h"

FC_INLINE void convert(fc_dtype to_dtype, void *to, fc_dtype from_dtype, const void *from, int64_t count) {
    int64_t at = 0;
    for (; at + 4 * LANES <= count; at += 4 * LANES) {
        vreal values[4];
        UNROLL
        for (int part = 0; part < 4; part++) values[part] = load_some(from_dtype, from, at + part * LANES, LANES);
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
