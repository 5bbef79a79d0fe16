#include "native/scratch.h"

#include <pthread.h>
#include <stdlib.h>

#if __has_include(<sanitizer/asan_interface.h>)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, bytes) ((void)0)
#define ASAN_UNPOISON_MEMORY_REGION(address, bytes) ((void)0)
#endif

enum { PAGE = 4096, KEPT_BYTES = 16 << 20 };

typedef struct {
    void *data;
    int64_t bytes;
} block;

static _Thread_local block blocks[SCRATCH_KINDS];
static pthread_key_t exit_key;
static pthread_once_t exit_key_once = PTHREAD_ONCE_INIT;

static void release(block *held) {
    free(held->data);
    *held = (block){0};
}

static void release_all(void *thread_blocks) {
    for (int kind = 0; kind < SCRATCH_KINDS; kind++) release((block *)thread_blocks + kind);
}

static void create_exit_key(void) { pthread_key_create(&exit_key, release_all); }

static void replace(block *held, int64_t bytes) {
    pthread_once(&exit_key_once, create_exit_key);
    pthread_setspecific(exit_key, blocks);
    release(held);
    bytes = round_up(max_i64(bytes, 1), PAGE);
    held->data = aligned_alloc(PAGE, (size_t)bytes);
    held->bytes = held->data ? bytes : 0;
}

void *fc_scratch(scratch_kind kind, int64_t bytes) {
    block *held = &blocks[kind];
    if (!held->data || bytes > held->bytes) replace(held, bytes);
    // A reused block is larger than was asked for, which would hide an overrun from AddressSanitizer.
    ASAN_POISON_MEMORY_REGION(held->data, (size_t)held->bytes);
    ASAN_UNPOISON_MEMORY_REGION(held->data, (size_t)min_i64(bytes, held->bytes));
    return held->data;
}

void fc_trim_scratch(void) {
    for (int kind = 0; kind < SCRATCH_KINDS; kind++)
        if (blocks[kind].bytes > KEPT_BYTES) release(&blocks[kind]);
}
