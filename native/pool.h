// A fork-join thread pool.
#pragma once
#include "native/base.h"
#include "native/interrupt.h"
#include "native/threads.h"
#include "native/types.h"

// Computes items [begin, end). Its results must not depend on how the items were cut into ranges.
typedef void (*fc_task)(const void *job, int64_t begin, int64_t end, void *scratch);

// Runs `task` over [0, items) and returns when all are done. `cycles_per_item` is a rough cost, which decides
// whether threads pay and how finely to cut. Each thread gets `scratch_bytes` of its own.
// After FC_INTERRUPTED any item may be undone, and the routine's later calls run nothing.
fc_status fc_parallel(fc_task task, const void *job, int64_t items, double cycles_per_item, int64_t scratch_bytes);
