#include "dispatch/checks/check.h"

// Checks that the walk stays inside its buffer in every lane, and gives its length.
static int64_t expect_walk(checker *c, int64_t slot, const fc_lane_walk *w, int64_t lanes) {
    const bool is_float = w->dtype == FC_F32 || w->dtype == FC_BF16 || w->dtype == FC_F16;
    (void)REQUIRE_AS(c, FC_BAD_DTYPE, slot, is_float || (w->dtype >= FC_U8 && w->dtype <= FC_I32),
                     "has dtype code %" PRId64 ", expected that of f32, bf16, f16 or an integer of up to 32 bits",
                     w->dtype);
    expect_range(c, "lanes", lanes, 1, FC_PARTITIONS);
    for (int axis = 0; axis < 4; axis++) {
        expect_range(c, "a num", w->nums[axis], 1, UINT16_MAX);
        expect_range(c, "a step", w->steps[axis], INT16_MIN, INT16_MAX);
    }
    const reach walk = checked_reach(c, w->nums, w->steps, 4);
    const int64_t size = dtype_size(w->dtype), start = PRODUCT(c, w->offset);
    const int64_t end = start + PRODUCT(c, ok(c) ? lanes - 1 : 0, w->partition_bytes) + (walk.high + 1) * size;
    (void)REQUIRE_AS(c, FC_BAD_VALUE, slot, start + walk.low * size >= 0 && end <= c->frame.buffers[slot].bytes,
                     "holds %" PRId64 " bytes, expected room for a walk from byte %" PRId64 " to %" PRId64,
                     c->frame.buffers[slot].bytes, start + walk.low * size, end);
    return checked_product(c, w->nums, 4);
}

// `sources` walks of one length, then maybe `given` f32 for each lane, then the result. It gives that length.
static int64_t check_bundle(checker *c, const fc_bundle_params *p, int sources, int given, int results) {
    if (!expect_buffers(c, sources + (given > 0) + 1)) return 0;
    const int64_t length = expect_walk(c, 0, &p->x, p->lanes);
    if (sources > 1) expect_range(c, "dy's count", expect_walk(c, 1, &p->dy, p->lanes), length, length);
    REQUIRE(c, !p->transposed || (p->lanes % 32 == 0 && length % 32 == 0),
            "there are %" PRId64 " lanes of %" PRId64 " elements, expected multiples of 32 to transpose", p->lanes,
            length);
    if (given) expect_input(c, sources, PRODUCT(c, p->lanes, given, 4));
    expect_output(c, c->frame.count - 1, PRODUCT(c, p->lanes, results ? results : length, 4), 0);
    return length;
}

void fc_check_bundle_load(checker *c, const fc_bundle_params *p) { check_bundle(c, p, 1, 0, 0); }
void fc_check_bn_stats(checker *c, const fc_bundle_params *p) { check_bundle(c, p, 1, 0, 6); }
void fc_check_bn_gradient_sums(checker *c, const fc_bundle_params *p) { check_bundle(c, p, 2, 2, 3); }
void fc_check_bn_backprop(checker *c, const fc_bundle_params *p) { check_bundle(c, p, 2, 5, 0); }

void fc_check_bn_aggregate(checker *c, const fc_bundle_params *p) {
    const int64_t length = check_bundle(c, p, 1, 0, 2);
    REQUIRE(c, length % 3 == 0, "the walk has %" PRId64 " elements, expected whole triples", length);
}

void fc_check_bundle_store(checker *c, const fc_bundle_params *p) {
    if (!expect_buffers(c, 2) || !expect_float(c, p->x.dtype)) return;
    expect_input(c, 0, PRODUCT(c, p->lanes, expect_walk(c, 1, &p->x, p->lanes), 4));
    const reach walk = checked_reach(c, p->x.nums, p->x.steps, 4);
    // Or the lanes would race.
    if (ok(c))
        expect_range(c, "partition_bytes", p->x.partition_bytes, (walk.high - walk.low + 1) * dtype_size(p->x.dtype),
                     INT64_MAX);
    expect_output(c, 1, c->frame.buffers[1].bytes, 0);
}
