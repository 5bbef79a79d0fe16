"""Times an .onnx file, and shows where the time goes.

Floats are drawn at random, and integers and flags are ones, unless --inputs has real ones.
"""

import argparse
import importlib
import json
import os
import re
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import fuelcpu
from fuelcpu._core import scalars, terminal
from fuelcpu._core.array_files import open_arrays
from fuelcpu._core.cli import Parser
from fuelcpu._core.dtypes import Array
from fuelcpu._core.errors import FuelValueError
from fuelcpu.onnx import InferenceSession, NodeArg, SessionOptions
from fuelcpu.onnx._types import dtype_named

_FORMAT_VERSION = 1
_DEFAULT_AXIS_SIZE = 64


def _given_sizes(texts: Sequence[str]) -> dict[str, list[int]]:
    found = [re.fullmatch(r"(.+)=(\d{1,9}(?:x\d{1,9})*)", text) for text in texts]
    if not all(found):
        raise FuelValueError(f"--shape is {texts[found.index(None)]!r}, expected NAME=1x128 or AXIS=128")
    return {x[1]: [*map(int, x[2].split("x"))] for x in found if x}


def _synthetic_input(declared: NodeArg, sizes: dict[str, list[int]]) -> Array:
    if not declared.type.startswith("tensor"):
        raise FuelValueError(f"the input {declared.name!r} is a {declared.type}, expected a tensor")
    usual = [
        size if type(size) is int else sizes.get(str(size), [_DEFAULT_AXIS_SIZE if axis else 1])[0]
        for axis, size in enumerate(declared.shape)
    ]
    shape, dtype = sizes.get(declared.name, usual), dtype_named(declared.type)
    return np.asarray(np.ones(shape) if dtype.kind in "iub" else np.random.default_rng(0).standard_normal(shape), dtype)


def _feed(session: InferenceSession, args: argparse.Namespace) -> dict[str, Array]:
    sizes, inputs = _given_sizes(args.shape), session.get_inputs()
    if unknown := sizes.keys() - {name for x in inputs for name in (x.name, *x.shape)}:
        raise FuelValueError(f"--shape names {min(unknown)!r}, expected an input or an axis of {inputs}")
    real: dict[str, Array] = {}
    if args.inputs:
        with open_arrays(args.inputs) as file:
            real = {name: load() for name, load in file.arrays.items()}
    # An input's shape also sets its named axes in the other inputs.
    shapes = sizes | {name: list(x.shape) for name, x in real.items()}
    named = ((axis, size) for x in inputs for axis, size in zip(x.shape, shapes.get(x.name, ()), strict=False))
    sizes = {axis: [size] for axis, size in named if isinstance(axis, str)} | sizes
    return {x.name: _synthetic_input(x, sizes) for x in inputs if x.name not in real} | real


def _timed(session: Any, feed: dict[str, Array], seconds: float) -> tuple[float, float, list[Array]]:
    """Returns the first call's time, the median time of the later calls, and the results."""
    times, results = list[float](), []
    while len(times) < 4 or sum(times[1:]) < seconds:
        start = time.perf_counter()
        results = session.run(None, feed)
        times.append(time.perf_counter() - start)
    return times[0], statistics.median(times[1:]), results


def _distance(ours: list[Array], theirs: list[Array]) -> float | None:
    """Returns the largest relative L2 distance between two runtimes' outputs, or None if their shapes differ."""
    if [np.shape(x) for x in ours] != [np.shape(x) for x in theirs]:
        return None
    pairs = ((np.asarray(x, float), np.asarray(y, float)) for x, y in zip(ours, theirs, strict=True))
    return max((float(np.linalg.norm(x - y) / (np.linalg.norm(y) or 1)) for x, y in pairs), default=0.0)


def _against_onnxruntime(args: argparse.Namespace, feed: dict[str, Array], ours: list[Array]) -> dict[str, Any]:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        peer = importlib.import_module("onnxruntime")
    except ImportError as error:
        raise FuelValueError(f"--against has onnxruntime, expected it to be installed: {error}") from None
    options = peer.SessionOptions()
    options.intra_op_num_threads = args.threads
    _, seconds, theirs = _timed(peer.InferenceSession(args.model, options), feed, args.seconds)
    return {"seconds": seconds, "distance": _distance(ours, theirs)}


def _run(args: argparse.Namespace) -> int:
    if not 0 <= args.seconds <= 3600:
        raise FuelValueError(f"--seconds is {args.seconds}, expected from 0 to 3600")
    start, options = time.perf_counter(), SessionOptions(scalars.integer("--threads", args.threads, 1))
    session = InferenceSession(args.model, options, precision=args.precision)
    load, feed = time.perf_counter() - start, _feed(session, args)
    first, seconds, results = _timed(session, feed, args.seconds)
    explanation = session.explain(feed)
    peers = {"onnxruntime": _against_onnxruntime(args, feed, results)} if args.against == "onnxruntime" else {}
    if args.html:
        explanation.save(args.html)
    if args.json:
        setting = {"model": args.model.name, "isa": fuelcpu.isa(), "threads": args.threads, "precision": args.precision}
        times = {"load_seconds": load, "first_seconds": first, "seconds": seconds, "peers": peers}
        shapes = {"inputs": {name: x.shape for name, x in feed.items()}, "steps": explanation.steps}
        print(json.dumps({"format_version": _FORMAT_VERSION, **setting, **times, **shapes}, indent=1))
        return 0
    print(explanation, end="\n\n")
    print("inputs:", ", ".join(f"{name} {list(x.shape)}" for name, x in feed.items()))
    print("load {}, first call {}, then {} a call".format(*map(terminal.duration, (load, first, seconds))))
    for name, peer in peers.items():
        gap = "other shapes" if peer["distance"] is None else f"results {peer['distance']:.0e} apart in norm"
        print(f"{peer['seconds'] / seconds:.2f} times the speed of {name}, with {gap}")
    return 0


def main(argv: Sequence[str]) -> int:
    parser = Parser("fuelcpu-bench", __doc__)
    add = parser.add_argument
    add("model", type=Path, metavar="FILE.onnx")
    add(
        "--shape",
        action="append",
        default=[],
        help="an input's shape, as ids=1x128, or a named axis's size, as batch=8",
    )
    add("--inputs", type=Path, metavar="FILE.npz", help="real inputs, by name")
    add("--precision", help="bf16, int8, or a weight format such as q4_0")
    add("--threads", type=int, default=fuelcpu.get_num_threads())
    add("--against", choices=["none", "onnxruntime"], default="none")
    add("--seconds", type=float, default=1.0, help="how long to time each runtime")
    add("--html", type=Path, metavar="FILE", help="also write a page, which lists every step")
    return parser.run(_run, argv)
