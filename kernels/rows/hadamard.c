// The Walsh-Hadamard transform of each run of a row, in registers.
#include "kernels/rows/hadamard.h"

#include "kernels/convert.h"

enum { X, SCALE, OUT, LONGEST_RUN = 128, TILE = 1024 };

FC_INLINE void transform(int size, const real *x, const real *scale, real *y, int64_t count) {
    const real unit = (real)(1 / sqrt(size));
    for (int64_t at = 0; at < count; at += size) {
        vreal run[LONGEST_RUN / LANES];
        fetch_lines(x + at, 2048, size * REAL_BYTES);
        UNROLL
        for (int v = 0; v < size / LANES; v++) {
            run[v] = load(x + at + v * LANES) * (scale ? load(scale + at + v * LANES) * unit : splat(unit));
            UNROLL
            for (int round = 0; round < __builtin_ctz(LANES); round++)
                run[v] = mul_add(run[v], choose(lanes_with_bit(1 << round), splat(-1), splat(1)),
                                 (vreal)swap_blocks((vu8)run[v], REAL_BYTES << round));
        }
        UNROLL
        for (int round = 0; round < __builtin_ctz(size / LANES); round++) {
            UNROLL
            for (int v = 0; v < size / LANES; v++) {
                if (v >> round & 1) continue;
                const vreal first = run[v], second = run[v + (1 << round)];
                run[v] = first + second, run[v + (1 << round)] = first - second;
            }
        }
        UNROLL
        for (int v = 0; v < size / LANES; v++) store(y + at + v * LANES, run[v]);
    }
}

void rotate_runs(int64_t size, const real *x, const real *scale, real *y, int64_t count) {
    if (size == 32)
        transform(32, x, scale, y, count);
    else if (size == 64)
        transform(64, x, scale, y, count);
    else
        transform(LONGEST_RUN, x, scale, y, count);
}

static void transform_rows(const void *context, int64_t begin, int64_t end, void *scratch) {
    const fc_frame *frame = context;
    const fc_hadamard_params *p = frame->params;
    _Alignas(CACHE_LINE) real tile[TILE], factors[TILE];
    for (int64_t first = 0; first < p->width; first += TILE) {
        const int64_t count = min_i64(TILE, p->width - first);
        const void *given = operand(frame, SCALE);
        const real *scale = given ? widened(p->dtype, element_at(p->dtype, given, first), count, factors) : NULL;
        for (int64_t row = begin; row < end; row++) {
            const real *x =
                widened(p->dtype, element_at(p->dtype, operand(frame, X), row * p->width + first), count, tile);
            void *out = element_at(p->dtype, operand(frame, OUT), row * p->width + first);
            real *y = p->dtype == REAL_DTYPE ? out : tile;
            rotate_runs(p->size, x, scale, y, count);
            if (y == tile) narrow(p->dtype, out, tile, count);
        }
    }
}

fc_status FC_NAME(hadamard)(const fc_frame *frame) {
    const fc_hadamard_params *p = frame->params;
    return fc_parallel(transform_rows, frame, p->rows, 10 + 4 * (double)p->width / LANES, 0);
}
