"""The parts of a program. A call keeps its objects, such as arguments and results, in a list of numbered slots."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(slots=True)
class Segment:
    """A run of our steps, which takes one call into C."""

    slots: list[int]
    """Those whose memory it uses."""
    writes_argument: bool
    start: int = 0
    """Its first word."""
    steps: slice = field(default_factory=lambda: slice(0))
    frees: list[int] = field(default_factory=list)
    """The slots that nothing needs after it."""


@dataclass(slots=True)
class ExternalStep:
    """A function of some slots that fills another: an allocation, or an op that is left to the front end."""

    function: Callable[..., Any]
    slots: tuple[int, ...]
    result: int
    name: str = ""
    why: str = ""
    """Why it is left to the front end, if it is more than a view or an allocation."""
    writes_argument: bool = False
    frees: list[int] = field(default_factory=list)


@dataclass(frozen=True, repr=False)
class Step:
    """One call in a plan. `op` is its name, and `fused` those of the ops that it stands for."""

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
        return f"{results} = {self.op}({reads})"
