// Kernels keep tiles on the stack, of which a host's thread may have as little as 32 KiB.
#pragma once
#include "native/base.h"

// Whether this thread has too little left for the greediest routine.
bool fc_stack_is_short(void);
