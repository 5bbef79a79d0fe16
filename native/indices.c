#include "native/indices.h"

#include <inttypes.h>
#include <stdatomic.h>

#include "native/error.h"
#include "native/pool.h"

enum { SHARED_RUN = 8192 };

typedef struct {
    const void *indices;
    fc_dtype dtype;
    int64_t count, limit;
    atomic_bool *found;
} search;

FC_INLINE int64_t first_outside(fc_dtype dtype, const void *indices, int64_t from, int64_t count, int64_t limit) {
    enum { BLOCK = 64 };
    // Without a branch or a 64-bit comparison, a block's test vectorises on any CPU.
    for (; from + BLOCK <= count; from += BLOCK) {
        uint64_t signs = 0;
        for (int at = 0; at < BLOCK; at++) {
            const uint64_t index = (uint64_t)index_at(dtype, indices, from + at);
            signs |= index | ((uint64_t)limit - 1 - index);
        }
        if (signs >> 63) break;
    }
    while (from < count && (uint64_t)index_at(dtype, indices, from) < (uint64_t)limit) from++;
    return from;
}

static void search_runs(const void *context, int64_t begin, int64_t end, void *scratch) {
    const search *job = context;
    const int64_t last = min_i64(end * SHARED_RUN, job->count);
    if (WITH_INDEX_DTYPE(job->dtype, first_outside, job->indices, begin * SHARED_RUN, last, job->limit) < last)
        *job->found = true;
}

fc_status fc_check_indices(const fc_frame *frame, int64_t buffer, fc_dtype dtype, int64_t limit,
                           const int64_t *ignored) {
    const void *indices = frame->buffers[buffer].data;
    int64_t count = frame->buffers[buffer].bytes / dtype_size(dtype);
    if (count > SHARED_RUN && !ignored) {
        atomic_bool found = false;
        const fc_status status = fc_parallel(search_runs, &(search){indices, dtype, count, limit, &found},
                                             ceil_div(count, SHARED_RUN), SHARED_RUN, 0);
        if (status || !found) return status;
    }
    for (int64_t at = 0; (at = WITH_INDEX_DTYPE(dtype, first_outside, indices, at, count, limit)) < count; at++) {
        int64_t index = index_at(dtype, indices, at);
        bool negative = index < 0 && dtype != FC_U64;
        if (ignored && index == *ignored && (negative || index >= 0)) continue;
        return fc_fail(frame->error, FC_BAD_INDEX, buffer,
                       "holds %s%" PRIu64 " at position %" PRId64 ", expected an index in [0, %" PRId64 ")",
                       negative ? "-" : "", negative ? -(uint64_t)index : (uint64_t)index, at, limit);
    }
    return FC_OK;
}
