// Exact sums of rows of signed bytes against int8 weights. Each routine stages its rows, and finishes its sums.
//
// Without a byte dot instruction, two neighbouring products are first added in 16 bits, where they would saturate if
// the two activations added up to over 128. Such a word of x is split: its odd bytes are `spilled`, and multiplied
// afterwards. One word in 30 of Gaussian data is, and fewer where a row has outliers.
#pragma once
#include "kernels/matmul/block.h"
#include "kernels/quantized/blocks.h"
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

typedef struct byte_product byte_product;

struct byte_product {
    const fc_frame *frame;
    const uint8_t *codes;
    bool packed;
    int64_t m, n, k;
    // Fills a slab with the rows from `first`, each padded with zeros to a whole vector, and with their `scales`.
    // Their codes' sums times CODE_OFFSET are then added to each `excess`.
    void (*stage)(const byte_product *job, const slab *s, int64_t first);
    // Computes up to FINISHED_COLUMNS results of each of those rows.
    void (*compute)(const byte_product *job, const slab *s, int64_t first, int64_t column, int64_t columns);
    int64_t floats, extra_rows; // the room that `stage` wants in a slab
    // multiply_bytes sets the rest.
    step_kind kind;
    int64_t block_rows, row_blocks, column_blocks, width, word_row;
};

#define multiply_bytes FC_NAME(multiply_bytes)
#define sum_run FC_NAME(sum_run)
#define sum_codes FC_NAME(sum_codes)

fc_status multiply_bytes(byte_product job);

// Steps [first, last) of `columns` columns, which are up to a panel or else as many as stream together. `ending` says
// where their sums go, and how the last piece finishes them.
void sum_run(const byte_product *job, const slab *s, int64_t column, int64_t columns, int64_t first, int64_t last,
             const panel_product *ending);

// Of the signed bytes in some words, which are padded with zeros to a whole vector.
int32_t sum_codes(const real *words, int64_t count);
