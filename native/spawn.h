// Starts our own threads.
#pragma once
#include <pthread.h>

#include "native/base.h"

// The thread has stack enough for any routine, takes no signals, and may run on all the process's cores.
bool fc_spawn(pthread_t *thread, void *(*body)(void *), void *argument);
