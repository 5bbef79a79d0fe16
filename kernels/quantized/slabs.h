// The driver of products that turn x into integers. A thread codes a slab of its rows, and passes the weight over it.
#pragma once
#include "kernels/matmul/block.h"
#include "kernels/quantized/int8.h"

enum { RUN = 128 * INT8_PIECE }; // an i32 holds the sum of this many products

typedef struct {
    uint32_t step; // the bytes before its word's step in a piece of a panel
    real codes;
} spill;

// A block's rows of x, and the room that its product needs.
typedef struct {
    int64_t bytes, rows;
    real *words, *floats;
    int32_t *shifts, *totals; // [row], for codes with zero points
    row_scaling *scales;      // [run][row]
    spill *spills;            // in the order of the pieces
    int64_t *spill_starts;    // [piece][row], and one more
    real *panel, *sums, *earlier_runs;
} slab;

enum { SUMS_ROW = FINISHED_COLUMNS + ROW_PADDING };

typedef struct coded_product coded_product;

struct coded_product {
    const fc_frame *frame;
    const uint8_t *codes;
    bool packed;
    int64_t m, n, k;
    // Fills a slab with the rows from `first`.
    void (*stage)(const coded_product *job, const slab *s, int64_t first);
    // Computes up to FINISHED_COLUMNS results of each of those rows.
    void (*compute)(const coded_product *job, const slab *s, int64_t first, int64_t column, int64_t columns);
    int64_t floats, extra_rows; // the room that `stage` wants in a slab
    step_kind kind;
    int64_t word_row;
    // multiply_slabs sets the rest.
    int64_t block_rows, row_blocks, column_blocks, width;
};

#define multiply_slabs FC_NAME(multiply_slabs)

fc_status multiply_slabs(coded_product job);
