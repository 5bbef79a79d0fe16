#include "native/stack.h"

#include "native/system.h"

enum {
    NEEDED_BYTES = 192 << 10, // tests/test_limits.py runs every op on little more
    ASKED = 1,                // keeps a floor that is not known from being 0
};

static pthread_key_t floor_key;
static bool has_key;

__attribute__((constructor)) static void create_key(void) { has_key = !pthread_key_create(&floor_key, NULL); }

bool fc_stack_is_short(void) {
    if (!has_key) return false;
    uintptr_t lowest = (uintptr_t)pthread_getspecific(floor_key);
    if (!lowest) pthread_setspecific(floor_key, (void *)(lowest = fc_stack_floor() | ASKED));
    return (uintptr_t)__builtin_frame_address(0) - lowest < NEEDED_BYTES;
}
