// The driver of products that turn x into integers. Rows are coded a slab at a time, and the weight passes over each.
#pragma once
#include "kernels/matmul/block.h"
#include "kernels/quantized/int8.h"

enum { RUN = 128 * INT8_PIECE }; // an i32 holds the sum of this many products

// Some coded rows of x, and the room that one thread needs to code and multiply them.
typedef struct {
    int64_t rows, extra_rows; // `rows` counts the extra ones, which come last
    int64_t most_rows;        // the stride of the arrays below that have rows for their last axis
    real *words;
    int32_t *shifts, *totals; // [row], for codes with zero points
    row_scaling *scales;      // [run][row]
    spill *spills;            // [row][word_row]
    spill_list *spill_lists;  // [piece][row]
    real *floats, *panel, *sums, *earlier_runs, *ungated;
} slab;

enum { SUMS_ROW = FINISHED_COLUMNS + ROW_PADDING };

typedef struct coded_product coded_product;

struct coded_product {
    const fc_frame *frame;
    const uint8_t *codes;
    bool packed;
    int64_t m, n, k;
    // Codes the rows from `first`.
    void (*stage)(const coded_product *job, const slab *s, int64_t first);
    // Computes up to FINISHED_COLUMNS results of each of a slab's rows. `work` has all but its sums and bias.
    void (*compute)(const coded_product *job, const slab *s, block work, int64_t column);
    fc_dtype dtype;
    fc_activation activation;
    bool gated; // as fc_qmatmul_params has it
    const real *residual;
    int64_t floats, extra_rows; // the room that `stage` wants in a slab
    step_kind kind;
    int64_t word_row;
    // multiply_slabs sets the rest.
    int64_t block_rows, row_blocks, column_blocks, width;
    char *shared_slabs; // if given, every slab is coded there first
};

#define multiply_slabs FC_NAME(multiply_slabs)

// The result is the frame's last buffer.
fc_status multiply_slabs(coded_product job);
