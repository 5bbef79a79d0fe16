"""Runs every op: converts its operands, plans the call, allocates the results and invokes the C routine.

A planner is a pure function from the operands' shapes and dtypes, and the options, to a `Call`. Its results are cached,
so that `run`, which is written in C, can repeat a call on plain arrays without entering Python. A first call, a traced
call and any other unusual case go through `_run_slowly`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np

from fuelcpu._core import native
from fuelcpu._core.dtypes import Array, Dtype, as_dtype, is_torch_dtype
from fuelcpu._core.errors import FuelMemoryError, FuelTypeError, FuelValueError
from fuelcpu._core.geometry import Fields, Shape, ranked
from fuelcpu._core.interop import as_array, as_view, note_write, refuse_repeats
from fuelcpu._core.native import Failure, array_or_itself, exact_key, invoke, lib
from fuelcpu._core.routines import CONTIGUIZE, Routine
from fuelcpu._core.scalars import RunTime
from fuelcpu._core.sizes import Size, sample_of
from fuelcpu._core.weight_formats import Coding
from fuelcpu.ops._spec import Spec
from fuelcpu.ops._tracing import Symbolic, active_tracer, tracers, tracing

INTEGRAL_OPERANDS = {
    "ids",
    "k_len",
    "indices",
    "offsets",
    "positions",
    "targets",
    "cond",
    "mask",
    "block_table",
    "context_lens",
    "query_lens",
}
_PLAIN_OPTIONS = (type(None), int, float, str, bytes, type, np.dtype, RunTime, Size, Coding)

_RECYCLED_BYTES, _MAX_CACHED_CALLS = 1 << 16, 1024

_ndarray = np.ndarray


def allocator(nbytes: int) -> Callable[..., Array]:
    return native.recycled_empty if sample_of(nbytes) >= _RECYCLED_BYTES else np.empty  # type: ignore[no-any-return]


class Call:
    """A planned call of a routine: its packed parameters, and the shape and dtype of its result.

    `shape` is None for a routine that writes into its last operand. `strided` is as in `Routine.packet`, and `extras`
    has the shape and dtype of each further result.
    """

    def __init__(
        self,
        routine: Routine,
        fields: Fields,
        shape: Shape | None,
        dtype: Dtype,
        strided: int = 0,
        extras: Sequence[tuple[Shape, Dtype]] = (),
    ) -> None:
        results = [(shape or (), dtype), *extras]
        for sizes, kind in results:
            if math.prod(filter(None, sizes)) * kind.itemsize > 2**60:
                raise FuelValueError(f"the result has shape {sizes}, which is too large to index")
        self.packet = routine.packet(fields, strided, len(results))
        self.shape, self.dtype, self.results = shape, dtype, results
        self.routine, self.fields, self.strided = routine, fields, strided
        self.allocate = allocator(max(sample_of(math.prod(sizes)) * kind.itemsize for sizes, kind in results))

    @cached_property
    def late_fields(self) -> list[tuple[int, RunTime | Size]]:
        return self.routine.late_fields(self.fields)


def plain(option: Any) -> Any:
    """Converts an option to an immutable value, so that a cache key cannot go stale when a list or tensor changes."""
    if hasattr(option, "tolist") and not isinstance(option, type):
        try:
            option = option.tolist()
        except RuntimeError as error:
            raise FuelTypeError(f"an option is a tensor that cannot be read, expected a number: {error}") from None
    if isinstance(option, list | tuple | range) and type(option) is not Coding:
        return tuple(map(plain, option))
    if not isinstance(option, _PLAIN_OPTIONS):
        if is_torch_dtype(option):
            return as_dtype(option)
        raise FuelTypeError(f"got the option {option!r}, expected a number, a string, a dtype or a sequence of them")
    return option


class Planner:
    """Decorates a function `plan(*specs, *options)` that returns a `Call`, and caches the calls that it plans.

    `names` lists the routine's inputs by the names that the op's user knows, for error messages. `x?` may be None, and
    `*x` stands for any number of inputs.
    """

    __slots__ = ("known", "names", "optional", "plan")
    plan: Callable[..., Call]

    def __init__(self, names: str) -> None:
        self.known: dict[bytes, tuple[Any, ...]] = {}
        """The cache of planned calls that `run` reads from C, keyed by `exact_key`."""
        self.names = [name.rstrip("?") for name in names.split()]
        self.optional = {name[:-1] for name in names.split() if name.endswith("?")}

    def name_of(self, slot: int) -> str:
        return f"{self.names[0][1:]}[{slot}]" if self.names[0].startswith("*") else self.names[slot]

    def __call__(self, plan: Callable[..., Call]) -> Planner:
        self.plan = plan
        return self

    def prepare(self, options: tuple[Any, ...], operands: Sequence[Any]) -> tuple[Call, list[Any]]:
        """Converts operands and options of any form, and returns the planned call and the operands as arrays."""
        arrays, options = self.as_operand(operands), plain(options)
        kinds = tuple([None if x is None else (x.shape, x.dtype) for x in arrays])
        return _cached_plan(self, kinds, options, exact_key(options) or repr(options)), arrays

    def as_operand(self, operands: Sequence[Any]) -> list[Any]:
        return [None if x is None else as_operand(self.name_of(slot), x) for slot, x in enumerate(operands)]


@lru_cache(4 * _MAX_CACHED_CALLS)
def _cached_plan(planner: Planner, kinds: tuple[Any, ...], options: tuple[Any, ...], spelling: bytes | str) -> Call:
    """Runs a planner, with caching. `spelling` is in the cache key only to tell 1 from 1.0, and 0.0 from -0.0."""
    specs = []
    for slot, kind in enumerate(kinds):
        if kind is None and planner.name_of(slot) not in planner.optional:
            raise FuelTypeError(f"{planner.name_of(slot)} is None, expected an array")
        specs.append(kind and Spec(planner.name_of(slot), *kind))
    return planner.plan(*specs, *options)


class _Run(Protocol):
    def __call__(self, plan: Planner, options: tuple[Any, ...], out: Any, /, *operands: Any) -> Array: ...


run: _Run = native.run
"""Runs a planner's call into `out`, or into a new array, and returns that. Several results come as a tuple."""


