"""The error bounds that the dispatch table states. Run with -s to see the worst errors."""

import math
from functools import cache

import mpmath as mp
import numpy as np
import pytest

import fuelcpu
from fuelcpu import ops, reference
from fuelcpu._core import runtime
from fuelcpu.dispatch import default_table
from tests.harness import DTYPES, NARROW, all_values, ulp, wide

TABLE = default_table()
LONG = np.longdouble


def long_sigmoid(x):
    return 1 / (1 + np.exp(-x))


def by_mpmath(function):
    def each(x):
        with mp.workprec(90):
            values = [function(mp.mpf(float(value))) for value in x]
        # Both functions keep the sign of x, which mpmath drops from a zero.
        return np.copysign([LONG(mp.nstr(value, 25)) for value in values], x)

    return each


# What f64 is judged by: extended precision, or mpmath for what NumPy lacks.
PRECISE = {
    "exp": np.exp, "log": np.log, "sin": np.sin, "cos": np.cos, "tanh": np.tanh, "rsqrt": lambda x: 1 / np.sqrt(x),
    "exp2": np.exp2, "expm1": np.expm1, "atan": np.arctan, "log2": np.log2, "log10": np.log10,
    "sigmoid": long_sigmoid, "silu": lambda x: x * long_sigmoid(x), "softplus": lambda x: np.logaddexp(x, 0),
    "gelu_tanh": lambda x: x * long_sigmoid(np.sqrt(2 / np.arctan(LONG(1))) * (x + LONG("0.044715") * x**3)),
    "erf": by_mpmath(mp.erf), "gelu_erf": by_mpmath(lambda x: x * mp.ncdf(max(min(x, 50), -50))),
}  # fmt: skip

each_function = pytest.mark.parametrize("op", PRECISE)
needs_long_double = pytest.mark.skipif(np.finfo(LONG).nmant < 63, reason="long double is no wider than f64 here")


def bound(op, dtype):
    return TABLE.lookup({"gelu_tanh": "gelu"}.get(op, op), [dtype] * (3 if op == "pow" else 2)).precision.max_ulp


def worst_error(op, x, got, expected):
    """In ULP. A wrong NaN, infinity or sign of zero counts as infinite."""
    with np.errstate(all="ignore"):
        if got.dtype == DTYPES["f8e4m3"]:
            expected = np.clip(expected, -448, 448)
        values, rounded = wide(got), wide(expected.astype(got.dtype))
        error = np.abs(values - expected)
        if op.startswith("gelu"):
            error -= 4 * (2.0**-53 if got.itemsize == 8 else 2.0**-24) * np.maximum(-wide(x), 0)
        error = np.where((values == rounded) & np.isinf(values), 0, error / ulp(wide(expected), got.dtype))
    error[np.isnan(values) & np.isnan(rounded)] = 0
    error[np.isnan(error) | ((expected == 0) & (np.signbit(values) != np.signbit(rounded)))] = np.inf
    return float(error.max()), float(wide(x)[error.argmax()])


def check(op, dtype, worst, limit):
    print(f"\nULP {op} {dtype} {worst[0]:.2f} at {worst[1]!r}")
    assert worst[0] <= limit, worst


