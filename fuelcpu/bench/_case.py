"""What a benchmark case is made of."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from fuelcpu._core.dtypes import working_type
from fuelcpu.ops._samples import Draw, Sample


class Job(NamedTuple):
    """One call's arguments."""

    operands: list[Any]
    options: dict[str, Any]

    @property
    def arrays(self) -> list[Any]:
        return [array for operand in self.operands for array in (operand if isinstance(operand, list) else [operand])]

    def moved_bytes(self, result: Any) -> int:
        """Returns the bytes that a call must read and write.

        An op that writes into its first operand touches only as much of it as its second operand holds.
        """
        arrays, results = self.arrays, result if isinstance(result, tuple) else [result]
        return int(
            2 * arrays[1].nbytes
            if arrays and result is arrays[0]
            else sum(array.nbytes for array in [*arrays, *results])
        )


class Case(NamedTuple):
    """One row of the benchmark: an op, and one of its samples, which makes the arguments at any sizes."""

    op: str
    family: str
    sample: Sample
    variant: str
    kernels: str
    """The names of the dispatch ops whose code the case runs, with spaces between them."""
    dtypes: Sequence[str]
    lossy: float = 0
    """The relative error that quantisation may add."""
    in_place: bool = False
    function: Callable[..., Any] | None = None
    reference: Callable[..., Any] | None = None
    """`function` and `reference` are the call to time and its float64 value, for a case not in `fuelcpu.ops`."""

    @property
    def sizes(self) -> Mapping[str, int]:
        return self.sample.sizes

    @property
    def arithmetic(self) -> str | None:
        return self.sample.arithmetic

    def job(self, dtype: str, sizes: Sequence[int]) -> Job:
        return Job(*self.sample.arguments(Draw(dtype), sizes))

    @property
    def title(self) -> str:
        return f"{self.op} {self.variant}".strip()

    def arithmetic_in(self, dtype: str) -> str:
        """Returns the key in `Limits.arithmetic` of the peak rate that limits this case on data of `dtype`."""
        return self.arithmetic or working_type(dtype)

    @property
    def dispatch_ops(self) -> list[str]:
        return self.kernels.split()
