#include "native/workers.h"

#include <sched.h>
#include <stdatomic.h>
#include <time.h>

#include "native/fp_mode.h"
#include "native/interrupt.h"
#include "native/scratch.h"
#include "native/system.h"

enum { SPIN_NANOSECONDS = 200000 }; // outlasts the Python between two ops; waking costs about 50 us in a VM
enum { BEGUN = 1 };

typedef struct {
    _Alignas(2 * CACHE_LINE) _Atomic uintptr_t mailbox; // 0, an errand, or that plus BEGUN
    _Atomic int senders_core;
    atomic_bool sleeps;
    pthread_mutex_t lock;
    pthread_cond_t woken;
} worker;

static worker workers[FC_MAX_THREADS - 1];
static _Atomic int started, core_budget = 1;
static atomic_bool is_starting, is_crowded;

void fc_set_core_budget(int cores) { core_budget = cores; }

void fc_expect_threads(int count) {
    if (is_crowded != (count > core_budget)) is_crowded = count > core_budget;
}

int64_t fc_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

// Yielding now and then lets the awaited thread run when it has been put on this core.
static void relax(unsigned spins) {
    if (spins % 512 == 0 || is_crowded) sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

// A worker that wakes to find its errand taken back spins again, since more are likely to follow.
static uintptr_t await_errand(worker *self) {
    for (;;) {
        const int64_t deadline = fc_nanoseconds() + SPIN_NANOSECONDS;
        for (unsigned spins = 1; spins % 64 || fc_nanoseconds() < deadline; spins++) {
            const uintptr_t errand = self->mailbox;
            if (errand) return errand;
            relax(spins);
        }
        pthread_mutex_lock(&self->lock);
        self->sleeps = true;
        while (self->sleeps && !self->mailbox) pthread_cond_wait(&self->woken, &self->lock);
        self->sleeps = false;
        pthread_mutex_unlock(&self->lock);
    }
}

static void *work(void *argument) {
    worker *self = argument;
    write_fp_mode(FP_DEFAULT_MODE);
    for (;;) {
        uintptr_t errand = await_errand(self);
        const int core = fc_current_core();
        if (core >= 0 && core == self->senders_core && !is_crowded) fc_leave_core(core);
        if (!atomic_compare_exchange_strong(&self->mailbox, &errand, errand + BEGUN)) continue;
        ((fc_errand *)errand)->run((fc_errand *)errand);
        atomic_store_explicit(&self->mailbox, 0, memory_order_release);
        fc_trim_scratch();
    }
    return NULL;
}

// Whether that worker exists. It may not if the system refuses, or if another thread is starting one.
static bool start(int number) {
    if (number < started) return true;
    if (atomic_exchange(&is_starting, true)) return false;
    if (number == started) {
        worker *new = &workers[number];
        pthread_t thread;
        new->mailbox = 0;
        new->sleeps = false;
        new->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER, new->woken = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
        if (fc_spawn(&thread, work, new) && !pthread_detach(thread)) started++;
    }
    is_starting = false;
    return number < started;
}

int fc_send_worker(fc_errand *errand, int first, int end) {
    for (int number = first; number < end && start(number); number++) {
        worker *chosen = &workers[number];
        __builtin_prefetch(chosen + 1, 1);
        if (!atomic_compare_exchange_strong(&chosen->mailbox, &(uintptr_t){0}, (uintptr_t)errand)) continue;
        const int core = fc_current_core();
        if (chosen->senders_core != core) chosen->senders_core = core;
        if (chosen->sleeps && atomic_exchange(&chosen->sleeps, false)) {
            pthread_mutex_lock(&chosen->lock);
            pthread_mutex_unlock(&chosen->lock);
            pthread_cond_signal(&chosen->woken);
        }
        return number;
    }
    return -1;
}

void fc_recall_worker(int number, fc_errand *errand) {
    _Atomic uintptr_t *mailbox = &workers[number].mailbox;
    uintptr_t found = *mailbox;
    if (found == (uintptr_t)errand && atomic_compare_exchange_strong(mailbox, &found, 0)) return;
    for (unsigned spins = 1; *mailbox == (uintptr_t)errand + BEGUN; spins++) {
        if (spins % 64 == 0) fc_interrupted(); // Only this thread can learn that the workers should stop.
        relax(spins);
    }
}

// A signal's handler may have forked in the middle of a job, which must then wait for nobody.
void fc_forget_workers(void) {
    for (int number = 0; number < started; number++) workers[number].mailbox = 0;
    started = 0;
    is_starting = false;
}
