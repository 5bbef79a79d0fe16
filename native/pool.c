// Workers spin for a short while and then park. Each starts on its own share of the items, which keeps data
// in its cache from call to call, and then steals from the others. The caller works too, and never waits for
// a worker that has not joined. A caller that finds the pool in use runs its job alone.
#include "native/pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>

#include "native/fp_mode.h"
#include "native/scratch.h"
#include "native/system.h"

enum {
    SPIN_NANOSECONDS = 200000, // outlasts the Python between two ops; waking costs about 50 us in a VM
    CYCLES_PER_THREAD = 5000,  // a hand-over costs about 1,500 cycles on Zen 3
    CYCLES_PER_CHUNK = 20000,
    CHUNKS_PER_THREAD = 16,
    MOST_CYCLES_PER_CHUNK = 1000000, // an interrupt waits for a chunk, whose cost may be 30 times the estimate
};

// The gate holds a job number, whether that job still admits workers, and how many are inside.
#define GATE_INSIDE UINT64_C(0xFFFF)
#define GATE_OPEN UINT64_C(0x10000)
#define GATE_JOB_SHIFT 17

typedef struct {
    _Alignas(2 * CACHE_LINE) _Atomic int64_t next;
    int64_t end;
} share;

static struct {
    _Alignas(2 * CACHE_LINE) _Atomic uint64_t gate;
    _Atomic int threads, callers_core;
    _Atomic int callers_limit; // the most threads that the last caller may use, of which its job took `threads`
    fc_task task;
    const void *job;
    fc_watch *watch;
    int64_t chunk, scratch_bytes;

    _Alignas(2 * CACHE_LINE) atomic_bool taken;
    int started;
    _Atomic int parked;
    share shares[FC_MAX_THREADS];
} pool;

static pthread_mutex_t park_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t park_signal = PTHREAD_COND_INITIALIZER;
static _Atomic int default_threads = 1, core_budget = 1;

typedef void (*run_team)(void (*member)(void *), void *argument, unsigned threads, unsigned flags);
static bool is_forked; // GNU OpenMP would wait for threads that the child does not have.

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
void fc_set_core_budget(int cores) { core_budget = cores; }

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

