"""Integers and bools, against NumPy and Python's own integers."""

import itertools
from fractions import Fraction

import numpy as np
import pytest

import fuelcpu
from fuelcpu import FuelError, check, ops, reference
from fuelcpu._core.dtypes import INTEGERS, as_dtype
from tests.harness import DTYPES, Inputs, assert_close, assert_same_bits, guarded, poisoned, replayed

pytestmark = pytest.mark.emulated
each_integer = pytest.mark.parametrize("dtype", INTEGERS)

BINARY = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "maximum": np.maximum, "minimum": np.minimum,
    "floor_div": np.floor_divide, "rem": np.remainder, "eq": np.equal, "ne": np.not_equal, "lt": np.less,
    "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
}  # fmt: skip


def integers(dtype, *shape, seed=0):
    """Of every magnitude, with the limits and their neighbours."""
    rng, limits = np.random.default_rng(seed), np.iinfo(as_dtype(dtype))
    values = rng.integers(limits.min, limits.max, shape, limits.dtype, endpoint=True)
    edges = np.array([limits.min, limits.min + 1, limits.max, limits.max - 1, 0, 1, -(limits.min < 0)], limits.dtype)
    return np.where(
        rng.random(shape) < 0.3, rng.choice(edges, shape), values >> rng.integers(0, limits.bits, shape, limits.dtype)
    )


def run(op, *operands, expected, **options):
    fenced = [guarded(x) if isinstance(x, np.ndarray) and x.flags.c_contiguous else x for x in operands]
    expected = np.asarray(expected)
    assert_same_bits(getattr(ops, op)(*fenced, **options, out=guarded(poisoned(expected), writable=True)), expected)
    assert_same_bits(getattr(reference, op)(*operands, **options), expected)


@each_integer
@pytest.mark.parametrize("op", BINARY)
def test_arithmetic_wraps_and_broadcasts(op, dtype, isa):
    fuelcpu.set_num_threads(3)
    for first, second in [((0,), (0,)), ((7,), (7,)), ((1031,), (1031,)), ((67, 1), (130,)), ((200, 300), ())]:
        a, b = integers(dtype, *first), integers(dtype, *second, seed=1)
        b = np.where(b == 0, b.dtype.type(3), b)
        with np.errstate(all="ignore"):
            run(op, a, b, expected=BINARY[op](a, b))
            run(op, a.T[::-1], 5, expected=BINARY[op](a.T[::-1], 5).copy())


@each_integer
def test_unary_ops_and_clamp(dtype, isa):
    x = integers(dtype, 517)
    run("neg", x, expected=-x)
    run("abs", x, expected=np.abs(x))
    run("clamp", x, min=3, max=100, expected=x.clip(3, 100))
    run("clamp", x, min=-(2**70), expected=x)
    run("clamp", x, max=int(x.max()) - 1, expected=np.minimum(x, x.max() - 1))
    assert ops.add(x, 1, out=(y := x.copy())) is y
    assert check.compare("mul", x * x, x, x)
    assert not check.compare("mul", x * x + 1, x, x)


@each_integer
@pytest.mark.parametrize("shape", [(), (0, 3), (5, 1, 7, 3), (3, 70_001), (9001, 2, 9), (2, 3, 2500)])
def test_reductions(shape, dtype, isa):
    fuelcpu.set_num_threads(3)
    x = integers(dtype, *shape)
    limits, axes = np.iinfo(x.dtype), range(len(shape))
    for view in (x, x.T):
        for axis in (None, *(some for count in (0, 1, 2) for some in itertools.combinations(axes, count))):
            run("sum", view, axis, expected=view.sum(axis).copy())
            run("max", view, axis, True, expected=view.max(axis, keepdims=True, initial=limits.min).copy())
            run("min", view, axis, expected=view.min(axis, initial=limits.max).copy())
    for axis in axes:
        run("cumsum", x, axis, expected=x.cumsum(axis))
        if shape[axis]:
            run("argmax", x, axis, expected=x.argmax(axis).astype(np.uint32))
            run("argmin", x, axis, expected=x.argmin(axis).astype(np.uint32))


