#include "dispatch/call.h"
#include "dispatch/checks/check.h"
#include "kernels/weight_layout.h"

// Small enough that the positions of windows cannot overflow.
#define FARTHEST (INT64_C(1) << 31)

static const char *const AXES[] = {"height", "width"};

static int64_t window_extent(checker *c, int64_t taps, int64_t stride, int64_t dilation) {
    expect_range(c, "the kernel's size", taps, 1, FARTHEST);
    expect_range(c, "stride", stride, 1, FARTHEST);
    expect_range(c, "dilation", dilation, 1, FARTHEST);
    return ok(c) ? PRODUCT(c, taps - 1, dilation) + 1 : 0;
}

static void expect_windows(checker *c, int axis, int64_t size, int64_t extent, int64_t stride, int64_t count) {
    REQUIRE(c, size >= extent, "the padded %s is %" PRId64 ", expected at least the kernel's %" PRId64, AXES[axis],
            size, extent);
    REQUIRE(c, count == (size - extent) / stride + 1, "the output's %s is %" PRId64 ", expected %" PRId64, AXES[axis],
            count, (size - extent) / stride + 1);
}

static void check_axis(checker *c, const fc_conv_params *p, int axis) {
    const int64_t extent = window_extent(c, p->w_shape[2 + axis], p->stride[axis], p->dilation[axis]);
    const int64_t size = PRODUCT(c, p->x_shape[2 + axis]), count = PRODUCT(c, p->out_shape[2 + axis]);
    if (!expect_range(c, "padding", p->before[axis], 0, FARTHEST) ||
        !expect_range(c, "padding", p->after[axis], 0, FARTHEST))
        return;
    const int64_t padding = p->before[axis] + p->after[axis];
    if (!p->transposed) {
        expect_windows(c, axis, size + padding, extent, p->stride[axis], count);
        return;
    }
    const int64_t least = PRODUCT(c, size, p->stride[axis]) - p->stride[axis] + extent - padding;
    const int64_t most = least + max_i64(p->stride[axis], p->dilation[axis]) - 1;
    REQUIRE(c, count >= least && count <= most, "the output's %s is %" PRId64 ", expected %" PRId64 " to %" PRId64,
            AXES[axis], count, least, most);
}

static int64_t operand_bytes(checker *c, const fc_conv_params *p, const int64_t *shape, const int64_t *order) {
    int axes = 0;
    for (int at = 0; at < 4; at++) axes |= expect_range(c, "a layout's axis", order[at], 0, 3) ? 1 << order[at] : 0;
    REQUIRE(c, axes == 15, "a layout repeats an axis, expected each of the four once");
    return PRODUCT(c, shape[0], shape[1], shape[2], shape[3], dtype_size(p->dtype));
}

static void check_shapes(checker *c, const fc_conv_params *p) {
    const int64_t *all = p->transposed ? p->x_shape : p->out_shape, *split = p->transposed ? p->out_shape : p->x_shape;
    expect_float(c, p->dtype);
    REQUIRE(c, p->groups >= 1 && p->x_shape[1] % p->groups == 0 && p->out_shape[1] % p->groups == 0,
            "groups is %" PRId64 ", expected a divisor of the %" PRId64 " input and %" PRId64 " output channels",
            p->groups, p->x_shape[1], p->out_shape[1]);
    REQUIRE(c, p->w_shape[0] == all[1] && p->w_shape[1] == split[1] / p->groups,
            "the weight's channels are (%" PRId64 ", %" PRId64 "), expected (%" PRId64 ", %" PRId64 ")", p->w_shape[0],
            p->w_shape[1], all[1], split[1] / p->groups);
    REQUIRE(c, p->out_shape[0] == p->x_shape[0], "the output's batch is %" PRId64 ", expected %" PRId64,
            p->out_shape[0], p->x_shape[0]);
    for (int axis = 0; axis < 2; axis++) check_axis(c, p, axis);
    expect_input(c, 0, operand_bytes(c, p, p->x_shape, p->x_order));
}

void fc_check_conv(checker *c, const fc_conv_params *p) {
    if (!expect_buffers(c, 6)) return;
    check_shapes(c, p);
    expect_range(c, "the activation", p->activation, 0, FC_ACTIVATIONS - 1);
    expect_range(c, "a partition tile's rows", p->tile_rows, 0, FC_PARTITIONS);
    expect_input(c, 1, operand_bytes(c, p, p->w_shape, p->w_order));
    expect_optional(c, 2, PRODUCT(c, p->out_shape[1], dtype_size(p->dtype)));
    const int64_t padded = round_up(PRODUCT(c, p->w_shape[0]), ok(c) ? fc_panel_width(p->dtype) : 1);
    REQUIRE(c, !p->rounding || (p->dtype == FC_F32 && can_pair_channels(p->w_shape[1])),
            "rounding takes f32, and an even number of input channels from 16");
    expect_range(c, "the rounding", p->rounding, FC_EXACT, FC_TO_INT16);
    const int64_t inputs = PRODUCT(c, p->w_shape[1]);
    const int64_t halves = p->rounding == FC_TO_INT16 ? 2 * int16_words(inputs, FC_INT16_FILTER_BLOCK) : inputs;
    expect_optional(c, 3, PRODUCT(c, 16, padded, halves, p->rounding ? 2 : c->wide ? 8 : 4));
    expect_optional(c, 4,
                    PRODUCT(c, padded, halves, p->w_shape[2], p->w_shape[3], p->rounding ? 2 : dtype_size(p->dtype)));
    expect_output(c, 5, operand_bytes(c, p, p->out_shape, p->out_order), 0);
}

