#include "native/cpu.h"

#include <stdatomic.h>

#include "native/system.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#define BIT(n) (1u << (n))

static bool has_all(uint32_t word, uint32_t bits) { return (word & bits) == bits; }

uint32_t fc_x86_features(const fc_x86_report *report) {
    const uint32_t fma_osxsave_avx_f16c = BIT(12) | BIT(27) | BIT(28) | BIT(29);
    const uint32_t avx512_f_dq_bw_vl = BIT(16) | BIT(17) | BIT(30) | BIT(31);
    // A hypervisor can report an extension whose registers the system does not save.
    const uint32_t ymm_state = 0x06, zmm_state = 0xE0;
    const uint32_t amd = 0x68747541; // "Auth", of AuthenticAMD

    if (!has_all(report->leaf1_ecx, fma_osxsave_avx_f16c) || !has_all(report->leaf7_ebx, BIT(5)) ||
        !has_all(report->xcr0, ymm_state))
        return 0;
    const uint32_t narrow = FC_HAS_AVX2 | (report->leaf7_1_eax & BIT(4) ? FC_HAS_AVX_VNNI : 0);
    if (!has_all(report->leaf7_ebx, avx512_f_dq_bw_vl) || !has_all(report->xcr0, zmm_state)) return narrow;
    return narrow | FC_HAS_AVX512 | (report->leaf7_ecx & BIT(11) ? FC_HAS_VNNI : 0) |
           (report->leaf7_1_eax & BIT(5) && report->leaf0_ebx == amd ? FC_HAS_BF16_DOT : 0);
}

uint32_t fc_cpu_features(void) {
#if defined(__x86_64__)
    fc_x86_report report = {0};
    uint32_t subleaves = 0, unused;
    __get_cpuid(0, &unused, &report.leaf0_ebx, &unused, &unused);
    __get_cpuid(1, &unused, &unused, &report.leaf1_ecx, &unused);
    __get_cpuid_count(7, 0, &subleaves, &report.leaf7_ebx, &report.leaf7_ecx, &unused);
    if (subleaves >= 1) __get_cpuid_count(7, 1, &report.leaf7_1_eax, &unused, &unused, &unused);
    if (report.leaf1_ecx & BIT(27)) __asm__ volatile("xgetbv" : "=a"(report.xcr0), "=d"(unused) : "c"(0));
    uint32_t features = fc_x86_features(&report);
#ifdef FC_EMULATE_AVX512
    if (features & FC_HAS_AVX2) features |= FC_HAS_AVX_VNNI | FC_HAS_AVX512 | FC_HAS_VNNI | FC_HAS_BF16_DOT;
#endif
    return features;
#elif defined(__aarch64__)
    return fc_arm_features();
#else
    return 0;
#endif
}

static _Atomic uint32_t enabled_features;

uint32_t fc_enabled_features(void) { return enabled_features; }
void fc_enable_features(uint32_t features) { enabled_features = features; }

int64_t fc_streaming_bytes(void) {
    static _Atomic int64_t threshold;
    // Servers report the whole socket's cache, of which a few cores can hold only a part.
    if (!threshold) threshold = clamp_i64(fc_last_cache_bytes(), 16 << 20, 32 << 20) * 3 / 8;
    return threshold;
}
