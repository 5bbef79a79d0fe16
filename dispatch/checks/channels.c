#include <math.h>

#include "dispatch/checks/check.h"

static void expect_eps(checker *c, double eps) {
    REQUIRE(c, eps >= 0 && eps < INFINITY, "eps is %g, expected a finite number of at least 0", eps);
}

// x in slot 0, and `weights` optional vectors from `slot` on. The result comes next, and it gives its size.
static int64_t check_channels(checker *c, const fc_channel_norm_params *p, int64_t slot, int64_t weights) {
    expect_float(c, p->dtype);
    expect_widenable(c, "weight", p->weight_dtype);
    expect_eps(c, p->eps);
    const int64_t bytes = PRODUCT(c, p->outer, p->channels, p->inner, dtype_size(p->dtype));
    expect_input(c, 0, bytes);
    for (int64_t at = slot; at < slot + weights; at++)
        expect_optional(c, at, PRODUCT(c, p->channels, dtype_size(p->weight_dtype)));
    return bytes;
}

static void expect_statistics(checker *c, const fc_channel_norm_params *p, int64_t slot) {
    expect_widenable(c, "mean", p->statistics_dtype);
    for (int64_t at = slot; at < slot + 2; at++)
        expect_input(c, at, PRODUCT(c, p->channels, dtype_size(p->statistics_dtype)));
}

// The two further results, each with a sum over a channel's values.
static void expect_sums(checker *c, const fc_channel_norm_params *p, int64_t slot) {
    REQUIRE(c, !p->channels || (p->outer && p->inner), "x has no values, expected at least one for each channel");
    for (int64_t at = slot; at < slot + 2; at++) expect_further(c, at, PRODUCT(c, p->channels, c->wide ? 8 : 4));
}

void fc_check_batch_norm(checker *c, const fc_batch_norm_params *p) {
    if (!expect_buffers(c, 6)) return;
    const int64_t bytes = check_channels(c, p, 3, 2);
    expect_statistics(c, p, 1);
    expect_output(c, 5, bytes, 1);
}

void fc_check_group_norm(checker *c, const fc_group_norm_params *p) {
    if (!expect_buffers(c, 4)) return;
    REQUIRE(c, p->groups >= 1 && p->channels % p->groups == 0,
            "groups is %" PRId64 ", expected a divisor of the %" PRId64 " channels", p->groups, p->channels);
    expect_output(c, 3, check_channels(c, p, 1, 2), 1);
}

void fc_check_batch_norm_training(checker *c, const fc_batch_norm_training_params *p) {
    if (!expect_results(c, 3, 3)) return;
    expect_output(c, 3, check_channels(c, p, 1, 2), 1);
    expect_sums(c, p, 4);
}

void fc_check_batch_norm_backward(checker *c, const fc_batch_norm_backward_params *p) {
    if (!expect_results(c, 5, 3)) return;
    const int64_t bytes = check_channels(c, p, 4, 1);
    expect_input(c, 1, bytes);
    expect_statistics(c, p, 2);
    expect_output(c, 5, bytes, 3);
    expect_sums(c, p, 6);
}

void fc_check_norm_weights_backward(checker *c, const fc_norm_weights_backward_params *p) {
    if (!expect_results(c, 2, 2) || !expect_float(c, p->dtype)) return;
    expect_eps(c, p->eps);
    for (int slot = 0; slot < 2; slot++) expect_input(c, slot, PRODUCT(c, p->rows, p->width, dtype_size(p->dtype)));
    expect_output(c, 2, PRODUCT(c, p->width, c->wide ? 8 : 4), 0);
    expect_further(c, 3, PRODUCT(c, p->width, c->wide ? 8 : 4));
}
