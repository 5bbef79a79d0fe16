"""What a trace is made of: steps that read and write views of buffers."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from fuelcpu._dtypes import Array, Dtype, short_name
from fuelcpu._geometry import Shape, dense_strides


class Kind(Enum):
    ARGUMENT = "arg"
    CONSTANT = "const"
    STATE = "state"  # closed over, and written to
    TEMPORARY = "t"
    RESULT = "out"


@dataclass(eq=False)
class Buffer:
    kind: Kind
    nbytes: int
    owner: Any = None
    """For a constant or state: the array that holds its memory, which starts at `address`."""
    address: int = 0
    name: str = ""

    def may_share_memory(self, other: "Buffer") -> bool:
        """Nothing is known of an argument's memory."""
        if self is other or {self.kind, other.kind} in ({Kind.ARGUMENT}, {Kind.ARGUMENT, Kind.STATE}):
            return True
        owned = self.owner is not None and other.owner is not None
        return owned and self.address < other.address + other.nbytes and other.address < self.address + self.nbytes


class View(NamedTuple):
    buffer: Buffer
    shape: Shape
    dtype: Dtype
    strides: Shape
    offset: int = 0
    """Of the first element. It and the strides are in bytes."""

    @classmethod
    def of_new(cls, kind: Kind, shape: Shape, dtype: Dtype) -> "View":
        return cls(Buffer(kind, math.prod(shape) * dtype.itemsize), shape, dtype, dense_strides(shape, dtype.itemsize))

    @property
    def is_dense(self) -> bool:
        steps = zip(self.shape, self.strides, dense_strides(self.shape, self.dtype.itemsize), strict=True)
        return 0 in self.shape or all(size == 1 or stride == dense for size, stride, dense in steps)

    @property
    def is_whole(self) -> bool:
        return self.is_dense and self.span == (0, self.buffer.nbytes)

    @property
    def span(self) -> tuple[int, int]:
        """The lowest byte's offset, and the length up to the highest."""
        if 0 in self.shape:
            return 0, 0
        travels = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return self.offset + sum(min(travel, 0) for travel in travels), sum(map(abs, travels)) + self.dtype.itemsize

    def overlaps(self, other: "View") -> bool:
        """Whether they are known to."""
        if self.buffer is not other.buffer and (self.buffer.owner is None or other.buffer.owner is None):
            return False
        (ours, our_length), (theirs, their_length) = self.span, other.span
        gap = other.buffer.address + theirs - self.buffer.address - ours
        return -their_length < gap < our_length

    def at(self, address: int) -> Array:
        """An array with this layout, if the buffer were at `address`. It keeps the buffer's owner alive."""
        raw = f"|V{self.dtype.itemsize}"  # NumPy 2.1 crashes on this type unless it has a `descr`.
        layout = {"shape": self.shape, "strides": self.strides, "typestr": raw, "descr": [("", raw)], "version": 3}
        holder = SimpleNamespace(
            __array_interface__=layout | {"data": (address + self.offset, False)}, owner=self.buffer.owner
        )
        return np.asarray(holder).view(self.dtype)

    def array(self) -> Array:
        """The values of a constant or of state."""
        return self.at(self.buffer.address)

    def __str__(self) -> str:
        return f"{self.buffer.name}:{short_name(self.dtype)}{list(self.shape)}".replace(" ", "")


class Position(NamedTuple):
    """An integer that is read when its step runs."""

    view: View
    addend: int


@dataclass(eq=False)
class Step:
    """One call in a plan. `op` is its name, and `fused` those of the ops that it stands for."""

    op: str
    _call: Any
    _names: Sequence[str]
    _operands: list[View | None]
    _results: list[View]
    _positions: Sequence[Position] = ()
    fused: tuple[str, ...] = ()
    _folded: bool = field(default=False, repr=False)
    """It read only constants, and has been run while tracing."""

    def _reads(self) -> Iterator[View]:
        yield from filter(None, self._operands)
        yield from (position.view for position in self._positions)

    def _views(self) -> Iterator[View]:
        yield from self._reads()
        yield from self._results

    def __repr__(self) -> str:
        return f"{', '.join(map(str, self._results))} = {self.op}({', '.join(map(str, self._reads()))})"
