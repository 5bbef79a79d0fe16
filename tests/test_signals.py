"""Ctrl-C, and other signals, in the middle of a long call. Progress is judged by what was written, not by the clock."""

import contextlib
import signal
import threading
import time

import numpy as np
import pytest

import fuelcpu
from fuelcpu import ops
from tests.harness import posix, run_python

pytestmark = pytest.mark.parametrize("threads", [1, 3], indirect=True)


@pytest.fixture
def threads(request):
    fuelcpu.set_num_threads(request.param)
    return request.param


@contextlib.contextmanager
def signalled(handler, when=lambda: True):
    """Another thread signals every few milliseconds, and `handler` gets the first signal for which `when()` holds."""
    pending, done, busy = [handler], threading.Event(), threading.Lock()

    def send():
        while not done.wait(0.003):
            signal.raise_signal(signal.SIGINT)

    def receive(*given):
        if busy.acquire(blocking=False):  # On a slow machine, the next signal comes while `when` runs.
            try:
                is_due = when() and pending
            finally:
                busy.release()
            if is_due and pending:
                pending.pop()(*given)

    previous = signal.signal(signal.SIGINT, receive)
    (sender := threading.Thread(target=send)).start()
    try:
        yield
    finally:
        pending.clear()
        done.set()
        sender.join()
        signal.signal(signal.SIGINT, previous)


def ctrl_c(when):
    return signalled(signal.default_int_handler, when)


def in_a_moment():
    start = time.monotonic()
    return lambda: time.monotonic() > start + 0.02


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def still_works():
    return (ops.linear(ones(256, 256), ones(256, 256)) == 256).all()


def long_attention():
    """It takes many seconds, and leaves no 0 in `out`."""
    q, out = ones(1, 1, 1 << 16, 64), np.zeros((1, 1, 1 << 16, 64), np.float32)
    return lambda: ops.attention(q, q, q, out=out), out


@pytest.mark.sanitized
@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError, MemoryError])
def test_a_handler_that_raises_stops_a_call(threads, error):
    def handler(*_):
        raise error

    call, out = long_attention()
    for _ in "planned", "known":
        out[:] = 0
        with pytest.raises(error) as caught, signalled(handler, out.any):
            call()
        assert caught.type is error
        assert np.count_nonzero(out) < out.size / 2
        assert still_works()


def test_ctrl_c_stops_a_single_long_item(threads):
    a, out = np.broadcast_to(ones(1 << 15), (2048, 1 << 15)), np.zeros((2048, 256), np.float32)
    b = np.broadcast_to(ones(256), (1 << 15, 256))
    with pytest.raises(KeyboardInterrupt), ctrl_c(in_a_moment()):
        ops.matmul(a, b, out=out)
    assert out.min() < 1 << 15


@pytest.mark.parametrize("through_numpy", [False, True])
def test_ctrl_c_stops_a_plan_and_leaves_it_usable(threads, through_numpy):
    @fuelcpu.compile(pure=True)
    def steps(x, w, count):
        for _ in range(500):
            x = ops.matmul(x // 1 if through_numpy else x, w)
            ops.add(count, 1, out=count)
        return x

    x, w, count = ones(192, 512), np.eye(512, dtype=np.float32), np.zeros(1, np.float32)
    steps(x, w, count)
    count[:] = 0
    with pytest.raises(KeyboardInterrupt), ctrl_c(count.any):
        steps(x, w, count)
    assert count < 500
    count[:] = 0
    assert (steps(x, w, count) == 1).all()
    assert count == 500


def test_a_handler_may_make_calls_of_its_own(threads):
    rng = np.random.default_rng(0)
    q, other = rng.standard_normal((1, 1, 12288, 64), np.float32), rng.standard_normal((1, 2, 3000, 256), np.float32)
    expected, out, seen = ops.attention(q, q, q), np.zeros_like(q), []

    def handler(*_):
        seen.append(ops.attention(other[:, :, :40], other, other))

    with signalled(handler, out.any):
        ops.attention(q, q, q, out=out)
    assert out.tobytes() == expected.tobytes()
    assert seen[0].tobytes() == ops.attention(other[:, :, :40], other, other).tobytes()


def test_ctrl_c_leaves_another_threads_call_alone(threads):
    q, results = ones(1, 1, 8192, 64), []
    other = threading.Thread(target=lambda: results.append(ops.attention(q, q, q)))
    call, out = long_attention()
    other.start()
    with pytest.raises(KeyboardInterrupt), ctrl_c(out.any):
        call()
    other.join()
    assert np.allclose(results[0], 1)


@posix
def test_a_child_that_a_handler_forks_gives_up_the_call(threads):
    program = f"""
        import os, signal, fuelcpu
        from tests.test_signals import long_attention, signalled, still_works
        fuelcpu.set_num_threads({threads})
        call, out = long_attention()
        def handler(*_):
            if child := os.fork():
                raise SystemExit(print(os.waitpid(child, 0)[1]))
        with signalled(handler, out.any):
            try:
                call()
            except RuntimeError:
                os._exit(0 if still_works() else 1)
    """
    assert run_python(program) == "0"
