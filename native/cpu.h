// What this CPU and its operating system can run. cffi reads this file too.
#pragma once
#include <stdint.h>

enum {
    FC_HAS_AVX2 = 1,     // with FMA and F16C
    FC_HAS_AVX512 = 2,   // F, DQ, BW and VL
    FC_HAS_VNNI = 4,     // that of AVX-512
    FC_HAS_BF16_DOT = 8, // not on Intel, where it is slower than widening and FMA
    FC_HAS_NEON = 16,    // with SDOT
    FC_HAS_AVX_VNNI = 32,
    FC_HAS_BYTE_MATRICES = 64, // Arm's i8mm
};

// The CPUID and XGETBV words that decide the features.
typedef struct {
    uint32_t leaf1_ecx, leaf7_ebx, leaf7_ecx, leaf7_1_eax, xcr0, leaf0_ebx;
} fc_x86_report;

uint32_t fc_x86_features(const fc_x86_report *report);
uint32_t fc_cpu_features(void);

// The features of the instruction set in use, which may be fewer than the CPU's.
uint32_t fc_enabled_features(void);
void fc_enable_features(uint32_t features);

// Outputs above this size are written around the caches.
int64_t fc_streaming_bytes(void);