void fc_check_conv_weight_gradient(checker *c, const fc_conv_params *p) {
    if (!expect_buffers(c, 3) || !expect_range(c, "transposed", p->transposed, 0, 0)) return;
    check_shapes(c, p);
    for (int at = 0; at < 4; at++) expect_range(c, "an axis of the weight's layout", p->w_order[at], at, at);
    expect_input(c, 1, operand_bytes(c, p, p->out_shape, p->out_order));
    expect_output(c, 2, operand_bytes(c, p, p->w_shape, p->w_order), 0);
}

void fc_check_winograd_filters(checker *c, const fc_winograd_filters_params *p) {
    if (!expect_results(c, 1, 2) || !expect_float(c, p->dtype)) return;
    expect_input(c, 0, PRODUCT(c, 9, p->outputs, p->inputs, dtype_size(p->dtype)));
    const int64_t rows = round_up(PRODUCT(c, p->outputs), p->packed ? fc_panel_width(p->dtype) : 1);
    expect_output(c, 1, PRODUCT(c, 16, rows, p->inputs, c->wide ? 8 : 4), 0);
    expect_further(c, 2, 1);
}

// Gives the pooled size in bytes.
static int64_t check_pool(checker *c, const fc_max_pool_params *p) {
    expect_float(c, p->dtype);
    for (int axis = 0; axis < 2; axis++) {
        int64_t extent = window_extent(c, p->kernel[axis], p->stride[axis], 1);
        if (expect_range(c, "padding", p->padding[axis], 0, FARTHEST))
            expect_windows(c, axis, PRODUCT(c, p->size[axis]) + 2 * p->padding[axis], extent, p->stride[axis],
                           p->pooled[axis]);
    }
    expect_range(c, "the kernel's area", PRODUCT(c, p->kernel[0], p->kernel[1]), 1, FARTHEST - 1);
    expect_input(c, 0, PRODUCT(c, p->planes, p->size[0], p->size[1], dtype_size(p->dtype)));
    return PRODUCT(c, p->planes, p->pooled[0], p->pooled[1], dtype_size(p->dtype));
}

void fc_check_max_pool(checker *c, const fc_max_pool_params *p) {
    REQUIRE(c, !p->channels || (p->channels > 0 && p->planes % p->channels == 0),
            "interleaved channels must divide the planes");
    if (expect_buffers(c, 2)) expect_output(c, 1, check_pool(c, p), 0);
}

void fc_check_max_pool_backward(checker *c, const fc_max_pool_params *p) {
    if (!expect_buffers(c, 3)) return;
    expect_input(c, 1, check_pool(c, p));
    expect_output(c, 2, c->frame.buffers[0].bytes, 0);
}

void fc_check_resample(checker *c, const fc_resample_params *p) {
    if (!expect_buffers(c, 2) || !expect_float(c, p->dtype)) return;
    expect_range(c, "the method", p->method, FC_AVERAGE, FC_BICUBIC);
    for (int axis = 0; axis < 2; axis++) {
        expect_range(c, axis ? "the width" : "the height", p->size[axis], 1, FARTHEST);
        expect_range(c, "size", p->resampled[axis], p->transposed ? 1 : 0, FARTHEST);
        if (p->method != FC_AVERAGE) continue;
        const int64_t extent = window_extent(c, p->kernel[axis], p->stride[axis], 1);
        if (expect_range(c, "padding", p->padding[axis], 0, extent / 2))
            expect_windows(c, axis, p->size[axis] + 2 * p->padding[axis], extent, p->stride[axis], p->resampled[axis]);
        if (ok(c))
            expect_range(c, "the windows' total length", p->resampled[axis] * p->kernel[axis], 0, FARTHEST << 16);
    }
    const int64_t whole = PRODUCT(c, p->planes, p->size[0], p->size[1], dtype_size(p->dtype));
    const int64_t resampled = PRODUCT(c, p->planes, p->resampled[0], p->resampled[1], dtype_size(p->dtype));
    expect_input(c, 0, p->transposed ? resampled : whole);
    expect_output(c, 1, p->transposed ? whole : resampled, 0);
}
