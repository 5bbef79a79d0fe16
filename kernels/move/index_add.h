#pragma once
#include "kernels/routine.h"

enum { BASE, INDICES, SOURCE, OUT };

#define add_sparsely FC_NAME(add_sparsely)
fc_status add_sparsely(const fc_frame *frame);
