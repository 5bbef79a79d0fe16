// The caller of a job works too, and never waits for a worker that has not begun. Callers that run at the same time
// each get an equal part of the cores.
#include "native/fp_mode.h"
#include "native/job.h"
#include "native/scratch.h"
#include "native/system.h"

enum {
    CYCLES_PER_THREAD = 5000, // a hand-over costs about 1,500 cycles on Zen 3
    CYCLES_PER_CHUNK = 20000,
    CHUNKS_PER_THREAD = 16,
    MOST_CYCLES_PER_CHUNK = 1000000, // an interrupt waits for a chunk, whose cost may be 30 times the estimate
    LONG_CYCLES_PER_THREAD = 200000,
    OPENMP_SPIN_NANOSECONDS = 10000000,
};

typedef void (*run_team)(void (*member)(void *), void *argument, unsigned threads, unsigned flags);

static struct {
    _Alignas(2 * CACHE_LINE) _Atomic int callers; // that are inside a job of several threads
    _Alignas(2 * CACHE_LINE) _Atomic int64_t last_shared;
    int forks; // GNU OpenMP would wait for threads that a child does not have.
} pool;

static void after_fork(void) {
    pool.callers = 0;
    pool.forks++;
    fc_forget_workers();
}

__attribute__((constructor)) static void survive_fork(void) { fc_after_fork(after_fork); }

static int fair_threads(const job *j) { return (int)clamp_i64(j->cores / max_i64(pool.callers, 1), 1, j->threads); }

// A thread that gets no memory leaves its share to the others. So does one whose core another caller is owed.
static void help(const job *j, int self) {
    void *scratch = fc_scratch(SCRATCH_TASK, j->scratch_bytes);
    fc_set_watch(j->watch ? &(fc_watch){.leader = j->watch} : NULL);
    int64_t begin, end;
    for (int distance = 0; scratch && !fc_interrupted() && take_chunk(j, self, &distance, &begin, &end);) {
        j->task(j->context, begin, end, scratch);
        if (j->is_long && self >= fair_threads(j)) break;
    }
    fc_set_watch(NULL);
}

static void run_share(fc_errand *errand) {
    const share *own = (share *)errand;
    help(own->whole, (int)(own - own->whole->shares));
}

static void send_workers(job *j, int wanted) {
    for (int worker = -1; j->sent < wanted; j->shares[j->sent++].worker = worker)
        if ((worker = fc_send_worker(&j->shares[j->sent].errand, worker + 1, j->cores - 1)) < 0) return;
}

static void lead(job *j, void *scratch, bool takes_workers) {
    int64_t begin, end;
    for (int distance = 0; !fc_interrupted() && take_chunk(j, 0, &distance, &begin, &end);) {
        j->task(j->context, begin, end, scratch);
        if (takes_workers && j->is_long && j->sent < j->threads) send_workers(j, fair_threads(j));
    }
}

typedef struct {
    job *whole;
    pthread_t caller;
    void *callers_scratch;
    _Atomic int joined;
} team;

static void work_in_team(void *argument) {
    team *members = argument;
    if (pthread_equal(pthread_self(), members->caller)) {
        lead(members->whole, members->callers_scratch, false);
        return;
    }
    const int self = ++members->joined;
    if (self >= members->whole->threads) return;
    const uint64_t hosts_mode = read_fp_mode();
    write_fp_mode(FP_DEFAULT_MODE);
    help(members->whole, self);
    write_fp_mode(hosts_mode);
    fc_trim_scratch();
}

// Each caller would have a whole team of OpenMP's, which spins between jobs. So callers that meet take our workers.
static run_team team_to_borrow(int callers) {
    if (!fc_chosen_openmp() || pool.forks) return NULL;
    if (callers > 1) pool.last_shared = fc_nanoseconds();
    const int64_t last = pool.last_shared;
    return last && fc_nanoseconds() - last < OPENMP_SPIN_NANOSECONDS ? NULL : (run_team)fc_chosen_openmp();
}

static void run_on_threads(job *j, int limit, void *scratch) {
    const int forks = pool.forks, callers = ++pool.callers;
    const run_team borrowed_team = team_to_borrow(callers);
    if (borrowed_team) {
        // GNU OpenMP ends the threads that a smaller team leaves out, so the team is always whole.
        borrowed_team(work_in_team, &(team){j, pthread_self(), scratch}, (unsigned)limit, 0);
    } else {
        fc_expect_threads(callers > 1 ? (int)max_i64(j->cores, callers) : limit);
        send_workers(j, fair_threads(j));
        lead(j, scratch, true);
        for (int at = 1; at < j->sent; at++) fc_recall_worker(j->shares[at].worker, &j->shares[at].errand);
    }
    if (forks == pool.forks) pool.callers--;
}

static int64_t longest_chunk(int64_t items, double cycles_per_item) {
    if ((double)items * cycles_per_item <= MOST_CYCLES_PER_CHUNK) return items;
    return max_i64((int64_t)(MOST_CYCLES_PER_CHUNK / cycles_per_item), 1);
}

static fc_status status_under(const fc_watch *watch) { return watch && watch->stopped ? FC_INTERRUPTED : FC_OK; }

fc_status fc_parallel(fc_task task, const void *context, int64_t items, double cycles_per_item, int64_t scratch_bytes) {
    if (items == 0) return FC_OK;
    void *scratch = scratch_bytes ? fc_scratch(SCRATCH_TASK, scratch_bytes) : NULL;
    if (scratch_bytes && !scratch) return FC_NO_MEMORY;

    const double cycles = (double)items * cycles_per_item, worthwhile = cycles / CYCLES_PER_THREAD;
    const int limit = worthwhile < 2 ? 1 : fc_get_num_threads();
    int threads = (int)min_i64(limit, items);
    if (worthwhile < threads) threads = (int)worthwhile;
    fc_watch *watch = fc_get_watch();
    const int64_t longest = watch ? longest_chunk(items, cycles_per_item) : items;
    share *shares =
        threads < 2 || status_under(watch) ? NULL : fc_scratch(SCRATCH_JOB, threads * (int64_t)sizeof(share));
    if (!shares) {
        for (int64_t begin = 0; begin < items && !fc_interrupted(); begin += longest)
            task(context, begin, min_i64(begin + longest, items), scratch);
        return status_under(watch);
    }
    job j = {task, context, watch, .scratch_bytes = scratch_bytes, .threads = threads, .shares = shares, .sent = 1};
    j.cores = (int)max_i64(limit, fc_default_threads()), j.is_long = cycles >= LONG_CYCLES_PER_THREAD * threads;
    j.chunk = max_i64(ceil_div(items, threads * CHUNKS_PER_THREAD), (int64_t)(CYCLES_PER_CHUNK / cycles_per_item));
    j.chunk = min_i64(j.chunk, longest);
    for (int64_t thread = 0, begin = 0; thread < threads; begin = shares[thread++].end)
        shares[thread] = (share){{run_share}, &j, begin, begin + items / threads + (thread < items % threads)};
#ifdef FC_SIMULATE_THREADS
    fc_simulate(&j, scratch);
    return status_under(watch);
#endif
    run_on_threads(&j, limit, scratch);
    return status_under(watch);
}
