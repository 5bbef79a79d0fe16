#include "kernels/channels/runs.h"

#include "kernels/convert.h"

enum { TILE = 1024, PARTS = 8 / REAL_BYTES, WIDE = VECTOR_BYTES / 8, AHEAD = 2048 };

typedef union {
    vdoubles all;
    vf64 parts[PARTS];
} widened_vector;

FC_INLINE void add_terms(bool has_g, vf64 *firsts, vf64 *seconds, vreal x, vreal g, const vf64 *shifts) {
    const widened_vector xs = {to_doubles(x)}, gs = {to_doubles(g)};
    UNROLL
    for (int part = 0; part < PARTS; part++) {
        const vf64 distance = xs.parts[part] - shifts[part], term = has_g ? gs.parts[part] : distance;
        firsts[part] += term, seconds[part] += term * distance;
    }
}

FC_INLINE void add_tile(bool has_g, sums *to, const real *x, const real *g, int64_t count) {
    vf64 firsts[2][PARTS] = {0}, seconds[2][PARTS] = {0}, shifts[PARTS];
    for (int part = 0; part < PARTS; part++) shifts[part] = to->shift - (vf64){0};
    int64_t at = 0;
    for (; at + 2 * LANES <= count; at += 2 * LANES) {
        fetch_lines(x + at, AHEAD, 2 * VECTOR_BYTES);
        UNROLL
        for (int half = 0; half < 2; half++)
            add_terms(has_g, firsts[half], seconds[half], load(x + at + half * LANES),
                      load((has_g ? g : x) + at + half * LANES), shifts);
    }
    double first = 0, second = 0;
    for (int part = 1; part < PARTS; part++)
        firsts[0][0] += firsts[0][part] + firsts[1][part], seconds[0][0] += seconds[0][part] + seconds[1][part];
    for (int lane = 0; lane < WIDE; lane++)
        first += firsts[0][0][lane] + firsts[1][0][lane], second += seconds[0][0][lane] + seconds[1][0][lane];
    for (; at < count; at++) {
        const double distance = x[at] - to->shift, term = has_g ? g[at] : distance;
        first += term, second += term * distance;
    }
    *(has_g ? &to->gradients : &to->distances) += first;
    *(has_g ? &to->products : &to->squares) += second;
}

void add_run(sums *to, fc_dtype dtype, const void *x, const void *g, int64_t count) {
    _Alignas(CACHE_LINE) real xs[TILE], gs[TILE];
    for (int64_t at = 0; at < count; at += TILE) {
        const int64_t some = min_i64(TILE, count - at);
        const real *tile = widened(dtype, element_at(dtype, x, at), some, xs);
        if (g)
            add_tile(true, to, tile, widened(dtype, element_at(dtype, g, at), some, gs), some);
        else
            add_tile(false, to, tile, NULL, some);
    }
}

void add_columns(column_sums *restrict to, fc_dtype dtype, const void *x, const void *g, int64_t count) {
    _Alignas(CACHE_LINE) real x_tile[COLUMNS], g_tile[COLUMNS];
    const real *restrict xs = widened(dtype, x, count, x_tile), *restrict gs =
                                                                    g ? widened(dtype, g, count, g_tile) : NULL;
    for (int64_t at = 0; g && at < count; at++)
        to->firsts[at] += gs[at], to->seconds[at] += gs[at] * (xs[at] - to->shifts[at]);
    if (g) return;
    for (int64_t at = 0; at < count; at++) {
        const double distance = xs[at] - to->shifts[at];
        to->firsts[at] += distance, to->seconds[at] += distance * distance;
    }
}

// `each` has the coefficients of each element, or else `all` has those of all.
FC_INLINE void apply_vector(fc_dtype dtype, const column_lines *each, line all, void *out, const void *x, const void *g,
                            int64_t at, int64_t lanes) {
    const vreal shift = each ? load(each->shifts + at) : splat((real)all.shift),
                scale = each ? load(each->scales + at) : splat((real)all.scale);
    vreal y = mul_add(load_some(dtype, x, at, lanes) - shift, scale,
                      each ? load(each->offsets + at) : splat((real)all.offset));
    if (g) y = mul_add(load_some(dtype, g, at, lanes), each ? load(each->slopes + at) : splat((real)all.slope), y);
    store_some(dtype, out, at, lanes, y);
}

FC_INLINE void apply(fc_dtype dtype, const column_lines *each, line all, void *out, const void *x, const void *g,
                     int64_t count) {
    int64_t at = 0;
    for (; !g && at + 2 * LANES <= count; at += 2 * LANES) {
        apply_vector(dtype, each, all, out, x, NULL, at, LANES);
        apply_vector(dtype, each, all, out, x, NULL, at + LANES, LANES);
    }
    for (; at + LANES <= count; at += LANES) apply_vector(dtype, each, all, out, x, g, at, LANES);
    if (at < count) apply_vector(dtype, each, all, out, x, g, at, count - at);
}

FC_COLD void apply_in_f64(line l, fc_dtype dtype, void *out, const void *x, const void *g, int64_t count) {
    for (int64_t at = 0; at < count; at++) {
        const double y = (load_one(dtype, x, at) - l.shift) * l.scale + l.offset;
        const real result = (real)(g ? y + load_one(dtype, g, at) * l.slope : y);
        narrow(dtype, element_at(dtype, out, at), &result, 1);
    }
}

void apply_to_run(line l, fc_dtype dtype, void *out, const void *x, const void *g, int64_t count) {
    if (FC_UNLIKELY(!is_ordinary_line(&l)))
        apply_in_f64(l, dtype, out, x, g, count);
    else
        WITH_DTYPE(dtype, apply, NULL, l, out, x, g, count);
}

void apply_to_columns(const column_lines *l, fc_dtype dtype, void *out, const void *x, const void *g, int64_t count) {
    WITH_DTYPE(dtype, apply, l, (line){0}, out, x, g, count);
}
