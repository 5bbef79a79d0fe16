// Evenly spaced numbers. Each comes from its own index, so no error builds up. Integers wrap.
#include "kernels/integers/integers.h"

// An index is a block's start plus a 32-bit offset, which every instruction set can convert in vectors.
enum { BLOCK = 4096 };

#define FILL(T, value)                                                                                                 \
    do {                                                                                                               \
        typedef T LOOSE item;                                                                                          \
        item *to = (item *)out + first;                                                                                \
        for (int32_t at = 0; at < count; at++) to[at] = (T)(value);                                                    \
    } while (0)

static void fill_blocks(const void *job, int64_t begin, int64_t end, void *scratch) {
    const fc_arange_params p = *(const fc_arange_params *)((const fc_frame *)job)->params;
    void *out = operand(job, 0);
    for (int64_t first = begin * BLOCK; first < end * BLOCK; first += BLOCK) {
        const int32_t count = (int32_t)min_i64(BLOCK, p.count - first);
        const uint64_t step = (uint64_t)p.step, start = (uint64_t)p.start + (uint64_t)first * step;
        if (p.dtype == FC_I32)
            FILL(uint32_t, (uint32_t)start + (uint32_t)at * (uint32_t)step);
        else if (p.dtype == FC_I64)
            FILL(uint64_t, start + (uint64_t)at * step);
        else if (p.dtype == FC_F32)
            FILL(float, p.real_start + ((double)first + at) * p.real_step);
        else
            FILL(double, p.real_start + ((double)first + at) * p.real_step);
    }
}

fc_status FC_NAME(arange)(const fc_frame *frame) {
    const fc_arange_params *p = frame->params;
    return fc_parallel(fill_blocks, frame, ceil_div(p->count, BLOCK), traffic_cycles(2 * BLOCK * dtype_size(p->dtype)),
                       0);
}
