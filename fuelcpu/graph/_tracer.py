"""Runs a function on stand-ins for its arguments, and records its ops as a graph."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from fuelcpu import PackedWeight, QuantizedWeight
from fuelcpu._compiler import (
    Buffer,
    Builder,
    Form,
    Graph,
    Kind,
    Node,
    Position,
    Value,
    evaluate,
    form_of,
    key_of,
    weights,
)
from fuelcpu._core.dtypes import Array
from fuelcpu._core.errors import FuelTypeError, FuelValueError
from fuelcpu._core.native import span_of
from fuelcpu._core.sizes import Symbols
from fuelcpu.graph._arguments import Arguments, ArrayKind, is_leaf
from fuelcpu.graph._errors import TracingError
from fuelcpu.graph._traced import Traced
from fuelcpu.graph._traced_size import unwrapped
from fuelcpu.graph._trees import flatten, unflatten
from fuelcpu.ops._registry import OpDef
from fuelcpu.ops._runner import as_operand
from fuelcpu.ops._tracing import tracing

_SMALL_BYTES = 1 << 16


class ChangedConstant(Exception):
    """A large array changed after an op used it, so the function must be traced again, copying every constant."""


def _is_read_only(array: Any) -> bool:
    """Whether the array's memory cannot be written. Its own flag is not enough, since its base may be writable."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    try:
        return not array.flags.writeable and (array.base is None or memoryview(array.base).readonly)
    except TypeError:
        return False


