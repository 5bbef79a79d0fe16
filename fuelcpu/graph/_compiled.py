"""`compile`, and the function that it returns."""

import functools
import sys
import warnings
import weakref
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType, MethodType
from typing import Any, overload

import numpy as np

from fuelcpu._compiler import Settings
from fuelcpu._core import scalars
from fuelcpu._core.errors import FuelTypeError, error_prefix
from fuelcpu._runtime import BoundProgram, ProgramCache
from fuelcpu.dispatch import KernelTable
from fuelcpu.graph._arguments import Arguments, ArrayKind, parse
from fuelcpu.graph._plan import Plan
from fuelcpu.graph._replay import Replay
from fuelcpu.graph._signatures import Signatures
from fuelcpu.graph._trees import unflatten
from fuelcpu.ops._runner import as_operand
from fuelcpu.ops._tracing import active_tracer, tracers

_PICKLE_VERSION = 2
_MOST_SCOPES = 256
_PINNED_TRACES_TO_WARN_OF = 8


class _Scope:
    """A function's programs for one set of the arguments that are compared by identity.

    `drop` is called when one of those objects dies. An object that allows no weak reference is kept alive.
    """

    def __init__(self, objects: list[Any], drop: Callable[[Any], None]) -> None:
        self.signatures, self.replays = Signatures(), ProgramCache[Replay]()
        self._watchers = [weakref.ref(x, drop) if type(x).__weakrefoffset__ else x for x in objects]


