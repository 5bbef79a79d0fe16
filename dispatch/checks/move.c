#include "dispatch/checks/check.h"
#include "native/indices.h"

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
    expect_view(c, 0, p->extent, p->rank, 0, p->item_bytes);
    expect_output(c, 1, view.low <= view.high ? view.high - view.low + p->item_bytes : 0, 0);
}

void fc_check_index_select(checker *c, const fc_index_select_params *p) {
    expect_buffers(c, 3);
    expect_item_bytes(c, p->item_bytes);
    expect_input(c, 0, PRODUCT(c, p->outer, p->length, p->inner, p->item_bytes));
    expect_indices(c, 1, p->index_dtype, p->indices, p->length);
    expect_slices(c, 0, p->length, PRODUCT(c, p->inner, p->item_bytes));
    expect_output(c, 2, PRODUCT(c, p->outer, p->indices, p->inner, p->item_bytes), 0);
}

// The routine checks the indices' values as it goes.
void fc_check_gather(checker *c, const fc_gather_params *p) {
    expect_buffers(c, 3);
    expect_item_bytes(c, p->item_bytes);
    expect_integer(c, p->index_dtype);
    int64_t count = PRODUCT(c, p->outer, p->indices, p->inner);
    expect_input(c, 0, PRODUCT(c, p->outer, p->length, p->inner, p->item_bytes));
    expect_slices(c, 0, p->length, PRODUCT(c, p->inner, p->item_bytes));
    if (ok(c) && c->frame.buffers[0].view)
        expect_range(c, "dtype_size", p->item_bytes, c->frame.buffers[0].view->item_bytes,
                     c->frame.buffers[0].view->item_bytes);
    expect_input(c, 1, PRODUCT(c, count, dtype_size(p->index_dtype)));
    expect_output(c, 2, PRODUCT(c, count, p->item_bytes), 0);
}

void fc_check_write_rows(checker *c, const fc_write_rows_params *p) {
    expect_buffers(c, 3);
    expect_input(c, 0, PRODUCT(c, p->indices, p->row_bytes));
    expect_indices(c, 1, p->index_dtype, p->indices, p->length);
    expect_slices(c, 2, p->length, p->row_bytes);
    expect_output(c, 2, PRODUCT(c, p->length, p->row_bytes), 0);
}

void fc_check_scatter_reduce(checker *c, const fc_scatter_reduce_params *p) {
    expect_range(c, "the reduction", p->reduction, FC_SUM, FC_MIN);
    expect_buffers(c, 4);
    expect_float(c, p->dtype);
    int64_t bytes = PRODUCT(c, p->outer, p->length, p->inner, dtype_size(p->dtype)),
            count = PRODUCT(c, p->outer, p->indices, p->inner);
    expect_input(c, 0, bytes);
    expect_indices(c, 1, p->index_dtype, p->per_element ? count : p->indices, p->length);
    expect_input(c, 2, PRODUCT(c, count, dtype_size(p->dtype)));
    if (!ok(c)) return;
    const fc_view *view = c->frame.buffers[c->frame.buffers[0].view ? 0 : 3].view;
    for (int slot = 0; view && slot <= 3; slot += 3)
        expect_view(c, slot, view->shape, view->rank, 0, dtype_size(p->dtype));
    expect_slices(c, 3, p->length, PRODUCT(c, p->inner, dtype_size(p->dtype)));
    expect_output(c, 3, bytes, 1);
}

void fc_check_index_add(checker *c, const fc_index_add_params *p) {
    REQUIRE(c, p->reduction == FC_SUM && !p->skips_base, "index_add only adds");
    fc_check_scatter_reduce(c, p);
}

