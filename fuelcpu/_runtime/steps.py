"""The parts of a program. A call keeps its objects, such as arguments and results, in a list of numbered slots."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(slots=True)
class Segment:
    """Consecutive steps that run in one call into C."""

    slots: list[int]
    """The slots whose memory the steps use."""
    writes_argument: bool
    start: int = 0
    """The index of the segment's first word in the program's block."""
    steps: slice = field(default_factory=lambda: slice(0))
    frees: list[int] = field(default_factory=list)
    """The slots that are no longer needed after this segment."""


@dataclass(slots=True)
class ExternalStep:
    """A step that runs in Python: an allocation, or an op that is left to the front end.

    It calls `function` on the contents of `slots`, and puts what that returns in the slot `result`.
    """

    function: Callable[..., Any]
    slots: tuple[int, ...]
    result: int
    name: str = ""
    why: str = ""
    """Why the op is left to the front end. Empty for a view or an allocation."""
    writes_argument: bool = False
    frees: list[int] = field(default_factory=list)


@dataclass(frozen=True, repr=False)
class Step:
    """One kernel call in a plan. Its `repr` shows the operands and results, with their dtypes and shapes.

    `op` is the name of the op. `fused` has the names of the ops that were fused into this step, if any.
    """

    __module__ = "fuelcpu.graph"

    op: str
    _call: Any
    _fields: Any
    _names: Sequence[str]
    _operands: Sequence[tuple[str, Any]]
    _results: Sequence[tuple[str, Any]]
    _positions: Sequence[tuple[str, Any]] = ()
    fused: tuple[str, ...] = ()

    def __repr__(self) -> str:
        sides = self._results, [*self._operands, *self._positions]
        results, reads = (", ".join(f"{name}:{form}" for name, form in side) for side in sides)
        return f"{results} = {self.op}({reads})" + (f" in {format}" if (format := self._narrow_format()) else "")

    def _narrow_format(self) -> str | None:
        """The format that a product's operands are quantised or rounded to, if any."""
        routine, fields = self._call.routine, self._fields
        if not routine:
            return None
        if routine.name in ("int8_matmul", "int16_matmul"):
            return str(routine.name.removesuffix("_matmul"))
        rounding = str(fields.get("rounding"))
        return rounding.removeprefix("to_") if rounding.startswith("to_") else fields.get("format")
