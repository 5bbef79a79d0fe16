#include "native/error.h"

#include <stdarg.h>
#include <stdio.h>

fc_status fc_fail(fc_error *error, fc_status status, int64_t buffer, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    error->buffer = buffer;
    vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    return status;
}
