// Rows that lie too far apart for the hardware to prefetch. A product asks for a few between its strips, since a burst
// of prefetches would stall it as long as the misses would.
#pragma once
#include "kernels/routine.h"

typedef struct {
    const char *next;
    int64_t stride, bytes, rows;
    bool for_writing;
    const char *const *starts; // if given, where each row starts
} spaced_rows;

enum { QUEUED_RUNS = 6, LINES_AT_ONCE = 16 };

// The earlier runs go first.
typedef struct {
    spaced_rows runs[QUEUED_RUNS];
} fetch_queue;

FC_INLINE void fetch_queued(fetch_queue *queue) {
    spaced_rows *run = queue->runs;
    while (run->rows <= 0)
        if (++run == queue->runs + QUEUED_RUNS) return;
    for (int64_t lines = 0; lines < LINES_AT_ONCE && run->rows > 0; run->rows--) {
        if (run->starts) run->next = *run->starts++;
        for (int64_t at = 0; at < run->bytes; at += CACHE_LINE, lines++) {
            if (run->for_writing)
                claim_lines(run->next, at, 1);
            else
                fetch_to_l2(run->next, at);
        }
        run->next = (const char *)((uintptr_t)run->next + (uintptr_t)run->stride);
    }
}
