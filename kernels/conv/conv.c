// The entry points of convolution. A transposed one is an ordinary one for each phase of its stride, unless its input
// is small.
#include "kernels/conv/conv.h"

#include "kernels/convert.h"
#include "kernels/matmul/pairs.h"

enum { X, WEIGHT, BIAS, TRANSFORMED, PANELS, OUT };

// `order` lists the axes of `shape` from the outermost.
static images laid_out(void *data, fc_dtype dtype, const int64_t shape[4], const int64_t order[4]) {
    int64_t strides[4];
    uint64_t stride = 1; // that of an empty operand may wrap around, and is never used
    for (int at = 3; at >= 0; at--) strides[order[at]] = (int64_t)stride, stride *= (uint64_t)shape[order[at]];
    return images_of(data, dtype, stride ? strides : (int64_t[4]){0});
}

convolution ordinary_convolution(const fc_conv_params *p, void *x, void *weight, void *out) {
    convolution conv = {{laid_out(x, p->dtype, p->x_shape, p->x_order), p->x_shape[0]},
                        laid_out(out, p->dtype, p->out_shape, p->out_order),
                        p->groups,
                        p->x_shape[1] / p->groups,
                        p->out_shape[1] / p->groups,
                        laid_out(weight, p->dtype, p->w_shape, p->w_order),
                        .activation = p->activation};
    conv.group_stride = p->w_shape[0] / p->groups * conv.weight.image;
    for (int axis = HEIGHT; axis <= WIDTH; axis++)
        conv.w.axes[axis] = (window_axis){p->x_shape[2 + axis], p->out_shape[2 + axis], p->w_shape[2 + axis],
                                          p->stride[axis],      p->dilation[axis],      -p->before[axis]};
    return conv;
}

// Narrows a transposed convolution to the outputs phase, phase + stride, ... of an axis. The taps that reach them are
// evenly spaced, and are taken backwards, which reads the input forwards.
static void take_phase(convolution *conv, int axis, int64_t phase) {
    window_axis *a = &conv->w.axes[axis];
    const int64_t common = greatest_common_divisor(a->stride, a->dilation), period = a->stride / common;
    int64_t last = a->taps - 1;
    while (last >= 0 && (phase - a->first - last * a->dilation) % a->stride) last--;
    conv->out.data = element_at(conv->out.dtype, conv->out.data, phase * conv->out.step[axis]);
    conv->weight.data = element_at(conv->weight.dtype, conv->weight.data, max_i64(last, 0) * conv->weight.step[axis]);
    conv->out.step[axis] *= min_i64(a->stride, a->count);
    conv->weight.step[axis] *= -min_i64(period, a->taps);
    *a = (window_axis){a->size,
                       ceil_div(a->count - phase, a->stride),
                       last < 0 ? 0 : last / period + 1,
                       1,
                       a->dilation / common,
                       (phase - a->first - last * a->dilation) / a->stride};
}

void join_rows(convolution *conv) {
    window_axis *y = &conv->w.axes[HEIGHT], *x = &conv->w.axes[WIDTH];
    if (!is_identity(y) || !is_identity(x)) return;
    if (conv->w.x.step[HEIGHT] != x->size * conv->w.x.step[WIDTH]) return;
    if (conv->out.step[HEIGHT] != x->size * conv->out.step[WIDTH]) return;
    x->size = x->count *= y->count;
    y->size = y->count = 1;
}

fc_status convolve_directly(convolution conv, int64_t tile_rows) {
    join_rows(&conv);
    if (suits_panels(&conv))
        return suits_pointwise(&conv) && !tile_rows && !conv.in_bf16 && !conv.in_int16
                   ? convolve_pointwise(&conv)
                   : convolve_by_panels(&conv, tile_rows);
    if (!suits_depthwise(&conv) || tile_rows) return convolve_by_taps(conv, tile_rows);
    return suits_depthwise_planes(&conv) ? convolve_depthwise_planes(&conv) : convolve_depthwise(&conv);
}

static fc_status convolve(const fc_conv_params *p, const convolution *conv, const real *transformed) {
    // A weight that was packed without its transform is a mask.
    if (p->winograd && suits_winograd(conv) && (transformed || !conv->panels))
        return convolve_by_winograd(conv, transformed);
    return convolve_directly(*conv, p->tile_rows);
}

static fc_status convolve_transposed(const fc_conv_params *p, convolution conv) {
    const int64_t filter_stride = conv.weight.channel;
    conv.weight.channel = conv.weight.image;
    conv.weight.image = filter_stride;
    if (!p->tile_rows && suits_scattering(&conv)) return convolve_by_scattering(&conv);
    fc_status status = FC_OK;
    for (int64_t row = 0; row < min_i64(p->stride[HEIGHT], p->out_shape[2]); row++) {
        for (int64_t column = 0; !status && column < min_i64(p->stride[WIDTH], p->out_shape[3]); column++) {
            convolution phase = conv;
            take_phase(&phase, HEIGHT, row);
            take_phase(&phase, WIDTH, column);
            status = convolve(p, &phase, NULL);
        }
    }
    return status;
}

fc_status FC_NAME(conv)(const fc_frame *frame) {
    const fc_conv_params *p = frame->params;
    convolution conv = ordinary_convolution(p, operand(frame, X), operand(frame, WEIGHT), operand(frame, OUT));
    const real *transformed = operand(frame, TRANSFORMED);
    conv.panels = p->transposed ? NULL : operand(frame, PANELS);
    conv.no_specials = p->no_specials;
    const bool may_round = conv.panels && !p->tile_rows && fills_panels(&conv);
    conv.in_bf16 = may_round && p->rounding == FC_TO_BF16 && rounding_pays();
    conv.in_int16 = may_round && p->rounding == FC_TO_INT16 && !FC_WIDE;
    if (p->rounding && !conv.in_bf16 && !conv.in_int16) conv.panels = transformed = NULL;
    real *bias = NULL;
    if (operand(frame, BIAS)) {
        if (p->dtype != REAL_DTYPE && !(bias = malloc((size_t)p->out_shape[1] * REAL_BYTES))) return FC_NO_MEMORY;
        conv.bias = widened(p->dtype, operand(frame, BIAS), p->out_shape[1], bias);
    }
    fc_status status = p->transposed ? convolve_transposed(p, conv) : convolve(p, &conv, transformed);
    free(bias);
    return status;
}
