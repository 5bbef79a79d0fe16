// The vocabulary of argument checks. The first failure sticks, and later checks then do nothing and return
// false, so a check reads as a plain list of rules. Test `ok` before using a value that an earlier rule
// vouches for.
#pragma once
#include <inttypes.h>

#include "kernels/params.h"
#include "native/dtypes.h"
#include "native/error.h"

typedef struct {
    fc_frame frame;
    fc_status status;
    bool wide;   // the working type is f64
    bool writes; // some output is not empty
} checker;

#define DECLARE_CHECK(name) void fc_check_##name(checker *c, const fc_##name##_params *p);
FC_ROUTINES(DECLARE_CHECK)
#undef DECLARE_CHECK

FC_INLINE bool ok(const checker *c) { return c->status == FC_OK; }

#define REQUIRE_AS(c, failure, buffer, condition, ...)                                                                 \
    (ok(c) && ((condition) || ((c)->status = fc_fail((c)->frame.error, failure, buffer, __VA_ARGS__), false)))
#define REQUIRE(c, condition, ...) ((void)REQUIRE_AS(c, FC_BAD_VALUE, -1, condition, __VA_ARGS__))

bool expect_buffers(checker *c, int64_t count);
bool expect_range(checker *c, const char *name, int64_t value, int64_t low, int64_t high);
bool expect_rank(checker *c, int64_t rank);
bool expect_item_bytes(checker *c, int64_t item_bytes);

// One of the five float types that kernels compute on. It sets the working type.
bool expect_float(checker *c, int64_t dtype);
// `dtype` itself, or any narrower float if that is f32.
bool expect_companion(checker *c, const char *name, int64_t companion, int64_t dtype);
void expect_rotation(checker *c, int64_t size, int64_t width);
bool expect_integer(checker *c, int64_t dtype);
FC_INLINE bool expect_number(checker *c, int64_t dtype) { return is_integer(dtype) ? ok(c) : expect_float(c, dtype); }

FC_INLINE void expect_bytes_if_bool(checker *c, int64_t from_bool, int64_t dtype) {
    REQUIRE(c, !from_bool || dtype == FC_U8, "the bools have the dtype code %" PRId64 ", expected that of u8", dtype);
}

// The product of sizes that must not be negative, and must not overflow unless one of them is 0.
int64_t checked_product(checker *c, const int64_t *sizes, int64_t count);
#define PRODUCT(c, ...) checked_product(c, (int64_t[]){__VA_ARGS__}, sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t))

// The number of elements of an operand that is broadcast to `shape` along the axes in `mask`.
int64_t broadcast_count(checker *c, const int64_t *shape, int64_t rank, int64_t mask);

// The lowest and highest offsets that a view reaches. An empty view has `high` below `low`.
typedef struct {
    int64_t low, high;
} reach;
reach checked_reach(checker *c, const int64_t *shape, const int64_t *strides, int64_t rank);

void expect_input(checker *c, int64_t slot, int64_t bytes);
void expect_optional(checker *c, int64_t slot, int64_t bytes);
// If the operand is a view, these are its sizes, but for 1 on the axes in `broadcast`, which it may lack in front.
void expect_view(checker *c, int64_t slot, const int64_t *shape, int64_t rank, int64_t broadcast, int64_t item_bytes);
// The views among the operands in `slots`, a bit each, have this many elements on their last axis.
void expect_rows(checker *c, uint32_t slots, int64_t width, int64_t dtype);
// If the operand is a view, it has an axis of `length` slices, each of `slice_bytes`.
void expect_slices(checker *c, int64_t slot, int64_t length, int64_t slice_bytes);
// Bit i of `in_place` lets the output be the very same elements as buffer i. Any other overlap is refused.
void expect_output(checker *c, int64_t slot, int64_t bytes, uint32_t in_place);
// Exactly `inputs` inputs and then the output, all of one size.
void expect_same_size(checker *c, int inputs, int64_t bytes, bool in_place);
// An input of `count` integers, all in [0, limit).
void expect_indices(checker *c, int64_t slot, int64_t dtype, int64_t count, int64_t limit);

// `inputs` inputs, and from one result up to `most`.
FC_INLINE bool expect_results(checker *c, int64_t inputs, int64_t most) {
    return expect_buffers(c, clamp_i64(c->frame.count, inputs + 1, inputs + most));
}

// A result that may be left off the end.
FC_INLINE void expect_further(checker *c, int64_t slot, int64_t bytes) {
    if (slot < c->frame.count) expect_output(c, slot, bytes, 0);
}

// The working type, or any narrower float if that is f32.
FC_INLINE bool expect_widenable(checker *c, const char *name, int64_t dtype) {
    return expect_companion(c, name, dtype, c->wide ? FC_F64 : FC_F32);
}