def _run_slowly(plan: Planner, options: tuple[Any, ...], out: Any, operands: Sequence[Any]) -> Any:
    tracer = tracers and active_tracer()
    return (tracer.run if tracer else run_in_python)(plan, options, out, operands)


native.know_runner(tracers, _run_slowly)


def run_in_python(plan: Planner, options: tuple[Any, ...], out: Any, operands: Sequence[Any]) -> Any:
    """The Python path of `run`, which plans the call if it is not cached, and retries with copies where needed."""
    target = None if out is None else destination("out", out)
    arrays = tuple(plan.as_operand(operands))
    key = exact_key(options, target, arrays)
    if key in plan.known:
        call = plan.known[key][-1]
    else:
        call, _ = plan.prepare(options, arrays)
        if target is not None:
            check_out(target, *call.results[0])
        if key:
            if len(plan.known) >= _MAX_CACHED_CALLS:
                plan.known.clear()
            small = call.allocate is np.empty
            kinds = None if call.shape is None else call.results
            plan.known[key] = call.packet, kinds, None if small else call.allocate, call
    if call.shape is None:
        arrays, target = arrays[:-1], arrays[-1]
    try:
        results = [call.allocate(*kind) for kind in call.results[target is not None :]]
    except MemoryError:
        raise FuelMemoryError(f"could not allocate a result of shape {call.shape}") from None
    result, *extras = results if target is None else [target, *results]
    if failure := invoke(call.packet, *arrays, result, *extras):
        _recover(plan, call, list(arrays), result, failure, *extras)
    result = result if out is None else out  # A tensor comes back as itself.
    return (result, *extras) if extras else result