void fc_check_embedding_bag(checker *c, const fc_embedding_bag_params *p) {
    enum { TABLE, INDICES, OFFSETS, WEIGHTS, GRAD, OUT };
    if (!expect_buffers(c, OUT + 1)) return;
    const fc_buffer *given = c->frame.buffers;
    expect_float(c, p->dtype);
    expect_range(c, "the mode", p->reduction, FC_SUM, FC_MAX);
    const int64_t size = dtype_size(p->dtype), result = PRODUCT(c, p->bags, p->width, size);
    expect_input(c, TABLE, PRODUCT(c, p->gathered ? p->indices : p->rows, p->width, size));
    expect_indices(c, INDICES, p->index_dtype, p->indices, p->rows);
    expect_optional(c, WEIGHTS, PRODUCT(c, p->indices, size));
    expect_optional(c, GRAD, result);
    expect_output(c, OUT, given[GRAD].data ? PRODUCT(c, p->indices, p->width, size == 8 ? 8 : 4) : result, 0);
    if (!given[OFFSETS].data || !expect_integer(c, p->offsets_dtype)) return;
    expect_input(c, OFFSETS, PRODUCT(c, p->offsets, dtype_size(p->offsets_dtype)));
    for (int64_t at = 0, least = 0; ok(c) && at < p->offsets; at++) {
        const int64_t offset = index_at(p->offsets_dtype, given[OFFSETS].data, at), most = at ? p->indices : 0;
        (void)REQUIRE_AS(c, FC_BAD_INDEX, OFFSETS, offset >= least && offset <= most,
                         "holds %" PRId64 " at %" PRId64 ", expected one from %" PRId64 " to %" PRId64, offset, at,
                         least, most);
        least = offset;
    }
}

void fc_check_nonzero(checker *c, const fc_nonzero_params *p) {
    if (!expect_buffers(c, 2) || !expect_rank(c, p->rank)) return;
    expect_input(c, 0, checked_product(c, p->shape, p->rank));
    expect_output(c, 1, PRODUCT(c, p->size, p->rank, 8), 0);
}

void fc_check_roll(checker *c, const fc_roll_params *p) {
    expect_item_bytes(c, p->item_bytes);
    expect_same_size(c, 1, PRODUCT(c, p->outer, p->length, p->inner, p->item_bytes), false);
}

void fc_check_concat(checker *c, const fc_concat_params *p) {
    int64_t inputs = c->frame.count - 1, total = 0;
    expect_range(c, "the number of inputs", inputs, 1, INT64_MAX);
    for (int64_t slot = 0; ok(c) && slot < inputs; slot++) {
        int64_t bytes = PRODUCT(c, p->outer, c->frame.buffers[slot].bytes / max_i64(p->outer, 1));
        expect_input(c, slot, bytes);
        total = PRODUCT(c, total + bytes);
    }
    expect_output(c, inputs, total, 0);
}

void fc_check_triangular(checker *c, const fc_triangular_params *p) {
    expect_item_bytes(c, p->item_bytes);
    expect_same_size(c, 1, PRODUCT(c, p->batch, p->rows, p->columns, p->item_bytes), true);
}

// The number of elements after padding.
static int64_t padded_count(checker *c, const fc_pad_params *p) {
    int64_t sizes[FC_MAX_RANK];
    expect_rank(c, p->rank);
    expect_range(c, "mode_tag", p->mode, FC_PAD_CONSTANT, FC_PAD_REPLICATE);
    for (int axis = 0; ok(c) && axis < p->rank; axis++) {
        int64_t size = PRODUCT(c, p->shape[axis]), widest = max_i64(p->before[axis], p->after[axis]);
        sizes[axis] = PRODUCT(c, p->before[axis]) + size + PRODUCT(c, p->after[axis]);
        REQUIRE(c, p->mode == FC_PAD_CONSTANT || widest == 0 || size > 0,
                "axis %d is empty, expected an element to pad with", axis);
        REQUIRE(c, p->mode != FC_PAD_REFLECT || widest == 0 || widest < size,
                "the padding of axis %d is %" PRId64 ", expected at most %" PRId64 " to reflect", axis, widest,
                size - 1);
    }
    return checked_product(c, sizes, p->rank);
}

void fc_check_pad(checker *c, const fc_pad_params *p) {
    expect_buffers(c, 3);
    expect_item_bytes(c, p->item_bytes);
    int64_t padded = padded_count(c, p);
    expect_input(c, 0, PRODUCT(c, checked_product(c, p->shape, p->rank), p->item_bytes));
    if (p->mode == FC_PAD_CONSTANT) expect_input(c, 1, p->item_bytes);
    expect_output(c, 2, PRODUCT(c, padded, p->item_bytes), 0);
}

void fc_check_pad_backward(checker *c, const fc_pad_backward_params *p) {
    expect_buffers(c, 2);
    expect_float(c, p->dtype);
    expect_input(c, 0, PRODUCT(c, padded_count(c, p), dtype_size(p->dtype)));
    expect_output(c, 1, PRODUCT(c, checked_product(c, p->shape, p->rank), dtype_size(p->dtype)), 0);
}
