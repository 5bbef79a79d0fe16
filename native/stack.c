#include "native/stack.h"

#include <pthread.h>
#include <unistd.h>

#ifdef __linux__
#include <sys/syscall.h>
#endif

enum { NEEDED_BYTES = 192 << 10, UNKNOWN = 1 }; // tests/test_limits.py runs every op on little more

static pthread_key_t floor_key;
static bool has_key;

__attribute__((constructor)) static void create_key(void) { has_key = !pthread_key_create(&floor_key, NULL); }

static uintptr_t find_floor(void) {
#if defined(__linux__)
#ifndef __GLIBC__
    if (syscall(SYS_gettid) == getpid()) return UNKNOWN; // musl reports only what the main thread has used so far
#endif
    pthread_attr_t attributes;
    void *lowest;
    size_t bytes;
    if (pthread_getattr_np(pthread_self(), &attributes)) return UNKNOWN;
    const bool found = !pthread_attr_getstack(&attributes, &lowest, &bytes);
    pthread_attr_destroy(&attributes);
    return found ? (uintptr_t)lowest : UNKNOWN;
#elif defined(__APPLE__)
    return (uintptr_t)pthread_get_stackaddr_np(pthread_self()) - pthread_get_stacksize_np(pthread_self());
#else
    return UNKNOWN;
#endif
}

bool fc_stack_is_short(void) {
    if (!has_key) return false;
    uintptr_t lowest = (uintptr_t)pthread_getspecific(floor_key);
    if (!lowest) pthread_setspecific(floor_key, (void *)(lowest = find_floor()));
    return (uintptr_t)__builtin_frame_address(0) - lowest < NEEDED_BYTES;
}
