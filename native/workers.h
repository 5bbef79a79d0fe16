// The pool's own threads. Each waits on a mailbox of its own, so handing out work and waiting for its end never make
// many threads fight over one cache line. A worker spins for a short while, and then sleeps.
#pragma once
#include "native/base.h"
#include "native/threads.h"

// What a worker is asked to do. It lies at an even address.
typedef struct fc_errand {
    void (*run)(struct fc_errand *);
} fc_errand;

// Gives the errand to the first idle worker from `first` and before `end`, which is started if need be. Returns its
// number, or -1.
int fc_send_worker(fc_errand *errand, int first, int end);

// Takes the errand back, or waits for its end if the worker has begun.
void fc_recall_worker(int worker, fc_errand *errand);

// A caller says how many threads are about to be busy, its own included.
void fc_expect_threads(int count);

// In a forked child there are no workers.
void fc_forget_workers(void);

int64_t fc_nanoseconds(void);
int fc_default_threads(void);
uintptr_t fc_chosen_openmp(void);
