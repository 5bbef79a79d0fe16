"""What a benchmark case is made of."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fuelcpu import ops
from fuelcpu._dtype_names import FLOATS, working_type
from fuelcpu._dtypes import Array


class Inputs:
    """Seeded operands of one float type."""

    def __init__(self, dtype: str) -> None:
        self.dtype, self.rng = dtype, np.random.default_rng(0)

    def normal(self, *shape: int) -> Array:
        return ops.cast(self.rng.standard_normal(shape, np.float64 if self.dtype == "f64" else np.float32), self.dtype)

    def positive(self, *shape: int) -> Array:
        return ops.cast(self.rng.uniform(0.1, 4, shape), self.dtype)

    def indices(self, limit: int, *shape: int) -> Array:
        return self.rng.integers(0, limit, shape)

    def mask(self, *shape: int) -> Array:
        return self.rng.random(shape) < 0.5


class Job:
    """One call's arguments. `flops` counts its multiplications and additions, if they are what it is made of."""

    def __init__(self, *operands: Any, flops: float = 0, **options: Any) -> None:
        self.operands, self.flops, self.options = operands, flops, options

    @property
    def arrays(self) -> list[Any]:
        return [array for operand in self.operands for array in (operand if isinstance(operand, list) else [operand])]

    def moved_bytes(self, result: Any) -> int:
        """What a call must read and write. One that writes into its first operand touches only a part of that."""
        arrays, results = self.arrays, result if isinstance(result, tuple) else [result]
        return int(2 * arrays[1].nbytes if result is arrays[0] else sum(array.nbytes for array in [*arrays, *results]))


class Case(NamedTuple):
    op: str
    build: Callable[..., Job]
    """From `Inputs` and the sizes. Its parameters give the sizes their names and defaults."""
    kernels: str = ""
    """The dispatch ops whose code it runs, if not just the one named `op`."""
    variant: str = ""
    packs: int | None = None
    """The operand that we pack before timing."""
    in_place: bool = False
    arithmetic: str | None = None
    """"int8" or "f64", where the flops are not in the working type."""
    lossy: float = 0
    """The error that quantising may add."""
    dtypes: Sequence[str] = FLOATS
    function: Callable[..., Any] | None = None
    reference: Callable[..., Any] | None = None
    """These two are for what is not in `fuelcpu.ops`."""

    @property
    def sizes(self) -> Mapping[str, int]:
        return {size.name: size.default for size in list(inspect.signature(self.build).parameters.values())[1:]}

    @property
    def title(self) -> str:
        return f"{self.op} {self.variant}".strip()

    def arithmetic_in(self, dtype: str) -> str:
        return self.arithmetic or working_type(dtype)

    @property
    def dispatch_ops(self) -> list[str]:
        return self.kernels.split() or [self.op]
