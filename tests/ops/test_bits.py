"""The bitwise ops and `nonzero`."""

import numpy as np
import pytest

import fuelcpu
from fuelcpu import FuelError, ops, reference
from fuelcpu._core.dtypes import INTEGERS, as_dtype
from tests.harness import assert_same_bits, guarded, replayed

pytestmark = pytest.mark.emulated


@pytest.mark.parametrize("dtype", [*map(as_dtype, INTEGERS)], ids=INTEGERS)
def test_every_integer_type_and_every_count(dtype, isa):
    rng = np.random.default_rng(0)
    a, b = (np.frombuffer(rng.bytes(301 * dtype.itemsize), dtype) for _ in range(2))
    counts = np.arange(-3, 70).astype(dtype)[:, None]
    for name, other in {"and": b, "or": b, "xor": b, "left_shift": counts, "right_shift": counts}.items():
        ours, theirs = (getattr(module, f"bitwise_{name}") for module in (ops, reference))
        assert_same_bits(ours(guarded(a), guarded(other)), theirs(a, other))
        assert_same_bits(ours(a[::-2], 3), theirs(a[::-2], 3))
    assert_same_bits(ops.bitwise_not(a), ~a)


def test_floats_have_no_bitwise_ops():
    for other in (np.ones(2), 1):
        with pytest.raises(FuelError, match="has dtype f64"):
            ops.bitwise_and(np.ones(2), other)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (7,), (5, 3, 9), (2, 4097), (1300, 1, 901)])
@pytest.mark.parametrize("share", [0, 0.01, 1])
def test_nonzero_gives_numpys_places(shape, share, isa):
    rng = np.random.default_rng(0)
    x = np.asarray((rng.random(shape) < share) * rng.integers(1, 256, shape), np.uint8)
    for threads in (1, 3):
        fuelcpu.set_num_threads(threads)
        assert_same_bits(ops.nonzero(guarded(x)), np.ascontiguousarray(np.argwhere(x)))
        assert_same_bits(ops.nonzero(x, 11), reference.nonzero(x, 11))


def test_nonzero_of_floats_and_in_a_trace():
    x = np.float32([0, -0.0, np.nan, 1e-40, 0])
    assert ops.nonzero(x).tolist() == [[2], [3]]
    assert replayed(lambda x: ops.nonzero(x, 3))(x).tolist() == [[2], [3], [-1]]
    with pytest.raises(FuelError, match="a trace cannot count"):
        replayed(ops.nonzero)(x)
