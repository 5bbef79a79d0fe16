"""Looks for cliffs: a neighbouring size, another layout or a special value that makes a case much slower.

python bench/cliffs.py [OP ...] --dtype f16
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import contest
import numpy as np

import fuelcpu
from fuelcpu.bench._case import Case
from fuelcpu.bench._cases import CASES
from fuelcpu.bench._measure import our_call
from fuelcpu.ops._registry import OPS
from fuelcpu.ops._runner import product_flops

CLIFF, LAYOUT_CLIFF, VALUE_CLIFF = 1.5, 3, 2

LAYOUTS: dict[str, Callable[[Any], Any]] = {
    "a slice of wider rows": lambda x: np.concatenate([x, x], -1)[..., : x.shape[-1]],
    "the last two axes swapped": lambda x: x.mT.copy().mT,
    "axis 1 innermost": lambda x: np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1) if x.ndim > 2 else x,
    "axes 1 and 2 swapped": lambda x: x.swapaxes(1, 2).copy().swapaxes(1, 2) if x.ndim > 3 else x,
}


def _half_of(value: float) -> Callable[[Any], Any]:
    return lambda x: np.where(np.random.default_rng(0).random(x.shape) < 0.5, np.array(value).astype(x.dtype), x)


VALUES = {f"half of it {value}": _half_of(value) for value in (0, -np.inf, np.inf, np.nan, -1e4, 1e-40)}


def timer(
    case: Case, dtype: str, sizes: Sequence[int], change: Callable[[Any], Any] = lambda x: x
) -> Callable[[], float]:
    """It gives the seconds for each flop, or for each byte of the operands. `change` is for the first of those."""
    job = case.job(dtype, sizes)
    job.operands[:1] = map(change, job.operands[:1])
    call, _ = our_call(case, job)
    work = product_flops(call) or sum(x.nbytes for x in job.arrays) or call().nbytes

    def timed() -> float:
        start = time.perf_counter()
        call()
        return (time.perf_counter() - start) / work

    return timed


def ratio_of(other: Callable[[], float], base: Callable[[], float]) -> float:
    turns = [[min(timed() for _ in range(3)) for timed in (base, other)] for _ in range(3)]
    return min(turn[1] for turn in turns) / min(turn[0] for turn in turns)


def other_operands(case: Case, dtype: str) -> Iterator[tuple[str, float, float]]:
    """Each change to the first operand, with its slowdown and the limit for that."""
    usual = [*case.sizes.values()]
    first, base = next(iter(case.job(dtype, usual).operands), None), timer(case, dtype, usual)
    if isinstance(first, np.ndarray) and first.ndim > 1 and "float" in first.dtype.name:
        for changes, limit in ((LAYOUTS, LAYOUT_CLIFF), (VALUES, VALUE_CLIFF)):
            for name, change in changes.items():
                with suppress(fuelcpu.FuelError):
                    if change(first) is not first:
                        yield name, ratio_of(timer(case, dtype, usual, change), base), limit


def slowdowns(case: Case, dtype: str) -> Iterator[tuple[list[int], float]]:
    usual = [*case.sizes.values()]
    base = timer(case, dtype, usual)
    # Next to a small size, the work differs too much for a fair comparison.
    for axis, step in ((axis, step) for axis, size in enumerate(usual) if size >= 16 for step in (-1, 1)):
        sizes = [size + step * (at == axis) for at, size in enumerate(usual)]
        with suppress(fuelcpu.FuelError):  # Not every size is legal.
            yield sizes, ratio_of(timer(case, dtype, sizes), base)


def chosen_cases(description: str | None) -> tuple[list[Case], str]:
    """The cases and the dtype on the command line, whose thread count it sets."""
    parser = contest.arguments(description)
    parser.add_argument("ops", nargs="*", metavar="OP", help="all of fuelcpu.ops by default")
    parser.add_argument("--dtype", default="f32")
    args = parser.parse_args()
    fuelcpu.set_num_threads(args.threads)
    wanted = args.ops or OPS
    return [case for case in CASES if case.op in wanted and args.dtype in case.dtypes and not case.in_place], args.dtype


def main() -> None:
    (cases, dtype), tried = chosen_cases(__doc__), 0
    for case in cases:
        for sizes, ratio in slowdowns(case, dtype):
            tried += 1
            if not 1 / CLIFF <= ratio <= CLIFF:
                print(f"{case.title}: {sizes} takes {ratio:.2f} times as long as {[*case.sizes.values()]}")
        for name, ratio, limit in other_operands(case, dtype):
            tried += 1
            if ratio > limit:
                print(f"{case.title}: with {name}, it takes {ratio:.2f} times as long")
    print(f"{tried} variations were timed")


if __name__ == "__main__":
    main()
