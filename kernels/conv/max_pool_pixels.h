#pragma once
#include "kernels/routine.h"

#define max_pool_pixels FC_NAME(max_pool_pixels)

fc_status max_pool_pixels(const fc_frame *frame);
