// Runs a compiled plan: a flat list of calls, each of which still goes through the door and its checks.
#include <stdlib.h>

#include "dispatch/call.h"
#include "native/error.h"
#include "native/indices.h"
#include "native/interrupt.h"
#include "native/workers.h"

enum { MOST_PATCHED_BYTES = 2048 };

// fuelcpu/_compiler/encode.py writes a program, as one block of 64-bit words that may be copied anywhere. A segment of
// it is the number of its nodes, and then for each node the distance in words from there to its lowering, and its
// values.
typedef struct {
    int64_t base, offset; // base 0 is address 0
} value;

// Nodes that are alike share a lowering. It is followed by its steps, and a step by its parameters, its patches and
// its operands.
typedef struct {
    int64_t values, steps;
} lowering;

typedef struct {
    int64_t routine, operands, patches, params_bytes;
} step;

typedef struct {
    int64_t slot, offset; // slot -1 is address 0
} place;

// A dense one has a rank of 0. Any other is followed by its shape and its strides.
typedef struct {
    place start;
    int64_t bytes, item_bytes, rank;
} operand;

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

// Leaves `*next` at the step after it.
static fc_status run_step(const step **next, memory m, fc_buffer *buffers, fc_view *views, fc_error *error) {
    const step *s = *next;
    const void *params = s + 1;
    const patch *patches = (const patch *)((const int64_t *)params + ceil_div(s->params_bytes, 8));
    const operand *x = (const operand *)(patches + s->patches);
    for (int64_t at = 0; at < s->operands; at++) {
        const int64_t *shape = (const int64_t *)(x + 1);
        views[at] = (fc_view){x->rank, x->item_bytes, shape, shape + x->rank};
        buffers[at] = (fc_buffer){address_of(&x->start, m), x->bytes, x->rank ? &views[at] : NULL};
        x = (const operand *)(shape + 2 * x->rank);
    }
    *next = (const step *)x;
    if (s->routine == FC_USER_ROUTINE) return call_user(params, buffers, s->operands, error);

    int64_t patched[MOST_PATCHED_BYTES / 8];
    if (s->patches) params = memcpy(patched, params, (size_t)min_i64(s->params_bytes, sizeof patched));
    for (const patch *p = patches; p < patches + s->patches; p++)
        if (__builtin_add_overflow(index_at(p->dtype, address_of(&p->source, m), 0), p->addend, &patched[p->field / 8]))
            return fc_fail(error, FC_BAD_VALUE, -1, "a position does not fit 64 bits");
    return fc_call(s->routine, buffers, s->operands, params, s->params_bytes, error);
}

static fc_status run_step_of_many_operands(const step **next, memory m, fc_error *error) {
    const int64_t count = (*next)->operands;
    fc_buffer *buffers = malloc((size_t)count * (sizeof(fc_buffer) + sizeof(fc_view)));
    if (!buffers) return fc_fail(error, FC_NO_MEMORY, -1, "out of memory");
    const fc_status status = run_step(next, m, buffers, (fc_view *)(buffers + count), error);
    free(buffers);
    return status;
}

int64_t fc_replay(const int64_t *segment, void *const *bases, int64_t *times, fc_error *error) {
    const int64_t *node = segment + 1;
    int64_t index = 0;
    for (int64_t nodes = segment[0]; nodes > 0; nodes--) {
        const lowering *lowered = (const lowering *)(node + node[0]);
        const memory m = {(const value *)(node + 1), bases};
        const step *s = (const step *)(lowered + 1);
        for (int64_t left = lowered->steps; left > 0; left--, index++) {
            if (fc_interrupted()) return index << 8 | FC_INTERRUPTED;
            if (times) times[index] = fc_nanoseconds();
            fc_buffer buffers[FC_MAX_BUFFERS];
            fc_view views[FC_MAX_BUFFERS];
            const fc_status status = s->operands > FC_MAX_BUFFERS ? run_step_of_many_operands(&s, m, error)
                                                                  : run_step(&s, m, buffers, views, error);
            if (status) return index << 8 | status;
        }
        node = (const int64_t *)(m.values + lowered->values);
    }
    if (times) times[index] = fc_nanoseconds();
    return 0;
}
