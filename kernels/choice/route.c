// Picks each token's experts, and their weights.
#include "kernels/choice/ranking.h"
#include "kernels/convert.h"
#include "native/math/activations.h"

enum { LOGITS, BIAS, IDS, WEIGHTS };

typedef struct {
    int64_t bytes;
    ranking ranks;
    real *p, *scores, *bias, *group_scores;
} workspace;

static workspace lay_out_workspace(int64_t width, char *memory) {
    workspace w = {0};
    w.ranks = lay_out_ranking(width, memory, &w.bytes);
    real **rows[] = {&w.p, &w.scores, &w.bias, &w.group_scores};
    for (int at = 0; at < 4; at++) *rows[at] = place(memory, &w.bytes, (width + LANES) * REAL_BYTES);
    return w;
}

// It says whether a logit is NaN.
static bool find_probabilities(const fc_route_params *p, real *x) {
    vreal top = splat(-INFINITY), total = splat(0);
    vint nan = {0};
    store(x + p->width, top);
    for (int64_t at = 0; at < p->width; at += LANES)
        top = greater_of(load(x + at), top), nan |= load(x + at) != load(x + at);
    top = splat(max_lanes(top));
    for (int64_t at = 0; at < p->width; at += LANES) {
        const vreal value = p->sigmoid ? sigmoid(load(x + at)) : exponential(load(x + at) - top);
        store(x + at, value);
        total += value;
    }
    total = splat(sum_lanes(total));
    for (int64_t at = 0; !p->sigmoid && at < p->width; at += LANES) store(x + at, load(x + at) / total);
    return any_set(nan);
}

// A group scores the sum of its best two. Those that are not kept get keys below any other.
static void read_eligible_keys(const fc_route_params *p, const workspace *w) {
    const int64_t size = p->width / p->groups;
    for (int64_t group = 0; p->keep < p->groups && group < p->groups; group++) {
        real first = -INFINITY, second = -INFINITY;
        for (const real *at = w->scores + group * size; at < w->scores + (group + 1) * size; at++) {
            const real lesser = *at > first ? first : *at;
            first = *at > first ? *at : first, second = lesser > second ? lesser : second;
        }
        w->group_scores[group] = size > 1 ? first + second : first;
    }
    const ranked *best = NULL;
    if (p->keep < p->groups) {
        read_keys(&w->ranks, REAL_DTYPE, w->group_scores, p->groups, LOWEST_KEY);
        best = find_best(&w->ranks, p->groups, p->groups);
    }
    read_keys(&w->ranks, REAL_DTYPE, w->scores, p->width, LOWEST_KEY + 1);
    for (int64_t place = p->keep; place < p->groups; place++)
        for (int64_t at = 0; at < size; at++) w->ranks.keys[index_of(best[place]) * size + at] = LOWEST_KEY;
}

static void route_rows(const void *job, int64_t begin, int64_t end, void *scratch) {
    const fc_frame *frame = job;
    const fc_route_params *p = frame->params;
    const workspace w = lay_out_workspace(p->width, scratch);
    memset(w.bias, 0, (size_t)(p->width + LANES) * REAL_BYTES);
    if (operand(frame, BIAS)) widen(p->bias_dtype, w.bias, operand(frame, BIAS), p->width);
    for (int64_t row = begin; row < end; row++) {
        widen(p->dtype, w.p, element_at(p->dtype, operand(frame, LOGITS), row * p->width), p->width);
        const bool has_nan = find_probabilities(p, w.p);
        for (int64_t at = 0; at < p->width; at += LANES) store(w.scores + at, load(w.p + at) + load(w.bias + at));
        read_eligible_keys(p, &w);
        const ranked *best = find_best(&w.ranks, p->width, p->k);
        double total = 1e-20;
        for (int64_t at = 0; at < p->k; at++) total += w.p[index_of(best[at])];
        const double factor = has_nan ? NAN : p->normalise ? p->scale / total : p->scale;
        for (int64_t at = row * p->k; at < (row + 1) * p->k; at++, best++) {
            memcpy((char *)operand(frame, IDS) + 4 * at, &(uint32_t){index_of(*best)}, 4);
            if (frame->count > WEIGHTS)
                memcpy((char *)operand(frame, WEIGHTS) + 4 * at, &(float){(float)(w.p[index_of(*best)] * factor)}, 4);
        }
    }
}

fc_status FC_NAME(route)(const fc_frame *frame) {
    const fc_route_params *p = frame->params;
    return fc_parallel(route_rows, frame, p->rows, 400 + 60 * (double)p->k + 3 * (double)p->width,
                       lay_out_workspace(p->width, NULL).bytes);
}
