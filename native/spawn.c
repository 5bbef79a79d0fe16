#include "native/spawn.h"

#include <signal.h>

#include "native/threads.h"

enum { STACK_BYTES = 1 << 20 }; // kernels keep tiles on the stack, and musl's default is 128 KiB

static bool start(pthread_t *thread, void *(*body)(void *), void *argument) {
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous); // signals belong to the host's threads
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    const bool started = !pthread_create(thread, &attributes, body, argument);
    pthread_attr_destroy(&attributes);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    return started;
}

#ifdef __linux__
#include <dlfcn.h>
#include <link.h>
#include <sched.h>
#include <stdlib.h>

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

int fc_count_unbound_cores(void) {
    cpu_set_t own, all;
    return is_bound(&own, &all) ? CPU_COUNT(&all) : 0;
}

// A thread inherits the cores of the one that starts it.
bool fc_spawn(pthread_t *thread, void *(*body)(void *), void *argument) {
    cpu_set_t own, all;
    const bool widened = is_bound(&own, &all) && !sched_setaffinity(0, sizeof all, &all);
    const bool started = start(thread, body, argument);
    if (widened) sched_setaffinity(0, sizeof own, &own);
    return started;
}
#else
int fc_count_unbound_cores(void) { return 0; }
bool fc_spawn(pthread_t *thread, void *(*body)(void *), void *argument) { return start(thread, body, argument); }
#endif