// Yielding now and then lets the awaited thread run when it has been put on this core.
static void relax(unsigned spins) {
    if (spins % 512 == 0 || pool.callers_limit > core_budget) sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

static void leave_callers_core(void) {
    const int core = fc_current_core();
    if (core >= 0 && core == pool.callers_core && pool.callers_limit <= core_budget) fc_leave_core(core);
}

static void drain(int self, void *scratch) {
    int threads = pool.threads;
    for (int step = 0; step < threads; step++) {
        share *from = &pool.shares[(self + step) % threads];
        while (atomic_load_explicit(&from->next, memory_order_relaxed) < from->end) {
            if (fc_interrupted()) return;
            int64_t begin = atomic_fetch_add_explicit(&from->next, pool.chunk, memory_order_relaxed);
            if (begin < from->end) pool.task(pool.job, begin, min_i64(begin + pool.chunk, from->end), scratch);
        }
    }
}

static bool is_new(uint64_t gate, uint64_t seen) { return gate >> GATE_JOB_SHIFT != seen >> GATE_JOB_SHIFT; }

static uint64_t await_job(uint64_t seen, bool spin) {
    uint64_t gate;
    int64_t deadline = spin ? nanoseconds() + SPIN_NANOSECONDS : 0;
    for (unsigned spins = 1; spin && (spins % 64 || nanoseconds() < deadline); spins++) {
        if (is_new(gate = pool.gate, seen)) return gate;
        relax(spins);
    }
    pthread_mutex_lock(&park_lock);
    pool.parked++;
    while (!is_new(gate = pool.gate, seen)) pthread_cond_wait(&park_signal, &park_lock);
    pool.parked--;
    pthread_mutex_unlock(&park_lock);
    return gate;
}

static bool enter(uint64_t gate) {
    while (gate & GATE_OPEN)
        if (atomic_compare_exchange_weak(&pool.gate, &gate, gate + 1)) return true;
    return false;
}

// A worker that gets no memory leaves its share to the others.
static void help(int self) {
    void *scratch = fc_scratch(SCRATCH_TASK, pool.scratch_bytes);
    fc_set_watch(pool.watch ? &(fc_watch){.leader = pool.watch} : NULL);
    if (scratch && self < pool.threads) drain(self, scratch);
    fc_set_watch(NULL);
}

typedef struct {
    pthread_t caller;
    void *callers_scratch;
    _Atomic int joined;
} team;

static void work_in_team(void *argument) {
    team *members = argument;
    if (pthread_equal(pthread_self(), members->caller)) {
        drain(0, members->callers_scratch);
        return;
    }
    const uint64_t hosts_mode = read_fp_mode();
    write_fp_mode(FP_DEFAULT_MODE);
    help(++members->joined);
    write_fp_mode(hosts_mode);
    fc_trim_scratch();
}

static void *work(void *index) {
    int self = (int)(intptr_t)index;
    write_fp_mode(FP_DEFAULT_MODE);
    for (uint64_t gate = 0;;) {
        // Workers beyond a lowered limit must not burn a core.
        gate = await_job(gate, self < pool.callers_limit);
        if (self >= pool.threads) continue;
        leave_callers_core();
        if (!enter(gate)) continue;
        help(self);
        pool.gate--;
        fc_trim_scratch();
    }
    return NULL;
}

static void forget_workers(void) {
    park_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    park_signal = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    pool.gate = 0;
    pool.parked = pool.started = 0;
    pool.taken = false;
    is_forked = true;
}

__attribute__((constructor)) static void survive_fork(void) { fc_after_fork(forget_workers); }

// Returns how many threads there are to use, which is fewer if the system refuses more.
static int start_workers(int threads) {
    if (pool.started + 1 >= threads) return threads;
    for (pthread_t thread; pool.started + 1 < threads; pool.started++) {
        if (!fc_spawn(&thread, work, (void *)(intptr_t)(pool.started + 1))) break;
        pthread_detach(thread);
    }
    return pool.started + 1;
}

static void share_out(int threads, int64_t items) {
    for (int64_t thread = 0, begin = 0; thread < threads; thread++) {
        atomic_store_explicit(&pool.shares[thread].next, begin, memory_order_relaxed);
        pool.shares[thread].end = begin += items / threads + (thread < items % threads);
    }
    atomic_store_explicit(&pool.threads, threads, memory_order_relaxed);
}

static void open_job(int limit) {
    atomic_store_explicit(&pool.callers_limit, limit, memory_order_relaxed);
    atomic_store_explicit(&pool.callers_core, fc_current_core(), memory_order_relaxed);
    pool.gate += (UINT64_C(1) << GATE_JOB_SHIFT) + GATE_OPEN;
    if (pool.parked) {
        pthread_mutex_lock(&park_lock);
        pthread_mutex_unlock(&park_lock);
        pthread_cond_broadcast(&park_signal);
    }
}

static void close_job(void) {
    pool.gate &= ~GATE_OPEN; // It is shut already in a child that a signal's handler forked.
    for (unsigned spins = 1; pool.gate & GATE_INSIDE; spins++) {
        if (spins % 64 == 0) fc_interrupted(); // Only this thread can learn that the workers should stop.
        relax(spins);
    }
}

static int64_t longest_chunk(int64_t items, double cycles_per_item) {
    if ((double)items * cycles_per_item <= MOST_CYCLES_PER_CHUNK) return items;
    return max_i64((int64_t)(MOST_CYCLES_PER_CHUNK / cycles_per_item), 1);
}

static fc_status status_under(const fc_watch *watch) { return watch && watch->stopped ? FC_INTERRUPTED : FC_OK; }

fc_status fc_parallel(fc_task task, const void *job, int64_t items, double cycles_per_item, int64_t scratch_bytes) {
    if (items == 0) return FC_OK;
    void *scratch = scratch_bytes ? fc_scratch(SCRATCH_TASK, scratch_bytes) : NULL;
    if (scratch_bytes && !scratch) return FC_NO_MEMORY;

    double worthwhile = (double)items * cycles_per_item / CYCLES_PER_THREAD;
    const int limit = worthwhile < 2 ? 1 : fc_get_num_threads();
    int threads = (int)min_i64(limit, items);
    if (worthwhile < threads) threads = (int)worthwhile;
    fc_watch *watch = fc_get_watch();
    const int64_t longest = watch ? longest_chunk(items, cycles_per_item) : items;
    if (threads < 2 || status_under(watch) || atomic_exchange(&pool.taken, true)) {
        for (int64_t begin = 0; begin < items && !fc_interrupted(); begin += longest)
            task(job, begin, min_i64(begin + longest, items), scratch);
        return status_under(watch);
    }
    const run_team borrowed_team = is_forked ? NULL : (run_team)chosen(openmp_key);
    if (!borrowed_team) threads = start_workers(threads);
    pool.task = task;
    pool.job = job;
    pool.watch = watch;
    pool.scratch_bytes = scratch_bytes;
    pool.chunk = max_i64(ceil_div(items, threads * CHUNKS_PER_THREAD), (int64_t)(CYCLES_PER_CHUNK / cycles_per_item));
    pool.chunk = min_i64(pool.chunk, longest);
    share_out(threads, items);
    if (borrowed_team) {
        // GNU OpenMP ends the threads that a smaller team leaves out, so the team is always whole.
        borrowed_team(work_in_team, &(team){pthread_self(), scratch}, (unsigned)limit, 0);
    } else {
        open_job(limit);
        drain(0, scratch);
        close_job();
    }
    atomic_store_explicit(&pool.taken, false, memory_order_release);
    return status_under(watch);
}
