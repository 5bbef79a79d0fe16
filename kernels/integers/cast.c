// Casts to and from integers and bools. An integer wraps. A float is truncated and saturates, with NaN as 0.
#include "kernels/integers/integers.h"

#define CONVERT(From, To, value)                                                                                       \
    do {                                                                                                               \
        typedef From LOOSE source;                                                                                     \
        typedef To LOOSE target;                                                                                       \
        INDEPENDENT                                                                                                    \
        for (int64_t at = 0; at < count; at++) {                                                                       \
            const From x = ((const source *)from)[at];                                                                 \
            ((target *)to)[at] = (To)(value);                                                                          \
        }                                                                                                              \
    } while (0)

// Of a value too long for an f64, the bits that it would drop become one sticky bit.
FC_INLINE uint64_t rounded_to_odd(uint64_t bits, bool is_signed) {
    const bool fits = (is_signed ? bits + (UINT64_C(1) << 52) : bits) >> 53 == 0;
    return fits ? bits : (bits | ((bits & 0x7FF) + 0x7FF)) & ~UINT64_C(0x7FF);
}

// The limits are powers of two, or one less, so `high` + 1 is exact in any float. Only values in range are converted.
#define SATURATED(Float, T, low, high)                                                                                 \
    (x >= (Float)(high / 2 + 1) * 2 ? high : (T)(x > (Float)low ? x : x == x ? (Float)low : 0))

#define DEFINE_TYPE(dtype, T, Unsigned, Wide, low, high)                                                               \
    static void from_##dtype(const fc_cast_params *p, bool for_narrowing, void *to, const void *from, int64_t count) { \
        if (p->to_bool)                                                                                                \
            CONVERT(T, uint8_t, x != 0);                                                                               \
        else if (p->to == FC_F32)                                                                                      \
            CONVERT(T, float, x);                                                                                      \
        else if (p->to == FC_F64 && for_narrowing && sizeof(T) == 8)                                                   \
            CONVERT(T, double, (T)rounded_to_odd((uint64_t)x, low < 0));                                               \
        else if (p->to == FC_F64)                                                                                      \
            CONVERT(T, double, x);                                                                                     \
        else if (dtype_size(p->to) == 1)                                                                               \
            CONVERT(T, uint8_t, x);                                                                                    \
        else if (dtype_size(p->to) == 2)                                                                               \
            CONVERT(T, uint16_t, x);                                                                                   \
        else if (dtype_size(p->to) == 4)                                                                               \
            CONVERT(T, uint32_t, x);                                                                                   \
        else                                                                                                           \
            CONVERT(T, uint64_t, x);                                                                                   \
    }                                                                                                                  \
    static void to_##dtype(const fc_cast_params *p, void *to, const void *from, int64_t count) {                       \
        if (p->from == FC_F32)                                                                                         \
            CONVERT(float, T, SATURATED(float, T, low, high));                                                         \
        else                                                                                                           \
            CONVERT(double, T, SATURATED(double, T, low, high));                                                       \
    }
#define FROM(dtype, ...)                                                                                               \
    case dtype: from_##dtype(p, for_narrowing, to, from, count); return;
#define TO(dtype, ...)                                                                                                 \
    case dtype: to_##dtype(p, to, from, count); return;

EACH_INTEGER(DEFINE_TYPE)

static void from_bool(fc_dtype target_dtype, void *to, const void *from, int64_t count) {
    if (target_dtype == FC_F32)
        CONVERT(uint8_t, float, (uint8_t)(x ? 1 : 0));
    else if (target_dtype == FC_F64)
        CONVERT(uint8_t, double, (uint8_t)(x ? 1 : 0));
    else if (dtype_size(target_dtype) == 1)
        CONVERT(uint8_t, uint8_t, x != 0);
    else if (dtype_size(target_dtype) == 2)
        CONVERT(uint8_t, uint16_t, x != 0);
    else if (dtype_size(target_dtype) == 4)
        CONVERT(uint8_t, uint32_t, x != 0);
    else
        CONVERT(uint8_t, uint64_t, x != 0);
}

void cast_integers(const fc_cast_params *p, bool for_narrowing, void *to, const void *from, int64_t count) {
    if (p->from_bool) {
        from_bool(p->to, to, from, count);
        return;
    }
    switch (p->from) { EACH_INTEGER(FROM) }
    if (p->to_bool && p->from == FC_F32)
        CONVERT(float, uint8_t, x != 0);
    else if (p->to_bool)
        CONVERT(double, uint8_t, x != 0);
    else
        switch (p->to) { EACH_INTEGER(TO) }
}
