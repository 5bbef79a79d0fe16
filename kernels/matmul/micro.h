// The register-tiled products that matmul and attention are built from. They run on the calling thread.
#pragma once
#include "kernels/fetch_queue.h"

// A tile is TILE_ROWS by PANEL sums: 12 registers out of 16, or 24 out of 32.
enum { TILE_ROWS = 6, PANEL_VECTORS = VECTOR_REGISTERS / 8, PANEL = PANEL_VECTORS * LANES };

typedef enum {
    SUM_STORE,  // c = sum
    SUM_ADD,    // c = c * decay + sum
    SUM_RESUME, // the sum starts from c
} sum_mode;

// c[i][j] from the sum over p of a[i * a_row + p * a_step] * b[j / PANEL * b_panel + p * b_step + j % PANEL].
// Every sum runs in the order of p, so its bits do not depend on `rows` or `columns`.
typedef struct {
    const real *a;
    const void *b;
    real *c;
    fc_dtype b_dtype;
    sum_mode mode;
    int64_t rows, columns, depth;
    int64_t a_row, a_step, b_step, b_panel, c_row;
    const real *decay; // one factor for each column, or NULL for 1
    // If given, memory to prefetch meanwhile: for each panel, as many bytes as it reads, `fetch_panel` bytes apart.
    const char *fetch;
    int64_t fetch_panel;
    const int64_t *b_rows; // for multiply_dots: where each row of b starts, if they are not evenly spaced
    // For multiply_cached.
    // Unless it is exact, a step is a word of two bf16 or int16, and the panels are whole. Blocks of int16 are followed
    // by their scales, of which an a whose rows are not dense has none.
    fc_rounding words;
    fetch_queue *queue;
} product;

// mul_add that keeps the sum in its register. Without that, gcc 12 spills in an unrolled loop with 16 registers.
FC_INLINE vreal add_product(vreal sum, vreal a, vreal b) {
#ifdef FC_ISA_AVX2
    __asm__ volatile("vfmadd231" BY_TYPE("ps", "pd") " %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
#else
    return mul_add(a, b, sum);
#endif
}

#define multiply_cached FC_NAME(multiply_cached)
#define multiply FC_NAME(multiply)
#define multiply_dots FC_NAME(multiply_dots)

void multiply(const product *block);

// The same bits, for operands in the cache. b has the working type, and either a_row is 1, or a_step is 1 and b_step
// is PANEL. The mode is not SUM_RESUME.
void multiply_cached(const product *block);

// The same product where both operands are dense along p: b[j][p] is at j * b_step + p. It takes a few rows
// against a long b, and sums in another order. From `fetch` it prefetches as many bytes as it reads.
void multiply_dots(const product *block);
