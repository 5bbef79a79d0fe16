"""Times each kernel beside its peers and this machine's limits.

The error is the largest difference from the float64 reference, over the reference's largest magnitude.
The exit status is 1 if one exceeds rounding. To time a model, name its .onnx file in place of ops.
"""

import argparse
import fnmatch
import importlib
import json
import math
import platform
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import fuelcpu
from fuelcpu._core import runtime, scalars, terminal
from fuelcpu._core.cli import Parser
from fuelcpu._core.dtypes import FLOATS
from fuelcpu._core.errors import FuelValueError, error_prefix
from fuelcpu.bench import _report
from fuelcpu.bench._case import Case
from fuelcpu.bench._cases import CASES
from fuelcpu.bench._limits import measure_limits
from fuelcpu.bench._measure import Peer, measure
from fuelcpu.bench._page import report_page

PEERS = {"numpy": "fuelcpu.bench._numpy_peer", "torch": "fuelcpu.bench._torch_peer"}


def _selected(patterns: Sequence[str]) -> list[Case]:
    def matches(case: Case, pattern: str) -> bool:
        return bool(fnmatch.filter([case.op, case.title, *case.dispatch_ops], pattern))

    for pattern in patterns:
        if not any(matches(case, pattern) for case in CASES):
            raise FuelValueError(f"unknown op {pattern!r}, expected one that --list shows")
    return [case for case in CASES if any(matches(case, pattern) for pattern in patterns or ["*"])]


def _sized(cases: Sequence[Case], shape: str | None) -> list[tuple[Case, list[int]]]:
    """Pairs each case with its sizes. With --shape, only the cases that take as many sizes are kept."""
    if shape is None:
        return [(case, [*case.sizes.values()]) for case in cases]
    if not re.fullmatch(r"[1-9]\d{0,9}([x,][1-9]\d{0,9})*", shape):
        raise FuelValueError(f"--shape is {shape!r}, expected positive sizes such as 512x4096")
    sizes = [*map(int, re.split("[x,]", shape))]
    if math.prod(sizes) > 2**48:
        raise FuelValueError(f"--shape is {shape}, which is too large to run")
    if not (fitting := [(case, sizes) for case in cases if len(case.sizes) == len(sizes)]):
        raise FuelValueError(f"--shape has {len(sizes)} sizes, expected {' x '.join(cases[0].sizes)} for {cases[0].op}")
    return fitting


def _choices(flag: str, text: str, known: Iterable[str]) -> list[str]:
    words = known if text == "all" else [] if text == "none" and flag == "--against" else text.split(",")
    return [scalars.one_of(flag, word.strip(), [*known]) for word in dict.fromkeys(words)]


def _peer(name: str, module: str) -> Peer:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise FuelValueError(f"--against has {name}, expected it to be installed: {error}") from None


def _cpu() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.processor() or platform.machine()


def _list(cases: Sequence[Case], as_json: bool) -> int:
    if as_json:
        listed = [{"op": c.op, "variant": c.variant, "sizes": c.sizes, "kernels": c.dispatch_ops} for c in cases]
        print(json.dumps({"format_version": _report.FORMAT_VERSION, "cases": listed}, indent=1))
    else:
        rows = ((c.title, " ".join(f"{k}={n}" for k, n in c.sizes.items()), " ".join(c.dispatch_ops)) for c in cases)
        print(terminal.columns(["case", "--shape", "dispatch ops"], rows, text=(0, 1, 2)))
    return 0


def _progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)


def _row(result: _report.Result, peers: Iterable[str]) -> str:
    ratios = [f"{ratio:.2f}x" if (ratio := _report.speed_up(result, name)) else "-" for name in peers]
    change = [f"{result['change']['speed_up']:.2f}x {result['change']['verdict']}"] if result.get("change") else []
    return _report.line(_report.cells(result), ratios + change)


