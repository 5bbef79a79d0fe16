#include "dispatch/digest.h"

#include "native/base.h"

enum {
    LANES = 8,
    SPANS_AHEAD = 24,   // short spans lie far apart, so their cache misses must overlap
    BYTES_AHEAD = 2048, // of each; the CPU's own prefetcher takes over in a longer one
};

// For a given word, no two states give the same result, and the reverse. So a change of one word always shows.
FC_INLINE uint64_t absorb(uint64_t state, uint64_t word) {
    const uint64_t product = (state ^ word) * UINT64_C(0x9E3779B97F4A7C15);
    return (product ^ product >> 29) * UINT64_C(0xBF58476D1CE4E5B9);
}

FC_INLINE void absorb_line(uint64_t *lanes, const char *line) {
#pragma GCC unroll 8
    for (int lane = 0; lane < LANES; lane++) {
        uint64_t word;
        memcpy(&word, line + lane * sizeof word, sizeof word);
        lanes[lane] = absorb(lanes[lane], word);
    }
}

FC_INLINE void prefetch_start(fc_span span) {
    for (int64_t at = 0; at < min_i64(span.bytes, BYTES_AHEAD); at += CACHE_LINE)
        __builtin_prefetch((const char *)span.address + at);
}

uint64_t fc_digest(const fc_span *spans, int64_t count) {
    uint64_t lanes[LANES] = {1, 2, 3, 4, 5, 6, 7, 8};
    const int64_t line = sizeof lanes;
    for (int64_t at = 0; at < min_i64(count, SPANS_AHEAD); at++) prefetch_start(spans[at]);
    for (int64_t at = 0; at < count; at++) {
        if (at + SPANS_AHEAD < count) prefetch_start(spans[at + SPANS_AHEAD]);
        const char *next = (const char *)spans[at].address;
        int64_t left = spans[at].bytes;
        for (; left >= line; left -= line, next += line) absorb_line(lanes, next);
        if (left > 0) absorb_line(lanes, memcpy((char[sizeof lanes]){0}, next, (size_t)left));
    }
    uint64_t digest = 0;
    for (int lane = 0; lane < LANES; lane++) digest = absorb(digest, lanes[lane]);
    return digest;
}
