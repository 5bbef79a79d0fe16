#include "kernels/matmul/pairs.h"

typedef uint16_t loose_u16 __attribute__((aligned(1)));
typedef uint32_t loose_u32 __attribute__((aligned(1)));

FC_INLINE void join_steps(int64_t size, void *restrict to, const void *restrict even, const void *restrict odd) {
    for (int at = 0; size == 1 && at < PANEL; at++)
        ((loose_u16 *)to)[at] = (uint16_t)(((const uint8_t *)even)[at] << 8 | ((const uint8_t *)odd)[at]);
    UNROLL
    for (int at = 0; size == 2 && at < PANEL; at += LANES)
        store_vector((loose_u32 *)to + at, (vu8)(widen_u16(load_halves((const loose_u16 *)even + at)) << 16 |
                                                 widen_u16(load_halves((const loose_u16 *)odd + at))));
}

FC_INLINE void pair_steps_of(int64_t size, char *to, const char *from, int64_t stride, int64_t depth) {
    for (; depth >= 2; depth -= 2, to += 2 * PANEL * size, from += 2 * stride)
        join_steps(size, to, from, from + stride);
    if (depth) memcpy(to, from, (size_t)(PANEL * size));
}

void pair_steps(void *panel, matrix b, int64_t depth, int64_t columns) {
    _Alignas(CACHE_LINE) char gathered[2 * DEPTH_BLOCK * PANEL];
    const int64_t size = dtype_size(b.dtype);
    if (b.column != 1 || columns < PANEL) {
        if (columns < PANEL) memset(gathered, 0, (size_t)(depth * PANEL * size));
        gather_block(gathered, PANEL, b, depth, columns);
        b.data = gathered, b.row = PANEL;
    }
    if (size == 1)
        pair_steps_of(1, panel, b.data, b.row, depth);
    else
        pair_steps_of(2, panel, b.data, 2 * b.row, depth);
}

FC_INLINE void split_steps(int64_t size, void *restrict even, void *restrict odd, const void *restrict from) {
    for (int at = 0; size == 1 && at < PANEL; at++) {
        ((uint8_t *)even)[at] = (uint8_t)(((const loose_u16 *)from)[at] >> 8);
        ((uint8_t *)odd)[at] = (uint8_t)((const loose_u16 *)from)[at];
    }
    UNROLL
    for (int at = 0; size == 2 && at < PANEL; at += LANES) {
        const vu32 both = (vu32)load_vector((const loose_u32 *)from + at);
        store_halves((loose_u16 *)even + at, narrow_u16(both >> 16));
        store_halves((loose_u16 *)odd + at, narrow_u16(both & 0xFFFF));
    }
}

void unpair_steps(fc_dtype dtype, void *to, const void *panel, int64_t depth) {
    const int64_t bytes = PANEL * dtype_size(dtype);
    char *step = to;
    const char *pair = panel;
    for (; depth >= 2; depth -= 2, step += 2 * bytes, pair += 2 * bytes) {
        if (dtype == FC_BF16)
            split_steps(2, step, step + bytes, pair);
        else
            split_steps(1, step, step + bytes, pair);
    }
    if (depth) memcpy(step, pair, (size_t)bytes);
}

FC_INLINE vu8 swap_halves(vu32 words) { return (vu8)(words << 16 | words >> 16); }

static void round_rows(real *to, int64_t stride, const real *from, int64_t from_stride, int64_t rows, int64_t depth) {
    for (; rows > 0; rows--, to += stride, from += from_stride) {
        int64_t at = 0;
        for (; at + 2 * LANES <= depth; at += 2 * LANES) {
            fetch_lines(from + at, 2 * from_stride * REAL_BYTES, 2 * VECTOR_BYTES);
            store_vector(to + at / 2, swap_halves(rounded_end_to_end(load(from + at), load(from + at + LANES))));
        }
        if (at == depth) continue;
        const vreal low = load_some(FC_F32, from, at, min_i64(depth - at, LANES));
        const vreal high = depth - at > LANES ? load_some(FC_F32, from, at + LANES, depth - at - LANES) : splat(0);
        store_vector(to + at / 2, swap_halves(rounded_end_to_end(low, high)));
    }
}

bool pair_rows(real *to, int64_t stride, matrix a, int64_t rows, int64_t depth) {
    const int64_t bytes = 2 * depth;
    if (a.column != 1) {
        const int64_t row = stride * REAL_BYTES / dtype_size(a.dtype);
        gather_block((char *)to, row, a, rows, depth);
        a.data = to, a.row = row;
    }
    if (CAN_ROUND && a.dtype == FC_F32) {
        round_rows(to, stride, a.data, a.row, rows, depth);
        return true;
    }
    vi32 unusual = {0};
    for (int64_t row = 0; row < rows; row++, to += stride) {
        const char *from = element_at(FC_BF16, a.data, row * a.row);
        for (int64_t at = 0; at < bytes; at += VECTOR_BYTES) {
            const vu8 raw = bytes - at >= VECTOR_BYTES ? load_vector(from + at) : load_bytes(from + at, bytes - at);
            unusual |= unusual_codes(FC_BF16, raw);
            store_vector((char *)to + at, swap_halves((vu32)raw));
        }
    }
    return !any_set(unusual != 0);
}

FC_INLINE bool has_no_specials_as(fc_dtype dtype, const char *codes, int64_t bytes) {
    vi32 unusual = {0};
    int64_t at = 0;
    UNROLL_BY_4
    for (; at + VECTOR_BYTES <= bytes; at += VECTOR_BYTES) unusual |= unusual_codes(dtype, load_vector(codes + at));
    if (at < bytes) unusual |= unusual_codes(dtype, load_bytes(codes + at, bytes - at));
    return !any_set(unusual != 0);
}

bool has_no_specials(fc_dtype dtype, const void *codes, int64_t count) {
    return dtype == FC_BF16 ? has_no_specials_as(FC_BF16, codes, 2 * count)
                            : has_no_specials_as(FC_F8E4M3, codes, count);
}

// The instruction is documented as two FMAs in a row, which is the order of every other path. Since a row's bits
// depend on that, the CPU is asked to show it: the other order fails the first sum, and one rounding fails both.
bool has_bf16_dot(void) {
#if HAS_BF16_DOT
    const int32_t one_and_one = 0x3F803F80, one_and_two = 0x3F804000, three_and_minus_one = 0x4040BF80;
    return fc_enabled_features() & FC_HAS_BF16_DOT &&
           dot_bf16(splat(0x1p24f), one_and_two + (vi32){0}, one_and_one + (vi32){0})[0] == 0x1p24f + 2 &&
           dot_bf16(splat(0x1p24f), three_and_minus_one + (vi32){0}, one_and_one + (vi32){0})[0] == 0x1p24f + 4;
#else
    return false;
#endif
}
