"""What a graph is made of: nodes that apply ops, in order, to views of buffers."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property, lru_cache
from itertools import chain
from operator import attrgetter, itemgetter
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from fuelcpu import PackedWeight, QuantizedWeight
from fuelcpu._core.dtypes import Array, Dtype, short_name
from fuelcpu._core.geometry import Shape, dense_strides
from fuelcpu._core.native import span_of
from fuelcpu._core.weight_formats import Coding

# Views are worked out by NumPy, on arrays at this made-up address, which are never read.
_NOWHERE = 1 << 40


class Form:
    """A shape, a dtype and strides in bytes. `form_of` makes each once, so they hash by identity."""

    __slots__ = ("dtype", "is_dense", "low", "nbytes", "shape", "size", "strides")

    def __init__(self, shape: Shape, dtype: Dtype, strides: Shape, is_dense: bool) -> None:
        self.shape, self.dtype, self.strides, self.is_dense, self.size = (
            shape,
            dtype,
            strides,
            is_dense,
            math.prod(shape),
        )
        travels = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)] if self.size else []
        self.low = sum(travel for travel in travels if travel < 0)
        self.nbytes = sum(map(abs, travels)) + dtype.itemsize if self.size else 0
        """From the lowest byte, which is `low` bytes from the first element, to the highest."""

    def at(self, address: int, owner: object = None, writable: bool = True) -> Array:
        """An array of this form, which keeps `owner` alive."""
        raw = f"|V{self.dtype.itemsize}"  # NumPy 2.1 crashes on this type unless it has a `descr`.
        layout = {"shape": self.shape, "strides": self.strides, "typestr": raw, "descr": [("", raw)], "version": 3}
        interface = layout | {"data": (address or _NOWHERE, not writable)}
        return np.asarray(SimpleNamespace(__array_interface__=interface, base=owner)).view(self.dtype)

    def viewed(self, view: Callable[[Array], Any]) -> list[tuple["Form", int]]:
        """The form and the offset of each view that NumPy makes."""
        made = view(self.at(_NOWHERE))
        return [
            (form_of(x.shape, x.dtype, x.strides), span_of(x)[0] - _NOWHERE if x.size else 0)
            for x in (made if isinstance(made, list | tuple) else [made])
        ]

    def __repr__(self) -> str:
        return f"{short_name(self.dtype)}{list(self.shape)}".replace(" ", "")


@lru_cache(8192)
def form_of(shape: Shape, dtype: Dtype, strides: Shape | None = None) -> Form:
    dense = dense_strides(shape, dtype.itemsize)
    if strides is None:
        return Form(shape, dtype, dense, True)
    if 0 in shape or all(size == 1 or ours == usual for size, ours, usual in zip(shape, strides, dense, strict=True)):
        return form_of(shape, dtype)
    return Form(shape, dtype, strides, False)


class Kind(Enum):
    ARGUMENT = "arg"
    CONSTANT = "const"
    STATE = "state"  # closed over, and written to
    TEMPORARY = "t"
    RESULT = "out"


_TEMPORARY = Kind.TEMPORARY
new_tuple: Any = tuple.__new__  # A named tuple's own constructor takes twice as long.


class Buffer:
    """No two share a byte that is written. A call whose arguments would break that is not replayed."""

    __slots__ = ("address", "kind", "memory", "nbytes", "owner")

    def __init__(self, kind: Kind, nbytes: int, address: int = 0, owner: Any = None, memory: Any = None) -> None:
        self.kind, self.nbytes = kind, nbytes
        self.address, self.owner = address, owner
        """Where a constant or state lies, and what keeps that alive."""
        self.memory = memory
        """The `Memory` that the function closed over, for as long as this is not a copy of it."""

    @classmethod
    def holding(cls, data: Array | bytes) -> "Buffer":
        array = np.frombuffer(data, np.uint8) if isinstance(data, bytes) else data
        return cls(Kind.CONSTANT, array.nbytes, span_of(array)[0], data)


class Value(NamedTuple):
    buffer: Buffer
    form: Form
    offset: int = 0
    """Of the first element, in bytes."""

    @classmethod
    def new(cls, form: Form, kind: Kind = Kind.TEMPORARY) -> "Value":
        return cls(Buffer(kind, form.nbytes), form)

    @classmethod
    def holding(cls, array: Array) -> "Value":
        """A constant that reads a contiguous array in place."""
        return cls(Buffer.holding(array), form_of(array.shape, array.dtype))

    @property
    def is_whole(self) -> bool:
        return self.form.is_dense and not self.offset and self.form.nbytes == self.buffer.nbytes

    def overlaps(self, other: "Value") -> bool:
        gap = other.offset + other.form.low - self.offset - self.form.low
        return self.buffer is other.buffer and -other.form.nbytes < gap < self.form.nbytes

    def seen_as(self, form: Form) -> "Value":
        return self if form is self.form else Value(self.buffer, form, self.offset)

    def reshaped(self, shape: Shape) -> "Value":
        """It must be dense."""
        return self.seen_as(form_of(shape, self.form.dtype))

    def array(self) -> Array:
        """The values of a constant or of state."""
        return self.form.at(self.buffer.address + self.offset, self.buffer.owner)


class Position(NamedTuple):
    """An integer that is read when its step runs."""

    value: Any
    addend: int


class Weight(NamedTuple):
    """A `PackedWeight` or a `QuantizedWeight`."""

    coding: Coding
    parts: tuple[Any, ...]

    def with_arrays(self, arrays: tuple[Any, ...]) -> Any:
        """The object that ops take. Its parts were checked when it was first made."""
        weight: Any = object.__new__(PackedWeight if self.coding.packed else QuantizedWeight)
        weight._coding, weight._parts = self.coding, arrays
        return weight


class Node:
    """An op on values. Only an op that `writes` changes a buffer, and every other makes new ones."""

    __slots__ = ("call", "fused", "name", "reads", "results", "written")

    def __init__(self, call: Any, reads: list[Value]) -> None:
        """`call` is the `Lowered` op, with its options."""
        self.call, self.reads, self.name = call, reads, call.op.name
        self.results: list[Value] = []
        """Any scratch that it needs follows them."""
        for form in call.results:
            self.results.append(new_tuple(Value, (Buffer(_TEMPORARY, form.nbytes), form, 0)))
        self.written = None if call.writes is None else reads[call.writes]
        self.fused: tuple[str, ...] = ()

    @property
    def arguments(self) -> dict[str, Any]:
        """By the names of the op's parameters."""
        return dict(zip(self.call.op.roles, self.call.filled(self.reads), strict=True))


