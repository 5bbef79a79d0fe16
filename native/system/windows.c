#include <malloc.h>
#include <windows.h>

#include "native/system.h"
#include "native/threads.h"

// For threadpoolctl. Visibility exports nothing here, and cffi could not read an attribute in the header.
__asm__(".section .drectve\n"
        ".ascii \" -export:fc_get_num_threads -export:fc_set_num_threads\"\n"
        ".text");

// The mask is empty if the process spans several groups of cores.
int fc_count_own_cores(void) {
    DWORD_PTR own, all;
    const bool is_limited = GetProcessAffinityMask(GetCurrentProcess(), &own, &all) && own != all;
    return is_limited ? __builtin_popcountll(own) : 0;
}

bool fc_spawn(pthread_t *thread, void *(*body)(void *), void *argument) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, THREAD_STACK_BYTES);
    const bool started = !pthread_create(thread, &attributes, body, argument);
    pthread_attr_destroy(&attributes);
    return started;
}

void fc_after_fork(void (*in_child)(void)) {}

uintptr_t fc_stack_floor(void) {
    ULONG_PTR lowest, highest;
    GetCurrentThreadStackLimits(&lowest, &highest);
    return lowest;
}

int fc_current_core(void) { return -1; }
void fc_leave_core(int core) {}

void *fc_allocate_aligned(size_t alignment, size_t bytes) { return _aligned_malloc(bytes, alignment); }
void fc_free_aligned(void *block) { _aligned_free(block); }
void fc_prefer_huge_pages(void *first_page, size_t bytes) {}

uint32_t fc_arm_features(void) { return 0; }
int64_t fc_last_cache_bytes(void) { return 0; }
