project('fuelcpu', meson_version: '>=1.3',
        default_options: ['c_std=gnu11', 'buildtype=release', 'optimization=2', 'warning_level=2'])

system = host_machine.system()
has_compiler = add_languages('c', native: false, required: system != 'windows')
# MSVC lacks the vector extensions, and gcc misaligns AVX registers on Windows' stack.
if system == 'windows' and not (has_compiler and meson.get_compiler('c').get_id() == 'clang'
                                and meson.get_compiler('c').get_define('__MINGW32__') != '')
    error('On Windows, fuelcpu needs clang for MinGW. Install LLVM-MinGW, as with ',
          '"winget install MartinStorsjo.LLVM-MinGW.UCRT", and set CC=clang. Or install the wheel.')
endif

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

# Naming the table of routines makes a new routine's files be looked for.
glob = [py, '-c', 'import glob, sys; print(*sorted(f for g in sys.argv[2:] for f in glob.glob(g, recursive=True)))',
        files('fuelcpu/_core/routines.py')]
found = {}
foreach name, patterns : {'baseline': ['dispatch/**/*.c', 'native/*.c'], 'kernels': ['kernels/**/*.c']}
    found += {name: run_command(glob, patterns, check: true).stdout().replace('\\', '/').split()}
endforeach

# Kernels are compiled for each instruction set and working type, except that these need just one type.
f32_only = [
    'kernels/elementwise/broadcast.c', 'kernels/elementwise/cast.c', 'kernels/elementwise/select.c',
    'kernels/integers/', 'kernels/matmul/integer_blocks.c', 'kernels/matmul/pairs.c',
    'kernels/move/gather.c', 'kernels/move/indexed_rows.c', 'kernels/move/join.c',
    'kernels/move/pad.c', 'kernels/move/slices.c', 'kernels/move/strided_copy.c', 'kernels/pool_engine/',
    'kernels/attention/int16.c',
    'kernels/matmul/int16.c',
    'kernels/quantized/',
]
f64_only = ['kernels/matmul/matrix_unit.c', 'kernels/reduce/variance.c', 'kernels/scan/selective.c', 'kernels/scan/ssd']

sources_by_type = {}
foreach wide, excluded : {'0': f64_only, '1': f32_only}
    sources = ['dispatch/routines.c']
    foreach path : found['kernels']
        wanted = true
        foreach start : excluded
            wanted = wanted and not path.startswith(start)
        endforeach
        sources += wanted ? path : []
    endforeach
    sources_by_type += {wide: sources}
endforeach

# The rest is compiled once, with no flags that an old CPU could lack.
baseline_sources = ['native/system/@0@.c'.format(system in ['linux', 'darwin', 'windows'] ? system : 'other')]
baseline_sources += system == 'windows' ? [] : 'native/system/posix.c'
foreach path : found['baseline']
    baseline_sources += path == 'dispatch/routines.c' ? [] : path
endforeach

baseline_arguments = []

isas = {'generic': []}
if host_machine.cpu_family() == 'x86_64'
    # Generic tuning would split every unaligned 32-byte access in two.
    avx2 = ['-mavx2', '-mfma', '-mf16c', '-mtune=skylake']
    avx512 = avx2 + ['-mavx512f', '-mavx512dq', '-mavx512bw', '-mavx512vl', '-mprfchw']
    if get_option('emulate_avx512')
        add_project_arguments('-DFC_EMULATE_AVX512', language: 'c')
        avx512 = avx2 + ['-include', meson.current_source_dir() / 'tests/emulation/avx512.h']
    endif
    isas += {'avx2': avx2, 'avx512': avx512}
elif host_machine.cpu_family() == 'aarch64'
    isas += {'neon': system == 'darwin' ? [] : ['-march=armv8.2-a+dotprod']}  # Every Arm Mac has SDOT.
endif

if get_option('simulate_threads')
    baseline_arguments += '-DFC_SIMULATE_THREADS'
endif

only_isa = get_option('only_isa')
if only_isa != ''
    add_project_arguments('-DFC_ONLY_ISA=' + only_isa, language: 'c')
    isas = {only_isa: isas[only_isa]}
endif

libraries = []
foreach isa, flags : isas
    precompiled = isa.startswith('avx') and not get_option('emulate_avx512') ? 'native/precompiled/intrinsics.h' : []
    foreach wide, sources : sources_by_type
        libraries += static_library(
            isa + wide, sources, generated[0],
            c_args: flags + ['-DFC_ISA=' + isa, '-DFC_ISA_' + isa.to_upper(), '-DFC_WIDE=' + wide],
            c_pch: precompiled, pic: true, gnu_symbol_visibility: 'hidden',
        )
    endforeach
endforeach

# The module lies beside the package, so that `import fuelcpu` also works from the checkout's root.
module_sources = [baseline_sources, generated[0], generated[1]]
needs = [dependency('threads'), cc.find_library('m', required: false), cc.find_library('dl', required: false)]
if system == 'windows'
    needs = [declare_dependency(link_args: ['-Wl,-Bstatic', '-lpthread', '-Wl,-Bdynamic'])]
endif
target = get_option('target_python')
if target == ''
    numpy_headers = run_command(py, '-c', 'import numpy; print(numpy.get_include())', check: true).stdout().strip()
    py.extension_module('_fuelcpu_native', module_sources, c_args: [baseline_arguments, '-isystem', numpy_headers],
                        link_with: libraries, dependencies: needs, limited_api: '3.11', install: true)
else
    shared_library(
        '_fuelcpu_native', module_sources, name_prefix: '', name_suffix: system == 'windows' ? 'pyd' : 'abi3.so',
        c_args: ['-DPy_LIMITED_API=0x030B0000', '-isystem', target / 'include', '-isystem', target / 'include/python3.11',
                 '-isystem', target / 'site/numpy/_core/include'],
        link_args: {'windows': target / 'libs/python3.lib', 'darwin': '-Wl,-undefined,dynamic_lookup'}.get(system, []),
        link_with: libraries, dependencies: needs, gnu_symbol_visibility: 'hidden', override_options: ['b_lundef=false'],
        install: true, install_dir: py.get_install_dir(), install_tag: 'python-runtime',
    )
endif

install_subdir('fuelcpu', install_dir: py.get_install_dir(), install_tag: 'python-runtime',
               exclude_directories: ['__pycache__', '_compiler/__pycache__', '_core/__pycache__', 'bench/__pycache__',
                                     'check/__pycache__', 'check/_explore/__pycache__', 'check/_functions/__pycache__',
                                     'check/_judge/__pycache__', 'check/_rules/__pycache__', 'dispatch/__pycache__',
                                     'dispatch/_kernels/__pycache__', 'graph/__pycache__',
                                     'ops/__pycache__', 'pool/__pycache__', 'reference/__pycache__',
                                     '_runtime/__pycache__', '_compiler/passes/__pycache__',
                                     '_loading/__pycache__', 'torch/__pycache__', 'torch/_aten/__pycache__',
                                     'onnx/__pycache__', 'onnx/_rules/__pycache__'])
