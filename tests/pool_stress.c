// Drives the thread pool from several callers, for test_thread_pool.py.
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "native/pool.h"

enum { CALLERS = 4, MOST_ITEMS = 3000 };

// These counts are not atomic, so ThreadSanitizer sees an item that two threads take, or a job that returns early.
static void count_items(const void *counts, int64_t begin, int64_t end, void *scratch) {
    memset(scratch, 1, 64);
    for (int64_t at = begin; at < end; at++) ((int *)counts)[at]++;
}

static void *run_jobs(void *seed) {
    unsigned state = (unsigned)(uintptr_t)seed;
    for (int round = 0; round < 300; round++) {
        int counts[MOST_ITEMS] = {0};
        const int items = rand_r(&state) % MOST_ITEMS;
        fc_choose_threads((fc_thread_choice){rand_r(&state) % 2 * (rand_r(&state) % 40)});
        if (fc_parallel(count_items, counts, items, 1 << rand_r(&state) % 18, 64)) abort();
        for (int at = 0; at < MOST_ITEMS; at++)
            if (counts[at] != (at < items)) abort();
        if (round % 50 == 0) usleep(500); // The workers go to sleep.
    }
    return NULL;
}

// A job whose items wait at a gate, so that the test decides when they end.
typedef struct {
    _Atomic int inside, tickets;
    pthread_t caller;
} gated_job;

static void wait_for_ticket(const void *context, int64_t begin, int64_t end, void *scratch) {
    gated_job *job = (gated_job *)context;
    job->inside++;
    for (int left; (left = job->tickets) == 0 || !atomic_compare_exchange_strong(&job->tickets, &left, left - 1);)
        usleep(100);
    job->inside--;
}

static void *run_gated(void *job) {
    fc_parallel(wait_for_ticket, job, 1 << 20, 1e6, 0);
    return NULL;
}

// Lets items end, a few at a time, until each job has that many threads.
static void settle(gated_job jobs[2], int first, int second) {
    while (jobs[0].inside != first || jobs[1].inside != second) {
        for (int at = 0; at < 2; at++) jobs[at].tickets = jobs[at].inside > 0;
        usleep(2000);
    }
    printf("%d+%d ", first, second);
}

int main(void) {
    pthread_t callers[CALLERS];
    fc_set_num_threads(32);
    for (uintptr_t at = 0; at < CALLERS; at++) pthread_create(&callers[at], NULL, run_jobs, (void *)at);
    for (int at = 0; at < CALLERS; at++) pthread_join(callers[at], NULL);

    static gated_job jobs[2];
    fc_set_num_threads(16);
    pthread_create(&jobs[0].caller, NULL, run_gated, &jobs[0]);
    settle(jobs, 16, 0);
    pthread_create(&jobs[1].caller, NULL, run_gated, &jobs[1]);
    settle(jobs, 8, 8);
    for (int at = 0; at < 2; at++) jobs[at].tickets = 1 << 30;
    for (int at = 0; at < 2; at++) pthread_join(jobs[at].caller, NULL);
}
