"""The command line of `fuelcpu-bench`."""

import argparse
import json
import math
from collections.abc import Sequence
from typing import NoReturn

import fuelcpu
from fuelcpu._dtype_names import FLOATS
from fuelcpu.bench._cases import CASES
from fuelcpu.bench._measure import Measurement, measure

_REPORT_VERSION = 1
_ROW = "{:<22}{:<7}{:<36}{:>11}{:>16}{:>10}{:>12}{:>9}"

# Errors beyond these are not rounding, and fail the run.
_LARGEST_ERROR = {"f64": 1e-12, "f32": 1e-5, "f16": 2**-10, "bf16": 2**-7, "f8e4m3": 2**-3}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(
        prog="fuelcpu-bench",
        description="Times each op, with NumPy beside it. The error is the largest difference from the float64 "
        "reference, over the reference's largest magnitude. The exit status is 1 if one exceeds rounding.",
    )
    parser.add_argument("ops", nargs="*", metavar="OP", help="the ops to run; all by default")
    parser.add_argument("--dtype", choices=FLOATS, default="f32")
    parser.add_argument("--threads", type=int, default=fuelcpu.get_num_threads())
    parser.add_argument("--seconds", type=float, default=0.2, help="how long to time each case")
    parser.add_argument("--json", action="store_true", help="print a JSON report in place of the table")
    parser.add_argument("--version", action="version", version=f"%(prog)s {fuelcpu.__version__}")
    args, known = parser.parse_args(argv), sorted({case.op for case in CASES})
    if unknown := [op for op in args.ops if op not in known]:
        parser.error(f"unknown op {unknown[0]!r}, expected one of {', '.join(known)}")
    if not 0 <= args.seconds < math.inf:
        parser.error(f"--seconds is {args.seconds}, expected a finite time of at least 0")
    try:
        fuelcpu.set_num_threads(args.threads)
    except fuelcpu.FuelError as error:
        parser.error(str(error).replace("set_num_threads: n", "--threads"))
    return args


def _row(m: Measurement) -> str:
    shapes = " ".join("x".join(map(str, shape)) for shape in m.shapes[:2])
    numpy = (
        (f"{m.numpy_seconds * 1e6:.0f} us", f"{m.numpy_seconds / m.seconds:.1f}x") if m.numpy_seconds else ("-", "-")
    )
    return _ROW.format(
        m.op, m.dtype, shapes, f"{m.seconds * 1e6:.0f} us", f"{m.rate:.1f} {m.rate_unit}", f"{m.error:.0e}", *numpy
    )


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status."""
    args, results, passed = _parse(argv), [], True
    if not args.json:
        print(f"fuelcpu {fuelcpu.__version__}, {fuelcpu.isa()}, {args.threads} threads")
        print(_ROW.format("op", "dtype", "shapes", "time", "rate", "error", "NumPy", "speed-up"))
    for case in CASES:
        if case.op in (args.ops or [case.op]) and not (case.lossy and args.dtype in ("f64", "f8e4m3")):
            results.append(measure(case, args.dtype, args.seconds))
            # A loss is f32 whatever the logits are.
            dtype = "f32" if case.op == "cross_entropy" else args.dtype
            passed &= results[-1].error <= _LARGEST_ERROR[dtype] + case.lossy
            if not args.json:
                print(_row(results[-1]), flush=True)
    if args.json:
        header = {
            "format_version": _REPORT_VERSION,
            "fuelcpu": fuelcpu.__version__,
            "isa": fuelcpu.isa(),
            "threads": args.threads,
        }
        print(json.dumps({**header, "results": [result._asdict() for result in results]}, indent=1))
    return 0 if passed else 1
