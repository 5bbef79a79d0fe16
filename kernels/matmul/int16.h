// Products of 16-bit integers that cannot overflow, whatever the data.
//
// A row of either operand is cut into blocks, of which the last may be shorter. A block is its codes, two to a word,
// and then one word with their f32 scale. A packed panel is [word][PANEL]. The scale keeps the 2-norm of a weight's
// codes under 65,409, and that of an input's under 32,769, so by Cauchy and Schwarz a block's sum is under 2^31. Sums
// on the way may wrap. A block that holds a NaN or an infinity has a scale of NaN.
#pragma once
#include "kernels/matmul/tiles.h"
#include "kernels/quantized/geometry.h"

// Whether they are faster than FMAs. On Arm, an instruction multiplies no more of them than of floats.
#if defined(__x86_64__) && !FC_WIDE
#define INT16_PAYS 1
#else
#define INT16_PAYS 0
#endif

FC_INLINE step_kind int16_kind(void) { return HAS_MIXED_BYTE_DOT && has_byte_dot() ? VNNI_BLOCK : I16_BLOCK; }

// The low 16 bits of each word are x * factor, rounded to nearest.
FC_INLINE vbits nearest_codes(vreal x, vreal factor) { return (vbits)mul_add(x, factor, splat(0x1.8p23f)); }

#define code_inputs FC_PASTE(fc_code_inputs, FC_ISA, f32)
#define code_weights FC_PASTE(fc_code_weights, FC_ISA, f32)
#define multiply_blocks_of_int16 FC_PASTE(fc_multiply_blocks_of_int16, FC_ISA, f32)

// Rows of x, which are dense, to rows of words `stride` apart. These may take the place of an x of f32.
void code_inputs(real *words, int64_t stride, matrix x, int64_t rows, int64_t k, int64_t block_size);

// One block. It says whether the weights are finite.
bool code_weights(real *words, const real *weights, int64_t count);

typedef struct {
    int64_t k, block_size;
    bool streams; // as stream_panels does
    // If b is not packed: how many of its rows there are, and room for a block of one panel.
    int64_t b_rows;
    real *panel;
} int16_product;

// All of k, for a `whole` product that has no kind, depth or fetching yet.
void multiply_blocks_of_int16(const panel_product *whole, const int16_product *p);