def samples(dtype, count):
    """Any finite bit pattern, the ranges where the functions bend or end, and the neighbours of multiples of pi/2."""
    rng, kind = np.random.default_rng(0), DTYPES[dtype]
    patterns = np.frombuffer(rng.bytes(count * kind.itemsize), kind)
    ranges = [rng.uniform(-limit, limit, count) for limit in (1.2, 4, 20, 120 if dtype == "f32" else 780)]
    turns = np.round(np.exp(rng.uniform(0, 29, count // 4))) * (np.pi / 2)
    return np.concatenate([patterns[np.isfinite(patterns)], *ranges, turns, [0.0, -0.0]]).astype(kind)


@cache
def judged(op, dtype):
    count = 200_000 if dtype == "f32" else 2000 if "erf" in op else 40_000
    x = samples(dtype, count)
    with np.errstate(all="ignore"):
        return x, getattr(reference, op)(x) if dtype == "f32" else PRECISE[op](x.astype(LONG))


@each_function
@pytest.mark.parametrize("dtype", ["f32", pytest.param("f64", marks=needs_long_double)])
def test_sampled_inputs(op, dtype, isa):
    x, expected = judged(op, dtype)
    check(op, dtype, worst_error(op, x, getattr(ops, op)(x), expected), bound(op, dtype))


@pytest.mark.emulated
@each_function
@pytest.mark.parametrize("dtype", NARROW)
def test_every_narrow_input(op, dtype, isa):
    x = all_values(dtype)
    check(op, dtype, worst_error(op, x, getattr(ops, op)(x), getattr(reference, op)(x)), bound(op, dtype))


@pytest.mark.exhaustive
@each_function
def test_every_f32_input(op):
    import numba

    @numba.njit
    def suspects(x, got, expected, worst, is_gelu):
        """Passes over what is plainly within the worst error so far, which is far quicker than measuring it."""
        found = np.empty(x.size, np.bool_)
        for at in range(x.size):
            power = np.uint64(np.float64(expected[at]).view(np.uint64) & np.uint64(0x7FF << 52)).view(np.float64)
            allowed = worst * max(power, 2.0**-126) * 2.0**-23 + (2.0**-22 * -x[at] if is_gelu and x[at] < 0 else 0)
            near = abs(got[at] - expected[at]) <= allowed and expected[at] != 0 and power < np.inf
            same = got[at] == np.float32(expected[at]) and np.signbit(got[at]) == np.signbit(expected[at])
            found[at] = not (near or (same and worst >= 0.5) or (np.isnan(got[at]) and np.isnan(expected[at])))
        return found

    @numba.vectorize
    def gelu_erf(x):
        """The reference's formula, which there costs a call of Python for each element."""
        return np.float64(x) / 2 * math.erfc(-np.float64(x) / math.sqrt(2))

    worst, block = dict.fromkeys(fuelcpu.supported_isas(), (0.0, 0.0)), np.arange(1 << 18, dtype=np.uint32)
    for start in range(0, 1 << 32, block.size):
        x = (block + np.uint32(start)).view(np.float32)
        with np.errstate(all="ignore"):
            expected = gelu_erf(x) if op == "gelu_erf" else getattr(reference, op)(x)
        for isa in worst:
            runtime.use_isa(isa)
            got = getattr(ops, op)(x)
            if (picked := suspects(x, got, expected, worst[isa][0], op.startswith("gelu"))).any():
                worst[isa] = max(worst[isa], worst_error(op, x[picked], got[picked], expected[picked]))
    for isa in worst:
        check(op, f"f32 {isa}", worst[isa], bound(op, "f32"))


@pytest.mark.parametrize("dtype", ["f32", pytest.param("f64", marks=needs_long_double), *NARROW])
def test_pow(dtype, isa):
    rng, count, reach = np.random.default_rng(0), 60_000, 750 if dtype == "f64" else 105
    with np.errstate(all="ignore"):
        # Bases near 1 with exponents that reach the ends of the range are the hardest.
        x = np.exp(rng.uniform(-1, 1, (3, count)) * [[0.4], [3], [reach]]).ravel()
        x = all_values(dtype).repeat(3 if dtype != "f8e4m3" else 256) if dtype in NARROW else x.astype(DTYPES[dtype])
        y = (rng.uniform(-reach, reach, x.size) / np.log(np.abs(wide(x)))).astype(x.dtype)
        y = np.tile(all_values(dtype), 256) if dtype == "f8e4m3" else y
        expected = np.power(wide(x).astype(LONG), wide(y).astype(LONG))
    check("pow", dtype, worst_error("pow", x, ops.pow(x, y), expected), bound("pow", dtype))


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_pow_of_special_values_is_cs(dtype, isa):
    info = np.finfo(DTYPES[dtype])
    sizes = [0, info.smallest_subnormal, 0.5, 1, 2, 2.5, 3, 2**23 + 1, 2**52 + 1, info.max, np.inf, np.nan]
    x, y = (grid.ravel() for grid in np.meshgrid(*[np.array([*sizes, *np.negative(sizes)], info.dtype)] * 2))
    with np.errstate(all="ignore"):
        assert worst_error("pow", x, ops.pow(x, y), np.power(x.astype(LONG), y.astype(LONG)))[0] <= 4


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_rem_is_exact(dtype, isa):
    rng, a = np.random.default_rng(1), samples(dtype, 5000)
    with np.errstate(all="ignore"):
        near_multiples = a / np.round(np.exp(rng.uniform(0, 40, a.size))).astype(a.dtype)
        for b in (rng.permutation(a), near_multiples, -np.nextafter(near_multiples, 0)):
            np.testing.assert_array_equal(ops.rem(a, b), np.remainder(a, b))


@pytest.mark.emulated
@each_function
@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_a_value_does_not_depend_on_its_neighbours(op, dtype, isa):
    x = np.sort(samples(dtype, 4000))
    order = np.random.default_rng(0).permutation(x.size)
    np.testing.assert_array_equal(getattr(ops, op)(x[order]), getattr(ops, op)(x)[order])
