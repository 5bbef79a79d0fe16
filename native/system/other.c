// Any other POSIX system.
#include "native/system.h"
#include "native/threads.h"

bool fc_spawn(pthread_t *thread, void *(*body)(void *), void *argument) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    return fc_spawn_with(&attributes, thread, body, argument);
}

int fc_count_own_cores(void) { return 0; }
uintptr_t fc_stack_floor(void) { return 0; }
int fc_current_core(void) { return -1; }
void fc_leave_core(int core) {}
void fc_prefer_huge_pages(void *first_page, size_t bytes) {}
uint32_t fc_arm_features(void) { return 0; }
int64_t fc_last_cache_bytes(void) { return 0; }
