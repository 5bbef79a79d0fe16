// One call of fc_parallel. Each thread starts on its own share of the items, which keeps data in its cache from call to
// call, and then steals from the others.
#pragma once
#include <stdatomic.h>

#include "native/pool.h"
#include "native/workers.h"

typedef struct job job;

typedef struct {
    _Alignas(2 * CACHE_LINE) fc_errand errand;
    job *whole;
    _Atomic int64_t next;
    int64_t end;
    int worker; // only the caller reads it
} share;

struct job {
    fc_task task;
    const void *context;
    fc_watch *watch;
    int64_t chunk, scratch_bytes;
    int threads, cores; // that it is cut for, and that all callers together may use
    bool is_long;       // enough to repay looking at every share, and changing threads on the way
    share *shares;
    int sent; // the caller's is the first share, and this many have a thread so far
};

// Takes a chunk for that thread. `*distance` starts at 0, and is how far on lies the share that it is at.
//
// In a short job a worker looks only at a few shares. The caller looks at all, so none is left.
FC_INLINE bool take_chunk(const job *j, int self, int *distance, int64_t *begin, int64_t *end) {
    for (; *distance < j->threads; *distance += self == 0 || j->is_long || *distance < 4 ? 1 : *distance) {
        share *from = &j->shares[(self + *distance) % j->threads];
        if (atomic_load_explicit(&from->next, memory_order_relaxed) >= from->end) continue;
        *begin = atomic_fetch_add_explicit(&from->next, j->chunk, memory_order_relaxed);
        *end = min_i64(*begin + j->chunk, from->end);
        if (*begin < *end) return true;
    }
    return false;
}

// Only in a build with the option simulate_threads. It runs the job on this thread, and logs how long it would take.
void fc_simulate(const job *j, void *scratch);
