import ml_dtypes
import numpy as np
import pytest

from fuelcpu import ops, reference
from tests.harness import DTYPES, all_values, wide

pytestmark = pytest.mark.emulated

SMALL = ("bf16", "f16", "f8e4m3", "f8e5m2")


def assert_same_values(got, expected):
    """Bit for bit, apart from NaN payloads."""
    got, expected = wide(got), wide(expected)
    np.testing.assert_array_equal(got, expected)
    np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(expected[got == 0]))


@pytest.mark.parametrize("saturate", [True, False])
@pytest.mark.parametrize("target", DTYPES)
@pytest.mark.parametrize("source", SMALL)
def test_every_small_value_agrees_with_ml_dtypes(source, target, saturate, isa):
    x = all_values(source)
    limit = float(ml_dtypes.finfo(DTYPES[target]).max) if saturate and target.startswith("f8") else np.inf
    with np.errstate(all="ignore"):
        expected = np.clip(x.astype(np.float32), -limit, limit).astype(DTYPES[target])
    assert_same_values(ops.cast(x, target, saturate), expected)


@pytest.mark.parametrize("saturate", [True, False])
@pytest.mark.parametrize("target", SMALL)
@pytest.mark.parametrize("source", ["f32", "f64"])
def test_every_tie_and_its_neighbours_round_once(source, target, saturate, isa):
    values = np.unique(np.abs(wide(all_values(target))))
    values = values[np.isfinite(values)]
    values = np.append(values, 2 * values[-1] - values[-2])
    ties = ((values[1:] + values[:-1]) / 2).astype(DTYPES[source])
    info = np.finfo(ties.dtype)
    x = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), [info.max, info.smallest_subnormal]])
    x = np.concatenate([x, -x])
    assert_same_values(ops.cast(x, target, saturate), reference.cast(x, target, saturate))


def test_f64_is_not_rounded_twice(isa):
    assert ops.cast([1 + 2**-8 + 2**-30], "bf16")[0] == 1.0078125
    assert ops.cast([1 + 2**-11 + 2**-30], "f16")[0] == 1.0009765625


@pytest.mark.parametrize("target", SMALL)
def test_any_nan_stays_nan(target, isa):
    x = np.uint32([0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF, 0xFF800001] * 9).view(np.float32)
    assert np.isnan(wide(ops.cast(x, target))).all()
    assert np.isnan(wide(ops.cast(wide(x), target))).all()


@pytest.mark.parametrize("source", ["f32", "f64", "f16"])
def test_fp8_overflow(source, isa):
    x = np.array([448, 464, 465, -1000, np.inf, np.nan], DTYPES[source])
    assert_same_values(ops.cast(x, "f8e4m3"), [448, 448, 448, -448, 448, np.nan])
    assert_same_values(ops.cast(x, "f8e4m3", saturate=False), [448, 448, *[np.nan] * 4])
    assert ops.cast(np.copysign(x[-1:], -1), "f8e4m3").view(np.uint8)[0] == 0xFF
