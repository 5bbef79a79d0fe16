// The inner-product micro-kernel: tiles of dot products, which read b's rows once and where they lie.
#include "kernels/matmul/micro.h"

enum { MOST_ROWS = 4, MOST_SUMS = 16 };

// Indexed by the number of rows.
static const int TILE_COLUMNS[] = {0, 8, 4, 4, VECTOR_REGISTERS > 16 ? 4 : 3};

FC_INLINE void dot_step(fc_dtype dtype, int rows, const product *p, const real *a, const void *const *b, int64_t at,
                        int64_t count, vreal *sums) {
    const int columns = TILE_COLUMNS[rows];
    UNROLL
    for (int column = 0; column < columns; column++) {
        vreal weights = load_some(dtype, b[column], at, count);
        UNROLL
        for (int row = 0; row < rows; row++)
            sums[row * columns + column] =
                mul_add(load_some(REAL_DTYPE, a, row * p->a_row + at, count), weights, sums[row * columns + column]);
    }
}

FC_INLINE void dot_tile(fc_dtype dtype, int rows, const product *p, int64_t first_row, int64_t first_column,
                        int64_t live) {
    const int columns = TILE_COLUMNS[rows];
    const real *a = p->a + first_row * p->a_row;
    const void *b[8];
    // At the edge, the spare columns repeat the last one.
    UNROLL
    for (int column = 0; column < columns; column++) {
        int64_t index = first_column + min_i64(column, live - 1);
        b[column] = element_at(dtype, p->b, p->b_rows ? p->b_rows[index] : index * p->b_step);
    }
    const int64_t row_bytes = p->depth * dtype_size(dtype);
    if (p->fetch) fetch_run(p->fetch, first_column * row_bytes, columns * row_bytes);
    vreal sums[MOST_SUMS];
    UNROLL
    for (int sum = 0; sum < MOST_SUMS; sum++) sums[sum] = splat(0);

    int64_t at = 0;
    for (; at + LANES <= p->depth; at += LANES) dot_step(dtype, rows, p, a, b, at, LANES, sums);
    if (at < p->depth) dot_step(dtype, rows, p, a, b, at, p->depth % LANES, sums);

    real totals[MOST_SUMS];
    UNROLL
    for (int sum = 0; sum < rows * columns; sum += LANES) store(totals + sum, fold_each(sum_of, sums + sum));
    UNROLL
    for (int row = 0; row < rows; row++) {
        real *c = p->c + (first_row + row) * p->c_row + first_column;
        UNROLL
        for (int column = 0; column < columns; column++)
            if (column < live)
                c[column] =
                    p->mode == SUM_STORE ? totals[row * columns + column] : c[column] + totals[row * columns + column];
    }
}

FC_INLINE void dot_strip(fc_dtype dtype, int rows, const product *p, int64_t row, int64_t begin, int64_t end) {
    for (int64_t column = begin; column < end; column += TILE_COLUMNS[rows])
        dot_tile(dtype, rows, p, row, column, end - column);
}

FC_INLINE void multiply_dots_as(fc_dtype dtype, const product *given) {
    const product p = *given;
    // With several strips, a few rows of b at a time stay in the cache from one strip to the next.
    const int64_t group = p.rows > MOST_ROWS ? 12 : p.columns;
    for (int64_t begin = 0; begin < p.columns; begin += group) {
        int64_t end = min_i64(begin + group, p.columns);
        for (int64_t row = 0, rows; row < p.rows; row += rows) {
            rows = even_part(p.rows - row, MOST_ROWS, 1);
            switch (rows) {
            case 1: dot_strip(dtype, 1, &p, row, begin, end); break;
            case 2: dot_strip(dtype, 2, &p, row, begin, end); break;
            case 3: dot_strip(dtype, 3, &p, row, begin, end); break;
            default: dot_strip(dtype, 4, &p, row, begin, end);
            }
        }
    }
}

void multiply_dots(const product *p) { WITH_DTYPE(p->b_dtype, multiply_dots_as, p); }
