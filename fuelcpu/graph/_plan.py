"""What users see of a traced function."""

from importlib.util import find_spec
from typing import Any

import numpy as np

from fuelcpu._core import scalars, terminal
from fuelcpu._core.errors import FuelValueError
from fuelcpu._runtime import BoundProgram, Profile, Step, profile_of
from fuelcpu.graph._arguments import Arguments, ArrayKind
from fuelcpu.graph._replay import Replay


def _outward(given: Arguments) -> list[Any]:
    """The kinds, but for where the arrays lie."""
    kinds = (given.kinds[kind] if type(kind) is int else kind for kind in given.kinds)
    return [kind[:2] if type(kind) is ArrayKind else kind for kind in kinds]


class Plan:
    """The steps of a compiled function for one set of shapes and dtypes. Calling it runs them."""

    __module__ = "fuelcpu.graph"

    def __init__(self, compiled: Any, replay: Replay, bound: BoundProgram, given: Arguments) -> None:
        self._compiled, self._replay, self._bound, self._name = compiled, replay, bound, bound.program.name
        self._structure, self._kinds = given.structure[:2], _outward(given)
        self.steps: tuple[Step, ...] = bound.steps
        self.arena_bytes = bound.placement.arena_bytes
        """The memory for the intermediates of one call. Constants, arguments and results are apart from it."""
        self.peak_live_bytes = bound.placement.peak_live_bytes
        """The least that any arena could take."""

    def _checked(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        given: Arguments = self._compiled._parse(args, kwargs)
        if (given.structure[:2], kinds := _outward(given)) != (self._structure, self._kinds):
            raise FuelValueError(f"{self._name}: the arguments are {kinds}, expected the plan's {self._kinds}")
        return given

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._checked(args, kwargs)
        return self._compiled(*args, **kwargs)

    def explain(self) -> str:
        """Each step, with what was fused into it and where its result lies."""
        offsets = {f"t{at}": offset for at, offset in enumerate(self._bound.placement.offsets)}
        rows = [
            (at, offsets.get(step._results[0][0], ""), f"{step}  # {' + '.join(step.fused)}".removesuffix("  # "))
            for at, step in enumerate(self.steps)
        ]
        sizes = f"an arena of {terminal.size(self.arena_bytes)} for a peak of {terminal.size(self.peak_live_bytes)}"
        table = terminal.columns(["", "offset", "step"], rows, text=[2])
        return f"{self._name}: {len(rows)} steps, {sizes}\n{table}"

    def profile(self, *args: Any, repeats: int = 5, **kwargs: Any) -> Profile:
        """Times each step, as the median of `repeats` runs after a first one. Each writes what a call writes."""
        replay, bound = self._compiled._bound_exactly(given := self._checked(args, kwargs))
        if not replay.takes(given):
            raise FuelValueError(f"{self._name}: an array that it writes overlaps another, expected separate memory")
        timings = [bound.new_timing() for _ in range(scalars.integer("profile: repeats", repeats, 1) + 1)]
        for timing in timings:
            replay.run(bound, given, timing)
        return profile_of(bound, np.median([timing.ours for timing in timings[1:]], 0))

    def for_numba(self) -> Any:
        """An `@njit` function that runs the plan, on C-contiguous arrays: the arguments, then the results."""
        if not find_spec("numba"):
            raise ModuleNotFoundError("for_numba needs numba: pip install 'fuelcpu[numba]'", name="numba")
        from fuelcpu.graph._numba import njit_function

        return njit_function(self._replay, self._bound)
