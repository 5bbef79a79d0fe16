"""What users see of a traced function."""

from typing import Any

import numpy as np

from fuelcpu._core import scalars, terminal
from fuelcpu._core.errors import FuelValueError
from fuelcpu.graph._arguments import VARYING, Arguments, parse
from fuelcpu.graph._ir import Step
from fuelcpu.graph._profile import Profile, profile_of
from fuelcpu.graph._program import Program


def _outward(given: Arguments) -> list[Any]:
    """The kinds, but for where the arrays lie."""
    kinds = (given.kinds[kind] if type(kind) is int else kind for kind in given.kinds)
    return [kind[:2] if type(kind) is tuple else kind for kind in kinds]


class Plan:
    """The steps of a compiled function for one set of shapes and dtypes. Calling it runs them."""

    __module__ = "fuelcpu.graph"

    def __init__(self, compiled: Any, program: Program, given: Arguments) -> None:
        self._compiled, self._program = compiled, program
        self._structure, self._kinds = given.structure, _outward(given)
        self._varying = {given.structure: {at for at, kind in enumerate(given.kinds) if kind is VARYING}}
        self.steps: tuple[Step, ...] = program.steps
        self.arena_bytes = program.arena_bytes
        """The memory for the intermediates of one call. Constants, arguments and results are apart from it."""
        self.peak_live_bytes = program.placement.peak_live_bytes
        """The least that any arena could take."""

    def _check(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = parse(self._program.name, args, kwargs, self._varying.get)
        if (given.structure, kinds := _outward(given)) != (self._structure, self._kinds):
            raise FuelValueError(f"{self._program.name}: the arguments are {kinds}, expected the plan's {self._kinds}")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._check(args, kwargs)
        return self._compiled(*args, **kwargs)

    def explain(self) -> str:
        """Each step, with what was fused into it and where its result lies."""
        offsets = {f"t{at}": offset for at, offset in enumerate(self._program.placement.blocks[:, 3])}
        rows = [
            (at, offsets.get(step._results[0][0], ""), f"{step}  # {' + '.join(step.fused)}".removesuffix("  # "))
            for at, step in enumerate(self.steps)
        ]
        sizes = f"an arena of {terminal.size(self.arena_bytes)} for a peak of {terminal.size(self.peak_live_bytes)}"
        table = terminal.columns(["", "offset", "step"], rows, text=[2])
        return f"{self._program.name}: {len(rows)} steps, {sizes}\n{table}"

    def profile(self, *args: Any, repeats: int = 5, **kwargs: Any) -> Profile:
        """Times each step, as the median of `repeats` runs after a first one. Each writes what a call writes."""
        self._check(args, kwargs)
        program, given = self._compiled._program(args, kwargs)
        if not program.takes(given):
            raise FuelValueError(f"{program.name}: an array that it writes overlaps another, expected separate memory")
        times = np.zeros((scalars.integer("profile: repeats", repeats, 1) + 1, program.step_count + 1), np.int64)
        for row in times:
            program.run(given, row)
        return profile_of(program, np.median(np.diff(times[1:]), 0) / 1e9)

    def for_numba(self) -> Any:
        """An `@njit` function that runs the plan, on C-contiguous arrays: the arguments, then the results."""
        from fuelcpu.graph._numba import njit_function

        return njit_function(self._program)
