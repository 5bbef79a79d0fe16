import ast
import inspect
from pathlib import Path

import numpy as np
import pytest

from fuelcpu import CpuStorageBytes, FuelError, byte_kernels
from fuelcpu.dispatch import Layout
from fuelcpu.dispatch._kernels import KERNELS, named_kernels
from tests.harness import ROOT, Inputs, assert_close, guarded, poisoned, run_python
from tests.kernel_samples import SAMPLES, data_dtype, result_like

NAMES = sorted(set(byte_kernels.__all__) - {"contiguize_cpu"})


def sample_call(name):
    """The arguments of a valid call by name, its output's name, and what that should hold."""
    kernel, key = named_kernels()[name]
    key = key or ("f32",)
    sample = SAMPLES.get(name, SAMPLES[kernel.op])(Inputs(data_dtype(key)), key)
    like = result_like(sample, key)
    target = poisoned(like) if sample.target is None else sample.target
    *inputs, output = (word.strip("*?") for word in kernel.buffers.split())
    storages = [CpuStorageBytes.borrow(guarded(x)) for x in sample.inputs]
    arguments = dict(zip(inputs, [storages] if kernel.buffers.startswith("*") else storages, strict=True))
    arguments |= {output: CpuStorageBytes.borrow(guarded(target, writable=True)), "dtype_size": like.itemsize}
    arguments |= sample.params | sample.implied
    return ({p: arguments[p] for p in inspect.signature(getattr(byte_kernels, name)).parameters}, output, like, sample)


@pytest.mark.parametrize("name", NAMES)
def test_each_kernel_agrees_with_the_reference(name):
    arguments, output, like, sample = sample_call(name)
    assert getattr(byte_kernels, name)(*arguments.values()) is None
    assert_close(arguments[output].as_slice(like.dtype).reshape(like.shape), sample.expected, slack=32)


@pytest.mark.parametrize("name", NAMES)
def test_each_buffer_must_have_its_exact_length(name):
    arguments, output, like, _ = sample_call(name)
    before = bytes(arguments[output].bytes())
    storages = {key: value for key, value in arguments.items() if isinstance(value, CpuStorageBytes)}
    for argument, storage in storages.items():
        # With one buffer, any whole number of elements is a valid call.
        for change in (-1, 1, 8) if len(storages) > 1 else (-1, 1) * (like.itemsize > 1):
            if argument != "position_bytes" or change < 0:
                with pytest.raises(FuelError, match=rf"{name}: .* holds \d+ bytes, expected"):
                    getattr(byte_kernels, name)(**{**arguments, argument: CpuStorageBytes.alloc(len(storage) + change)})
    assert arguments[output].bytes() == before


@pytest.mark.parametrize(
    "name", [next(iter(kernel.names())) for kernel in KERNELS if kernel.name and not kernel.allocates]
)
def test_absurd_sizes_are_refused(name):
    arguments, *_ = sample_call(name)
    kernel, _ = named_kernels()[name]
    sizes = [
        p.name for p in kernel.parameters if p.annotation.__metadata__[0].__name__ in ("size", "item_bytes", "sizes")
    ]
    for argument in set(sizes) & set(arguments):
        for size in (-1, 1 << 31, 1 << 62, 1 << 64, 1.5, None):
            value = size if isinstance(arguments[argument], int) else (size, *arguments[argument][1:])
            with pytest.raises(FuelError, match=f"{name}: "):
                getattr(byte_kernels, name)(**{**arguments, argument: value})


def test_sizes_whose_product_wraps_around_are_refused():
    empty = CpuStorageBytes()
    with pytest.raises(FuelError, match="too large to index"):
        byte_kernels.softmax_last_dim_f32(empty, empty, 1 << 31, 1 << 31)
    byte_kernels.softmax_last_dim_f32(empty, empty, 1 << 62, 0)


def test_a_batch_list_with_a_zero_is_an_empty_product():
    empty = CpuStorageBytes()
    assert byte_kernels.matmul_f32(empty, empty, empty, [0, 2], [0, 1], 3, 4, 5) is None


def test_wrong_kinds_of_argument():
    x = CpuStorageBytes.alloc(8)
    with pytest.raises(FuelError, match="add_f32: rhs is a ndarray, expected a CpuStorageBytes"):
        byte_kernels.add_f32(x, np.ones(2), x)
    with pytest.raises(FuelError, match=r"add_f32: missing .* 'out'"):
        byte_kernels.add_f32(x, x)
    with pytest.raises(FuelError, match="index_select_f32: out overlaps"):
        byte_kernels.index_select_f32(x, x, x, 1, 2, 2, 1)


