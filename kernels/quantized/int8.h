// Weights of signed bytes, with one scale for each row.
//
// A packed panel is [ceil(k / 4)][PANEL] words of four steps. The byte products of x86 take one unsigned operand, so
// there the codes are held with 128 added.
#pragma once
#include "kernels/matmul/panels.h"

enum { CODE_OFFSET = HAS_BYTE_DOT && !HAS_MIXED_BYTE_DOT ? 0 : 128, INT8_PIECE = 4 * DEPTH_BLOCK };

#define stage_codes FC_NAME(stage_codes)

// One panel, from up to INT8_PIECE steps of up to PANEL rows that lie `stride` apart. The rest of it is zeros.
void stage_codes(real *panel, const uint8_t *codes, int64_t stride, int64_t rows, int64_t depth);
