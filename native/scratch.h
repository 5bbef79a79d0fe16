// Working memory that belongs to one thread, is reused from call to call and is freed when the thread ends.
#pragma once
#include "native/base.h"

typedef enum {
    SCRATCH_TASK,   // private to the thread's current task
    SCRATCH_SHARED, // the calling thread's, shared with its tasks for the length of one call
    SCRATCH_OUTER,  // the same, for a routine that calls others
    SCRATCH_JOB,    // the pool's own
    SCRATCH_KINDS,
} scratch_kind;

// Uninitialised memory on a cache line, or NULL. Asking again for the same kind invalidates it.
void *fc_scratch(scratch_kind kind, int64_t bytes);

// Gives back the thread's unusually large blocks, so that one big call does not hold memory for good.
void fc_trim_scratch(void);

// Between these two the thread has other blocks, so that a call can be made in the middle of another.
void *fc_set_scratch_aside(void);
void fc_take_scratch_back(void *aside);

// Takes the next `bytes` from a block, keeping each part on a cache line.
FC_INLINE void *carve(char **cursor, int64_t bytes) {
    char *part = *cursor;
    *cursor += round_up(bytes, CACHE_LINE);
    return part;
}

// The same for a block that may be NULL, so that one function can both measure it and lay it out.
FC_INLINE void *place(char *block, int64_t *used, int64_t bytes) {
    *used += round_up(bytes, CACHE_LINE);
    return block ? block + *used - round_up(bytes, CACHE_LINE) : NULL;
}
