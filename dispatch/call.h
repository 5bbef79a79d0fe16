// The one door to every routine. cffi reads this file too.
#pragma once
#include "kernels/params.h"
#include "native/types.h"

enum { FC_MAX_BUFFERS = 16 }; // that the Python binding passes without allocating

// Checks the call, and then runs it on the chosen instruction set. On failure `error` says why, and a buffer
// that the routine would modify in place is unchanged, unless the call was interrupted.
fc_status fc_call(int64_t routine, const fc_buffer *buffers, int64_t count, const void *params, int64_t params_bytes,
                  fc_error *error);

// Whether the routine works on this view as its operand `slot` of `count`. If not, `fc_call` gives FC_NOT_DENSE.
int fc_takes_view(int64_t routine, int64_t slot, int64_t count, const fc_view *view);

// In a program, the routine of a step that calls a user's function.
enum { FC_USER_ROUTINE = -1 };

// Runs a segment of a program. It gives 0, or the failed step's number times 256 plus its status. `times`, unless it is
// NULL, gets the nanosecond at which each step began, and then that of the end.
int64_t fc_replay(const int64_t *segment, void *const *bases, int64_t *times, fc_error *error);

// A temporary of a plan, which lives from one step to another, inclusive.
typedef struct {
    int64_t first, last, size, offset;
} fc_block;

// Sets the offsets of blocks that are sorted by `first`, by the best of a few greedy orders. It stops at one that
// needs only `least` bytes. It gives the bytes needed, or -1 if memory ran out.
int64_t fc_place(fc_block *blocks, int64_t count, int64_t least);

// The instruction sets in this build, narrowest first. The name is NULL past the last.
const char *fc_isa_name(int index);
int fc_isa_runs_with(int index, uint32_t features);
int fc_get_isa(void);
void fc_set_isa(int index);

// Facts about the instruction set in use.
int64_t fc_vector_bytes(void);
int fc_rounding_pays(void); // whether a product of f32 gains from rounding its factors to bf16
int fc_int16_pays(void);    // and from coding them in int16

// How many rows of a weight make one packed panel.
int64_t fc_panel_width(fc_dtype dtype);
int64_t fc_quantized_panel_width(fc_product product);

// See kernels/weight_layout.h.
int fc_can_pair_channels(int64_t inputs);
int64_t fc_int16_words(int64_t k, int64_t block_size);

// The elements in a block, and the bytes that it takes, raw or packed.
int64_t fc_block_size(fc_block_format format);
int64_t fc_block_bytes(fc_block_format format, int packed);
