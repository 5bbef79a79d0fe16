// Tells whether memory has changed. cffi reads this file too.
#pragma once
#include "native/types.h"

typedef struct {
    uintptr_t address;
    int64_t bytes;
} fc_span;

// A hash of the bytes in the spans, in order. It is no defence against contents that were made to collide.
// The caller vouches for the addresses.
uint64_t fc_digest(const fc_span *spans, int64_t count);
