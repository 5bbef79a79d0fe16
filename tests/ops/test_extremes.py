"""Values near the ends of the range, and options that have short cuts."""

import numpy as np
import pytest

import fuelcpu
from fuelcpu import FuelTypeError, check, ops, reference
from tests.harness import Inputs, assert_close, assert_same_bits, replayed, to_dtype, wide


@pytest.mark.emulated
@pytest.mark.parametrize("width", [5, 4096, 40_000])
@pytest.mark.parametrize(("dtype", "powers"), [("f32", (60, 120, -100)), ("bf16", (120,)), ("f64", (1000, -900))])
def test_a_norm_does_not_depend_on_its_rows_scale(dtype, powers, width, isa):
    new = Inputs(dtype)
    x, grad = new(3, width), new(3, width)
    for power in powers:
        scales = np.array([[2.0**power], [1], [2.0**power]])
        scaled = to_dtype(wide(x) * scales, dtype)
        for name in ("rms_norm", "layer_norm"):
            expected = getattr(reference, name)(x, eps=0)
            assert_close(getattr(ops, name)(scaled, eps=0), expected, slack=16)
            fuelcpu.set_num_threads(4)
            in_place = scaled[:1].copy()
            assert_close(getattr(ops, name)(in_place, eps=0, out=in_place), expected[:1], slack=16)
            gradient = to_dtype(wide(getattr(ops, f"{name}_backward")(scaled, grad, 0)) * scales, dtype)
            assert_close(
                gradient, getattr(reference, f"{name}_backward")(x, grad, 0), slack=2048 if dtype == "bf16" else 64
            )


def test_a_norm_of_huge_values_is_one():
    signs = np.tile(np.float32([1, -1]), 2048)
    for norm in (ops.rms_norm, ops.layer_norm):
        assert_close(norm(signs * np.float32(1e18)), wide(signs), slack=8)


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", ["f32", "f64", "f16"])
@pytest.mark.parametrize("exponent", [-4, -3, -2.5, -2, -1.5, -1, -0.5, 0.5, 1, 1.5, 2, 2.5, 3, 3.5, 4, 5])
def test_a_small_exponent_is_as_good_as_any(exponent, dtype, isa):
    new = Inputs(dtype)
    bits = new.rng.integers(0, 256, 20_000 * new(1).itemsize, np.uint8).view(new(1).dtype)
    x = np.concatenate([bits, new.special(99), to_dtype([-0.0, -np.inf], dtype)])
    with np.errstate(all="ignore"):
        expected = np.power(x.astype(np.longdouble), np.full(x.shape, exponent, np.longdouble)).astype(np.float64)
    got = ops.pow(x, exponent)
    assert_close(got, expected, ulps=4)
    assert (np.signbit(got) == np.signbit(expected))[~np.isnan(expected)].all()
    assert_same_bits(replayed(lambda x: ops.neg(ops.pow(x, exponent)))(x[-101:]), ops.neg(got[-101:]))


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_a_special_value_does_not_change_its_neighbours(dtype, isa):
    new = Inputs(dtype)
    x, y, odd = new(400, scale=20), new.special(400), new.mask(400)
    for special in (-np.inf, np.inf, np.nan, -1e4, 0):
        mixed = to_dtype(np.where(odd, special, x), dtype)
        for name, more in [("exp", ()), ("sin", ()), ("cos", ()), ("rem", (y,))]:
            got = getattr(ops, name)(mixed, *more)
            assert_close(got, getattr(reference, name)(mixed, *more), ulps=6)
            assert_same_bits(got[~odd], getattr(ops, name)(x, *more)[~odd])


def test_clamp_takes_one_bound():
    x = np.float32([-2, 0.5, 3, np.nan])
    for bounds in ({"min": 0}, {"max": 1}, {"min": None, "max": 1}):
        np.testing.assert_array_equal(ops.clamp(x, **bounds), np.clip(x, bounds.get("min"), bounds.get("max")))
        assert check.compare("clamp", ops.clamp(x, **bounds), x, **bounds).verdict == "pass"


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("axis", [0, 1, -2, 2])
def test_softmax_takes_any_axis(name, axis):
    x, op = Inputs("f32")(3, 70, 9), getattr(ops, name)
    expected = np.exp(wide(x)) / np.exp(wide(x)).sum(axis, keepdims=True)
    assert_close(op(x, axis), expected if name == "softmax" else np.log(expected), slack=8)
    assert_same_bits(replayed(lambda x: op(x, axis=axis))(x), op(x, axis))
    assert check.compare(name, op(x, axis), x, axis).verdict == "pass"
    assert check.compare(name, op(x, (axis + 1) % 3), x, axis).verdict == "fail"


def test_masked_elements_are_refused():
    masked = np.ma.array([1.0, 2, 1000], mask=[0, 0, 1])
    for given in (masked, [masked], [1.0, np.ma.masked]):
        with pytest.raises(FuelTypeError, match="masked elements"):
            ops.sum(given)
    assert ops.sum(np.ma.array([1.0, 2])) == 3


@pytest.mark.skipif(np.dtype(np.longdouble).itemsize == 8, reason="there is no wider type")
def test_the_checker_refuses_a_result_wider_than_f64():
    with pytest.raises(FuelTypeError, match="at most 64 bits"):
        check.compare("neg", -np.ones(3, np.longdouble), np.ones(3))