class Tracer(Builder):
    """The `Builder` for `fuelcpu.compile`, whose ops take and return `Traced` stand-ins.

    Any array that is not traced is a constant, with the values that it has when an op uses it.
    """

    def __init__(self, name: str, given: Arguments, symbols: Symbols, copies_all: bool = False) -> None:
        super().__init__(Graph(name, symbols, len(given.arrays)))
        self.given, self._copies_all = given, copies_all
        self.arguments: list[Value] = []
        self.leaves: list[Any] = []
        """What the function gets in place of the arguments' leaves."""
        self.scalars: dict[Buffer, list[Traced]] = {}
        """Traced scalars by buffer. NumPy's scalars are copies, but these stay views until the buffer is written."""
        self.refusal = ""
        """The message of any `TracingError` that a traced value has raised, in case the function catches the error."""
        self._large: dict[tuple[int, int], Buffer] = {}

    def call(self, fn: Callable[..., Any], forms: Iterable[Form]) -> Any:
        """Calls `fn` on stand-ins, and returns its result. `forms` has a form for each distinct array argument."""
        forms, given = iter(forms), self.given
        for leaf, kind in zip(given.leaves, given.kinds, strict=True):
            if type(kind) is ArrayKind:
                leaf = Traced(self, Value.new(next(forms), Kind.ARGUMENT, len(self.arguments)), 0, kind.type)
            self.leaves.append(leaf := self.leaves[kind] if type(kind) is int else leaf)
            self.arguments += [leaf._value] if type(kind) in (int, ArrayKind) else []
        tree = unflatten(given.structure[0], iter(self.leaves))
        before = self._contents(tree)
        args, kwargs = tree if given.structure[1] else (tree, {})
        with tracing(self):
            result = fn(*args, **kwargs)
        if self.refusal:
            raise TracingError(f"the function caught this error, so its trace would be wrong: {self.refusal}")
        if self._contents(tree) != before:
            raise TracingError(
                "the function changes a container or an object among its arguments: return the new value, or write "
                "into an array with out="
            )
        for buffer in self._large.values():
            self._expect_unchanged(buffer)
        return result

    def _contents(self, tree: Any) -> Any:
        """A snapshot of the arguments' containers, to detect whether the function changes them."""
        known, leaves = {*map(id, self.leaves)}, list[Any]()
        structure = flatten(tree, leaves, lambda x: id(x) in known or is_leaf(x))
        return structure, [id(x) if id(x) in known or is_leaf(x) else repr(x) for x in leaves]

    def _expect_unchanged(self, buffer: Buffer) -> None:
        if (
            buffer in self.graph.borrowed
            and weights.Fingerprint([(buffer.address, buffer.nbytes)]).digest != buffer.digest
        ):
            raise ChangedConstant

    def constant_of(self, array: Array) -> Value:
        """The constant value for an array that is not traced.

        A small array is copied now. A large one is copied or packed only after tracing, so as not to be held twice.
        """
        first, start, nbytes = span_of(array)
        if nbytes <= _SMALL_BYTES or self._copies_all:
            buffer = self.constant(form_of((nbytes,), np.dtype(np.uint8)).at(start)).buffer
        else:
            buffer = self._large.setdefault((start, nbytes), Buffer(Kind.CONSTANT, nbytes, start, array))
            self.graph.borrowed.update([] if _is_read_only(array) else [buffer])
            self._expect_unchanged(buffer)
        return Value(buffer, form_of(array.shape, array.dtype, array.strides), first - start)

    def value_of(self, x: Any, name: str = "x") -> Value:
        if type(x) is not Traced:
            return x if type(x) is Value else self.constant_of(as_operand(name, x))
        if x._tracer is not self:
            raise TracingError("a traced value has outlived its trace: pass it to the compiled function instead")
        if x._addend:
            x._value, x._addend = (Traced(self, x._value)[None] + x._addend)._value.reshape(()), 0
        return x._value

    def stand_in(self, value: Value) -> Traced:
        return Traced(self, value)

    def values_of(self, x: Traced) -> Array | None:
        """The elements of x as a read-only array, if they depend on constants alone. Otherwise None."""
        if not self.graph.is_constant(value := self.value_of(x)):
            return None
        (array := evaluate(self.graph, value).view()).flags.writeable = False
        return array

    def position(self, x: Any) -> Any:
        if type(x) is not Traced:
            return super().position(x)
        if x.ndim == 1:
            return self.position(tuple(x))
        is_number = not x.ndim and x._value.dtype.kind in "iu"
        return Position(self.value_of(Traced(x._tracer, x._value)), x._addend) if is_number else x.__index__()

    def destination(self, x: Any, name: str) -> Value:
        if type(x) is not Traced:
            raise TracingError(
                f"{name} is an array that the function made or closes over, which is a constant: pass it as an "
                "argument, or use an array that an op made"
            )
        if issubclass(x._kind, np.generic):
            raise FuelTypeError(f"{name} is a {x._kind.__name__}, expected an array")
        value = self.value_of(x)
        if value.size and any(size != 1 and not step for size, step in zip(value.shape, value.strides, strict=True)):
            raise FuelValueError(f"{name} is read-only, expected writable memory")
        return value

    def apply(self, op: OpDef, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Records an op. One that makes a weight, such as `pack`, runs at once instead, since it needs constants."""
        args, kwargs = unwrapped(args), {name: unwrapped(x) for name, x in kwargs.items()}
        if not op.makes_weight:
            return super().apply(op, args, kwargs)
        source, *options = op.bind(args, kwargs)[0]
        source = self.freeze(op.name, source)
        if type(source) is PackedWeight:
            with tracing(None):
                return op.body(source, *options)
        coding, parts = (source._coding, source._parts) if type(source) is QuantizedWeight else (None, [source])
        key = op.name, repr(options), coding, *(key_of(self.graph, Value.holding(as_operand("w", x))) for x in parts)
        with tracing(None):
            return weights.derived(key, lambda: op.body(source, *options))

    def freeze(self, op: str, source: Any) -> Any:
        """The concrete values from which `op` is to make a weight. Raises if they are not known while tracing."""
        if type(source) is Traced and (source := self.values_of(source)) is None:
            raise TracingError(f"{op}: w is traced, expected a constant: {op} it outside the compiled function")
        return source

    def assign(self, dest: Any, source: Any) -> None:
        """Records `dest[...] = source`."""
        target = self.destination(dest, "the array")
        if type(source) is Traced:
            source = source._as_array().astype(target.dtype, copy=False)
        value = self.value_of(source if type(source) is Traced else np.asarray(source, target.dtype))
        value = value.reshape(value.shape[max(value.ndim - target.ndim, 0) :])
        self.copy(self.value_of(np.broadcast_to(Traced(self, value), target.shape)), target)  # type: ignore[call-overload]

    def append(self, node: Node) -> None:
        for scalar in self.scalars.pop(node.written.buffer, ()) if node.written else ():
            if scalar._value.buffer is node.written.buffer:  # type: ignore[union-attr]
                scalar._value = self.dense_copy(scalar._value)
        super().append(node)
