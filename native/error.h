#pragma once
#include "native/types.h"

// Writes the message and returns `status`. `buffer` is the operand at fault, or -1.
fc_status fc_fail(fc_error *error, fc_status status, int64_t buffer, const char *format, ...)
    __attribute__((format(printf, 4, 5)));
