"""`compile`, and the function that it returns."""

import functools
import sys
import warnings
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType, MethodType
from typing import Any, overload

import numpy as np

from fuelcpu._core import scalars
from fuelcpu._core.errors import FuelTypeError, blaming
from fuelcpu.dispatch import KernelTable
from fuelcpu.graph._arguments import Arguments, parse
from fuelcpu.graph._building import Build, Once, Scope
from fuelcpu.graph._capture import Unrepeatable
from fuelcpu.graph._collector import without_collections
from fuelcpu.graph._constants import Constants
from fuelcpu.graph._first_sights import FirstSight, watched
from fuelcpu.graph._integers import Positions
from fuelcpu.graph._plan import Plan
from fuelcpu.graph._program import Program
from fuelcpu.graph._traced import TracingError
from fuelcpu.graph._trees import names_in_pickles, unflatten
from fuelcpu.graph._walk import Walk
from fuelcpu.ops._runner import intake
from fuelcpu.ops._tracing import active_tracer, tracers

_PICKLE_VERSION = 1
_MOST_PLANS, _MOST_OWN_BYTES = 256, 16 << 20
# Calls in a row with effects. A function that only fills a cache for each shape is replayed after that.
_MOST_EFFECTS, _MOST_EFFECTS_OF_ANY_SHAPE = 3, 32


