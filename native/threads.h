// The size of the thread pool. cffi reads this file too, and threadpoolctl finds these symbols by name.
#pragma once

enum { FC_MAX_THREADS = 1024 };

#pragma GCC visibility push(default)
int fc_get_num_threads(void);
void fc_set_num_threads(int count);
#pragma GCC visibility pop

// With more threads than this, idle ones give way instead of spinning.
void fc_set_core_budget(int cores);
// The last caller's jobs run on the threads of an OpenMP runtime, given the address of its `GOMP_parallel`, or with 0
// on our own. A host's threads spin for milliseconds after its last op, so ours would have to share their cores.
void fc_borrow_threads(uintptr_t gomp_parallel);

// How many cores to use, or 0 if Python's count is right. It is not where OpenMP has bound this thread to some of
// them, where Windows limits the process, or where some of a Mac's are slow.
int fc_count_own_cores(void);
