// What the products with GGML weights share: the quantised activations, and the integer dot.
#pragma once
#include "kernels/convert.h"
#include "kernels/matmul/block.h"
#include "kernels/quantized/blocks.h"

enum { X, WEIGHT, BIAS, OUT };

enum { BLOCK_ROWS = 64, TASK_COLUMNS = 512, RAW_ROWS = 4 };

// What one row brings to one group. Its codes follow. They are laid out as [block of rows][group][row].
typedef struct {
    int32_t start; // where the integer sum starts, which takes the codes' zero off
    float scale, sum;
} group_head;

// With byte dot instructions, sums are 32 bits wide. Without them, each lane holds two 16-bit sums, which may wrap
// on the way but fit in the end, because the codes are centred. 8-bit levels would not fit. They meet
// activations in halfwords, with each four in the order 0, 2, 1, 3.
FC_INLINE int centre_of(block_format f, bool wide) {
    if (has_byte_levels(f)) return HAS_BYTE_DOT && !HAS_MIXED_BYTE_DOT ? 0 : 128;
    return f.zero ? f.zero : code_bits(f) == 5 && !wide ? 16 : 0;
}

FC_INLINE int64_t entry_bytes(block_format f) { return (int64_t)sizeof(group_head) + f.group; }

enum { HALFWORD_ENTRY_BYTES = sizeof(group_head) + 2 * SPAN };

FC_INLINE vi32 add_quad(bool wide, vi32 sums, vu32 codes, vi32 activations) {
#if HAS_MIXED_BYTE_DOT
    if (wide) return dot_u8_i8(sums, (vi32)codes, activations);
#elif HAS_BYTE_DOT
    if (wide) return dot_i8(sums, (vi32)codes, activations);
#endif
    return dot_byte_pairs(sums, (vi32)codes, activations);
}

typedef struct {
    const fc_frame *frame;
    bool wide, halfwords;
    int64_t entry_bytes, first_row, rows, column_blocks, block_columns;
    char *activations;
} plan;

#define quantize_rows FC_NAME(quantize_rows)
#define multiply_raw_rows FC_NAME(multiply_raw_rows)
#define finish_sums FC_NAME(finish_sums)

// Tasks on a plan. The first quantises rows of activations, and needs a widened row of scratch. The second
// multiplies up to RAW_ROWS of them by blocks of raw columns.
void quantize_rows(const void *job, int64_t begin, int64_t end, void *scratch);
void multiply_raw_rows(const void *job, int64_t begin, int64_t end, void *scratch);

// Writes part of one output row, with its bias and activation.
void finish_sums(const plan *job, real *sums, int64_t row, int64_t column, int64_t columns);
