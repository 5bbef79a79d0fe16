"""A plain compiled function runs itself, whatever Python does. A pure one is replayed."""

import threading
import types
import warnings

import numpy as np
import pytest

import fuelcpu
from fuelcpu import ops
from fuelcpu._runtime import arenas
from fuelcpu.graph import TracingError
from tests.harness import replayed

pytestmark = pytest.mark.filterwarnings("ignore:.*pure=True")

ONES = np.ones((1, 4), np.float32)


def test_a_plain_call_sees_arrays_and_settings_change():
    w, settings = np.zeros((1, 4), np.float32), types.SimpleNamespace(gain=1)
    predict = fuelcpu.compile(lambda x: ops.linear(x, w) * settings.gain)
    for _ in range(20):
        w -= 0.1 * (predict(ONES) - 1) * ONES
    assert predict(ONES).item() == pytest.approx(1, abs=1e-3)
    settings.gain = 3
    assert predict(ONES).item() == pytest.approx(3, abs=1e-3)


def test_a_plain_call_keeps_its_effects_and_those_of_other_threads():
    calls, waiting = [], []

    @fuelcpu.compile
    def serve(x):
        calls.append(1)
        (other := threading.Thread(target=waiting.append, args=[1])).start()
        other.join()
        return ops.neg(x, out=x)

    for _ in range(10):
        serve(ONES.copy())
    assert (len(calls), len(waiting)) == (10, 10)


def test_a_plain_function_warns_once_and_plans_afresh():
    gain = [2.0]
    compiled = fuelcpu.compile(lambda x: ops.mul(x, gain[0]) if gain[0] else ops.neg(x))
    with warnings.catch_warnings(record=True, action="always") as caught:
        compiled(ONES), compiled(ONES)
    assert ["pure=True" in str(x.message) for x in caught] == [True]
    assert [step.op for step in compiled.plan(ONES).steps] == ["mul"]
    gain[0] = 0
    assert [step.op for step in compiled.plan(ONES).steps] == ["neg"]


def test_what_a_pure_function_closes_over_is_constant():
    offset, calls = np.ones(4, np.float32), []
    compiled = replayed(lambda x: calls.append(1) or x + offset)
    compiled(ONES)
    offset += 5
    assert (compiled(ONES).tolist(), calls) == ([[2] * 4], [1])


@pytest.mark.parametrize("write", [lambda x, to: ops.neg(x, out=to), lambda x, to: ops.write_slice(to, x, (0, 0))])
def test_state_must_be_an_argument(write):
    state = np.zeros((1, 4), np.float32)
    with pytest.raises(TracingError, match="pass it as an argument"):
        replayed(lambda x: write(x, state))(ONES)
    assert not state.any()
    replayed(write)(ONES, state)
    assert state.all()


def arena_bytes():
    return sum(map(len, arenas._idle))


def test_a_large_arena_goes_after_small_calls_or_with_its_function():
    compiled, large = replayed(lambda x: ops.softmax(x).sum()), np.ones((3000, 4096), np.float32)
    compiled(large)
    assert arena_bytes() >= large.nbytes
    for _ in range(5):
        compiled(large[:7])
    assert arena_bytes() < large.nbytes // 8
    compiled(large)
    assert arena_bytes() >= large.nbytes
    del compiled
    assert arena_bytes() < large.nbytes // 8
