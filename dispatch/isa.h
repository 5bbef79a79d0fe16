// Everything that is compiled once for each instruction set, as seen from the door.
#pragma once
#include <stdbool.h>

#include "kernel_list.h"
#include "native/types.h"

typedef struct {
    fc_status (*run[FC_ROUTINE_COUNT])(const fc_frame *);
    int64_t panel_width, vector_bytes;
    bool int16_pays, (*rounding_pays)(void);
} fc_routines;

// The routines of the instruction set in use, for the f32 or the f64 working type.
const fc_routines *fc_active_routines(int wide);
