#include "dispatch/call.h"

#include "dispatch/checks/check.h"
#include "dispatch/isa.h"
#include "native/fp_mode.h"
#include "native/scratch.h"
#include "native/stack.h"
#include "native/system.h"
#include "native/threads.h"

#define DEFINE_ENTRY(name)                                                                                             \
    static void check_##name(checker *c) { fc_check_##name(c, c->frame.params); }
#define LIST_ENTRY(name) [FC_ROUTINE_##name] = {check_##name, sizeof(fc_##name##_params)},

FC_ROUTINES(DEFINE_ENTRY)

static const struct {
    void (*check)(checker *);
    int64_t params_bytes;
} entries[] = {FC_ROUTINES(LIST_ENTRY)};

FC_NOINLINE fc_status check_and_run(int64_t routine, fc_frame frame) {
    for (int64_t slot = 0; slot < frame.count; slot++)
        if (frame.buffers[slot].view && !fc_takes_view(routine, slot, frame.count, frame.buffers[slot].view))
            return fc_fail(frame.error, FC_NOT_DENSE, slot, "is not contiguous");
    checker c = {.frame = frame};
    entries[routine].check(&c);
    if (c.status || !c.writes) return c.status;

    uint64_t host_mode = read_fp_mode();
    if (!is_default_fp_mode(host_mode)) write_fp_mode(FP_DEFAULT_MODE);
    fc_status status = fc_active_routines(c.wide)->run[routine](&c.frame);
    if (!is_default_fp_mode(host_mode)) write_fp_mode(host_mode);
    fc_trim_scratch();
    return status == FC_NO_MEMORY ? fc_fail(frame.error, status, -1, "could not allocate scratch memory") : status;
}

typedef struct {
    int64_t routine;
    fc_frame frame;
    int threads;
    fc_status status;
} errand;

static void *run_errand(void *context) {
    errand *e = context;
    // OpenMP would start a new team for this thread, so it takes only the caller's count.
    fc_choose_threads((fc_thread_choice){e->threads});
    e->status = check_and_run(e->routine, e->frame);
    return NULL;
}

FC_COLD fc_status run_on_new_thread(errand e) {
    pthread_t thread;
    if (!fc_spawn(&thread, run_errand, &e))
        return fc_fail(e.frame.error, FC_NO_MEMORY, -1, "this thread's stack is too small, and no other could start");
    pthread_join(thread, NULL);
    return e.status;
}

fc_status fc_call(int64_t routine, const fc_buffer *buffers, int64_t count, const void *params, int64_t params_bytes,
                  fc_error *error) {
    if (routine < 0 || routine >= FC_ROUTINE_COUNT)
        return fc_fail(error, FC_BAD_VALUE, -1, "there is no routine %" PRId64, routine);
    if (params_bytes != entries[routine].params_bytes)
        return fc_fail(error, FC_BAD_VALUE, -1, "the parameters hold %" PRId64 " bytes, expected %" PRId64,
                       params_bytes, entries[routine].params_bytes);
    const fc_frame frame = {buffers, count, params, error};
    return fc_stack_is_short() ? run_on_new_thread((errand){routine, frame, fc_get_num_threads()})
                               : check_and_run(routine, frame);
}
