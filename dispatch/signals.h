// Runs C without the GIL, and Python's signal handlers meanwhile.
#pragma once
#include <Python.h>

#include "dispatch/call.h"

// `fc_call` and `fc_replay`, for a thread that holds the GIL. If a handler raises, the exception is left set, and they
// give FC_INTERRUPTED.
fc_status fc_call_from_python(int64_t routine, const fc_buffer *buffers, int64_t count, const void *params,
                              int64_t params_bytes, fc_error *error);
int64_t fc_replay_from_python(const int64_t *program, void *const *bases, int64_t *times, fc_error *error);

// Called once, on import. It gives -1 with an exception set if it fails.
int fc_find_main_thread(void);
