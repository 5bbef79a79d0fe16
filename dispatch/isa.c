// The choice of instruction set, and the layout of packed weights, which depends on it.
#include "dispatch/isa.h"

#include "dispatch/call.h"
#include "kernels/weight_layout.h"
#include "native/base.h"
#include "native/cpu.h"

// X(name, the compilation that it runs, the features that it needs)
#if defined(__x86_64__)
#define EACH_ISA(X)                                                                                                    \
    X(generic, generic, 0)                                                                                             \
    X(avx2, avx2, FC_HAS_AVX2)                                                                                         \
    X(avxvnni, avx2, FC_HAS_AVX2 | FC_HAS_AVX_VNNI)                                                                    \
    X(avx512, avx512, FC_HAS_AVX512)                                                                                   \
    X(avx512vnni, avx512, FC_HAS_AVX512 | FC_HAS_VNNI)                                                                 \
    X(avx512bf16, avx512, FC_HAS_AVX512 | FC_HAS_VNNI | FC_HAS_BF16_DOT)
#elif defined(__aarch64__)
#define EACH_ISA(X)                                                                                                    \
    X(generic, generic, 0)                                                                                             \
    X(neon, neon, FC_HAS_NEON)                                                                                         \
    X(neoni8mm, neon, FC_HAS_NEON | FC_HAS_BYTE_MATRICES)                                                              \
    X(neonbf16, neon, FC_HAS_NEON | FC_HAS_BYTE_MATRICES | FC_HAS_BF16_DOT)
#else
#define EACH_ISA(X) X(generic, generic, 0)
#endif

#ifdef FC_ONLY_ISA
#define ROUTINES(built, type) FC_PASTE(fc_routines, FC_ONLY_ISA, type)
#else
#define ROUTINES(built, type) FC_PASTE(fc_routines, built, type)
#endif

#define DECLARE_ISA(name, built, needs) extern const fc_routines ROUTINES(built, f32), ROUTINES(built, f64);
#define LIST_ISA(name, built, needs) {#name, needs, {&ROUTINES(built, f32), &ROUTINES(built, f64)}},

EACH_ISA(DECLARE_ISA)

static const struct {
    const char *name;
    uint32_t needs;
    const fc_routines *routines[2];
} isas[] = {EACH_ISA(LIST_ISA)};

static _Atomic int active;

const char *fc_isa_name(int index) { return (size_t)index < sizeof isas / sizeof *isas ? isas[index].name : NULL; }

int fc_isa_runs_with(int index, uint32_t features) {
    return fc_isa_name(index) && (isas[index].needs & features) == isas[index].needs;
}

int fc_get_isa(void) { return active; }

void fc_set_isa(int index) {
    if (!fc_isa_runs_with(index, fc_cpu_features())) return;
    active = index;
    fc_enable_features(isas[index].needs);
}

const fc_routines *fc_active_routines(int wide) { return isas[active].routines[wide]; }
int64_t fc_panel_width(fc_dtype dtype) { return fc_active_routines(dtype == FC_F64)->panel_width; }
int64_t fc_vector_bytes(void) { return fc_active_routines(0)->vector_bytes; }
int fc_rounding_pays(void) { return fc_active_routines(0)->rounding_pays(); }
int fc_int16_pays(void) { return fc_active_routines(0)->int16_pays; }

int64_t fc_quantized_panel_width(fc_product product) {
    if (product == FC_BY_QMATMUL) return fc_vector_bytes() / 4;
    return product == FC_BY_BLOCKWISE_MATMUL ? fc_vector_bytes() : fc_panel_width(FC_F32);
}

int fc_can_pair_channels(int64_t inputs) { return can_pair_channels(inputs); }
int64_t fc_int16_words(int64_t k, int64_t block_size) { return int16_words(k, block_size); }
