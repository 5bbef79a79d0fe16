// All that differs between operating systems. Each has a file in native/system, and posix.c has what they share.
// Windows gets its pthreads from MinGW's runtime, which is linked in.
#pragma once
#include <pthread.h>

#include "native/base.h"

enum { THREAD_STACK_BYTES = 1 << 20 }; // kernels keep tiles on the stack, and musl's default is 128 KiB

// The thread has stack enough for any routine, takes no signals, and may run on all the process's cores.
bool fc_spawn(pthread_t *thread, void *(*body)(void *), void *argument);
// The same, for a system's file that has chosen the `attributes`, which this destroys.
bool fc_spawn_with(pthread_attr_t *attributes, pthread_t *thread, void *(*body)(void *), void *argument);
void fc_after_fork(void (*in_child)(void));
// The lowest address of this thread's stack, or 0 if it is not known.
uintptr_t fc_stack_floor(void);

// -1 where the scheduler needs no help.
int fc_current_core(void);
void fc_leave_core(int core);

// It must be freed by fc_free_aligned.
void *fc_allocate_aligned(size_t alignment, size_t bytes);
void fc_free_aligned(void *block);
void fc_prefer_huge_pages(void *first_page, size_t bytes);

// Bits of native/cpu.h. On Arm, only the system knows them.
uint32_t fc_arm_features(void);
// 0 if it is not known.
int64_t fc_last_cache_bytes(void);
