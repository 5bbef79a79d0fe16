// Lets the host stop a long call.
#pragma once
#include "native/base.h"

typedef struct fc_watch {
    bool (*wants_stop)(struct fc_watch *); // asked now and then on the calling thread, where it may make calls itself
    struct fc_watch *leader;               // a worker has this instead: the watch of the call that it helps
    int64_t due;
    _Atomic bool stopped;
} fc_watch;

// The thread's watch, or NULL.
fc_watch *fc_get_watch(void);
void fc_set_watch(fc_watch *watch);

// Whether to give up the call. Once true, it stays so. It takes a few nanoseconds, and a task whose single items can
// take over 10 ms asks as it goes.
bool fc_interrupted(void);
