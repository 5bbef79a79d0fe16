// Runs a compiled plan: a flat list of calls, each of which still goes through the door and its checks.
#include <stdlib.h>
#include <time.h>

#include "dispatch/call.h"
#include "native/error.h"
#include "native/indices.h"
#include "native/interrupt.h"

enum { USER_ROUTINE = -1, MOST_PATCHED_BYTES = 2048 };

// fuelcpu/graph/_program.py writes a program: the number of nodes, the address of each one's lowering, and then the
// values of each in turn.
typedef struct {
    int64_t base, offset; // base 0 is address 0
} value;

// fuelcpu/graph/_lowering.py writes the rest, which alike nodes share. A lowering is followed by its steps, and a step
// by its operands and its patches.
typedef struct {
    int64_t values, steps;
} lowering;

typedef struct {
    int64_t routine, operands, patches, params_bytes, params;
} step;

typedef struct {
    int64_t slot, offset, bytes, view; // slot -1 is address 0
} place;

typedef struct {
    const value *values;
    void *const *bases;
} memory;

// An integer in memory, plus `addend`, becomes the parameter at byte `field`.
typedef struct {
    place source;
    int64_t dtype, addend, field;
} patch;

typedef struct {
    int32_t (*function)(void **data, int64_t *bytes, const double *values);
    double values[];
} user_params;

static void *address_of(const place *at, memory m) {
    const value start = at->slot < 0 ? (value){0} : m.values[at->slot];
    return (void *)((uintptr_t)(start.base ? m.bases[start.base - 1] : NULL) + (uintptr_t)(start.offset + at->offset));
}

static fc_status call_user(const user_params *p, const fc_buffer *buffers, int64_t count, fc_error *error) {
    void *data[count];
    int64_t bytes[count];
    for (int64_t at = 0; at < count; at++) data[at] = buffers[at].data, bytes[at] = buffers[at].bytes;
    fc_watch *watch = fc_get_watch();
    fc_set_watch(NULL); // The kernel may take the GIL, and make calls of its own.
    int32_t returned = p->function(data, bytes, p->values);
    fc_set_watch(watch);
    return returned ? fc_fail(error, FC_BAD_VALUE, -1, "the kernel returned %d, expected 0", (int)returned) : FC_OK;
}

static fc_status run_step(const step *s, memory m, fc_buffer *buffers, fc_error *error) {
    const place *operands = (const place *)(s + 1);
    const patch *patches = (const patch *)(operands + s->operands);
    const void *params = (const void *)(uintptr_t)s->params;
    for (int64_t at = 0; at < s->operands; at++)
        buffers[at] = (fc_buffer){address_of(&operands[at], m), operands[at].bytes,
                                  (const fc_view *)(uintptr_t)operands[at].view};
    if (s->routine == USER_ROUTINE) return call_user(params, buffers, s->operands, error);

    int64_t patched[MOST_PATCHED_BYTES / 8];
    if (s->patches) params = memcpy(patched, params, (size_t)min_i64(s->params_bytes, sizeof patched));
    for (const patch *p = patches; p < patches + s->patches; p++)
        if (__builtin_add_overflow(index_at(p->dtype, address_of(&p->source, m), 0), p->addend, &patched[p->field / 8]))
            return fc_fail(error, FC_BAD_VALUE, -1, "a position does not fit 64 bits");
    return fc_call(s->routine, buffers, s->operands, params, s->params_bytes, error);
}

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

int64_t fc_replay(const int64_t *program, void *const *bases, int64_t *times, fc_error *error) {
    memory m = {(const value *)(program + 1 + program[0]), bases};
    int64_t index = 0;
    for (int64_t node = 1; node <= program[0]; node++) {
        const lowering *lowered = (const lowering *)(uintptr_t)program[node];
        const step *s = (const step *)(lowered + 1);
        for (int64_t left = lowered->steps; left > 0; left--, index++) {
            if (fc_interrupted()) return index << 8 | FC_INTERRUPTED;
            if (times) times[index] = nanoseconds();
            fc_buffer few[FC_MAX_BUFFERS];
            fc_buffer *buffers = s->operands > FC_MAX_BUFFERS ? malloc((size_t)s->operands * sizeof *buffers) : few;
            fc_status status =
                buffers ? run_step(s, m, buffers, error) : fc_fail(error, FC_NO_MEMORY, -1, "out of memory");
            if (buffers != few) free(buffers);
            if (status) return index << 8 | status;
            s = (const step *)((const patch *)((const place *)(s + 1) + s->operands) + s->patches);
        }
        m.values += lowered->values;
    }
    if (times) times[index] = nanoseconds();
    return 0;
}