@pytest.mark.parametrize("name", [name for name in NAMES if "_inplace_" in name])
def test_in_place_forms_have_the_bits_of_the_others(name):
    arguments, _, like, _ = sample_call(name)
    x = CpuStorageBytes.from_slice(Inputs(name.rpartition("_")[2]).special(1500))
    params, expected = list(arguments.values())[1:], CpuStorageBytes.alloc(1500 * like.itemsize)
    getattr(byte_kernels, name.replace("_inplace", ""))(x, expected, *params)
    getattr(byte_kernels, name)(x, *params)
    assert x.bytes() == expected.bytes()


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("pad_const_cpu", {"out_shape": (9, 4)}, "out_shape is"),
        ("pad_const_cpu", {"fill_bytes": b"abc"}, "fill_bytes holds 3 bytes, expected 4"),
        ("pad_backward_f32", {"mode_tag": 3}, "mode_tag is 3"),
        ("matmul_f32", {"rhs_batch_dims": (3,)}, "the batch shapes are"),
        ("matmul_f32", {"lhs_batch_dims": (1,)}, "lhs_batch_dims is"),
        ("matmul_f32", {"rhs_batch_dims": ()}, "rhs_batch_dims has 0 entries"),
        ("masked_fill_cpu", {"dtype_size": 0}, "dtype_size is 0"),
        ("clamp_inplace_f32", {"max": float("nan")}, "min is -1 and max is nan"),
        ("sum_reduce_f32", {"reduce_dims": [2, 0]}, "reduce_dims is"),
        ("sum_reduce_f32", {"reduce_dims": [0, 3]}, "reduce_dims is"),
        ("fused_softmax_cross_entropy_f32", {"reduction_tag": 3}, "reduction_tag is 3"),
        ("concat_cpu", {"input_dim_sizes": [2, 2]}, r"inputs\[0\] holds 96 bytes, expected 64"),
        ("causal_conv1d_f32", {"kernel": 0, "seq_in": 19}, "kernel is 0"),
        ("causal_conv1d_f32", {"seq_in": 20}, "seq_in is 20, expected 22"),
        ("ssd_chunk_scan_f32", {"chunk_size": 4}, "chunk_size is 4"),
        ("flash_attn_f32", {"hkv": 0}, "there are 0 KV heads"),
        ("flash_attn_f32", {"k_len": 10}, "k_len is 10"),
        ("flash_attn_backward_f32", {"which": "x"}, "which is 'x'"),
        ("conv2d_f32", {"out_shape": (2, 6, 5, 3)}, "the output's height is 5, expected 3"),
        ("conv_transpose2d_f32", {"out_shape": (2, 6, 11, 9)}, "the output's height is 11, expected 9 to 10"),
        ("conv2d_f32", {"stride": (0, 1)}, "stride is 0"),
        ("write_slice_cpu", {"ranges": [(3, 5), (2, 5)]}, "on axis 0"),
        ("write_slice_rotating_cpu", {"modulus": 0}, "modulus is 0"),
    ],
)
def test_a_broken_rule_is_named_and_changes_nothing(name, change, message):
    arguments, output, *_ = sample_call(name)
    before = bytes(arguments[output].bytes())
    with pytest.raises(FuelError, match=f"{name}: {message}"):
        getattr(byte_kernels, name)(**arguments | change)
    assert arguments[output].bytes() == before


def test_contiguize_follows_signed_strides_and_stays_inside():
    x = CpuStorageBytes.from_bytes(bytes(range(12)))
    assert list(byte_kernels.contiguize_cpu(x, Layout((2, 2, 2), (-3, 0, 1), 3), 2).bytes()[::2]) == [
        6,
        8,
        6,
        8,
        0,
        2,
        0,
        2,
    ]
    assert len(byte_kernels.contiguize_cpu(x, Layout((0, 5), (9, 9), 99), 2)) == 0
    for layout in (Layout((2,), (-3,), 2), Layout((2,), (3,), 3), Layout((), (), 6), Layout((3,), (1 << 61,))):
        with pytest.raises(FuelError, match="contiguize_cpu: "):
            byte_kernels.contiguize_cpu(x, layout, 2)


def test_the_stub_declares_every_kernel():
    package = Path(byte_kernels.__file__).parent
    stub = (
        run_python("import runpy; print(runpy.run_path('tools/generate_sources.py')['stub']())")
        if package.parent == ROOT
        else (package / "byte_kernels.pyi").read_text()
    )
    declared = {
        node.name: [a.arg for a in node.args.args] for node in ast.parse(stub).body if isinstance(node, ast.FunctionDef)
    }
    assert declared == {
        name: list(inspect.signature(getattr(byte_kernels, name)).parameters) for name in byte_kernels.__all__
    }