def run_for_all(plan: Planner, options: tuple[Any, ...], *operands: Any) -> tuple[Array, ...]:
    """Calls `run` for an op that always has several results."""
    return run(plan, options, None, *operands)  # type: ignore[return-value]


def as_operand(name: str, value: Any) -> Array:
    """Converts an operand to an array, for an op that inspects it before planning. A traced value passes through."""
    if type(value) is not _ndarray:
        value = array_or_itself(value)
    if (type(value) is _ndarray and value.dtype.isnative) or (isinstance(value, Symbolic) and active_tracer()):
        return value  # type: ignore[return-value]
    return as_array(name, value, name in INTEGRAL_OPERANDS)


def destination(name: str, value: Any) -> Array:
    """Converts an operand that the op writes to. The result shares its memory, and is never a copy."""
    if (type(value) is _ndarray and value.dtype.isnative) or (isinstance(value, Symbolic) and active_tracer()):
        return value  # type: ignore[return-value]
    view = as_view(name, value)
    if not view.dtype.isnative:
        raise FuelTypeError(f"{name} has dtype {view.dtype}, expected native byte order")
    note_write(value)
    return view


def check_out(out: Array, shape: Shape, dtype: Dtype) -> None:
    if out.dtype != dtype:
        raise FuelTypeError(f"out has dtype {out.dtype}, expected {dtype}")
    if out.shape != shape:
        raise FuelValueError(f"out has shape {out.shape}, expected {shape}")


def _recover(
    plan: Planner, call: Call, operands: list[Any], result: Array, failure: Failure | None, *extras: Array
) -> None:
    """Retries a failed call with dense copies of the views that the routine refused, or with a temporary result.

    Raises the routine's error if copying cannot help.
    """
    in_place, target = call.shape is None, result
    while failure:
        status, slot, _ = failure
        retriable = status in (lib.FC_NOT_DENSE, lib.FC_OVERLAP)
        if retriable and slot < len(operands):
            operands[slot] = contiguous_copy(operands[slot])
        elif retriable and in_place and status == lib.FC_OVERLAP:
            operands = [None if x is None else contiguous_copy(x) for x in operands]
        elif retriable and not in_place and target is result:
            refuse_repeats("out", result)
            target = call.allocate(result.shape, result.dtype)
        else:
            names = [*map(plan.name_of, range(len(operands) + in_place)), *["out"] * (1 + len(extras))]
            raise native.error_from(failure, names)
        failure = invoke(call.packet, *operands, target, *extras)
    if target is not result:
        result[...] = target


@Planner("x")
def _contiguize(x: Spec, strides: Shape) -> Call:
    offset = -sum((size - 1) * min(stride, 0) for size, stride in zip(x.shape, strides, strict=True))
    fields = {"item_bytes": x.item_bytes(), "stride_bytes": strides, "offset_bytes": offset, **ranked(x.shape)}
    return Call(CONTIGUIZE, fields, x.shape, x.dtype, strided=0b10)


def contiguous_copy(x: Array, out: Any = None) -> Array:
    return run(_contiguize, (x.strides,), out, x)


def calls_of(function: Callable[[], object]) -> list[tuple[Call, list[Any]]]:
    """Runs `function`, and lists the routine calls that its ops make, with their operands."""
    calls = []

    def listing(plan: Planner, options: tuple[Any, ...], out: Any, operands: Sequence[Any]) -> Array:
        with tracing(None):
            calls.append(plan.prepare(options, operands))
            return run(plan, options, out, *operands)

    with tracing(
        SimpleNamespace(
            apply=lambda op, args, kwargs: op.body(*args, **kwargs), run=listing, freeze=lambda op, source: source
        )
    ):
        function()
    return calls


def product_flops(function: Callable[[], object]) -> int:
    """Runs `function`, and totals the flops of its products: the routines that compute flops from parameters."""
    return sum(int(x.routine.flops(x.fields)) for x, _ in calls_of(function) if callable(x.routine.flops))
