// The size of the thread pool. cffi reads this file too, and threadpoolctl finds these symbols by name.
#pragma once

enum { FC_MAX_THREADS = 1024 };

#pragma GCC visibility push(default)
// The calling thread's own count if it has one, and otherwise the process's default.
int fc_get_num_threads(void);
// Sets the process's default.
void fc_set_num_threads(int count);
#pragma GCC visibility pop

// The threads that one thread's calls run on.
typedef struct {
    int count; // 0 for the process's default
    // The address of an OpenMP runtime's `GOMP_parallel`, whose threads are then used, or 0 for our own workers.
    // A host's threads spin for milliseconds after its last op, so ours would have to share their cores.
    uintptr_t openmp;
} fc_thread_choice;

// Sets the calling thread's choice, and gives the one before.
fc_thread_choice fc_choose_threads(fc_thread_choice choice);

// With more threads than this, idle ones give way instead of spinning.
void fc_set_core_budget(int cores);

// How many cores to use, or 0 if Python's count is right. It is not where OpenMP has bound this thread to some of
// them, where Windows limits the process, or where some of a Mac's are slow.
int fc_count_own_cores(void);
