#include "dispatch/call.h"

#include "dispatch/checks/check.h"
#include "dispatch/isa.h"
#include "native/fp_mode.h"
#include "native/scratch.h"

#define DEFINE_ENTRY(name)                                                                                             \
    static void check_##name(checker *c) { fc_check_##name(c, c->frame.params); }
#define LIST_ENTRY(name) [FC_ROUTINE_##name] = {check_##name, sizeof(fc_##name##_params)},

FC_ROUTINES(DEFINE_ENTRY)

static const struct {
    void (*check)(checker *);
    int64_t params_bytes;
} entries[] = {FC_ROUTINES(LIST_ENTRY)};

fc_status fc_call(int64_t routine, const fc_buffer *buffers, int64_t count, const void *params, int64_t params_bytes,
                  fc_error *error) {
    if (routine < 0 || routine >= FC_ROUTINE_COUNT)
        return fc_fail(error, FC_BAD_VALUE, -1, "there is no routine %" PRId64, routine);
    if (params_bytes != entries[routine].params_bytes)
        return fc_fail(error, FC_BAD_VALUE, -1, "the parameters hold %" PRId64 " bytes, expected %" PRId64,
                       params_bytes, entries[routine].params_bytes);
    for (int64_t slot = 0; slot < count; slot++)
        if (buffers[slot].view && !fc_takes_view(routine, slot, count, buffers[slot].view))
            return fc_fail(error, FC_NOT_DENSE, slot, "is not contiguous");
    checker c = {.frame = {buffers, count, params, error}};
    entries[routine].check(&c);
    if (c.status || !c.writes) return c.status;

    uint64_t host_mode = read_fp_mode();
    if (!is_default_fp_mode(host_mode)) write_fp_mode(FP_DEFAULT_MODE);
    fc_status status = fc_active_routines(c.wide)->run[routine](&c.frame);
    if (!is_default_fp_mode(host_mode)) write_fp_mode(host_mode);
    fc_trim_scratch();
    return status == FC_NO_MEMORY ? fc_fail(error, status, -1, "could not allocate scratch memory") : status;
}
