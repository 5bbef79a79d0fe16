"""Calls each byte kernel with changed parameters. Buffers are resized as its errors ask, so many calls get to run.

A call must raise a FuelError, or else give the reference's result, with the same bits on any thread count and inside
guarded buffers. `pytest tests/test_fuzz.py --fuzz-trials N --fuzz-seed S` tries harder.
"""

import re
import zlib
from types import SimpleNamespace

import numpy as np
import pytest

import fuelcpu
from fuelcpu import CpuStorageBytes, FuelError, byte_kernels
from fuelcpu._core import runtime
from fuelcpu.dispatch._kernels import named_kernels
from tests.byte_reference import ARITHMETIC, MOVES, moved
from tests.harness import assert_close, assert_same_bits, guarded
from tests.test_byte_kernels import NAMES, sample_call

pytestmark = pytest.mark.sanitized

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


def has_reference(arguments):
    """Not if NumPy would fill a huge axis of an empty input, nor for a scale at which rounding picks the top score."""
    empty = any(isinstance(x, np.ndarray) and not x.size for x in arguments.values())
    huge = any(isinstance(x, int) and x > LARGEST_BUFFER for x in arguments.values())
    return not (empty and huge) and arguments.get("softmax_scale", 1) < 1e30


def assert_matches_reference(name, arguments, output, like, sample, result):
    op = named_kernels()[name][0].op
    params = {key: x for key, x in arguments.items() if not isinstance(x, np.ndarray) and key != "inputs"}
    buffers = arguments.get("inputs") or [x for key, x in arguments.items() if key not in params and key != output]
    dtypes = [x.dtype for x in sample.inputs]
    if sample.target is not None:
        buffers, dtypes = [*buffers, arguments[output]], [*dtypes, like.dtype]
    if op in MOVES:
        inputs = [x if dtype.kind == "f" else x.view(dtype) for x, dtype in zip(buffers, dtypes, strict=True)]
        assert_same_bits(result, moved(op, params, inputs, [dtype.kind == "f" for dtype in dtypes]))
        return
    inputs = [x.view(dtype) for x, dtype in zip(buffers, dtypes, strict=True)]
    expected = np.ravel(ARITHMETIC[op](SimpleNamespace(name=name, **params), *inputs))
    assert_close(result.view(like.dtype), expected, slack=2**17 if op == "qmatmul" else 256)


@pytest.mark.parametrize("name", NAMES)
def test_changed_parameters_are_refused_or_give_the_references_result(name, pytestconfig):
    valid, output, like, sample = sample_call(name)
    valid = {key: as_arrays(x) for key, x in valid.items()}
    rng = np.random.default_rng([zlib.crc32(name.encode()), pytestconfig.getoption("fuzz_seed")])
    parameters = [key for key, value in valid.items() if not isinstance(value, np.ndarray) and key != "inputs"]
    poisons = (0xFF, 0) if sample.target is None else (None, None)
    start = valid
    for _ in range(pytestconfig.getoption("fuzz_trials") if parameters else 1):
        chosen = rng.permutation(parameters)[: rng.integers(1, 4)]
        arguments = start | {str(key): mutated(rng, start[key]) for key in chosen}
        runtime.use_isa(str(rng.choice(pytestconfig.getoption("isa") or fuelcpu.supported_isas())))
        fuelcpu.set_num_threads(1)
        try:
            if (result := run_resizing(name, arguments, output, poisons[0])) is None:
                continue
            fuelcpu.set_num_threads(3)
            assert_same_bits(attempt(name, arguments, output, poisons[1]), result)
            if result.size and has_reference(arguments):
                assert_matches_reference(name, arguments, output, like, sample, result)
        except Exception as error:
            error.add_note(f"on {fuelcpu.isa()}, with { {key: arguments[key] for key in parameters} }")
            raise
        # Changes pile up for a while, which reaches shapes far from the sample's.
        whole = all(x.size for x in arguments.values() if isinstance(x, np.ndarray))
        start = arguments if whole and rng.random() < 0.7 else valid
