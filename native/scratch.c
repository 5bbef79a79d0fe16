#include "native/scratch.h"

#include <pthread.h>
#include <stdlib.h>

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

void *fc_scratch(scratch_kind kind, int64_t bytes) {
    block *held = &blocks[kind];
    if (held->data && bytes <= held->bytes) return held->data;
    pthread_once(&exit_key_once, create_exit_key);
    pthread_setspecific(exit_key, blocks);
    release(held);
    bytes = round_up(max_i64(bytes, 1), PAGE);
    held->data = aligned_alloc(PAGE, (size_t)bytes);
    held->bytes = held->data ? bytes : 0;
    return held->data;
}

void fc_trim_scratch(void) {
    for (int kind = 0; kind < SCRATCH_KINDS; kind++)
        if (blocks[kind].bytes > KEPT_BYTES) release(&blocks[kind]);
}
