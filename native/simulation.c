// For bench/many_cores.py. Each chunk is timed, and goes to the imaginary thread that is free first.
#include "native/job.h"

#ifdef FC_SIMULATE_THREADS
enum { MOST_LOGGED = 1 << 16 };

// In nanoseconds: when a job started, how long it took here, the sum of its chunks, and its busiest thread's.
__attribute__((visibility("default"))) int64_t fc_simulated_jobs[MOST_LOGGED][4], fc_simulated_count;

void fc_simulate(const job *j, void *scratch) {
    static int64_t clocks[FC_MAX_THREADS];
    static int distances[FC_MAX_THREADS];
    const int64_t start = fc_nanoseconds();
    int64_t latest = 0, work = 0, begin, end;
    for (int thread = 0; thread < j->threads; thread++) clocks[thread] = distances[thread] = 0;
    for (int left = j->threads; left > 0;) {
        int free = 0;
        for (int thread = 1; thread < j->threads; thread++) free = clocks[thread] < clocks[free] ? thread : free;
        if (!take_chunk(j, free, &distances[free], &begin, &end)) {
            clocks[free] = INT64_MAX, left--;
            continue;
        }
        const int64_t before = fc_nanoseconds();
        j->task(j->context, begin, end, scratch);
        const int64_t took = fc_nanoseconds() - before;
        work += took, latest = max_i64(latest, clocks[free] += took);
    }
    if (fc_simulated_count < MOST_LOGGED) {
        int64_t *entry = fc_simulated_jobs[fc_simulated_count++];
        entry[0] = start, entry[1] = fc_nanoseconds() - start, entry[2] = work, entry[3] = latest;
    }
}
#endif
