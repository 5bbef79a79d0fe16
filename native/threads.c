// How many threads a call may use.
#include <pthread.h>

#include "native/workers.h"

static _Atomic int default_threads = 1;

// Each thread's fc_thread_choice. The keys hold the values themselves, so there is nothing to allocate or free.
static pthread_key_t count_key, openmp_key;
static bool has_keys;

__attribute__((constructor)) static void create_keys(void) {
    has_keys = !pthread_key_create(&count_key, NULL) && !pthread_key_create(&openmp_key, NULL);
}

static uintptr_t chosen(pthread_key_t key) { return has_keys ? (uintptr_t)pthread_getspecific(key) : 0; }

fc_thread_choice fc_choose_threads(fc_thread_choice choice) {
    const fc_thread_choice before = {(int)chosen(count_key), chosen(openmp_key)};
    if (has_keys) {
        pthread_setspecific(count_key, (void *)(uintptr_t)clamp_i64(choice.count, 0, FC_MAX_THREADS));
        pthread_setspecific(openmp_key, (void *)choice.openmp);
    }
    return before;
}

int fc_get_num_threads(void) {
    const int own = (int)chosen(count_key);
    return own ? own : default_threads;
}

void fc_set_num_threads(int count) { default_threads = (int)clamp_i64(count, 1, FC_MAX_THREADS); }
int fc_default_threads(void) { return default_threads; }
uintptr_t fc_chosen_openmp(void) { return chosen(openmp_key); }
