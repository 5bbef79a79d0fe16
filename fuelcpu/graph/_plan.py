"""`Plan`, through which users inspect, profile and run a compiled function for one set of shapes."""

from importlib.util import find_spec
from typing import Any

import numpy as np

from fuelcpu._core import scalars, terminal
from fuelcpu._core.errors import FuelValueError
from fuelcpu._runtime import BoundProgram, Profile, Step, profile_of
from fuelcpu.graph._arguments import Arguments, ArrayKind
from fuelcpu.graph._replay import Replay


def _shapes_and_values(given: Arguments) -> list[Any]:
    """Describes the arguments by shape and dtype, or by fixed value, ignoring strides and which arrays are the same."""
    kinds = (given.kinds[kind] if type(kind) is int else kind for kind in given.kinds)
    return [kind[:2] if type(kind) is ArrayKind else kind for kind in kinds]


class Plan:
    """The steps of a compiled function for one set of shapes and dtypes. `Compiled.plan` returns one.

    Call the plan with arguments of those shapes and dtypes to run it. `steps` lists its kernel calls, and `explain`
    shows them as text. `arena_bytes` is the memory for one call's intermediates, and `peak_live_bytes` is the most of
    that memory in use at once.
    """

    __module__ = "fuelcpu.graph"

    def __init__(self, compiled: Any, replay: Replay, bound: BoundProgram, given: Arguments) -> None:
        self._compiled, self._replay, self._bound, self._name = compiled, replay, bound, bound.program.name
        self._structure, self._kinds = given.structure[:2], _shapes_and_values(given)
        self.steps: tuple[Step, ...] = bound.steps
        self.arena_bytes = bound.placement.arena_bytes
        """The memory for the intermediates of one call. It does not include constants, arguments or results."""
        self.peak_live_bytes = bound.placement.peak_live_bytes
        """The most bytes of intermediates that are live at once, which is a lower bound on `arena_bytes`."""

    def _checked(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        given: Arguments = self._compiled._parse(args, kwargs)
        if (given.structure[:2], kinds := _shapes_and_values(given)) != (self._structure, self._kinds):
            raise FuelValueError(f"{self._name}: the arguments are {kinds}, expected the plan's {self._kinds}")
        return given

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._checked(args, kwargs)
        return self._compiled(*args, **kwargs)

    def explain(self) -> str:
        """Returns a table of the steps as text, with the ops fused into each and the arena offset of its result."""
        offsets = {f"t{at}": offset for at, offset in enumerate(self._bound.placement.offsets)}
        rows = [
            (at, offsets.get(step._results[0][0], ""), f"{step}  # {' + '.join(step.fused)}".removesuffix("  # "))
            for at, step in enumerate(self.steps)
        ]
        sizes = f"an arena of {terminal.size(self.arena_bytes)} for a peak of {terminal.size(self.peak_live_bytes)}"
        table = terminal.columns(["", "offset", "step"], rows, text=[2])
        return f"{self._name}: {len(rows)} steps, {sizes}\n{table}"

    def profile(self, *args: Any, repeats: int = 5, **kwargs: Any) -> Profile:
        """Runs the plan on these arguments, and returns a `Profile` with the time of each step.

        Each time is the median of `repeats` runs, after one warm-up run. Every run repeats any writes that the function
        makes to its arguments.
        """
        replay, bound = self._compiled._bound_exactly(given := self._checked(args, kwargs))
        if not replay.takes(given):
            raise FuelValueError(f"{self._name}: an array that it writes overlaps another, expected separate memory")
        timings = [bound.new_timing() for _ in range(scalars.integer("profile: repeats", repeats, 1) + 1)]
        for timing in timings:
            replay.run(bound, given, timing)
        return profile_of(bound, np.median([timing.ours for timing in timings[1:]], 0))

    def for_numba(self) -> Any:
        """Returns an `@njit` function that runs the plan, and that other numba code can call.

        The function takes C-contiguous arrays: first the array arguments, and then the results to fill.
        """
        if not find_spec("numba"):
            raise ModuleNotFoundError("for_numba needs numba: pip install 'fuelcpu[numba]'", name="numba")
        from fuelcpu.graph._numba import njit_function

        return njit_function(self._replay, self._bound)
