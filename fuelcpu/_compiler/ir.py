"""The intermediate representation: a graph is a list of nodes that apply ops, in order, to strided views of buffers.

Any size, stride or offset may be a symbolic `Size`. Taking a view adds no node. The view is just the `Value` that a
node reads, so equivalent chains of transposes, slices and reshapes have the same representation.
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
    """A shape, a dtype and strides in bytes. `form_of` interns forms, so they are compared by identity."""

    __slots__ = ("__weakref__", "dtype", "is_dense", "is_symbolic", "low", "nbytes", "shape", "size", "strides")

    def __init__(self, shape: Shape, dtype: Dtype, strides: Shape, is_dense: bool) -> None:
        self.shape, self.dtype, self.strides, self.size = shape, dtype, strides, math.prod(shape)
        self.is_dense, self.is_symbolic = is_dense, has_sizes(shape + strides)
        self.low, high = reach(View(shape, strides)) if self.size else (0, -dtype.itemsize)
        self.nbytes = high - self.low + dtype.itemsize
        """The span from the lowest byte to the highest. `low` is the lowest byte's offset from the first element."""

    def at(self, address: int, owner: object = None, writable: bool = True) -> Array:
        """A NumPy array of this form whose first element is at `address`. The array keeps `owner` alive."""
        raw = f"|V{self.dtype.itemsize}"  # NumPy 2.1 crashes on this type unless it has a `descr`.
        layout = {"shape": self.shape, "strides": self.strides, "typestr": raw, "descr": [("", raw)], "version": 3}
        interface = layout | {"data": (address or _NOWHERE, not writable)}
        return np.asarray(SimpleNamespace(__array_interface__=interface, base=owner)).view(self.dtype)

    def __repr__(self) -> str:
        return f"{short_name(self.dtype)}{list(self.shape)}".replace(" ", "")


_forms: "weakref.WeakValueDictionary[Any, Form]" = weakref.WeakValueDictionary()


@lru_cache(4096)
def form_of(shape: Shape, dtype: Dtype, strides: Shape | None = None) -> Form:
    """Returns the interned `Form`. Without `strides`, the form is dense, which means contiguous in row-major order."""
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
    """Where a buffer's memory comes from. The values are the prefixes of the buffers' names in listings."""

    ARGUMENT = "arg"
    CONSTANT = "const"
    TEMPORARY = "t"
    RESULT = "out"


class Buffer:
    """A block of memory that values are views of.

    An argument or a result is in one of the call's slots, a constant is at a fixed `address`, and a temporary is in the
    arena. A frozen weight is a constant that also has a slot, from which the program reads the weight if it is not
    folded. No two buffers share a byte that is written, unless they have the same `root`.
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
        """A hash of a constant's bytes, computed on first use and then cached."""
        if self._digest is None:
            self._digest = Fingerprint([(self.address, self.nbytes)]).digest
        return self._digest