@dataclass
class Graph:
    nodes: list[Node]
    arguments: list[Value]
    written: set[Buffer]
    """What some node changes in place."""
    outputs: list[Value] = field(default_factory=list)
    """The arrays that each call allocates."""
    shown_outputs: int = 0
    """Any after these only lie behind results that overlap."""
    structure: Any = None
    leaves: list[Any] = field(default_factory=list)
    """What a call returns: a tree, and a `Pick` for each of its leaves."""

    def replace(self, nodes: list[Node], changed: bool = False) -> None:
        if changed or nodes != self.nodes:
            self.nodes = nodes
            vars(self).pop("uses", None)

    @cached_property
    def uses(self) -> Counter[Buffer]:
        """The caller is one, of each output."""
        return Counter(map(itemgetter(0), chain(self.outputs, *map(attrgetter("reads"), self.nodes))))


class Pick(NamedTuple):
    """One of a call's `leaves`, `arrays` or `outputs`, or else the `fixed` object `at`."""

    among: str
    at: Any
    view: tuple[Form, int] | None = None
    kind: type = np.ndarray


@dataclass(frozen=True, repr=False)
class Step:
    """One call in a plan. `op` is its name, and `fused` those of the ops that it stands for."""

    op: str
    _call: Any
    _names: Sequence[str]
    _operands: Sequence[tuple[str, Form]]
    _results: Sequence[tuple[str, Form]]
    _positions: Sequence[tuple[str, Form]] = ()
    fused: tuple[str, ...] = ()

    def __repr__(self) -> str:
        sides = self._results, [*self._operands, *self._positions]
        results, reads = (", ".join(f"{name}:{form}" for name, form in side) for side in sides)
        return f"{results} = {self.op}({reads})"
