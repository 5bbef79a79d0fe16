#include "dispatch/checks/check.h"

void fc_check_contiguize(checker *c, const fc_contiguize_params *p) {
    if (!expect_buffers(c, 2) || !expect_item_bytes(c, p->item_bytes) || !expect_rank(c, p->rank)) return;
    reach view = checked_reach(c, p->shape, p->stride_bytes, p->rank);
    int64_t held = c->frame.buffers[0].bytes, offset = p->offset_bytes;
    if (view.low <= view.high && expect_range(c, "the offset in bytes", offset, 0, held))
        (void)REQUIRE_AS(c, FC_BAD_VALUE, 0, offset + view.low >= 0 && offset + view.high + p->item_bytes <= held,
                         "holds %" PRId64 " bytes, but the layout reaches from byte %" PRId64 " to %" PRId64, held,
                         offset + view.low, offset + view.high + p->item_bytes);
    expect_output(c, 1, PRODUCT(c, checked_product(c, p->shape, p->rank), p->item_bytes), 0);
}

void fc_check_write_slice(checker *c, const fc_write_slice_params *p) {
    if (!expect_buffers(c, 2) || !expect_item_bytes(c, p->item_bytes) ||
        !expect_range(c, "the rank", p->rank, 1, FC_MAX_RANK))
        return;
    expect_range(c, "the axis", p->ring_axis, -1, p->rank - 1);
    reach view = checked_reach(c, p->shape, p->stride_bytes, p->rank);
    int64_t count = checked_product(c, p->extent, p->rank);
    for (int64_t axis = 0; ok(c) && axis < p->rank; axis++) {
        int64_t start = p->start[axis], extent = p->extent[axis];
        if (axis == p->ring_axis) {
            expect_range(c, "modulus", p->modulus, 1, p->shape[axis]);
            expect_range(c, "the number of slices", extent, 0, p->modulus);
            expect_range(c, "position", start, 0, INT64_MAX);
        } else {
            REQUIRE(c, start >= 0 && start <= p->shape[axis] - extent,
                    "on axis %" PRId64 ", %" PRId64 " elements from start %" PRId64
                    " do not fit dest's size of %" PRId64,
                    axis, extent, start, p->shape[axis]);
        }
    }
    expect_input(c, 0, PRODUCT(c, count, p->item_bytes));
    expect_output(c, 1, view.low <= view.high ? view.high - view.low + p->item_bytes : 0, 0);
}

void fc_check_index_select(checker *c, const fc_index_select_params *p) {
    expect_buffers(c, 3);
    expect_item_bytes(c, p->item_bytes);
    expect_input(c, 0, PRODUCT(c, p->outer, p->length, p->inner, p->item_bytes));
    expect_indices(c, 1, p->index_dtype, p->indices, p->length);
    expect_output(c, 2, PRODUCT(c, p->outer, p->indices, p->inner, p->item_bytes), 0);
}
