#include "native/interrupt.h"

#include <pthread.h>
#include <time.h>

#include "native/scratch.h"

// Asking Python takes the GIL, for which a busy thread makes us wait 5 ms.
enum { MILLISECONDS_BETWEEN_ASKING = 40 };

static pthread_key_t watch_key;
static bool has_key;

__attribute__((constructor)) static void create_key(void) { has_key = !pthread_key_create(&watch_key, NULL); }

fc_watch *fc_get_watch(void) { return has_key ? pthread_getspecific(watch_key) : NULL; }

void fc_set_watch(fc_watch *watch) {
    if (has_key) pthread_setspecific(watch_key, watch);
}

static int64_t milliseconds(void) {
    struct timespec now;
#ifdef CLOCK_MONOTONIC_COARSE
    clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
#else
    clock_gettime(CLOCK_MONOTONIC, &now);
#endif
    return now.tv_sec * INT64_C(1000) + now.tv_nsec / 1000000;
}

static void ask(fc_watch *watch) {
    void *scratch = fc_set_scratch_aside();
    fc_set_watch(NULL);
    watch->stopped = watch->wants_stop(watch);
    fc_set_watch(watch);
    fc_take_scratch_back(scratch);
}

bool fc_interrupted(void) {
    fc_watch *watch = fc_get_watch();
    if (!watch) return false;
    if (watch->leader) return watch->leader->stopped;
    if (!watch->stopped && (!watch->due || milliseconds() >= watch->due)) {
        if (watch->due) ask(watch);
        watch->due = milliseconds() + MILLISECONDS_BETWEEN_ASKING;
    }
    return watch->stopped;
}
