#include <pthread/qos.h>
#include <stdio.h>
#include <string.h>
#include <sys/sysctl.h>

#include "native/cpu.h"
#include "native/system.h"
#include "native/threads.h"

// 0 if there is no such setting. It may have 32 bits or 64, and both kinds of Mac are little-endian.
static int64_t setting(const char *name) {
    int64_t value = 0;
    size_t bytes = sizeof value;
    return sysctlbyname(name, &value, &bytes, NULL, 0) ? 0 : value;
}

static bool is_efficiency_level(int level) {
    char key[48], name[64] = "";
    size_t bytes = sizeof name - 1;
    snprintf(key, sizeof key, "hw.perflevel%d.name", level);
    // Systems that do not name the levels have two, and the second is the efficiency cores.
    return sysctlbyname(key, name, &bytes, NULL, 0) ? level > 0 : strcmp(name, "Efficiency") == 0;
}

// A job waits for its slowest thread, so the efficiency cores are left out. A chip may have none, and two other levels.
int fc_count_own_cores(void) {
    int cores = 0;
    for (int level = 0; level < setting("hw.nperflevels"); level++) {
        char key[48];
        snprintf(key, sizeof key, "hw.perflevel%d.physicalcpu", level);
        if (!is_efficiency_level(level)) cores += (int)setting(key);
    }
    return cores;
}

// There is no affinity. This class of service is what sends a thread to the performance cores.
bool fc_spawn(pthread_t *thread, void *(*body)(void *), void *argument) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_set_qos_class_np(&attributes, QOS_CLASS_USER_INITIATED, 0);
    return fc_spawn_with(&attributes, thread, body, argument);
}

uintptr_t fc_stack_floor(void) {
    return (uintptr_t)pthread_get_stackaddr_np(pthread_self()) - pthread_get_stacksize_np(pthread_self());
}

int fc_current_core(void) { return -1; }
void fc_leave_core(int core) {}
void fc_prefer_huge_pages(void *first_page, size_t bytes) {}

uint32_t fc_arm_features(void) {
    return FC_HAS_NEON | (setting("hw.optional.arm.FEAT_I8MM") ? FC_HAS_BYTE_MATRICES : 0) |
           (setting("hw.optional.arm.FEAT_BF16") ? FC_HAS_BF16_DOT : 0);
}

int64_t fc_last_cache_bytes(void) { return max_i64(setting("hw.l3cachesize"), setting("hw.perflevel0.l2cachesize")); }
