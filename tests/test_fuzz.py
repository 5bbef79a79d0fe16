"""Calls each byte kernel with changed parameters. Buffers are resized as its errors ask, so many calls get to run.

A call must raise a FuelError, or else write its whole output with the same bits on any thread count, inside guarded
buffers, and agree with the generic instruction set. `pytest tests/test_fuzz.py --fuzz-trials N` tries harder.
"""

import re
import zlib

import numpy as np
import pytest

import fuelcpu
from fuelcpu import CpuStorageBytes, FuelError, _runtime, byte_kernels
from tests.harness import assert_close, assert_same_bits, guarded, wide
from tests.test_byte_kernels import NAMES, sample_call

HUGE = [-1, 2**31, 2**32 + 1, 2**61, 2**62 + 1, 2**63 - 1, -(2**63), 2**64]
ODD_REALS = [0.0, -1.0, 1e-30, 1e30, float("inf"), float("nan")]
LARGEST_BUFFER = 1 << 20


def mutated(rng, value):
    def pick(choices):
        return choices[rng.integers(len(choices))]

    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return pick(HUGE if rng.random() < 0.2 else [0, 1, value - 1, value + 1, 2 * value, int(rng.integers(70))])
    if isinstance(value, float):
        return pick(ODD_REALS)
    if isinstance(value, tuple | list) and value:
        at, items = rng.integers(len(value)), list(value)
        return pick([items[1:], items * 2, *[[*items[:at], mutated(rng, items[at]), *items[at + 1 :]]] * 8])
    return pick([None, value])


def attempt(name, arguments, output, poison):
    """The output's bytes. The buffers in `arguments` are arrays of bytes."""

    def storage(key, value):
        if isinstance(value, list) and key == "inputs":
            return [storage("", item) for item in value]
        if not isinstance(value, np.ndarray):
            return value
        value = np.full_like(value, poison) if key == output and poison is not None else value
        return CpuStorageBytes.borrow(guarded(value, writable=key == output, at_start=poison == 0))

    given = {key: storage(key, value) for key, value in arguments.items()}
    getattr(byte_kernels, name)(**given)
    return np.array(given[output].bytes())


def run_resizing(name, arguments, output, poison):
    """None if the call is refused."""
    for _ in range(8):
        try:
            return attempt(name, arguments, output, poison)
        except FuelError as error:
            asked = re.search(r"(\w+) holds \d+ bytes, expected (\d+)$", str(error))
            if not asked or not isinstance(arguments.get(asked[1]), np.ndarray) or int(asked[2]) > LARGEST_BUFFER:
                return None
            arguments[asked[1]] = np.resize(arguments[asked[1]], int(asked[2]))
    return None


def as_arrays(value):
    if isinstance(value, list):
        return [as_arrays(item) for item in value]
    return np.array(value.bytes()) if isinstance(value, CpuStorageBytes) else value


@pytest.mark.parametrize("name", NAMES)
def test_changed_parameters_are_refused_or_run_soundly(name, request):
    valid, output, like, sample = sample_call(name)
    valid, rng = {key: as_arrays(x) for key, x in valid.items()}, np.random.default_rng(zlib.crc32(name.encode()))
    parameters = [key for key, value in valid.items() if not isinstance(value, np.ndarray) and key != "inputs"]
    poisons, isa = (0xFF, 0) if sample.target is None else (None, None), fuelcpu.isa()
    for _ in range(request.config.getoption("fuzz_trials") if parameters else 1):
        chosen = rng.permutation(parameters)[: rng.integers(1, 4)]
        arguments = valid | {str(key): mutated(rng, valid[key]) for key in chosen}
        print({str(key): arguments[key] for key in chosen})
        fuelcpu.set_num_threads(1)
        if (result := run_resizing(name, arguments, output, poisons[0])) is None:
            continue
        fuelcpu.set_num_threads(3)
        assert_same_bits(attempt(name, arguments, output, poisons[1]), result)
        if "dtype_size" not in arguments:
            _runtime.use_isa("generic")
            try:
                plain = attempt(name, arguments, output, poisons[0]).view(like.dtype)
            finally:
                _runtime.use_isa(isa)
            # Each side has its own last rounding.
            slack = {1: 2**21, 2: 2**17}.get(like.itemsize, 2**12)
            assert_close(result.view(like.dtype), wide(plain) if "float" in like.dtype.name else plain, slack=slack)
