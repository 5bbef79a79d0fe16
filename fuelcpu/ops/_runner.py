"""The one runner of ops.

A plan is a pure function from operands' shapes and dtypes, and options, to a `Call`. Plans are memoised, so a
repeated call costs a dictionary lookup and the trip into C. Everything unusual is off that path.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from fuelcpu import _native
from fuelcpu._dtypes import Array, Dtype
from fuelcpu._errors import FuelMemoryError, FuelTypeError, FuelValueError, blaming
from fuelcpu._geometry import Fields, Shape, ranked
from fuelcpu._interop import as_array, as_view
from fuelcpu._native import Failure, invoke, lib
from fuelcpu._scalars import RunTime
from fuelcpu.ops._spec import Spec
from fuelcpu.ops._tracing import Symbolic, active_tracer, tracers

INTEGRAL_OPERANDS = {"indices", "positions", "targets", "cond", "mask", "block_table", "context_lens", "query_lens"}
_PLAIN_OPTIONS = (type(None), int, float, str, bytes, type, np.dtype, np.generic, RunTime)

_RECYCLED_BYTES = 1 << 16

_ndarray = np.ndarray


def allocator(nbytes: int) -> Callable[..., Array]:
    return _native.recycled_empty if nbytes >= _RECYCLED_BYTES else np.empty  # type: ignore[no-any-return]


class Call:
    """A routine with its packed parameters, and what it returns. One that writes into its last operand has no shape.

    `extras` has the shape and dtype of each further result.
    """

    __slots__ = ("allocate", "dtype", "extras", "fields", "packet", "routine", "shape", "strided")

    def __init__(
        self,
        routine: str,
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
        self.packet = _native.packet(routine, fields, strided, len(results))
        self.shape, self.dtype, self.extras = shape, dtype, extras
        self.routine, self.fields, self.strided = routine, fields, strided
        self.allocate = allocator(max(math.prod(sizes) * kind.itemsize for sizes, kind in results))

    @property
    def patches(self) -> list[tuple[int, int]]:
        return _native.run_time_fields(self.routine, self.fields)

    def changed(self, **fields: Any) -> "Call":
        return Call(self.routine, self.fields | fields, self.shape, self.dtype, self.strided, self.extras)


class _Unusual(Exception):
    """An operand or option must be converted before a plan can see it."""


def _is_plain(option: Any) -> bool:
    return all(map(_is_plain, option)) if isinstance(option, tuple) else isinstance(option, _PLAIN_OPTIONS)


def _plain(option: Any) -> Any:
    """The option by value, so that the memo cannot go stale when a list or a tensor changes."""
    if _is_plain(option):
        return option
    if hasattr(option, "tolist"):
        option = option.tolist()
    if isinstance(option, list | tuple | range):
        return tuple(map(_plain, option))
    if not _is_plain(option):
        raise FuelTypeError(f"got the option {option!r}, expected a number, a string, a dtype or a sequence of them")
    return option


class Plan:
    """Decorates `plan(op, *specs, *options)`. The names are those of the routine's inputs; `x?` may be None.

    `*x` stands for any number of inputs.
    """

    __slots__ = ("memo", "names", "optional")
    memo: Callable[..., Call]

    def __init__(self, names: str) -> None:
        self.names = [name.rstrip("?") for name in names.split()]
        self.optional = {name[:-1] for name in names.split() if name.endswith("?")}

    def name_of(self, slot: int) -> str:
        return f"{self.names[0][1:]}[{slot}]" if self.names[0].startswith("*") else self.names[slot]

    def __call__(self, plan: Callable[..., Call]) -> "Plan":
        @lru_cache(maxsize=1024, typed=True)
        def memo(op: str, count: int, *key: Any) -> Call:
            shapes, dtypes, options = key[: 2 * count : 2], key[1 : 2 * count : 2], key[2 * count :]
            if not (_is_plain(options) and all(dtype is None or dtype.isnative for dtype in dtypes)):
                raise _Unusual
            specs = []
            with blaming(op):
                for slot, (shape, dtype) in enumerate(zip(shapes, dtypes, strict=True)):
                    name = self.name_of(slot)
                    if shape is None and name not in self.optional:
                        raise FuelTypeError(f"{name} is None, expected an array")
                    specs.append(None if shape is None else Spec(name, shape, dtype))
                return plan(op, *specs, *options)

        self.memo = memo
        return self


def run(plan: Plan, op: str, options: tuple[Any, ...], out: Any, *operands: Any) -> Array:
    """Runs the op into `out`, or into a new array, and returns that. With further results it returns a tuple."""
    if tracers and (tracer := active_tracer()):
        return tracer.run(plan, op, options, out, operands)  # type: ignore[no-any-return]
    key = [op, len(operands)]
    for operand in operands:
        if type(operand) is _ndarray:
            key += (operand.shape, operand.dtype)
        elif operand is None:
            key += (None, None)
        else:
            return _run_converted(plan, op, options, out, operands)
    try:
        call = plan.memo(*key, *options)
    except (_Unusual, TypeError) as error:
        if isinstance(error, TypeError) and _is_plain(options):
            raise
        return _run_converted(plan, op, options, out, operands)

    result: Array
    if call.shape is None:
        result, operands = operands[-1], operands[:-1]
    elif out is None:
        try:
            result = call.allocate(call.shape, call.dtype)
        except MemoryError:
            raise FuelMemoryError(f"{op}: could not allocate a result of shape {call.shape}") from None
    elif type(out) is _ndarray and out.shape == call.shape and out.dtype == call.dtype:
        result = out
    else:
        done = run(plan, op, options, checked_out(op, call, out), *operands)
        return (out, *done[1:]) if call.extras else out  # type: ignore[return-value]  # A tensor comes back as itself.
    if call.extras:
        return _run_with_extras(plan, op, call, operands, result)  # type: ignore[return-value]
    if failure := invoke(call.packet, *operands, result):
        _recover(plan, op, call, list(operands), result, failure)
    return result


def run_for_all(plan: Plan, op: str, options: tuple[Any, ...], *operands: Any) -> tuple[Array, ...]:
    """`run`, for an op that always has several results."""
    return run(plan, op, options, None, *operands)  # type: ignore[return-value]


def _run_with_extras(plan: Plan, op: str, call: Call, operands: Sequence[Any], result: Array) -> tuple[Array, ...]:
    try:
        extras = [call.allocate(*extra) for extra in call.extras]
    except MemoryError:
        raise FuelMemoryError(f"{op}: could not allocate results of shapes {[s for s, _ in call.extras]}") from None
    if failure := invoke(call.packet, *operands, result, *extras):
        _recover(plan, op, call, list(operands), result, failure, *extras)
    return result, *extras


def intake(op: str, name: str, value: Any) -> Array:
    """An operand as an array, for an op that must look at it before it is planned."""
    if (type(value) is _ndarray and value.dtype.isnative) or (isinstance(value, Symbolic) and active_tracer()):
        return value  # type: ignore[return-value]
    with blaming(op):
        return as_array(name, value, name in INTEGRAL_OPERANDS)


def destination(op: str, name: str, value: Any) -> Array:
    """The memory that an op writes to, which no conversion may replace."""
    if (type(value) is _ndarray and value.dtype.isnative) or (isinstance(value, Symbolic) and active_tracer()):
        return value  # type: ignore[return-value]
    with blaming(op):
        view = as_view(name, value)
        if not view.dtype.isnative:
            raise FuelTypeError(f"{name} has dtype {view.dtype}, expected native byte order")
    return view


def _run_converted(plan: Plan, op: str, options: tuple[Any, ...], out: Any, operands: tuple[Any, ...]) -> Array:
    arrays = [
        None if operand is None else intake(op, plan.name_of(slot), operand) for slot, operand in enumerate(operands)
    ]
    return run(plan, op, plain_options(op, options), out, *arrays)


def plain_options(op: str, options: tuple[Any, ...]) -> tuple[Any, ...]:
    if _is_plain(options):
        return options
    with blaming(op):
        return _plain(options)  # type: ignore[no-any-return]


def checked_out(op: str, call: Call, out: Any) -> Array:
    view = destination(op, "out", out)
    if view.dtype != call.dtype:
        raise FuelTypeError(f"{op}: out has dtype {view.dtype}, expected {call.dtype}")
    if view.shape != call.shape:
        raise FuelValueError(f"{op}: out has shape {view.shape}, expected {call.shape}")
    return view


def _recover(
    plan: Plan, op: str, call: Call, operands: list[Any], result: Array, failure: Failure | None, *extras: Array
) -> None:
    """Retries with dense copies of strided operands, and with a temporary where the output is in the way."""
    in_place, target = call.shape is None, result
    while failure:
        status, slot, _ = failure
        retriable = status in (lib.FC_NOT_DENSE, lib.FC_OVERLAP)
        if retriable and slot < len(operands):
            operands[slot] = contiguous_copy(op, operands[slot])
        elif retriable and in_place and status == lib.FC_OVERLAP:
            operands = [None if x is None else contiguous_copy(op, x) for x in operands]
        elif retriable and result.flags.writeable:
            target = contiguous_copy(op, result) if in_place else call.allocate(result.shape, result.dtype)
        else:
            names = [*map(plan.name_of, range(len(operands) + in_place)), *["out"] * (1 + len(extras))]
            if retriable:
                raise FuelValueError(f"{op}: {names[slot]} is read-only, expected writable memory")
            raise _native.error_from(failure, op, names)
        failure = invoke(call.packet, *operands, target, *extras)
    if target is not result:
        result[...] = target


@Plan("x")
def _contiguize(op: str, x: Spec, strides: Shape) -> Call:
    offset = -sum((size - 1) * min(stride, 0) for size, stride in zip(x.shape, strides, strict=True))
    fields = {"item_bytes": x.item_bytes(), "stride_bytes": strides, "offset_bytes": offset, **ranked(x.shape)}
    return Call("contiguize", fields, x.shape, x.dtype, strided=0b10)


def contiguous_copy(op: str, x: Array, out: Any = None) -> Array:
    return run(_contiguize, op, (x.strides,), out, x)
