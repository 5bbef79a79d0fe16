"""`Routine`, `OpDef` and `WeightFormat`, and what is derived from them."""

import inspect
import typing

import numpy as np
import pytest

from fuelcpu import FuelError, check, ops, reference
from fuelcpu._core import routines
from fuelcpu._core.weight_formats import QUANTIZABLE
from fuelcpu.dispatch import KernelTable, Layout, default_table
from fuelcpu.dispatch._kernels import plain_kernel
from fuelcpu.dispatch._kernels.call import call_kernel
from fuelcpu.ops._registry import OPS
from fuelcpu.ops._runner import Planner
from fuelcpu.ops._samples import Draw
from tests.harness import Inputs, assert_close, assert_same_bits, replayed
from tests.test_dispatch import stored

SAMPLES = [pytest.param(op, x, id=f"{op.name} {x.variant}") for op in OPS.values() for x in op.samples]


def test_a_missing_parameter_is_an_error():
    with pytest.raises(KeyError, match="cumsum was given no inner, outer"):
        routines.CUMSUM.packet({"dtype": "f32", "length": 1})


@pytest.mark.parametrize("name", ops.__all__)
def test_an_ops_parameters_have_types_and_roles(name):
    op = OPS[name]
    assert typing.Any not in [
        p.annotation for p in inspect.signature(getattr(ops, name), eval_str=True).parameters.values()
    ]
    assert op.operands or name == "arange"
    assert op.writes == ("dest" if name.startswith("write_") else None)


def small_sizes(sample):
    return [size if name in ("k", "heads", "kv_heads") else min(size, 18) for name, size in sample.sizes.items()]


@pytest.mark.parametrize(("op", "sample"), SAMPLES)
def test_each_sample_traces_and_passes_the_checker(op, sample):
    operands, options = sample.arguments(Draw("f32"), small_sizes(sample))
    function = getattr(ops, op.name)

    def fresh():
        return [x.copy() if isinstance(x, np.ndarray) else x for x in operands]

    assert check.compare(op.name, function(*fresh(), **options), *operands, **options)
    if not op.makes_weight:
        got, expected = (f(*fresh(), **options) for f in (replayed(function), function))
        for ours, theirs in zip(*([x] if isinstance(x, np.ndarray) else x for x in (got, expected)), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-5 * np.abs(theirs).max() * bool(sample.weight))


@pytest.mark.parametrize(("op", "sample"), [x for x in SAMPLES if not x.values[0].makes_weight])
def test_a_repeated_call_is_not_planned_again(op, sample, monkeypatch):
    operands, options = sample.arguments(Draw("f32"), small_sizes(sample))
    if (at := sample.packed_operand) is not None:
        operands[at] = ops.pack(operands[at])
    options = {name: np.int64(x) if type(x) is int else x for name, x in options.items()}
    getattr(ops, op.name)(*operands, **options)
    planned, prepare = [], Planner.prepare
    monkeypatch.setattr(Planner, "prepare", lambda *args: planned.append(args[1]) or prepare(*args))
    getattr(ops, op.name)(*operands, **options)
    assert planned == []


def test_flops():
    x, w = np.ones((3, 4)), np.ones((5, 4))
    assert (OPS["linear"].flops(x, w), OPS["exp"].flops(x)) == (120, 0)


@pytest.mark.parametrize("format", QUANTIZABLE)
def test_a_format_has_the_geometry_of_its_weights(format):
    w = ops.quantize(Inputs("f32")(3, 256), format)
    assert w.data.shape == (3, w._coding.row_bytes())
    assert_same_bits(ops.dequantize(ops.pack(w)), ops.dequantize(w))
    assert_close(ops.dequantize(w), reference.dequantize(w), slack=4)


def test_a_routine_needs_no_preset_to_have_a_key():
    kernel, x, out = plain_kernel(routines.CUMSUM), stored(np.ones(3)), stored(np.zeros(3))
    assert ("f64", "f64") in kernel.keys
    call_kernel(
        "cumsum", kernel, ("f64",) * 2, {"input": x.bytes, "out": out.bytes}, {"outer": 1, "length": 3, "inner": 1}
    )
    assert out.bytes.as_slice("f64").tolist() == [1, 2, 3]


def test_an_entry_may_have_several_outputs():
    qkv = Inputs("f32")(3, 1, 2, 5, 8)
    expected = ops.attention(*qkv, 0.5, return_lse=True)
    outputs, layouts = [stored(np.zeros_like(x)) for x in expected], [Layout(x.shape) for x in (*qkv, *expected)]
    params = {"b": 1, "hq": 2, "hkv": 2, "sq": 5, "sk": 5, "d": 8, "k_len": 5, "softmax_scale": 0.5, "causal": False}
    default_table().run("flash_attn", [*map(stored, qkv)], outputs, layouts, params)
    assert [x.bytes.bytes() for x in outputs] == [x.tobytes() for x in expected]
    with pytest.raises(FuelError, match="got 2 outputs, expected 1"):
        default_table().run("neg", outputs[:1], outputs, layouts[2:])

    table, seen = KernelTable(), []
    table.register("split", ["f32"] * 3, lambda inputs, outputs, *_: seen.extend(outputs))
    table.run("split", [stored(qkv[0])], outputs, layouts[2:])
    assert seen == outputs


def test_options_that_are_equal_but_not_the_same():
    x = np.zeros((2, 2), np.float32)
    for _ in range(2):
        assert [np.signbit(ops.affine(x, -1, zero)[0, 0]) for zero in (0.0, -0.0)] == [False, True]
        assert ops.sum(x, (1,)).shape == (2,)
        assert [ops.cast(x, to).dtype.names for to in (np.dtype("i4"), np.dtype(("i4", "i2, i2")))] == [
            None,
            ("f0", "f1"),
        ]
        assert [ops.sum(x[:1], np.int8(axis)).shape for axis in (0, 1, -1)] == [(2,), (1,), (1,)]
        for axis in (1.0, np.float32(1), np.int32(1).view(np.float32), b"\1"):
            with pytest.raises(FuelError, match="expected an integer"):
                ops.sum(x, (axis,))
