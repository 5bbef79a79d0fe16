project('fuelcpu', 'c', meson_version: '>=1.3',
        default_options: ['c_std=gnu11', 'buildtype=release', 'optimization=2', 'warning_level=2'])

py = import('python').find_installation(pure: false)
cc = meson.get_compiler('c')

# Results must not depend on where the compiler would fuse a multiply and an add.
add_project_arguments('-ffp-contract=off', '-fno-math-errno', '-fno-strict-aliasing', '-D_GNU_SOURCE',
                      cc.get_supported_arguments('-Wno-unused-parameter', '-Wno-missing-field-initializers',
                                                 '-Wno-psabi', '-Wno-pass-failed', '-fvect-cost-model=cheap'),
                      language: 'c')

generated = custom_target(
    'generated',
    output: ['kernel_list.h', 'binding.c', 'byte_kernels.pyi'],
    command: [py, '-B', files('tools/generate_sources.py'), '@OUTDIR@', '@DEPFILE@'],
    depfile: 'generated.d',
    install: true,
    install_dir: [false, false, py.get_install_dir() / 'fuelcpu'],
    install_tag: 'python-runtime',
)

# Compiled once, with no flags that an old CPU could lack.
baseline_sources = files(
    'dispatch/call.c',
    'dispatch/checks/attention.c',
    'dispatch/checks/check.c',
    'dispatch/checks/conv.c',
    'dispatch/checks/elementwise.c',
    'dispatch/checks/matmul.c',
    'dispatch/checks/move.c',
    'dispatch/checks/pool_engine.c',
    'dispatch/checks/probe.c',
    'dispatch/checks/quantized.c',
    'dispatch/checks/reduce.c',
    'dispatch/checks/rows.c',
    'dispatch/checks/scan.c',
    'dispatch/isa.c',
    'dispatch/module.c',
    'dispatch/replay.c',
    'dispatch/results.c',
    'native/cpu.c',
    'native/error.c',
    'native/indices.c',
    'native/pool.c',
    'native/scratch.c',
)

# Compiled for each instruction set.
byte_sources = files(
    'kernels/elementwise/broadcast.c',
    'kernels/elementwise/cast.c',
    'kernels/elementwise/select.c',
    'kernels/matmul/word_blocks.c',
    'kernels/move/gather.c',
    'kernels/move/indexed_rows.c',
    'kernels/move/join.c',
    'kernels/move/pad.c',
    'kernels/move/slices.c',
    'kernels/move/strided_copy.c',
    'kernels/pool_engine/batch_norm.c',
    'kernels/pool_engine/walks.c',
    'kernels/quantized/activations.c',
    'kernels/quantized/blocks.c',
    'kernels/quantized/nf4_codec.c',
    'kernels/quantized/nf4_matmul.c',
    'kernels/quantized/qmatmul.c',
    'kernels/quantized/quantize.c',
    'kernels/quantized/raw_rows.c',
)

# Compiled for each instruction set and working type.
arithmetic_sources = files(
    'dispatch/routines.c',
    'kernels/activate.c',
    'kernels/attention/attention.c',
    'kernels/attention/backward.c',
    'kernels/attention/band.c',
    'kernels/attention/few_rows.c',
    'kernels/attention/many_rows.c',
    'kernels/attention/operands.c',
    'kernels/conv/conv.c',
    'kernels/conv/direct.c',
    'kernels/conv/filters.c',
    'kernels/conv/max_pool.c',
    'kernels/conv/taps.c',
    'kernels/conv/weight_gradient.c',
    'kernels/conv/windows.c',
    'kernels/conv/winograd.c',
    'kernels/convert.c',
    'kernels/elementwise/map.c',
    'kernels/matmul/cached.c',
    'kernels/matmul/dots.c',
    'kernels/matmul/float_blocks.c',
    'kernels/matmul/matmul.c',
    'kernels/matmul/micro.c',
    'kernels/matmul/pack.c',
    'kernels/matmul/panels.c',
    'kernels/move/index_add.c',
    'kernels/move/pad_backward.c',
    'kernels/probe/probe.c',
    'kernels/reduce/arg_extreme.c',
    'kernels/reduce/cumsum.c',
    'kernels/reduce/max_backward.c',
    'kernels/reduce/reduce.c',
    'kernels/rows/cross_entropy.c',
    'kernels/rows/norm.c',
    'kernels/rows/norm_backward.c',
    'kernels/rows/rope.c',
    'kernels/rows/softmax.c',
    'kernels/scan/causal_conv.c',
)

# Compiled for each instruction set, in f64 alone.
wide_sources = files('kernels/scan/selective.c', 'kernels/scan/ssd.c', 'kernels/scan/ssd_steps.c')

isas = {'generic': []}
if host_machine.cpu_family() == 'x86_64'
    # Generic tuning would split every unaligned 32-byte access in two.
    avx2 = ['-mavx2', '-mfma', '-mf16c', '-mtune=skylake']
    avx512 = avx2 + ['-mavx512f', '-mavx512dq', '-mavx512bw', '-mavx512vl']
    if get_option('emulate_avx512')
        add_project_arguments('-DFC_EMULATE_AVX512', language: 'c')
        avx512 = avx2 + ['-include', meson.current_source_dir() / 'tests/emulation/avx512.h']
    endif
    isas += {'avx2': avx2, 'avx512': avx512}
elif host_machine.cpu_family() == 'aarch64'
    isas += {'neon': ['-march=armv8.2-a+dotprod']}
endif

only_isa = get_option('only_isa')
if only_isa != ''
    add_project_arguments('-DFC_ONLY_ISA=' + only_isa, language: 'c')
    isas = {only_isa: isas[only_isa]}
endif

libraries = []
foreach isa, flags : isas
    precompiled = isa.startswith('avx') and not get_option('emulate_avx512') ? 'native/precompiled/intrinsics.h' : []
    foreach wide, sources : {'0': arithmetic_sources + byte_sources, '1': arithmetic_sources + wide_sources}
        libraries += static_library(
            isa + wide, sources, generated[0],
            c_args: flags + ['-DFC_ISA=' + isa, '-DFC_ISA_' + isa.to_upper(), '-DFC_WIDE=' + wide],
            c_pch: precompiled, pic: true, gnu_symbol_visibility: 'hidden',
        )
    endforeach
endforeach

numpy_headers = run_command(py, '-c', 'import numpy; print(numpy.get_include())', check: true).stdout().strip()

# The module lies beside the package, so that `import fuelcpu` also works from the checkout's root.
py.extension_module(
    '_fuelcpu_native', baseline_sources, generated[0], generated[1],
    c_args: ['-isystem', numpy_headers],
    link_with: libraries,
    dependencies: [dependency('threads'), cc.find_library('m', required: false)],
    limited_api: '3.11',
    install: true,
)

install_subdir('fuelcpu', install_dir: py.get_install_dir(), install_tag: 'python-runtime',
               exclude_directories: ['__pycache__', '_kernel_list/__pycache__', 'bench/__pycache__',
                                     'check/__pycache__', 'dispatch/__pycache__', 'graph/__pycache__',
                                     'ops/__pycache__', 'pool/__pycache__', 'reference/__pycache__'])
