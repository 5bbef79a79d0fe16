"""Looks for cliffs: a size that is one more or less than a case's, and over 1.5 times as slow for each unit of work.

python bench/cliffs.py [OP ...] --dtype f16
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import contest

import fuelcpu
from fuelcpu.bench._case import Case
from fuelcpu.bench._cases import CASES
from fuelcpu.bench._measure import our_call
from fuelcpu.ops._registry import OPS
from fuelcpu.ops._runner import product_flops

CLIFF = 1.5


def timer(case: Case, dtype: str, sizes: Sequence[int]) -> Callable[[], float]:
    """It gives the seconds for each flop, or for each byte of the operands."""
    job = case.job(dtype, sizes)
    call, _ = our_call(case, job)
    work = product_flops(call) or sum(x.nbytes for x in job.arrays)

    def timed() -> float:
        start = time.perf_counter()
        call()
        return (time.perf_counter() - start) / work

    return timed


def slowdowns(case: Case, dtype: str) -> Iterator[tuple[list[int], float]]:
    usual = [*case.sizes.values()]
    base = timer(case, dtype, usual)
    # Next to a small size, the work differs too much for a fair comparison.
    for axis, step in ((axis, step) for axis, size in enumerate(usual) if size >= 16 for step in (-1, 1)):
        sizes = [size + step * (at == axis) for at, size in enumerate(usual)]
        with suppress(fuelcpu.FuelError):  # Not every size is legal.
            other = timer(case, dtype, sizes)
            turns = [[min(timed() for _ in range(3)) for timed in (base, other)] for _ in range(3)]
            yield sizes, min(turn[1] for turn in turns) / min(turn[0] for turn in turns)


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
    print(f"{tried} neighbouring shapes were timed")


if __name__ == "__main__":
    main()
