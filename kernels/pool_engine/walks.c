#include "kernels/pool_engine/walks.h"

#include "kernels/convert.h"
#include "native/indices.h"

static char *address_of(const fc_lane_walk *w, const void *memory, int64_t lane, int64_t position) {
    int64_t element = 0;
    for (int axis = 0; position && axis < 4; position /= w->nums[axis++])
        element += position % w->nums[axis] * w->steps[axis];
    return element_at(w->dtype, lane_of(w, memory, lane), element);
}

void read_walk(const fc_lane_walk *w, const void *memory, int64_t lane, int64_t first, int64_t count, real *to) {
    const int64_t step = w->steps[0];
    for (int64_t run; count > 0; first += run, to += run, count -= run) {
        const char *from = address_of(w, memory, lane, first);
        run = min_i64(count, w->nums[0] - first % w->nums[0]);
        if (w->dtype >= FC_U8)
            for (int64_t at = 0; at < run; at++) to[at] = (real)index_at(w->dtype, from, at * step);
        else if (step == 1)
            widen(w->dtype, to, from, run);
        else
            for (int64_t at = 0; at < run; at++) to[at] = load_one(w->dtype, from, at * step);
    }
}

static void load_lanes(const void *job, int64_t begin, int64_t end, void *scratch) {
    const fc_frame *frame = job;
    const fc_lane_walk *w = &((const fc_bundle_params *)frame->params)->x;
    for (int64_t lane = begin, length = walk_length(w); lane < end; lane++)
        read_walk(w, operand(frame, 0), lane, 0, length, (real *)operand(frame, 1) + lane * length);
}

// In the walk's order, so that the last write to an address wins.
static void store_lanes(const void *job, int64_t begin, int64_t end, void *scratch) {
    const fc_frame *frame = job;
    const fc_lane_walk *w = &((const fc_bundle_params *)frame->params)->x;
    const int64_t length = walk_length(w), run = w->steps[0] == 1 ? w->nums[0] : 1;
    for (int64_t lane = begin; lane < end; lane++)
        for (int64_t at = 0; at < length; at += run)
            narrow(w->dtype, address_of(w, operand(frame, 1), lane, at), (real *)operand(frame, 0) + lane * length + at,
                   run);
}

static fc_status for_each_lane(const fc_frame *frame, fc_task task) {
    const fc_bundle_params *p = frame->params;
    return fc_parallel(task, frame, p->lanes, 30 + traffic_cycles(8 * walk_length(&p->x)), 0);
}

fc_status FC_NAME(bundle_load)(const fc_frame *frame) { return for_each_lane(frame, load_lanes); }
fc_status FC_NAME(bundle_store)(const fc_frame *frame) { return for_each_lane(frame, store_lanes); }
