#include <dlfcn.h>
#include <link.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "native/cpu.h"
#include "native/system.h"
#include "native/threads.h"

enum { MOST_RUNTIMES = 8 };

typedef struct {
    int count;
    char *paths[MOST_RUNTIMES];
} runtimes;

// Wheels bring their own copies, under names such as libgomp-a34b3233.so.1.
static int note_runtime(struct dl_phdr_info *library, size_t size, void *context) {
    runtimes *found = context;
    const char *path = library->dlpi_name;
    if (path && (strstr(path, "libgomp") || strstr(path, "libomp") || strstr(path, "libiomp")))
        found->count += (found->paths[found->count] = strdup(path)) != NULL;
    return found->count == MOST_RUNTIMES;
}

// A runtime cuts the cores that it finds into places, and binds the thread to the first. Any other mask is the user's.
static void add_places(void *runtime, const cpu_set_t *own, cpu_set_t *all) {
    int (*count_places)(void) = dlsym(runtime, "omp_get_num_places");
    int (*count_cores)(int) = dlsym(runtime, "omp_get_place_num_procs");
    void (*list_cores)(int, int *) = dlsym(runtime, "omp_get_place_proc_ids");
    if (!count_places || !count_cores || !list_cores) return;
    for (int place = 0; place < count_places() && count_cores(place) <= CPU_SETSIZE; place++) {
        int cores[CPU_SETSIZE];
        cpu_set_t set;
        CPU_ZERO(&set);
        list_cores(place, cores);
        for (int at = 0; at < count_cores(place); at++) CPU_SET(cores[at], &set);
        if (place == 0 && !CPU_EQUAL(&set, own)) return;
        CPU_OR(all, all, &set);
    }
}

// Whether OpenMP has narrowed this thread's cores from `all` to `own`.
static bool is_bound(cpu_set_t *own, cpu_set_t *all) {
    if (!getenv("OMP_PROC_BIND") && !getenv("OMP_PLACES") && !getenv("GOMP_CPU_AFFINITY") && !getenv("KMP_AFFINITY"))
        return false;
    if (sched_getaffinity(0, sizeof *own, own)) return false;
    *all = *own;
    runtimes found = {0};
    dl_iterate_phdr(note_runtime, &found); // It holds a lock under which dlopen could deadlock.
    for (int at = 0; at < found.count; at++) {
        void *runtime = dlopen(found.paths[at], RTLD_LAZY | RTLD_NOLOAD);
        if (runtime) add_places(runtime, own, all), dlclose(runtime);
        free(found.paths[at]);
    }
    return !CPU_EQUAL(own, all);
}

int fc_count_own_cores(void) {
    cpu_set_t own, all;
    return is_bound(&own, &all) ? CPU_COUNT(&all) : 0;
}

// A thread inherits the cores of the one that starts it.
bool fc_spawn(pthread_t *thread, void *(*body)(void *), void *argument) {
    cpu_set_t own, all;
    const bool widened = is_bound(&own, &all) && !sched_setaffinity(0, sizeof all, &all);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    const bool started = fc_spawn_with(&attributes, thread, body, argument);
    if (widened) sched_setaffinity(0, sizeof own, &own);
    return started;
}

uintptr_t fc_stack_floor(void) {
#ifndef __GLIBC__
    if (syscall(SYS_gettid) == getpid()) return 0; // musl reports only what the main thread has used so far
#endif
    pthread_attr_t attributes;
    void *lowest;
    size_t bytes;
    if (pthread_getattr_np(pthread_self(), &attributes)) return 0;
    const bool found = !pthread_attr_getstack(&attributes, &lowest, &bytes);
    pthread_attr_destroy(&attributes);
    return found ? (uintptr_t)lowest : 0;
}

int fc_current_core(void) { return sched_getcpu(); }

// Linux often wakes a worker on its waker's core, and takes many milliseconds to move it to an idle one.
void fc_leave_core(int core) {
    cpu_set_t allowed, others;
    if (sched_getaffinity(0, sizeof allowed, &allowed)) return;
    others = allowed;
    CPU_CLR(core, &others);
    if (!sched_setaffinity(0, sizeof others, &others)) sched_setaffinity(0, sizeof allowed, &allowed);
}

void fc_prefer_huge_pages(void *first_page, size_t bytes) { madvise(first_page, bytes, MADV_HUGEPAGE); }

// The headers of an old C library lack these bits' names.
uint32_t fc_arm_features(void) {
    const unsigned long asimddp = 1 << 20, i8mm = 1 << 13, bf16 = 1 << 14, more = getauxval(AT_HWCAP2);
    if (!(getauxval(AT_HWCAP) & asimddp)) return 0;
    return FC_HAS_NEON | (more & i8mm ? FC_HAS_BYTE_MATRICES : 0) | (more & bf16 ? FC_HAS_BF16_DOT : 0);
}

int64_t fc_last_cache_bytes(void) {
#ifdef _SC_LEVEL3_CACHE_SIZE
    return sysconf(_SC_LEVEL3_CACHE_SIZE);
#else
    return 0;
#endif
}
