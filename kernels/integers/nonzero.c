// The places of the flags that are set. Each part of the flags is counted, and then writes its own rows.
#include "kernels/integers/integers.h"

enum { MOST_PARTS = 256, LEAST_PART = 4096 };

typedef struct {
    const fc_frame *frame;
    int64_t count, part;
    int64_t *rows; // each part's count, and then its first row
} plan;

static void count_parts(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    const uint8_t *flags = operand(job->frame, 0);
    for (int64_t part = begin; part < end; part++) {
        const int64_t last = min_i64((part + 1) * job->part, job->count);
        int64_t found = 0, at = part * job->part;
        for (; at + LEAST_PART <= last; at += LEAST_PART) {
            uint16_t some = 0;
            for (int within = 0; within < LEAST_PART; within++) some += flags[at + within] != 0;
            found += some;
        }
        for (; at < last; at++) found += flags[at] != 0;
        job->rows[part] = found;
    }
}

// A bit for each of the eight flags from `at` that is set, or for each of those before `last`.
FC_INLINE uint64_t set_bytes(const uint8_t *flags, int64_t at, int64_t last) {
    const uint64_t low_bits = UINT64_C(0x7F7F7F7F7F7F7F7F);
    uint64_t bytes = 0;
    if (last - at >= 8)
        memcpy(&bytes, flags + at, 8);
    else
        memcpy(&bytes, flags + at, (size_t)(last - at));
    return (((bytes & low_bits) + low_bits) | bytes) & ~low_bits;
}

static void write_parts(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    const fc_nonzero_params *p = job->frame->params;
    const int64_t inner = p->rank - 1, last = min_i64(end * job->part, job->count);
    const int64_t last_row = min_i64(job->rows[end], p->size);
    typedef int64_t LOOSE item;
    item *out = operand(job->frame, 1);
    int64_t place[FC_MAX_RANK], line = 0, line_end = 0, row = job->rows[begin];
    for (int64_t first = begin * job->part; first < last; first += 8) {
        for (uint64_t set = set_bytes(operand(job->frame, 0), first, last); set; set &= set - 1, row++) {
            if (row >= last_row) return;
            const int64_t at = first + __builtin_ctzll(set) / 8;
            if (at >= line_end) {
                int64_t rest = at / p->shape[inner];
                line = rest * p->shape[inner], line_end = line + p->shape[inner];
                for (int64_t axis = inner - 1; axis >= 0; axis--)
                    place[axis] = rest % p->shape[axis], rest /= p->shape[axis];
            }
            place[inner] = at - line;
            for (int64_t axis = 0; axis <= inner; axis++) {
                out[row * p->rank + axis] = place[axis];
                __asm__(""); // or the compiler turns the loop into a call
            }
        }
    }
}

fc_status FC_NAME(nonzero)(const fc_frame *frame) {
    const fc_nonzero_params *p = frame->params;
    int64_t rows[MOST_PARTS + 1], total = 0;
    plan job = {frame, frame->buffers[0].bytes, .rows = rows};
    job.part = round_up(job.count / MOST_PARTS + 1, LEAST_PART);
    const int64_t parts = ceil_div(job.count, job.part);
    const fc_status status = fc_parallel(count_parts, &job, parts, traffic_cycles(job.part), 0);
    if (status) return status;
    for (int64_t part = 0; part <= parts; part++) {
        const int64_t found = part < parts ? rows[part] : 0;
        rows[part] = total, total += found;
    }
    if (total < p->size)
        memset((char *)operand(frame, 1) + total * p->rank * 8, 0xFF, (size_t)((p->size - total) * p->rank * 8));
    return fc_parallel(write_parts, &job, parts, (double)job.part / 4 + 8.0 * (double)total / (double)(parts + 1), 0);
}
