"""Guarded memory, seeded inputs and comparisons, shared by all the tests."""

import ctypes
import functools
import mmap
import subprocess
import sys
import textwrap
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import fuelcpu

ROOT = Path(__file__).parent.parent

DTYPES = {
    "f32": np.dtype(np.float32),
    "f64": np.dtype(np.float64),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f16": np.dtype(np.float16),
    "f8e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
}
FLOATS = tuple(DTYPES)
NARROW = ("bf16", "f16", "f8e4m3")
DTYPES["f8e5m2"] = np.dtype(ml_dtypes.float8_e5m2)

replayed = functools.partial(fuelcpu.compile, pure=True)

posix = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork or /dev")
NO_ACCESS, READ, WRITE = range(3)


def protect(address, size, access):
    span = ctypes.c_void_p(address), ctypes.c_size_t(size)
    if sys.platform == "win32":
        assert ctypes.windll.kernel32.VirtualProtect(*span, 1 << access, ctypes.byref(ctypes.c_ulong()))
    else:
        assert _libc.mprotect(*span, (1 << access) - 1) == 0


_libc = None if sys.platform == "win32" else ctypes.CDLL(None)


def guarded(array, writable=False, at_start=False):
    """A copy that ends at an inaccessible page, or starts just after one. Writing to an input faults too."""
    page = mmap.PAGESIZE
    body = -(-array.nbytes // page) * page
    region = np.frombuffer(mmap.mmap(-1, body + 2 * page), np.uint8)
    offset = page if at_start else page + body - array.nbytes
    copy = region[offset:][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    protect(region.ctypes.data, region.size, NO_ACCESS)
    if body:
        protect(region.ctypes.data + page, body, WRITE if writable else READ)
    return copy


def poisoned(like, byte=0xFF):
    """0xFF is NaN in every float type."""
    return np.full(like.nbytes, byte, np.uint8).view(like.dtype).reshape(like.shape)


def to_dtype(values, dtype):
    values = np.asarray(values, np.float64)
    if dtype not in DTYPES:
        return np.asarray(values * 30).astype(np.int64).astype(f"{dtype[0]}{int(dtype[1:]) // 8}")
    with np.errstate(all="ignore"):
        return np.asarray(np.clip(values, -448, 448) if dtype == "f8e4m3" else values).astype(DTYPES[dtype])


def wide(array):
    with np.errstate(all="ignore"):
        return np.asarray(array).astype(np.float64)


def all_values(dtype):
    """Every bit pattern of a 16-bit or 8-bit type."""
    size = DTYPES[dtype].itemsize
    return np.arange(256**size, dtype=f"u{size}").view(DTYPES[dtype])


class Inputs:
    """`new(2, 3)` is a seeded array of normal values."""

    def __init__(self, dtype, seed=0):
        self.dtype, self.rng = dtype, np.random.default_rng(seed)

    def __call__(self, *shape, dtype=None, scale=1.0):
        return to_dtype(self.rng.standard_normal(shape) * scale, dtype or self.dtype)

    def positive(self, *shape):
        return to_dtype(self.rng.uniform(0.1, 4, shape), self.dtype)

    def special(self, *shape):
        """Normal values, with zeros, infinities and NaN among them."""
        odd = self.rng.choice([0.0, -0.0, np.inf, -np.inf, np.nan, 1.0], shape)
        return to_dtype(np.where(self.rng.random(shape) < 0.3, odd, self.rng.standard_normal(shape)), self.dtype)

    def sparse_nan(self, *shape):
        """About three NaNs in all."""
        values = self.rng.standard_normal(shape)
        return to_dtype(np.where(self.rng.random(shape) * values.size < 3, np.nan, values), self.dtype)

    def integers(self, *shape):
        return to_dtype(self.rng.integers(-8, 9, shape), self.dtype)

    def indices(self, limit, *shape, dtype=np.int64):
        return self.rng.integers(0, max(limit, 1), shape).astype(dtype)

    def mask(self, *shape):
        return self.rng.random(shape) < 0.5


def ulp(values, dtype):
    info = ml_dtypes.finfo(dtype)
    exponent = np.frexp(np.where(np.isfinite(values) & (values != 0), values, float(info.tiny)))[1] - 1
    return np.ldexp(1.0, np.maximum(exponent, info.minexp) - info.nmant)


def assert_close(got, expected, ulps=0.0, slack=0.0):
    """Allows `ulps` of the working type, `slack` of its roundoffs of the largest result, and one last rounding."""
    assert got.shape == expected.shape
    if "float" not in got.dtype.name:
        assert got.dtype == expected.dtype
        np.testing.assert_array_equal(got, expected)
        return
    working = np.dtype(np.float64 if got.itemsize == 8 else np.float32)
    largest = float(ml_dtypes.finfo(got.dtype).max)
    if got.dtype == DTYPES["f8e4m3"]:
        expected = np.clip(expected, -largest, largest)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1.0)
    with np.errstate(all="ignore"):
        allowed = ulps * ulp(expected, working) + slack * float(np.finfo(working).epsneg) * scale
        if got.dtype != working:
            allowed = allowed + ulp(expected, got.dtype) / 2
        values = wide(got)
        overflows = np.isinf(values) & (np.sign(values) * expected + allowed > largest)
        good = (np.abs(values - expected) <= allowed) | (values == expected) | overflows
    good |= np.isnan(values) & np.isnan(expected)
    if not good.all():
        at = tuple(map(int, np.argwhere(~good)[0]))
        raise AssertionError(
            f"{(~good).sum()} of {got.shape} are wrong; at {at}: {values[at]!r}, expected {expected[at]!r}"
        )


def assert_same_bits(got, expected):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    if got.tobytes() != expected.tobytes():
        raise AssertionError(f"the bits differ, in {(wide(got) != wide(expected)).sum()} values of {got.shape}")


def run_python(source, **options):
    """Runs a program in a new process, and returns what it printed."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source)],
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=300,
        **options,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
