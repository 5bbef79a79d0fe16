// The ways of max pooling that need no staged patches.
#pragma once
#include "kernels/routine.h"

#define max_pool_pixels FC_NAME(max_pool_pixels)
#define max_pool_planes FC_NAME(max_pool_planes)

fc_status max_pool_pixels(const fc_frame *frame);

// It gives false for long strides, and for very short or very long rows.
bool max_pool_planes(const fc_frame *frame, fc_status *status);