@pytest.mark.parametrize("dtype", ["bool", "u8", "i64", "f32"])
def test_logic(dtype, isa):
    new = Inputs("f32")
    a, b = (
        (new.mask(*shape) * new.rng.integers(1, 9, shape)).astype(as_dtype(dtype)) for shape in [(70, 3, 5), (3, 1)]
    )
    for op in ("logical_and", "logical_or", "logical_xor"):
        run(op, a, b, expected=getattr(np, op)(a, b))
    run("logical_not", a, expected=np.logical_not(a))
    for op, x, axis in itertools.product(("any", "all"), (a, a[:0]), (None, 1, (0, 2), (1, 2))):
        run(op, x, axis, expected=getattr(np, op)(x, axis))
    assert (
        ops.logical_and([True, False], True).tolist() == ops.eq(np.array([True, False]), True).tolist() == [True, False]
    )


@each_integer
def test_casts_from_integers(dtype, isa):
    x = integers(dtype, 1100)
    for target in (*INTEGERS, "bool"):
        run("cast", x, target, expected=x.astype(as_dtype(target)))
    run("cast", x != 0, dtype, expected=(x != 0).astype(x.dtype))
    for target in DTYPES:
        assert_close(ops.cast(x, target), reference.cast(x, target))


def test_a_long_integer_is_rounded_once(isa):
    tie = 2**62 + 2**54
    assert [Fraction(float(y)) for y in ops.cast(np.int64([tie, tie + 1, -tie - 1]), "bf16")] == [
        2**62,
        tie + 2**54,
        -tie - 2**54,
    ]


@each_integer
@pytest.mark.parametrize("source", DTYPES)
def test_a_float_is_truncated_and_saturates(source, dtype, isa):
    limits, new = np.iinfo(as_dtype(dtype)), Inputs(source)
    with np.errstate(all="ignore"):
        edges = np.outer([limits.min, limits.max, limits.max + 1.0, 1], [1, -1, 1 - 2.0**-24, 0.999]).astype(
            DTYPES[source]
        )
    x = np.concatenate([new.special(300), new(300, scale=300), new(300, scale=1e19), edges.ravel()])
    exact = [0 if v != v else int(min(max(v, limits.min), limits.max)) for v in x.astype(np.float64).tolist()]
    run("cast", x, dtype, expected=np.array(exact, limits.dtype))
    run("cast", x, bool, expected=x.astype(np.float64) != 0)


@pytest.mark.parametrize("op", ["floor_div", "rem"])
def test_a_zero_divisor_leaves_the_output_alone(op):
    a, out = np.arange(6, dtype=np.int32), np.full(6, 7, np.int32)
    for b in (0, a, a[::-1]):
        with pytest.raises(FuelError, match=f"{op}: b holds 0"):
            getattr(ops, op)(a, b, out=out)
    assert (out == 7).all()
    with pytest.raises(FuelError, match="holds 0"):
        replayed(lambda x: (getattr(ops, op)(x, x), ops.neg(x))[1])(a)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("add: b is 0.5, expected an integer", lambda x: ops.add(x, 0.5)),
        ("ne: b is -100, expected at least 0", lambda x: ops.ne(x, -100)),
        ("add: b has dtype i8, expected u8", lambda x: ops.add(x, x.view(np.int8))),
        ("add: a has dtype bool", lambda x: ops.add(x > 0, x > 0)),
        ("div: a has dtype u8", lambda x: ops.div(x, x)),
        ("mean: x has dtype u8", ops.mean),
        ("clamp: min is 300", lambda x: ops.clamp(x, 300)),
        ("clamp: min is 3 and max is 2", lambda x: ops.clamp(x, 3, 2)),
    ],
)
def test_bad_calls_are_named(message, call):
    with pytest.raises(FuelError, match=message):
        call(np.uint8([1, 2]))


def test_traced_operators_on_integers_are_our_routines():
    def positions(ids):
        mask = (ids != 0) & ~(ids > 7)
        return ops.cumsum(mask.astype(np.int64), 1) * 2 - 1, mask.any(1), mask.sum(1)

    ids, compiled = np.array([[3, 9, 1, 0], [0, 0, 0, 0]]), replayed(positions)
    for ours, theirs in zip(compiled(ids), positions(ids), strict=True):
        assert_same_bits(ours, theirs)
    assert {"ne", "logical_and", "logical_not", "cast", "mul", "any", "sum"} <= {x.op for x in compiled.plan(ids).steps}
