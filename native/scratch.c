#include "native/scratch.h"

#include <stdlib.h>

#include "native/system.h"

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

// Not _Thread_local: glibc allocates that on a thread's first use, and ends the process if there is no memory.
static pthread_key_t blocks_key;
static bool has_key;

static void release(block *held) {
    fc_free_aligned(held->data);
    *held = (block){0};
}

static void release_all(void *blocks) {
    for (int kind = 0; blocks && kind < SCRATCH_KINDS; kind++) release((block *)blocks + kind);
    free(blocks);
}

__attribute__((constructor)) static void create_key(void) { has_key = !pthread_key_create(&blocks_key, release_all); }

static block *own_blocks(void) { return has_key ? pthread_getspecific(blocks_key) : NULL; }

static block *new_blocks(void) {
    block *blocks = has_key ? calloc(SCRATCH_KINDS, sizeof *blocks) : NULL;
    if (blocks && !pthread_setspecific(blocks_key, blocks)) return blocks;
    free(blocks);
    return NULL;
}

static void replace(block *held, int64_t bytes) {
    release(held);
    bytes = round_up(max_i64(bytes, 1), PAGE);
    held->data = fc_allocate_aligned(PAGE, (size_t)bytes);
    held->bytes = held->data ? bytes : 0;
}

void *fc_scratch(scratch_kind kind, int64_t bytes) {
    block *blocks = own_blocks();
    if (!blocks && !(blocks = new_blocks())) return NULL;
    block *held = &blocks[kind];
    if (!held->data || bytes > held->bytes) replace(held, bytes);
    // A reused block is larger than was asked for, which would hide an overrun from AddressSanitizer.
    ASAN_POISON_MEMORY_REGION(held->data, (size_t)held->bytes);
    ASAN_UNPOISON_MEMORY_REGION(held->data, (size_t)min_i64(bytes, held->bytes));
    return held->data;
}

void fc_trim_scratch(void) {
    block *blocks = own_blocks();
    for (int kind = 0; blocks && kind < SCRATCH_KINDS; kind++)
        if (blocks[kind].bytes > KEPT_BYTES) release(&blocks[kind]);
}

void *fc_set_scratch_aside(void) {
    block *blocks = own_blocks();
    if (blocks) pthread_setspecific(blocks_key, NULL);
    return blocks;
}

void fc_take_scratch_back(void *aside) {
    if (!aside) return;
    release_all(own_blocks());
    pthread_setspecific(blocks_key, aside);
}