def _run(known_peers: Mapping[str, str], args: argparse.Namespace) -> int:
    cases, dtypes = _sized(_selected(args.ops), args.shape), _choices("--dtype", args.dtype, FLOATS)
    if args.list:
        return _list([case for case, _ in cases], args.json)
    if not (runs := [(case, dtype, sizes) for case, sizes in cases for dtype in dtypes if dtype in case.dtypes]):
        raise FuelValueError(f"--dtype is {args.dtype}, expected one of {', '.join(cases[0][0].dtypes)} for these ops")
    if not 0 <= (seconds := args.seconds if args.seconds is not None else 0.02 if args.quick else 0.2) < math.inf:
        raise FuelValueError(f"--seconds is {seconds}, expected a finite time of at least 0")
    if args.html and not args.html.parent.is_dir():
        raise FuelValueError(f"--html is {args.html}, expected a file in a folder that exists")
    old = _report.load(args.compare) if args.compare else None
    fuelcpu.set_num_threads(scalars.integer("--threads", args.threads, 1))
    peers = {name: _peer(name, known_peers[name]) for name in _choices("--against", args.against, known_peers)}
    runtime.use_isa(args.isa)

    _progress("measuring the machine's limits")
    limits = measure_limits(min(seconds, 0.2))
    _progress("")
    report: dict[str, Any] = {
        "format_version": _report.FORMAT_VERSION, "fuelcpu": fuelcpu.__version__, "cpu": _cpu(), "isa": args.isa,
        "threads": args.threads, "peers": {name: peer.start(args.threads) for name, peer in peers.items()},
        "limits": limits._asdict(), "results": [],
    }  # fmt: skip
    if not args.json:
        others = [f"vs {name:.5}" for name in [*peers, *["old"] * bool(old)]]
        print(*_report.heading(report), "", _report.line(_report.COLUMNS, others), sep="\n")
    for at, (case, dtype, sizes) in enumerate(runs, 1):
        _progress(f"{at} of {len(runs)}: {case.title}")
        with error_prefix(f"{case.title} at {'x'.join(map(str, sizes))}"):
            result = measure(case, dtype, sizes, seconds, limits, peers)._asdict()
        report["results"].append(result | ({"change": _report.change(result, old, report)} if old else {}))
        _progress("")
        if not args.json:
            print(_row(report["results"][-1], peers), flush=True)
    if args.json:
        print(json.dumps(report, indent=1))
    if args.html:
        args.html.write_text(report_page(report), encoding="utf-8")
    return 0 if all(result["correct"] for result in report["results"]) else 1


def run_with(known_peers: Mapping[str, str], argv: Sequence[str] | None) -> int:
    """Runs the command. `known_peers` maps each name that --against takes to a module that implements `Peer`."""
    parser, isa = Parser("fuelcpu-bench", __doc__), fuelcpu.isa()
    add = parser.add_argument
    add("ops", nargs="*", metavar="OP", help="ops, cases or dispatch ops, with * as a wildcard; all by default")
    add("--list", action="store_true", help="show the cases and their sizes")
    add("--dtype", default="f32", help=f"any of {','.join(FLOATS)}, or all")
    add("--shape", help="your own sizes, such as 512x4096, for the cases that have as many in --list")
    add("--threads", type=int, default=fuelcpu.get_num_threads())
    add("--isa", choices=fuelcpu.supported_isas(), default=isa)
    add("--against", default="numpy", help=f"any of {','.join(known_peers)}, or all or none; numpy by default")
    add("--seconds", type=float, help="how long to time each library on each case; 0.2 by default")
    add("--quick", action="store_true", help="a tenth of that")
    add("--compare", type=Path, metavar="OLD.json", help="tell each change since an earlier --json from noise")
    add("--html", type=Path, metavar="FILE", help="also write a page, with a roofline")
    try:
        return parser.run(partial(_run, known_peers), argv)
    finally:
        runtime.use_isa(isa)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the `fuelcpu-bench` command, and returns its exit status."""
    arguments = sys.argv[1:] if argv is None else argv
    if any(word.lower().endswith(".onnx") for word in arguments):
        return importlib.import_module("fuelcpu.bench._onnx_file").main(arguments)  # type: ignore[no-any-return]
    return run_with(PEERS, arguments)
