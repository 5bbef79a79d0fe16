#include "dispatch/call.h"
#include "dispatch/checks/check.h"

static int64_t packed_bytes(checker *c, int64_t dtype, int64_t n, int64_t k) {
    if (PRODUCT(c, n, k) == 0) return 0;
    return PRODUCT(c, round_up(n, fc_panel_width(dtype)), k, dtype_size(dtype));
}

// An operand must end exactly where its strides do. Batch axes that it is shared along do not count.
static int64_t strided_bytes(checker *c, const fc_matmul_params *p, const fc_matrix_strides *of, int64_t dtype,
                             int64_t rows, int64_t columns) {
    int64_t shape[FC_MAX_RANK + 2] = {rows, columns}, strides[FC_MAX_RANK + 2] = {of->row, of->column};
    for (int64_t axis = 0; axis < p->rank; axis++) {
        strides[axis + 2] = of->batch[axis];
        shape[axis + 2] = of->batch[axis] ? p->batch[axis] : 1;
    }
    // With no batches nothing is read, and an operand is either empty or shared.
    if (checked_product(c, p->batch, p->rank) == 0 && c->frame.buffers[of == &p->a ? 0 : 1].bytes == 0) return 0;
    reach view = checked_reach(c, shape, strides, p->rank + 2);
    REQUIRE(c, view.low == 0, "a stride is negative, expected at least 0");
    return PRODUCT(c, view.high + 1, dtype_size(dtype));
}

void fc_check_matmul(checker *c, const fc_matmul_params *p) {
    if (!expect_buffers(c, 5) || !expect_rank(c, p->rank)) return;
    if (p->dtype == FC_I8 || p->dtype == FC_U8)
        REQUIRE(c, !p->b_packed && !p->activation && !c->frame.buffers[2].data,
                "integers take no packing, bias or activation");
    else
        expect_float(c, p->dtype);
    expect_companion(c, "the right operand", p->b_dtype, p->dtype == FC_BF16 || p->dtype == FC_F16 ? FC_F32 : p->dtype);
    expect_companion(c, "bias", p->bias_dtype, p->dtype);
    expect_range(c, "the activation", p->activation, 0, FC_ACTIVATIONS - 1);
    for (int64_t axis = 0; p->b_packed && axis < p->rank; axis++)
        expect_range(c, "a packed weight's batch stride", p->b.batch[axis], 0, 0);
    expect_input(c, 0, strided_bytes(c, p, &p->a, p->dtype, p->m, p->k));
    expect_input(c, 1,
                 p->b_packed ? packed_bytes(c, p->b_dtype, p->n, p->k)
                             : strided_bytes(c, p, &p->b, p->b_dtype, p->k, p->n));
    expect_optional(c, 2, PRODUCT(c, p->n, dtype_size(p->bias_dtype)));
    REQUIRE(c, !c->frame.buffers[3].data || (p->rank == 0 && (p->dtype == FC_F32 || p->dtype == FC_F64)),
            "a residual takes one matrix of f32 or f64");
    expect_optional(c, 3, PRODUCT(c, p->m, p->n, dtype_size(p->dtype)));
    expect_output(c, 4, PRODUCT(c, checked_product(c, p->batch, p->rank), p->m, p->n, dtype_size(p->dtype)), 0);
}

void fc_check_pack(checker *c, const fc_pack_params *p) {
    if (!expect_buffers(c, c->frame.count == 3 ? 3 : 2) || !expect_float(c, p->dtype)) return;
    if (c->frame.count == 3) expect_output(c, 2, 1, 0);
    int64_t plain = PRODUCT(c, p->n, p->k, dtype_size(p->dtype)), packed = packed_bytes(c, p->dtype, p->n, p->k);
    reach view = checked_reach(c, (int64_t[]){p->n, p->k}, (int64_t[]){p->row, p->column}, 2);
    REQUIRE(c, view.low == 0, "a stride is negative, expected at least 0");
    expect_input(c, 0, p->unpack ? packed : PRODUCT(c, view.high + 1, dtype_size(p->dtype)));
    expect_output(c, 1, p->unpack ? plain : packed, 0);
}

void fc_check_packed_rows(checker *c, const fc_packed_rows_params *p) {
    if (!expect_buffers(c, 3) || !expect_float(c, p->dtype)) return;
    expect_input(c, 0, packed_bytes(c, p->dtype, p->n, p->k));
    expect_indices(c, 1, p->index_dtype, p->indices, p->n);
    expect_output(c, 2, PRODUCT(c, p->indices, p->k, c->wide ? 8 : 4), 0);
}

void fc_check_panel_rows(checker *c, const fc_panel_rows_params *p) {
    if (!expect_buffers(c, 3) || !expect_item_bytes(c, p->item_bytes) || !expect_range(c, "width", p->width, 1, 64))
        return;
    expect_input(c, 0, PRODUCT(c, round_up(PRODUCT(c, p->n), p->width), p->k, p->item_bytes));
    expect_indices(c, 1, p->index_dtype, p->indices, p->n);
    expect_output(c, 2, PRODUCT(c, p->indices, p->k, p->item_bytes), 0);
}