class Compiled:
    """A function that `fuelcpu.compile` has wrapped. Call it as you would the original, or inspect it with `plan`.

    Several threads may call it at once. It can be pickled if the original function can, and the copy traces for itself.
    """

    __module__ = "fuelcpu.graph"

    def __init__(
        self,
        fn: Callable[..., Any],
        fuse: bool,
        memory_budget: int | None,
        table: KernelTable | None,
        pure: bool = False,
    ) -> None:  # fmt: skip
        functools.update_wrapper(self, fn, updated=())
        self._settings, self._is_pure = Settings(fuse, None, table, memory_budget), pure
        self._name: str = getattr(getattr(fn, "func", fn), "__name__", type(fn).__name__)
        self._scopes: dict[tuple[int, ...], _Scope] = {}
        self._owner: Any = ()
        """The class that the function is a method of, or () if it is not a method."""
        self._has_warned, self._pinned_traces = False, 0

    @property
    def _fn(self) -> Callable[..., Any]:
        return self.__wrapped__  # type: ignore[attr-defined, no-any-return]

    def __set_name__(self, owner: type, name: str) -> None:
        self._owner = owner

    def _parse(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """Flattens the arguments. A method's `self` stays whole, so that its attributes are constants."""
        return parse(self._name, args, kwargs, args[0] if args and isinstance(args[0], self._owner) else None)

    def _find(self, given: Arguments) -> tuple[Replay, BoundProgram]:
        """The program for these arguments, bound to their sizes. A cache miss traces and compiles the function."""
        if not (scope := self._scopes.get(key := tuple(map(id, given.objects)))):
            if len(self._scopes) >= _MOST_SCOPES:
                self._scopes.pop(next(iter([*self._scopes])), None)
            scope = self._scopes[key] = _Scope(given.objects, functools.partial(_drop, weakref.ref(self), key))
        signature = scope.signatures[given]
        if found := scope.replays.find(signature.key, signature.sizes):
            return found
        replay = Replay(self._name, self._fn, self._settings, given, signature)
        self._pinned_traces += replay.symbols.is_pinned
        if replay.symbols.is_pinned and self._pinned_traces == _PINNED_TRACES_TO_WARN_OF:
            warnings.warn(
                f"fuelcpu.compile: {self._name} is traced again for each size, because it takes the size's number, as "
                "len(x), range and NumPy do. x.shape[0] stays symbolic in ops, slices and reshapes.",
                stacklevel=3,
            )
        return scope.replays.add(signature.key, replay, signature.sizes)

    def _bound_exactly(self, given: Arguments) -> tuple[Replay, Any]:
        replay, bound = self._find(given)
        return replay, replay.program.bind(bound.sizes, exactly=True)

    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        """Returns the `Plan` for arguments like these, tracing the function if need be. The plan is not run.

        The plan is made for contiguous arrays that share no memory, whatever the layout of those given. Without
        `pure=True`, the function is traced on every call of this method.
        """
        if not self._is_pure:  # Whatever the function reads may have changed since an earlier plan.
            fuse, memory_budget, table, _ = self._options
            (pure := Compiled(self._fn, fuse, memory_budget, table, pure=True))._owner = self._owner
            return pure.plan(*args, **kwargs)
        given = self._parse(args, kwargs)
        is_usual = (type(kind) is not int and not (type(kind) is ArrayKind and kind.strides) for kind in given.kinds)
        leaves = (
            x if usual else np.empty(x.shape, as_operand("x", x).dtype)
            for x, usual in zip(given.leaves, is_usual, strict=True)
        )
        tree = unflatten(given.structure[0], leaves)
        given = self._parse(*(tree if given.structure[1] else (tree, {})))
        return Plan(self, *self._bound_exactly(given), given)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if tracers and active_tracer():
            return self._fn(*args, **kwargs)
        if self._is_pure:
            replay, bound = self._find(given := self._parse(args, kwargs))
            if replay.takes(given):
                return replay.run(bound, given)
        elif not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"fuelcpu.compile: {self._name} runs as it is. pure=True would replay it in one C call, if it has no "
                "effects and depends only on its arguments.",
                stacklevel=2,
            )
        return self._fn(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def _importable(self) -> Any:
        """The wrapped function, in a form that pickle can find by name.

        If `compile` was used as a decorator, the function's name now refers to the wrapper. So a copy of the function
        is pickled instead, under the name `<name>._twin`.
        """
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

    @property
    def _options(self) -> tuple[Any, ...]:
        return self._settings.fuse, self._settings.memory_budget, self._settings.table, self._is_pure

    def __getstate__(self) -> tuple[Any, ...]:
        return _PICKLE_VERSION, self._importable(), *self._options

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        """Version 1 has no `pure`."""
        with error_prefix("Compiled"):
            scalars.one_of("the pickle's format version", state[0], [1, _PICKLE_VERSION])
        Compiled.__init__(self, *state[1:])


def _drop(owner: "weakref.ref[Compiled]", key: tuple[int, ...], _: object) -> None:
    if compiled := owner():
        compiled._scopes.pop(key, None)


@overload
def compile(
    fn: Callable[..., Any], fuse: bool = ..., memory_budget: int | None = ..., *, table: KernelTable | None = ...,
    pure: bool = ...,
) -> Compiled: ...  # fmt: skip
@overload
def compile(
    *, fuse: bool = ..., memory_budget: int | None = ..., table: KernelTable | None = ..., pure: bool = ...
) -> Callable[[Callable[..., Any]], Compiled]: ...
def compile(
    fn: Callable[..., Any] | None = None,
    fuse: bool = True,
    memory_budget: int | None = None,
    *,
    table: KernelTable | None = None,
    pure: bool = False,
) -> Any:
    """Compiles a function of `fuelcpu.ops`, so that calls replay its optimised steps in one call into C.

    Use it as `compile(fn, pure=True)`, or as the decorator `@compile(pure=True)`. The function is traced on its first
    call, and again when no earlier plan fits the arguments. A size that changes between calls becomes symbolic, so that
    one plan serves many sizes. See docs/compile.md.

    - `pure=True` is your promise that the function has no side effects and depends only on its arguments. Arrays that
      it closes over become constants, so pass any state as an argument. Without this promise, a call just runs the
      function, and warns once.
    - `fuse=False` turns off the rewrites, so that results have the bits of the eager ops on packed weights.
    - `memory_budget` limits the arena that holds the intermediates, in bytes.
    - `table` is a dispatch table whose costs decide each fusion.
    """
    with error_prefix("compile"):
        fuse, budget = scalars.flag("fuse", fuse), scalars.optional(scalars.size)("memory_budget", memory_budget)
        pure = scalars.flag("pure", pure)
        if fn is not None and not callable(fn):
            raise FuelTypeError(f"fn is a {type(fn).__name__}, expected a function")
    if fn is None:
        return functools.partial(compile, fuse=fuse, memory_budget=budget, table=table, pure=pure)
    return Compiled(fn, fuse, budget, table, pure)
