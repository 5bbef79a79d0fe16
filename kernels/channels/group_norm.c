// Group norm of [outer, channels, inner]. A group is normalised straight after it is measured, from the cache.
#include "kernels/channels/runs.h"

enum { X, WEIGHT, BIAS, OUT };

static void normalise_groups(const void *job, int64_t begin, int64_t end, void *scratch) {
    const fc_frame *frame = job;
    const fc_group_norm_params *p = frame->params;
    const int64_t channels = p->channels / p->groups;
    for (int64_t item = begin; item < end; item++) {
        const statistics s = measure_run(p->dtype, element_at(p->dtype, operand(frame, X), item * channels * p->inner),
                                         channels * p->inner);
        const line plain = normalising(s, p->eps, 1, 0);
        for (int64_t at = 0; at < channels; at++) {
            const int64_t channel = item % p->groups * channels + at, first = (item * channels + at) * p->inner;
            const double weight = given_or(frame, WEIGHT, p->weight_dtype, channel, 1);
            const double bias = given_or(frame, BIAS, p->weight_dtype, channel, 0);
            apply_to_run((line){plain.shift, plain.scale * weight, plain.offset * weight + bias}, p->dtype,
                         element_at(p->dtype, operand(frame, OUT), first),
                         element_at(p->dtype, operand(frame, X), first), NULL, p->inner);
        }
    }
}

fc_status FC_NAME(group_norm)(const fc_frame *frame) {
    const fc_group_norm_params *p = frame->params;
    return fc_parallel(normalise_groups, frame, p->outer * p->groups,
                       100 + (double)(p->channels / p->groups) * (20 + (double)p->inner * 0.7), 0);
}