class Value(Symbolic):
    """A strided view of a buffer, whose first element is `offset` bytes in. During tracing, ops take it as an array."""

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
        """Whether the view spans its buffer from the first byte to the last, with the axes in any order."""
        return always_equal((self.offset, self.form.low, self.form.nbytes), (0, 0, self.buffer.nbytes))

    @property
    def is_whole(self) -> bool:
        """Whether the view is all of its buffer, in row-major order."""
        return self.form.is_dense and self.fills_buffer

    def overlaps(self, other: "Value") -> bool:
        """Whether the two values may share memory. Only their spans are compared, not their elements."""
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
        """A view with the axes in that order. Any axis that is not listed is dropped, and must have size 1."""
        form = self.form
        return self.viewed([form.shape[axis] for axis in order], [form.strides[axis] for axis in order])

    def swapaxes(self, first: int, second: int) -> "Value":
        order = [*range(self.ndim)]
        order[first], order[second] = order[second], order[first]
        return self.transpose(order)

    def reshape(self, *sizes: Any) -> "Value":
        """Returns a view if the strides allow one, and otherwise records a copy."""
        shape = resolved_shape(self.shape, sizes[0] if sizes and isinstance(sizes[0], list | tuple) else sizes)
        if self.form.is_dense:
            return self.seen_as(form_of(shape, self.dtype))
        if (strides := reshaped_strides(self.geometry, shape)) is not None:
            return self.viewed(shape, strides)
        return active_tracer().dense_copy(self).reshape(shape)  # type: ignore[no-any-return]

    def view(self, dtype: Dtype) -> "Value":
        """Reinterprets the bytes as another dtype. If the item size changes, the last axis must be dense."""
        if dtype.itemsize == self.itemsize:
            return self.seen_as(form_of(self.shape, dtype, self.strides))
        is_dense = self.shape and (self.shape[-1] == 1 or not self.size or self.strides[-1] == self.itemsize)
        if not is_dense or self.shape[-1] * self.itemsize % dtype.itemsize:
            raise FuelValueError(f"the last axis is not dense, or does not hold a whole number of {dtype}")
        shape = (*self.shape[:-1], self.shape[-1] * self.itemsize // dtype.itemsize)
        return self.seen_as(form_of(shape, dtype, (*self.strides[:-1], dtype.itemsize)))

    def array(self) -> Array:
        """A NumPy view of the elements. The buffer must have an address, as a constant does."""
        return self.form.at(self.buffer.address + self.offset, self.buffer.owner)


class Position(NamedTuple):
    """An integer argument that is known only at run time: the contents of a scalar value, plus `addend`."""

    value: Any
    addend: int


class Weight(NamedTuple):
    """A graph's form of a `PackedWeight` or a `QuantizedWeight`, with values in place of its arrays."""

    coding: Coding
    parts: tuple[Any, ...]

    def with_arrays(self, arrays: tuple[Any, ...]) -> Any:
        """Builds the weight object that ops take. This skips the checks, which the original weight has passed."""
        weight: Any = object.__new__(PackedWeight if self.coding.packed else QuantizedWeight)
        weight._coding, weight._parts = self.coding, arrays
        return weight


class Node:
    """One application of an op to the values in `reads`.

    A node either makes new buffers for its `results`, or changes the value `written` in place.
    """

    __slots__ = ("call", "fused", "name", "op", "reads", "results", "written")

    def __init__(self, call: Any, reads: list[Value]) -> None:
        """`call` is a `Lowering`, which holds the op and its options, or an `External` step."""
        self.call, self.reads = call, reads
        self.op: OpDef = call.op
        self.results = [*map(Value.new, call.results)]
        """The op's results, followed by any scratch buffers that the op needs."""
        self.written = None if call.writes is None else reads[call.writes]
        self.name = self.op.name
        self.fused: tuple[str, ...] = ()
        """If a rewrite made this node, the names of the ops that it replaces."""

    @property
    def arguments(self) -> dict[str, Any]:
        """The op's arguments, both operands and options, by parameter name."""
        return dict(zip(self.op.roles, self.call.filled(self.reads), strict=True))

    @property
    def result(self) -> Value:
        return self.results[0]


class External:
    """The `call` of a node that the front end runs, such as a PyTorch op. Its operands and result are slots."""

    op = OpDef(lambda: None, "host", name="external")
    results, steps, result_count, may_fail, out = (), (), 0, True, None

    def __init__(self, step: ExternalStep, writes: int | None) -> None:
        self.step, self.writes = step, writes


class Graph:
    """The nodes of a program in the order in which they run, and what the passes need to know about their buffers.

    At run time, a call keeps its objects in numbered slots. The first `inputs` slots hold the arguments.
    """

    def __init__(self, name: str, symbols: Symbols, inputs: int) -> None:
        self.name, self.symbols, self.inputs = name, symbols, inputs
        self.nodes: list[Node] = []
        self.written: set[Buffer] = set()
        """The root buffers that some node changes in place."""
        self.slots: list[Any] = []
        """The initial contents of the slots that follow the inputs."""
        self.allocations: dict[int, ExternalStep] = {}
        """For the slot of each result, the step that allocates the result before its first use."""
        self.returned: set[int] = set()
        """The slots that the caller reads afterwards."""
        self.recipes: dict[Buffer, Node] = {}
        """For each buffer that depends on constants alone, the node that computes it. Used for constant folding."""
        self.literals: dict[Any, Value] = {}
        """Small constants, by their contents."""
        self.parameters: set[Buffer] = set()
        """The constants that are learned parameters. Only these may be quantised by the `precision` option."""
        self.borrowed: set[Buffer] = set()
        """The constants whose memory may change after compiling. If the program reads one, it needs its own copy."""
        self.consumed: set[Buffer] = set()
        """The constants whose values were used at compile time, so that the program is stale if they change."""

    def new_slot(self, content: Any = None) -> int:
        """Adds a slot and returns its number. Any symbolic size in `content` is evaluated for each call."""
        self.slots.append(content)
        return self.inputs + len(self.slots) - 1

    def is_constant(self, x: Any) -> bool:
        """Whether a node's argument, or each item of a sequence, can be evaluated at compile time."""
        if type(x) is Value:
            is_known = x.buffer.kind is Kind.CONSTANT or x.buffer in self.recipes
            return is_known and x.buffer not in self.written and not x.is_symbolic
        return all(map(self.is_constant, x)) if isinstance(x, tuple | list) else type(x) is not Size

    def count_uses(self) -> Counter[Buffer]:
        return Counter(x.buffer for node in self.nodes for x in node.reads)
