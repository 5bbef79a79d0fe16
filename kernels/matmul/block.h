// One block of a product's output, which one thread sums over its whole depth, and the ways of computing it.
#pragma once
#include "kernels/matmul/panels.h"

// Measured on Zen 3. A staged block of b takes half of a 512 KiB L2, or of 1 MiB with AVX-512.
enum {
    STAGED_COLUMNS = (VECTOR_BYTES == 64 ? 2048 : 1024) / REAL_BYTES,
    STAGED_ROWS = 48,
    ROW_PADDING = CACHE_LINE / REAL_BYTES, // keeps staged rows out of each other's cache sets
    STAGED_STRIDE = DEPTH_BLOCK + ROW_PADDING,
    STAGED_PANELS_ITEMS = (DEPTH_BLOCK + 1) * STAGED_COLUMNS,
    STAGING_ITEMS = STAGED_PANELS_ITEMS + STAGED_ROWS * STAGED_STRIDE,
    FEW_ROWS = 24,
    INTEGER_DEPTH = 32768, // no i32 sum of this many byte products can overflow
};

typedef struct {
    matrix a, b;
    int64_t rows, columns, k;
    real *sums; // the output itself if that has the working type; otherwise its rows hold whole panels
    int64_t sums_row;
    real *staging; // STAGING_ITEMS of scratch
    // The last pass, which a block with no `out` leaves to its caller.
    real scale; // 0 for none
    const real *bias;
    fc_activation activation;
    void *out;
    int64_t out_row;
} block;

typedef void block_method(const block *);

#define finish_rows FC_NAME(finish_rows)
#define pass_over_staged FC_NAME(pass_over_staged)
#define staged_step FC_NAME(staged_step)
#define compute_empty FC_NAME(compute_empty)
#define compute_staged FC_NAME(compute_staged)
#define compute_in_place FC_NAME(compute_in_place)
#define compute_packed FC_NAME(compute_packed)
#define compute_row_major FC_NAME(compute_row_major)
#define compute_dots FC_NAME(compute_dots)
#define compute_narrow FC_NAME(compute_narrow)
#define compute_integers FC_NAME(compute_integers)
#define compute_bf16_pairs FC_NAME(compute_bf16_pairs)
#define has_bf16_pairs FC_NAME(has_bf16_pairs)

// Scales, adds the bias, applies the activation and narrows.
void finish_rows(const block *work, int64_t begin, int64_t end);

// Adds steps [step, step + DEPTH_BLOCK) to some rows, by way of a staged copy of that part of b.
void staged_step(const block *work, int64_t step, int64_t begin, int64_t end);

// The same, where the caller has staged that part of b.
void pass_over_staged(const block *work, int64_t step, int64_t begin, int64_t end);

// These all sum in the same order.
block_method compute_empty;
block_method compute_staged;     // many rows, against any b
block_method compute_in_place;   // any rows, against a row-major b that fits the L1 cache
block_method compute_packed;     // few rows, against a packed b
block_method compute_row_major;  // few rows, against a large row-major b
block_method compute_bf16_pairs; // many rows of bf16, if has_bf16_pairs()

block_method compute_dots;     // few rows, against a b that is dense along k
block_method compute_narrow;   // any rows, against fewer columns than a vector has lanes
block_method compute_integers; // its `sums` has a spare row, and then as many i64 if k is over INTEGER_DEPTH

bool has_bf16_pairs(void);

// The rows to take in one go from the `left` that remain. A transposed a is staged in taller groups.
FC_INLINE int64_t row_group(const block *work, int64_t left) {
    int64_t group = work->a.column == 1 ? 2 * TILE_ROWS : STAGED_ROWS - TILE_ROWS;
    return left <= group + TILE_ROWS ? left : group;
}
