"""What a function reaches in roundabout ways, and what must not make it trace again."""

import dataclasses
import functools
import threading
import types
import warnings
import weakref

import numpy as np
import pytest

import fuelcpu
from fuelcpu import ops
from fuelcpu.graph import TracingError
from tests.graph.test_soundness import ONE, scenario

pytestmark = pytest.mark.filterwarnings("ignore:fuelcpu.compile")


class Cache:
    rows = 0

    def __init__(self):
        self.k, self.steps, self.parent = np.zeros((9, 2), np.float32), np.zeros(1), self

    def append(self, x):
        ops.write_slice(self.k, x[None], (self.rows, 0))
        self.rows += 1

    def scaled_by_rows(self, x):
        return x * self.rows

    def __del__(self):
        self.k = None


@scenario
def test_an_objects_own_append_and_counters_are_no_logs(prepare):
    cache, count = Cache(), np.zeros(1)

    def step(x):
        cache.append(x)
        count[0] += 1
        cache.steps += 1
        return ops.sum(cache.k)

    step = prepare(step)
    for _ in range(5):
        yield step(ONE), cache.rows, cache.steps.copy(), count.copy()


@scenario
def test_numpy_reads_a_write_in_a_function_that_has_effects_too(prepare):
    rng, logits, stop = np.random.default_rng(0), np.zeros(2, np.float32), threading.Event()
    sample = prepare(lambda x: int(np.argmax(ops.add(x, 1.0, out=logits) + rng.random(2))))
    threading.Thread(target=stop.wait).start()
    try:
        yield [sample(np.float32([9, 0] if at % 2 else [0, 9])) for at in range(5)], rng.random()
    finally:
        stop.set()


@scenario
def test_numpy_reads_state_by_way_of_a_cycle(prepare):
    cache = Cache()
    f = prepare(lambda x: ops.add(ops.add(cache.k, x, out=cache.k), np.sqrt(cache.parent.k)))
    yield [f(ONE) for _ in range(3)]


@scenario
def test_one_function_trains_what_another_closes_over(prepare):
    w = np.ones((2, 2), np.float32)
    forward, update = prepare(lambda x: x * w), prepare(lambda w, x: ops.sub(w, x, out=w))
    for _ in range(3):
        yield forward(ONE)
        update(w, ONE)


@scenario
def test_numpy_writes_one_element_of_a_large_array(prepare):
    large = np.zeros(1 << 15, np.float32)

    def f(x, at):
        large[at] = 1
        return ops.sum(x + large)

    f = prepare(f)
    yield [f(np.zeros_like(large), at) for at in (5, 6, 7)]


@scenario
def test_a_change_behind_a_method_a_computed_name_or_a_weak_reference(prepare):
    cache = Cache()
    reference, suffix = weakref.ref(cache), "rows"
    by_method = prepare(lambda method, x: method(x))
    by_name = prepare(lambda x: getattr(cache, f"scaled_by_{suffix}")(x))
    by_reference = prepare(lambda x: x * reference().rows)
    for cache.rows in (1, 2, 3):
        yield by_method(cache.scaled_by_rows, ONE), by_name(ONE), by_reference(ONE)


@dataclasses.dataclass(frozen=True)
class Settings:
    gain: float = 2


@scenario
def test_logged_records_identity_and_exceptions(prepare):
    log, default, state = [], Settings(), np.zeros(2, np.float32)

    def fails(x):
        ops.add(state, x, out=state)
        raise KeyError

    def tries(x):
        try:
            return x * float(x[0] + 1)
        except TypeError:
            return x

    prepare(lambda x: log.append({"y": Settings(x + 1)}))(ONE)
    with pytest.raises(KeyError):
        prepare(fails)(ONE)
    yield log, state, prepare(tries)(ONE), prepare(lambda x, settings: x * (settings is default))(ONE, default)


def traces_of(function, calls):
    traces = []
    compiled = fuelcpu.compile(lambda *args: traces.append(1) or function(*args))
    with warnings.catch_warnings(action="error"):
        for args in calls:
            compiled(*args)
    return len(traces)


def test_integers_stay_positions():
    table, cache = np.ones((30, 2), np.float32), np.zeros((30, 2), np.float32)

    def write(x, at):
        assert len(x) == 1 or at == 0
        return ops.write_slice(cache, x, (0 if at is None else at, 0))

    decoding = [(ONE[None], at) for at in range(3, 23)]
    assert traces_of(lambda at: ops.relu(ops.index_select(table, at)), [[at] for at in range(20)]) == 1
    assert traces_of(write, [(ONE[None], None), *decoding]) <= 3
    assert traces_of(write, [(table[:3], 0), *decoding]) <= 3


def test_unrelated_changes_and_a_cache_for_each_shape_keep_the_plans():
    model = types.SimpleNamespace(data=[], masks={}, settings=types.SimpleNamespace())

    def masked(x):
        return x * model.masks.setdefault(len(x), np.ones(len(x), np.float32))

    calls = (model.data.append(1) or [ONE] for _ in range(20))
    assert traces_of(lambda x: x * getattr(model.settings, "gain", 2), calls) == 1
    assert traces_of(masked, [[np.ones(n, np.float32)] for n in [1, 2, 3, 4, 5] * 9]) == 10


def test_asking_for_a_plan_leaves_no_effect():
    cache = Cache()
    with pytest.raises(TracingError, match="has no plan"):
        fuelcpu.compile(cache.append).plan(ONE)
    assert cache.rows == 0


def test_a_global_named_like_a_parameter_or_an_attribute_is_not_watched():
    traces = []
    names = {"ops": ops, "traces": traces}
    exec("def f(x): traces.append(1); return [(lambda: ops.mul(x, 2.0))(), x.shape]", names)
    f = fuelcpu.compile(names["f"])
    f(ONE)
    count = len(traces)
    for _ in range(3):
        names["x"], names["shape"] = ONE.copy(), object()
        f(ONE)
    assert len(traces) == count


def test_an_object_that_is_its_own_copy_keeps_its_state():
    class Shared:
        def __init__(self):
            self.total, self.step = np.zeros(2, np.float32), functools.cache(lambda: self)

        def __copy__(self):
            return self

    shared = Shared()
    total, wrapped = shared.total, shared.step.__wrapped__
    f = fuelcpu.compile(lambda x: ops.add(shared.step().total, x, out=shared.total))
    for _ in range(3):
        f(ONE)
    assert shared.total is total
    assert shared.step.__wrapped__ is wrapped
    assert (total == 3 * ONE).all()
