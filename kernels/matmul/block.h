// One block of a product's output, which one thread sums over its whole depth, and the ways of computing it.
#pragma once
#include "kernels/matmul/panels.h"
#include "kernels/matmul/tiles.h"

enum {
    // A slab is the part of a that stays in the L2 cache while b passes. It takes up to half of 512 KiB, or of 1 MiB
    // with AVX-512. A quarter is 2% faster, unless more rows would share the cost of staging b.
    SLAB_ITEMS = (VECTOR_BYTES == 64 ? 480 : 240) * 1024 / REAL_BYTES,
    SLAB_ROWS = SLAB_ITEMS / DEPTH_BLOCK < 240 ? SLAB_ITEMS / DEPTH_BLOCK : 240,
    PACKED_SLAB_ROWS = VECTOR_BYTES == 64 ? SLAB_ROWS : 120,
    ROW_PADDING = CACHE_LINE / REAL_BYTES, // keeps staged rows out of each other's cache sets
    STAGED_SLAB_ITEMS = SLAB_ITEMS + SLAB_ROWS * 2 * ROW_PADDING,
    // Bytes are staged a piece of words at a time, with a spare row.
    INTEGER_SLAB_ROWS = (STAGED_SLAB_ITEMS / (DEPTH_BLOCK + ROW_PADDING) - 1) / TILE_ROWS * TILE_ROWS,
    STAGED_COLUMNS = 64, // of b, at once
    STAGED_PANELS_ITEMS = (DEPTH_BLOCK + 1) * STAGED_COLUMNS,
    // The slab, its words for the bf16 dot instruction, and b.
    STAGING_ITEMS = (1 + HAS_BF16_DOT) * STAGED_SLAB_ITEMS + STAGED_PANELS_ITEMS,
    FINISHED_COLUMNS = 128, // get their activation together, while they are in the cache
    FEW_ROWS = 24,
    INTEGER_DEPTH = 32768, // no i32 sum of this many byte products can overflow
};

// A convolution's a, which is read where it was staged: element (i, p) is at starts[i] + offsets[p].
typedef struct {
    const real *reals;
    const int64_t *starts, *offsets;
    const int64_t *run_ends; // if given, the sum that starts at step p ends here, and not DEPTH_BLOCK steps on
    int64_t slab_depth;      // the steps whose elements fit the cache together
    // If given, the same as words of bf16 without specials, of which word p / 2 holds steps p and p + 1.
    const real *words;
    const int64_t *word_offsets;
} gathering;

typedef struct block block;

// Fills the panels of up to STAGED_COLUMNS columns, as stage_panels does.
typedef void decoder(const block *work, real *panels, int64_t step, int64_t depth, int64_t column, int64_t columns);

struct block {
    matrix a, b;
    int64_t rows, columns, k;
    real *sums; // the output itself if that has the working type; otherwise its rows hold whole panels
    int64_t sums_row;
    real *staging; // STAGING_ITEMS of scratch
    // The last pass, which a block with no `out` leaves to its caller, though compute_by_panels adds the bias.
    real scale; // 0 for none
    const real *bias, *row_bias;
    const real *residual; // laid out as `out` is
    fc_activation activation;
    void *out;
    int64_t out_row;
    // For compute_by_panels.
    bool no_specials; // b is packed, and known to be so as pairs.h means it
    bool in_bf16;     // it takes the bf16 dot whatever b's values, and rounds an f32 a for that
    const gathering *gathers;
    decoder *decode;
};

typedef void block_method(const block *);

#define finish_rows FC_NAME(finish_rows)
#define compute_empty FC_NAME(compute_empty)
#define compute_by_panels FC_NAME(compute_by_panels)
#define compute_in_place FC_NAME(compute_in_place)
#define compute_row_major FC_NAME(compute_row_major)
#define compute_dots FC_NAME(compute_dots)
#define compute_narrow FC_NAME(compute_narrow)
#define compute_integers FC_NAME(compute_integers)

// Scales, adds the bias and the residual, applies the activation and narrows.
void finish_rows(const block *work, int64_t begin, int64_t end);

// Takes from that pass what a panel_product's tiles can do.
FC_INLINE void leave_to_tiles(block *work) {
    work->residual = NULL;
    if (work->activation == FC_RELU) work->activation = FC_IDENTITY;
}

// These all sum in the same order.
block_method compute_empty;
block_method compute_by_panels; // up to SLAB_ROWS rows, unless it gathers them, against any b
block_method compute_in_place;  // any rows, against a row-major b that fits the L1 cache
block_method compute_row_major; // few rows, against a large row-major b

block_method compute_dots;     // few rows, against a b that is dense along k
block_method compute_narrow;   // any rows, against fewer columns than a vector has lanes
block_method compute_integers; // its `sums` has a spare row, and then as many i64 if k is over INTEGER_DEPTH

// The most steps, or words, of that many rows that make a slab.
FC_INLINE int64_t slab_depth(int64_t rows) {
    return clamp_i64(SLAB_ITEMS / 2 / DEPTH_BLOCK / rows, 1, 64) * DEPTH_BLOCK;
}

typedef struct {
    int64_t rows, columns;
    bool by_rows;
} block_cut;

// A layer's rows are best left with the thread that made them, since a packed weight is prefetched and they are not.
FC_INLINE int64_t row_weight_against(int64_t packed_item_bytes) { return 16 / packed_item_bytes; }

// The largest block, for `ways` threads. They share the larger operand out, and each reads all of the other. A row of a
// counts for `row_weight` columns of b.
FC_INLINE block_cut cut_product(int64_t m, int64_t n, int64_t most_rows, int64_t most_columns, int64_t width,
                                int64_t ways, int64_t row_weight) {
    const bool by_rows = (row_weight * m > n && m >= 8 * TILE_ROWS * ways) || n < ways * PANEL;
    return (block_cut){min_i64(shared_part(m, most_rows, TILE_ROWS, by_rows ? ways : 1), m),
                       shared_part(n, most_columns, width, by_rows ? 1 : ways), by_rows};
}

FC_INLINE real *staged_b(const block *work) { return work->staging + STAGING_ITEMS - STAGED_PANELS_ITEMS; }
