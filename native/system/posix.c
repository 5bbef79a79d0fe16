#include <signal.h>
#include <stdlib.h>

#include "native/system.h"

bool fc_spawn_with(pthread_attr_t *attributes, pthread_t *thread, void *(*body)(void *), void *argument) {
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous); // signals belong to the host's threads
    pthread_attr_setstacksize(attributes, THREAD_STACK_BYTES);
    const bool started = !pthread_create(thread, attributes, body, argument);
    pthread_attr_destroy(attributes);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    return started;
}

void fc_after_fork(void (*in_child)(void)) { pthread_atfork(NULL, NULL, in_child); }

void *fc_allocate_aligned(size_t alignment, size_t bytes) {
    void *block;
    return posix_memalign(&block, alignment, bytes) ? NULL : block;
}

void fc_free_aligned(void *block) { free(block); }