class Compiled:
    """What `compile` returns. Several threads may call it at once. It pickles if its function does."""

    __module__ = "fuelcpu.graph"

    def __init__(
        self, fn: Callable[..., Any], fuse: bool, memory_budget: int | None, table: KernelTable | None
    ) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fuse, self._budget, self._table = fuse, memory_budget, table
        self._name: str = getattr(getattr(fn, "func", fn), "__name__", type(fn).__name__)
        self._scopes: dict[tuple[int, ...], Scope] = {}
        self._constants = Constants()
        self._positions = Positions()
        self._warned: set[str] = set()
        self._examined: set[int] = set()
        self._effects: dict[Any, Counter[Any]] = {}
        self._eager: dict[Any, str] = {}
        """The reason, for each likeness of arguments that is not replayed."""

    @property
    def _fn(self) -> Callable[..., Any]:
        return self.__wrapped__  # type: ignore[attr-defined, no-any-return]

    def _scope(self, given: Arguments) -> Scope:
        key, scopes = tuple(map(id, given.objects)) if given.objects else (), self._scopes
        if (old := scopes.get(key)) and old.around.are_unchanged():
            return old
        scope = Scope(
            Walk([self._fn, *given.objects], old.around.names if old else names_in_pickles(given.structure[0]))
        )
        for x in given.objects:
            try:
                scope.watchers.append(weakref.ref(x, functools.partial(_drop, weakref.ref(self), key)))
            except TypeError:
                scope.watchers.append(x)
        if len(scopes) >= _MOST_PLANS:
            scopes.pop(next(iter([*scopes])), None)
        scopes[key] = scope
        return scope

    def _find(self, args: tuple[Any, ...], kwargs: dict[str, Any], to_run: bool) -> tuple[Program, Arguments]:
        given = parse(self._name, args, kwargs, self._positions.widest.get)
        if self._eager and (reason := self._eager.get(given.likeness)):
            raise Unrepeatable(reason)
        scope = self._scope(given)
        if program := scope.programs.get((given.structure, given.kinds)):
            return program, given
        if (integers := self._positions.narrowed.get(given.signature)) is not None:
            given = parse(self._name, args, kwargs, lambda _: integers)
            if program := scope.programs.get(given.signature):
                return program, given
        if to_run:
            scope.sights.check(given)
        if self._constants.forget_if_changed(scope.around.memories):
            for each in [*self._scopes.values()]:
                each.programs.clear()

        try:
            with without_collections():
                program, given = Build(self, scope, given, args, kwargs).program()
        except (Once, Unrepeatable) as error:
            if not str(error):
                raise
            (counts := self._effects.setdefault(given.likeness, Counter()))[given.signature] += 1
            lasts = counts[given.signature] >= _MOST_EFFECTS or counts.total() >= _MOST_EFFECTS_OF_ANY_SHAPE
            if isinstance(error, Unrepeatable) or lasts:
                self._eager[given.likeness] = str(error)
                self._effects.pop(given.likeness, None)
            raise
        self._effects.pop(given.likeness, None)
        scope.programs[given.signature] = program
        kept = [*scope.programs.items()]
        while len(kept) > _MOST_PLANS or (len(kept) > 4 and sum(x.own_bytes for _, x in kept[:-4]) > _MOST_OWN_BYTES):
            scope.programs.pop(kept.pop(0)[0], None)
        return program, given

    def _program(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Program, Arguments]:
        first = None
        while True:
            try:
                return self._find(args, kwargs, to_run=False)
            except Once as once:
                first = first or once.effects
                once.effects.forget_leaks()
            except Unrepeatable as error:
                if not str(error) and error.__cause__:
                    raise error.__cause__ from None
                if first:
                    first.undo()
                raise TracingError(f"{self._name} has no plan, because {error}: do that outside it") from None

    def _warn(self) -> None:
        for reason in {*self._eager.values()} - self._warned:
            self._warned.add(reason)
            warnings.warn(f"fuelcpu.compile: {self._name} will run eagerly, because {reason}", stacklevel=3)

    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        """The plan for separate, contiguous arrays like these. It is traced if it has not been, and is not run."""
        given = parse(self._name, args, kwargs, {}.get)
        unusual = [type(kind) is int or (kind and len(kind) == 4 and kind[2]) for kind in given.kinds]
        arrays = (
            np.empty(x.shape, intake("x", x).dtype) if odd else x for x, odd in zip(given.leaves, unusual, strict=True)
        )
        tree = unflatten(given.structure[0], arrays)
        program, given = self._program(*(tree if given.structure[1] else (tree, {})))
        if not (plan := program.plan()):
            program.plan = weakref.ref(plan := Plan(self, program, given))
        return plan  # type: ignore[no-any-return]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not (tracers and active_tracer()):
            finish = None
            try:
                program, given = self._find(args, kwargs, to_run=True)
            except Once as once:
                finish = once.finish
            except FirstSight as sight:
                finish = functools.partial(watched, sight.args[0], functools.partial(self._fn, *args, **kwargs))
            except Unrepeatable:
                pass
            else:
                if program.takes(given):
                    return program.run(given)
            result = finish() if finish else None
            self._warn()
            if finish:
                return result
        return self._fn(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def _importable(self) -> Any:
        """Pickle finds a function by its name, which a decorator has taken. So a twin goes by a name under ours."""
        fn: Any = self._fn
        with suppress(AttributeError, KeyError):
            found = functools.reduce(getattr, fn.__qualname__.split("."), sys.modules[fn.__module__])
            if type(fn) is FunctionType and found is not fn and found.__wrapped__ is fn:  # type: ignore[attr-defined]
                return found._twin
        return fn

    @functools.cached_property
    def _twin(self) -> FunctionType:
        fn: Any = self._fn
        twin = FunctionType(fn.__code__, fn.__globals__, fn.__name__, fn.__defaults__, fn.__closure__)
        twin.__kwdefaults__, twin.__qualname__, twin.__doc__ = fn.__kwdefaults__, f"{fn.__qualname__}._twin", fn.__doc__
        return twin

    def __getstate__(self) -> tuple[Any, ...]:
        return _PICKLE_VERSION, self._importable(), self._fuse, self._budget, self._table

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        with blaming("Compiled"):
            scalars.one_of("the pickle's format version", state[0], [_PICKLE_VERSION])
        Compiled.__init__(self, *state[1:])


def _drop(owner: "weakref.ref[Compiled]", key: tuple[int, ...], _: object) -> None:
    if compiled := owner():
        compiled._scopes.pop(key, None)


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

    Arrays that it closes over are constants, unless it writes to them: an array that changes between calls must be
    an argument. `memory_budget` limits the arena, in bytes. `table` has the costs that decide each fusion.
    """
    with blaming("compile"):
        fuse, budget = scalars.flag("fuse", fuse), scalars.optional(scalars.size)("memory_budget", memory_budget)
        if fn is not None and not callable(fn):
            raise FuelTypeError(f"fn is a {type(fn).__name__}, expected a function")
    if fn is None:
        return functools.partial(compile, fuse=fuse, memory_budget=budget, table=table)
    return Compiled(fn, fuse, budget, table)
