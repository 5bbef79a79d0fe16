"""What a graph is made of: nodes that apply ops, in order, to strided views of buffers.

Any size, stride or offset may be a symbolic `Size`. A view is no node: it is the `Value` that a node reads, so a chain
of views has one spelling however it was made.
"""

import math
import weakref
from collections import Counter
from collections.abc import Sequence
from enum import Enum
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from fuelcpu import PackedWeight, QuantizedWeight
from fuelcpu._compiler.weights import Fingerprint
from fuelcpu._core.dtypes import Array, Dtype, short_name
from fuelcpu._core.errors import FuelValueError
from fuelcpu._core.geometry import Shape, dense_strides
from fuelcpu._core.native import span_of
from fuelcpu._core.sizes import Size, Symbols, always_equal, has_sizes
from fuelcpu._core.views import View, indexed, reach, reshaped_strides, resolved_shape
from fuelcpu._core.weight_formats import Coding
from fuelcpu._runtime import ExternalStep
from fuelcpu.ops._registry import OpDef
from fuelcpu.ops._tracing import Symbolic, active_tracer

_NOWHERE = 1 << 40  # The address of an array that is never read.


class Form:
    """A shape, a dtype and strides in bytes. `form_of` makes each once, so forms are compared by identity."""

    __slots__ = ("__weakref__", "dtype", "is_dense", "is_symbolic", "low", "nbytes", "shape", "size", "strides")

    def __init__(self, shape: Shape, dtype: Dtype, strides: Shape, is_dense: bool) -> None:
        self.shape, self.dtype, self.strides, self.size = shape, dtype, strides, math.prod(shape)
        self.is_dense, self.is_symbolic = is_dense, has_sizes(shape + strides)
        self.low, high = reach(View(shape, strides)) if self.size else (0, -dtype.itemsize)
        self.nbytes = high - self.low + dtype.itemsize
        """From the lowest byte, which is `low` bytes from the first element, to the highest."""

    def at(self, address: int, owner: object = None, writable: bool = True) -> Array:
        """An array of this form, which keeps `owner` alive."""
        raw = f"|V{self.dtype.itemsize}"  # NumPy 2.1 crashes on this type unless it has a `descr`.
        layout = {"shape": self.shape, "strides": self.strides, "typestr": raw, "descr": [("", raw)], "version": 3}
        interface = layout | {"data": (address or _NOWHERE, not writable)}
        return np.asarray(SimpleNamespace(__array_interface__=interface, base=owner)).view(self.dtype)

    def __repr__(self) -> str:
        return f"{short_name(self.dtype)}{list(self.shape)}".replace(" ", "")


_forms: "weakref.WeakValueDictionary[Any, Form]" = weakref.WeakValueDictionary()


@lru_cache(4096)
def form_of(shape: Shape, dtype: Dtype, strides: Shape | None = None) -> Form:
    """Without strides it is dense, in row-major order."""
    dense = dense_strides(shape, dtype.itemsize)
    if strides is not None and all(shape):
        axes = [*zip(shape, strides, dense, strict=True)]
        is_dense = all(size == 1 or always_equal(stride, usual) for size, stride, usual in axes)
        strides = dense if is_dense else tuple(0 if size == 1 else stride for size, stride, _ in axes)
    else:
        strides = dense
    key = shape, dtype, strides
    return _forms.get(key) or _forms.setdefault(key, Form(*key, strides is dense))


class Kind(Enum):
    ARGUMENT = "arg"
    CONSTANT = "const"
    TEMPORARY = "t"
    RESULT = "out"


class Buffer:
    """An argument or a result lies in a `slot` of each call, a constant at an `address`, and a temporary in the arena.

    A frozen weight is a constant that has a slot too, where the program reads it if it is not folded.
    No two buffers share a byte that is written, unless they have the same `root`.
    """

    __slots__ = ("_digest", "address", "kind", "nbytes", "owner", "parent", "slot")

    def __init__(self, kind: Kind, nbytes: int, address: int = 0, owner: Any = None, slot: int | None = None) -> None:
        self.kind, self.nbytes, self.slot = kind, nbytes, slot
        self.address, self.owner = address, owner
        self.parent: Buffer | None = None
        """The buffer that an external step has made this one a view of."""
        self._digest: int | None = None

    @property
    def root(self) -> "Buffer":
        return self.parent or self

    @property
    def digest(self) -> int:
        """Of a constant's bytes, as they were when this was first asked for."""
        if self._digest is None:
            self._digest = Fingerprint([(self.address, self.nbytes)]).digest
        return self._digest


