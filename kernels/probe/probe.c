// Loops that do one thing as fast as the CPU can, for the limits that fuelcpu-bench holds kernels against.
#include "kernels/routine.h"

enum { DATA, OUT };
enum { CHAINS = 12 }; // enough to hide the latency of an FMA, and few enough for 16 registers

// Each loop returns a value that needs all its work, and counts that work in operations or bytes.
typedef struct {
    double work, result;
} outcome;

static outcome multiply_floats(int64_t rounds) {
    vreal sums[CHAINS], total = splat(0), half = splat((real)0.5), step = splat((real)(rounds & 7));
    for (int chain = 0; chain < CHAINS; chain++) sums[chain] = splat((real)chain);
    for (int64_t round = 0; round < rounds; round++) {
        UNROLL
        for (int chain = 0; chain < CHAINS; chain++) sums[chain] = mul_add(sums[chain], half, step);
    }
    for (int chain = 0; chain < CHAINS; chain++) total += sums[chain];
    outcome done = {2.0 * LANES * CHAINS * (double)rounds, 0};
    for (int lane = 0; lane < LANES; lane++) done.result += total[lane];
    return done;
}

// Four products of bytes for each word. The sums are an operand too, so that no product can leave the loop.
FC_INLINE vi32 multiply_words(bool vnni, vi32 sums, vi32 factors) {
#if HAS_MIXED_BYTE_DOT
    if (vnni) return dot_u8_i8(sums, sums, factors);
#elif HAS_BYTE_DOT
    return dot_i8(sums, sums, factors);
#endif
    return dot_byte_pairs(sums, sums, factors);
}

FC_INLINE outcome multiply_bytes(bool vnni, int64_t rounds) {
    vi32 sums[CHAINS], total = {0}, factors = total + (int32_t)(rounds & 1);
    for (int chain = 0; chain < CHAINS; chain++) sums[chain] = total + chain;
    for (int64_t round = 0; round < rounds; round++) {
        UNROLL
        for (int chain = 0; chain < CHAINS; chain++) sums[chain] = multiply_words(vnni, sums[chain], factors);
    }
    for (int chain = 0; chain < CHAINS; chain++) total ^= sums[chain];
    outcome done = {2.0 * VECTOR_BYTES * CHAINS * (double)rounds, 0};
    for (int lane = 0; lane < VECTOR_BYTES / 4; lane++) done.result += total[lane];
    return done;
}

// Four streams, since one alone leaves the prefetchers short of the memory's bandwidth.
static outcome read_bytes(const char *data, int64_t bytes, int64_t rounds) {
    const int64_t stream_bytes = bytes / 4 / VECTOR_BYTES * VECTOR_BYTES;
    vu64 sums[4] = {{0}}, words;
    for (int64_t round = 0; round < rounds; round++)
        for (int64_t at = 0; at < stream_bytes; at += VECTOR_BYTES) {
            UNROLL
            for (int part = 0; part < 4; part++) {
                memcpy(&words, data + part * stream_bytes + at, VECTOR_BYTES);
                sums[part] += words;
            }
        }
    words = sums[0] + sums[1] + sums[2] + sums[3];
    outcome done = {4.0 * (double)stream_bytes * (double)rounds, 0};
    for (int lane = 0; lane < VECTOR_BYTES / 8; lane++) done.result += (double)words[lane];
    return done;
}

static void probe_parts(const void *job, int64_t begin, int64_t end, void *scratch) {
    const fc_frame *frame = job;
    const fc_probe_params *p = frame->params;
    const bool has_vnni = HAS_MIXED_BYTE_DOT && has_byte_dot();
    for (int64_t part = begin; part < end; part++) {
        const char *data = operand(frame, DATA);
        outcome done = p->part_bytes  ? read_bytes(data + part * p->part_bytes, p->part_bytes, p->rounds)
                       : !p->integers ? multiply_floats(p->rounds)
                       : has_vnni     ? multiply_bytes(true, p->rounds)
                                      : multiply_bytes(false, p->rounds);
        memcpy((char *)operand(frame, OUT) + part * (int64_t)sizeof done, &done, sizeof done);
    }
}

fc_status FC_NAME(probe)(const fc_frame *frame) {
    const fc_probe_params *p = frame->params;
    return fc_parallel(probe_parts, frame, p->parts, 1e9, 0);
}
