"""`compile`, and the pipeline from a function to a plan."""

import functools
import threading
from collections.abc import Callable
from types import MethodType
from typing import Any, overload

import numpy as np

from fuelcpu import _scalars
from fuelcpu._errors import FuelError, FuelTypeError, blaming
from fuelcpu.dispatch import KernelTable
from fuelcpu.graph._arguments import Arguments, parse
from fuelcpu.graph._constants import PackedWeights, pack_constants, settle_constants
from fuelcpu.graph._costs import own_table
from fuelcpu.graph._ir import Kind, View
from fuelcpu.graph._plan import Plan, Trace
from fuelcpu.graph._rewrites import fuse, without_dead_steps
from fuelcpu.graph._traced import Traced
from fuelcpu.graph._tracer import Tracer
from fuelcpu.graph._trees import flatten, unflatten
from fuelcpu.ops._tracing import active_tracer, tracing

_MOST_PLANS = 256


def _returned(tracer: Tracer, leaf: Any, arguments: dict[int, View], outputs: list[View]) -> Any:
    """How a call finds this leaf of its result. What is not an argument or state gets an array of its own."""
    if not isinstance(leaf, View):
        return lambda leaves, made: leaf
    for at, view in arguments.items():
        if view == leaf:
            return lambda leaves, made: leaves[at]
    if leaf.buffer.kind is Kind.STATE:
        state = leaf.buffer.owner if tracer.view_of(leaf.buffer.owner) == leaf else leaf.array()
        return lambda leaves, made: state
    if leaf not in outputs:
        if leaf.buffer.kind is Kind.TEMPORARY and leaf.is_whole:
            leaf.buffer.kind = Kind.RESULT
        else:
            source, leaf = leaf, View.of_new(Kind.RESULT, leaf.shape, leaf.dtype)
            tracer.steps += tracer.steps_of(lambda: tracer.copy(source, leaf))
        outputs.append(leaf)
    index = outputs.index(leaf)
    return lambda leaves, made: made[index]


def _trace(tracer: Tracer, fn: Callable[..., Any], given: Arguments) -> Trace:
    arguments = {at: View.of_new(Kind.ARGUMENT, *kind) for at, kind in enumerate(given.kinds) if kind[0] is not None}
    leaves = (Traced(tracer, arguments[at]) if at in arguments else leaf for at, leaf in enumerate(given.leaves))
    args, kwargs = unflatten(given.structure, leaves)
    results: list[Any] = []
    with tracing(tracer):
        structure = flatten(fn(*args, **kwargs), results)
    results = [tracer.view_of(x) if isinstance(x, Traced | np.ndarray) else x for x in results]
    settle_constants(tracer)
    outputs: list[View] = []
    pickers = [_returned(tracer, leaf, arguments, outputs) for leaf in results]
    tracer.steps = without_dead_steps(tracer.steps)
    return Trace(tracer.steps, list(arguments.values()), outputs, structure, pickers)


class Compiled:
    """What `compile` returns. Several threads may call it at once."""

    __module__ = "fuelcpu.graph"

    def __init__(
        self, fn: Callable[..., Any], fuse: bool, memory_budget: int | None, table: KernelTable | None
    ) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._fuse, self._budget, self._table = fn, fuse, memory_budget, table
        self._name: str = getattr(getattr(fn, "func", fn), "__name__", type(fn).__name__)
        self._plans: dict[Any, Plan | None] = {}
        """None stands for a signature whose Python integers must be fixed."""
        self._weights, self._lock = PackedWeights(), threading.RLock()

    def _build(self, given: Arguments, integers_vary: bool) -> Plan | None:
        tracer, table = Tracer(), self._table or own_table()
        try:
            trace = _trace(tracer, self._fn, given)
        except (FuelError, TypeError, IndexError):
            if integers_vary and any(type(leaf) is int for leaf in given.leaves):
                return None
            raise
        if self._fuse:
            fuse(tracer, table)
        pack_constants(tracer, self._weights, reorders=self._fuse)
        return Plan(self._name, trace._replace(steps=tracer.steps), given, integers_vary, self._budget, table)

    def _find(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], integers_vary: bool = True
    ) -> tuple[Plan, Arguments]:
        given = parse(self._name, args, kwargs, integers_vary)
        key = given.signature
        if not (plan := self._plans.get(key)):
            with self._lock, tracing(None):
                if key not in self._plans:
                    if len(self._plans) >= _MOST_PLANS:
                        del self._plans[next(iter(self._plans))]
                    self._plans[key] = self._build(given, integers_vary)
                plan = self._plans[key]
        return (plan, given) if plan else self._find(args, kwargs, integers_vary=False)

    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        """The plan for arguments like these. It is traced if it has not been, and is not run."""
        return self._find(args, kwargs)[0]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if active_tracer():
            return self._fn(*args, **kwargs)
        plan, given = self._find(args, kwargs)
        return plan._replay(given)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)


@overload
def compile(
    fn: Callable[..., Any], fuse: bool = ..., memory_budget: int | None = ..., *, table: KernelTable | None = ...
) -> Compiled: ...
@overload
def compile(
    *, fuse: bool = ..., memory_budget: int | None = ..., table: KernelTable | None = ...
) -> Callable[[Callable[..., Any]], Compiled]: ...
def compile(
    fn: Callable[..., Any] | None = None,
    fuse: bool = True,
    memory_budget: int | None = None,
    *,
    table: KernelTable | None = None,
) -> Any:
    """Traces a function of `fuelcpu.ops` once for each set of shapes and dtypes, and then replays it in one C call.

    Arrays that it closes over are constants, unless it writes to them. Whatever else changes between calls must be
    an argument. `memory_budget` limits the arena, in bytes. `table` has the costs that decide each fusion.
    """
    with blaming("compile"):
        fuse, budget = _scalars.flag("fuse", fuse), _scalars.optional(_scalars.size)("memory_budget", memory_budget)
        if fn is not None and not callable(fn):
            raise FuelTypeError(f"fn is a {type(fn).__name__}, expected a function")
    if fn is None:
        return functools.partial(compile, fuse=fuse, memory_budget=budget, table=table)
    return Compiled(fn, fuse, budget, table)
