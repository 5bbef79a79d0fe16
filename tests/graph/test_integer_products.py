"""The exact product of codes with zero points, and the rewrites that lead to it."""

import numpy as np
import pytest

import fuelcpu
from fuelcpu import QuantizedWeight, ops
from fuelcpu._compiler.integer_products import INTEGER_LINEAR
from tests.harness import assert_same_bits, guarded, replayed

SIZES = [(1, 1, 1), (2, 7, 65), (3, 64, 129), (17, 130, 31), (18, 1029, 200), (70, 67, 140)]


def codes_of(rng, dtype, *shape, near=None):
    """Of the whole range, or mostly near one code."""
    limits = np.iinfo(dtype)
    if near is None:
        return rng.integers(limits.min, limits.max + 1, shape).astype(dtype)
    return (near + 12 * rng.standard_t(2, shape)).clip(limits.min, limits.max).astype(dtype)


@pytest.mark.emulated
@pytest.mark.parametrize(("dtype", "zero"), [("u8", 0), ("u8", 131), ("u8", 255), ("i8", -128), ("i8", 5)])
def test_sums_are_exact(dtype, zero, every_level):
    rng, kind = np.random.default_rng(0), np.dtype(f"{dtype[0]}1")
    for at, (m, k, n) in enumerate(SIZES):
        x, w = codes_of(rng, kind, m, k, near=zero if at % 2 else None), codes_of(rng, np.int8, n, k)
        w_zero, offsets = codes_of(rng, np.int8, n).astype(np.int32), rng.integers(-(2**31), 2**31, n, np.int32)
        expected = (x.astype(int) - zero) @ (w.astype(int) - w_zero[:, None]).T + offsets
        plain = QuantizedWeight.from_int8(w, np.ones(n, np.float32))
        for weight, threads in [(plain, 1), (ops.pack(plain), 1), (ops.pack(plain), 3)]:
            fuelcpu.set_num_threads(threads)
            given = {"w_zero": guarded(w_zero), "offsets": guarded(offsets)}
            got = INTEGER_LINEAR.body(guarded(x), weight, dtype, np.float32(zero), **given)
            assert_same_bits(got, expected.astype(np.int32))


@pytest.mark.emulated
def test_floats_are_quantised_and_finished_as_separate_steps_would(every_level):
    rng, scale = np.random.default_rng(0), np.float32(0.25)
    for m, k, n in SIZES:
        # Many lie halfway between two codes, and some beyond them all.
        x, w = np.float32(rng.integers(-400, 400, (m, k)) / 8), codes_of(rng, np.int8, n, k)
        scales, bias, residual = (rng.standard_normal(shape, np.float32) for shape in (n, n, (m, n)))
        sums = ((np.rint(x / scale) + 77).clip(0, 255).astype(int) - 77) @ w.astype(int).T
        weight = ops.pack(QuantizedWeight.from_int8(w, np.ones(n, np.float32)))
        finishing = {"scales": scales, "bias": bias, "activation": "silu", "residual": guarded(residual)}
        got = INTEGER_LINEAR.body(guarded(x), weight, "u8", np.float32(77), scale, **finishing)
        assert_same_bits(got, ops.silu(np.float32(sums) * scales + bias + residual))


def test_a_spelled_out_quantised_layer_is_one_step():
    rng = np.random.default_rng(0)
    w, scales = codes_of(rng, np.int8, 40, 24), rng.uniform(0.01, 0.02, 24).astype(np.float32)
    scale, zero = np.array(0.03, np.float32), np.array(100, np.float32)

    def layer(x):
        codes = ops.cast(ops.clamp(ops.add(ops.round(ops.div(x, scale)), zero), 0, 255), "u8")
        values = ops.mul(ops.sub(ops.cast(codes, "f32"), zero), scale)
        return ops.relu(ops.matmul(values, ops.mul(ops.cast(w, "f32"), scales)))

    x = rng.standard_normal((9, 40), np.float32)
    assert [step.op for step in replayed(layer).plan(x).steps] == ["integer_linear"]
    np.testing.assert_allclose(replayed(layer)(x), layer(x), atol=1e-4)