class Value(Symbolic):
    """A view of a buffer, from `offset` bytes in. While a graph is built, ops take it as an array."""

    __slots__ = ("buffer", "form", "offset")
    __iter__ = None

    def __init__(self, buffer: Buffer, form: Form, offset: int = 0) -> None:
        self.buffer, self.form, self.offset = buffer, form, offset

    @classmethod
    def new(cls, form: Form, kind: Kind = Kind.TEMPORARY, slot: int | None = None) -> "Value":
        return cls(Buffer(kind, form.nbytes, slot=slot), form)

    @classmethod
    def holding(cls, array: Array) -> "Value":
        """A constant that reads an array in place, and keeps it alive."""
        first, start, nbytes = span_of(array)
        form = form_of(array.shape, array.dtype, array.strides)
        return cls(Buffer(Kind.CONSTANT, nbytes, start, array), form, first - start)

    def __eq__(self, other: object) -> bool:
        is_alike = type(other) is Value and self.buffer is other.buffer and self.form is other.form
        return is_alike and always_equal(self.offset, other.offset)  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return hash((self.buffer, self.form, self.offset))

    def __repr__(self) -> str:
        return f"<{self.buffer.kind.value} {self.form}>"

    shape = property(lambda self: self.form.shape)
    strides = property(lambda self: self.form.strides)
    dtype = property(lambda self: self.form.dtype)
    size = property(lambda self: self.form.size)
    ndim = property(lambda self: len(self.form.shape))
    itemsize = property(lambda self: self.form.dtype.itemsize)
    geometry = property(lambda self: View(self.form.shape, self.form.strides, self.offset))
    mT = property(lambda self: self.swapaxes(-1, -2))

    @property
    def is_symbolic(self) -> bool:
        return self.form.is_symbolic or has_sizes(self.offset)

    @property
    def fills_buffer(self) -> bool:
        return always_equal((self.offset, self.form.low, self.form.nbytes), (0, 0, self.buffer.nbytes))

    @property
    def is_whole(self) -> bool:
        return self.form.is_dense and self.fills_buffer

    def overlaps(self, other: "Value") -> bool:
        if self.buffer is not other.buffer:
            return self.buffer.root is other.buffer.root
        gap = other.offset + other.form.low - self.offset - self.form.low
        return -other.form.nbytes < gap < self.form.nbytes

    def seen_as(self, form: Form) -> "Value":
        return self if form is self.form else Value(self.buffer, form, self.offset)

    def viewed(self, shape: Sequence[int], strides: Sequence[int], offset: int | None = None) -> "Value":
        """Another view of the buffer, by default with the same first element."""
        form = form_of((*shape,), self.form.dtype, (*strides,))
        return Value(self.buffer, form, self.offset if offset is None or not form.size else offset)

    def __getitem__(self, index: Any) -> "Value":
        return self.viewed(*indexed(self.geometry, index if type(index) is tuple else [index]))

    def transpose(self, order: Sequence[int]) -> "Value":
        """It drops any axis that is not listed, which must have size 1."""
        form = self.form
        return self.viewed([form.shape[axis] for axis in order], [form.strides[axis] for axis in order])

    def swapaxes(self, first: int, second: int) -> "Value":
        order = [*range(self.ndim)]
        order[first], order[second] = order[second], order[first]
        return self.transpose(order)

    def reshape(self, *sizes: Any) -> "Value":
        """A view if the strides allow one. Otherwise it records a copy."""
        shape = resolved_shape(self.shape, sizes[0] if sizes and isinstance(sizes[0], list | tuple) else sizes)
        if self.form.is_dense:
            return self.seen_as(form_of(shape, self.dtype))
        if (strides := reshaped_strides(self.geometry, shape)) is not None:
            return self.viewed(shape, strides)
        return active_tracer().dense_copy(self).reshape(shape)  # type: ignore[no-any-return]

    def view(self, dtype: Dtype) -> "Value":
        """The same bytes as another type. One of another width needs a dense last axis."""
        if dtype.itemsize == self.itemsize:
            return self.seen_as(form_of(self.shape, dtype, self.strides))
        is_dense = self.shape and (self.shape[-1] == 1 or not self.size or self.strides[-1] == self.itemsize)
        if not is_dense or self.shape[-1] * self.itemsize % dtype.itemsize:
            raise FuelValueError(f"the last axis is not dense, or does not hold a whole number of {dtype}")
        shape = (*self.shape[:-1], self.shape[-1] * self.itemsize // dtype.itemsize)
        return self.seen_as(form_of(shape, dtype, (*self.strides[:-1], dtype.itemsize)))

    def array(self) -> Array:
        """The elements of a buffer that has an address."""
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

    __slots__ = ("call", "fused", "name", "op", "reads", "results", "written")

    def __init__(self, call: Any, reads: list[Value]) -> None:
        """`call` is a `Lowered` op with its options, or an `External` step."""
        self.call, self.reads = call, reads
        self.op: OpDef = call.op
        self.results = [*map(Value.new, call.results)]
        """Any scratch that it needs follows them."""
        self.written = None if call.writes is None else reads[call.writes]
        self.name = self.op.name
        self.fused: tuple[str, ...] = ()
        """The names of the ops that it stands for, if it is a rewrite's."""

    @property
    def arguments(self) -> dict[str, Any]:
        """By the names of the op's parameters."""
        return dict(zip(self.op.roles, self.call.filled(self.reads), strict=True))

    @property
    def result(self) -> Value:
        return self.results[0]


class External:
    """In place of a node's call: a step that the front end runs, such as one of PyTorch's ops. It works on slots."""

    op = OpDef(lambda: None, "host", name="external")
    results, steps, result_count, may_fail, out = (), (), 0, True, None

    def __init__(self, step: ExternalStep, writes: int | None) -> None:
        self.step, self.writes = step, writes


class Graph:
    def __init__(self, name: str, symbols: Symbols, inputs: int) -> None:
        self.name, self.symbols, self.inputs = name, symbols, inputs
        self.nodes: list[Node] = []
        self.written: set[Buffer] = set()
        """What some node changes in place."""
        self.slots: list[Any] = []
        """A call keeps its objects in numbered slots. These follow its inputs, and start with these contents."""
        self.allocations: dict[int, ExternalStep] = {}
        """How the slot of each result is filled, before its first use."""
        self.returned: set[int] = set()
        """The slots that the caller reads afterwards."""
        self.recipes: dict[Buffer, Node] = {}
        """The node that makes each buffer which depends on constants alone."""
        self.literals: dict[Any, Value] = {}
        """Small constants, by their contents."""
        self.parameters: set[Buffer] = set()
        """The constants that were learned, which are the only ones that a precision may narrow."""
        self.borrowed: set[Buffer] = set()
        """The constants whose memory the program may not go on reading."""
        self.consumed: set[Buffer] = set()
        """The constants whose values have been used in compiling, so that the program is stale if they change."""

    def new_slot(self, content: Any = None) -> int:
        """A `Size`, or a tuple with some, is evaluated for each call."""
        self.slots.append(content)
        return self.inputs + len(self.slots) - 1

    def is_constant(self, x: Any) -> bool:
        """Whether a node's argument is known now."""
        if type(x) is Value:
            is_known = x.buffer.kind is Kind.CONSTANT or x.buffer in self.recipes
            return is_known and x.buffer not in self.written and not x.is_symbolic
        return all(map(self.is_constant, x)) if isinstance(x, tuple | list) else type(x) is not Size

    def count_uses(self) -> Counter[Buffer]:
        return Counter(x.buffer for node in self.nodes for x in node.reads)
