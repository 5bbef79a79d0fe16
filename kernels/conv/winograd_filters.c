#include "kernels/conv/winograd.h"
#include "kernels/matmul/panels.h"
#include "kernels/move/strided_copy.h"

enum { INPUTS_AT_ONCE = PANEL > 16 ? 8 : 16 };

typedef struct {
    const convolution *conv;
    real *to;
    hidden_taps *hidden;
} plan;

FC_INLINE void filter_points(vreal a, vreal b, vreal c, vreal *to, int step) {
    to[0] = a, to[step] = (a + c + b) / 2, to[2 * step] = (a + c - b) / 2, to[3 * step] = c;
}

// To [input][tap][PANEL].
static void stage_taps(const images *weight, const void *first, int64_t inputs, int64_t count, real *to) {
    if (weight->step[WIDTH] == 1 && weight->step[HEIGHT] == 3 && weight->channel == 9) {
        for (int64_t filter = 0; filter < count; filter++)
            fetch_run(first, (filter * weight->image + 9 * inputs) * dtype_size(weight->dtype),
                      9 * inputs * dtype_size(weight->dtype));
        stage_rows(to, PANEL, (matrix){first, weight->dtype, false, 1, weight->image}, 9 * inputs, count);
        return;
    }
    for (int tap = 0; tap < 9; tap++) {
        const void *from =
            element_at(weight->dtype, first, tap / 3 * weight->step[HEIGHT] + tap % 3 * weight->step[WIDTH]);
        stage_rows(to + tap * PANEL, 9 * PANEL, (matrix){from, weight->dtype, false, weight->channel, weight->image},
                   inputs, count);
    }
}

FC_COLD void count_hidden_taps(const real *tap, vreal limit, hidden_taps *hidden) {
    vint counts = {0};
    for (int at = 0; at < 9; at++) counts -= absolute(load(tap + at * PANEL)) < limit;
    int64_t total = 0;
    for (int lane = 0; lane < LANES; lane++) total += counts[lane] > 1 ? hidden->least_for_mask : counts[lane];
    if (!is_mask(hidden)) hidden->count += total;
}

// Each lane has a kernel. One of zeros alone gives exact zeros, and so does not count.
FC_INLINE void look_for_hidden_taps(const real *tap, hidden_taps *hidden) {
    vreal least = absolute(load(tap)), largest = least;
    UNROLL
    for (int at = 1; at < 9; at++) {
        const vreal size = absolute(load(tap + at * PANEL));
        least = lesser_of(size, least), largest = greater_of(size, largest);
    }
    const vreal limit = largest * BY_TYPE(0x1p-24f, 0x1p-53);
    if (FC_UNLIKELY(any_set(least < limit))) count_hidden_taps(tap, limit, hidden);
}

void transform_panel(const convolution *conv, int64_t channel, int64_t count, real *to, hidden_taps *hidden) {
    const images *weight = &conv->weight;
    _Alignas(CACHE_LINE) real taps[INPUTS_AT_ONCE * 9 * PANEL], points[POINTS][(INPUTS_AT_ONCE + 1) * PANEL];
    if (count < PANEL) memset(taps, 0, sizeof taps);
    for (int64_t first = 0; first < conv->inputs; first += INPUTS_AT_ONCE) {
        const int64_t inputs = min_i64(INPUTS_AT_ONCE, conv->inputs - first);
        stage_taps(weight, element_at(weight->dtype, filter_at(conv, channel), first * weight->channel), inputs, count,
                   taps);
        for (int64_t at = 0; at < inputs * PANEL; at += LANES) {
            const real *tap = taps + at / PANEL * 9 * PANEL + at % PANEL;
            look_for_hidden_taps(tap, hidden);
            vreal tall[12], wide[4];
            UNROLL
            for (int j = 0; j < 3; j++)
                filter_points(load(tap + j * PANEL), load(tap + (3 + j) * PANEL), load(tap + (6 + j) * PANEL), tall + j,
                              3);
            UNROLL
            for (int i = 0; i < 4; i++) {
                filter_points(tall[3 * i], tall[3 * i + 1], tall[3 * i + 2], wide, 1);
                UNROLL
                for (int j = 0; j < 4; j++) store(points[4 * i + j] + at, wide[j]);
            }
        }
        // Written side by side, the points would often share one cache set.
        for (int point = 0; point < POINTS; point++)
            copy_run((char *)(to + (point * conv->inputs + first) * PANEL), (char *)points[point],
                     inputs * PANEL * REAL_BYTES);
    }
}

static void transform_panels(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    const convolution *conv = job->conv;
    const int64_t panels = ceil_div(conv->outputs, PANEL);
    for (int64_t index = begin; index < end; index++) {
        const int64_t output = index % panels * PANEL;
        transform_panel(conv, index / panels * conv->outputs + output, min_i64(PANEL, conv->outputs - output),
                        job->to + index * panel_items(conv), job->hidden);
    }
}

fc_status transform_filters(const convolution *conv, real *to, hidden_taps *hidden) {
    return fc_parallel(transform_panels, &(plan){conv, to, hidden}, conv->groups * ceil_div(conv->outputs, PANEL),
                       (double)panel_items(conv) / 2, 0);
}

static void transform_to_rows(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    const int64_t inputs = job->conv->inputs, outputs = job->conv->outputs;
    for (int64_t output = begin * PANEL; output < end * PANEL; output += PANEL) {
        const int64_t count = min_i64(PANEL, outputs - output);
        transform_panel(job->conv, output, count, scratch, job->hidden);
        for (int point = 0; point < POINTS; point++)
            transpose(REAL_BYTES, job->to + (point * outputs + output) * inputs, inputs * REAL_BYTES,
                      (real *)scratch + point * inputs * PANEL, PANEL * REAL_BYTES, inputs, count);
    }
}

fc_status FC_NAME(winograd_filters)(const fc_frame *frame) {
    const fc_winograd_filters_params *p = frame->params;
    convolution conv = {.groups = 1, .inputs = p->inputs, .outputs = p->outputs};
    conv.weight = images_of(operand(frame, 0), p->dtype, (int64_t[]){9 * p->inputs, 9, 3, 1});
    hidden_taps hidden = {0, least_for_mask(&conv)};
    const fc_status status = p->packed ? transform_filters(&conv, operand(frame, 1), &hidden)
                                       : fc_parallel(transform_to_rows, &(plan){&conv, operand(frame, 1), &hidden},
                                                     ceil_div(p->outputs, PANEL), (double)panel_items(&conv),
                                                     panel_items(&conv) * REAL_BYTES);
    if (frame->count > 2) *(uint8_t *)operand(frame, 2) = is_mask(&hidden);
    return status;
}
