// Exact sums of rows of signed bytes against int8 weights. Each routine stages its rows, and finishes its sums.
//
// Without a byte dot instruction, two neighbouring products are first added in 16 bits, where they would saturate if
// the two activations added up to over 128. Such a word of x is split: its odd bytes are `spilled`, and multiplied
// afterwards. One word in 30 of Gaussian data is, and fewer where a row has outliers.
#pragma once
#include "kernels/quantized/blocks.h"
#include "kernels/quantized/slabs.h"

#define multiply_bytes FC_NAME(multiply_bytes)
#define scan_slab FC_NAME(scan_slab)
#define sum_run FC_NAME(sum_run)
#define sum_codes FC_NAME(sum_codes)

// For a job with no kind or word_row yet. Its `stage` pads each row with zeros to a whole vector, sets the `scales`,
// and ends with scan_slab.
fc_status multiply_bytes(coded_product job);

// Adds each row's sum times CODE_OFFSET to its `excess`, and finds the spills.
void scan_slab(const coded_product *job, const slab *s);

// Steps [first, last) of `columns` columns, which are up to a panel or else as many as stream together. `ending` says
// where their sums go, and how the last piece finishes them.
void sum_run(const coded_product *job, const slab *s, int64_t column, int64_t columns, int64_t first, int64_t last,
             const panel_product *ending);

// Of the signed bytes in some words, which are padded with zeros to a whole vector.
int32_t sum_codes(const real *words, int64_t count);
