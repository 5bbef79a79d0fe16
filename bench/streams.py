"""Serves one stream of requests with several contenders, and times how soon each is ready and how fast it then is.

Every contender has a fresh process and gets the same requests, of which none comes twice.
"""

import importlib
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from contest import ROUNDS, status_bytes, take_turns

Serve = Callable[[Any], Any]
"""Answers one request with an array."""
Start = Callable[[str], Serve]
"""Imports a contender's libraries, and loads the model."""


class Outcome(NamedTuple):
    seconds: float
    """For one request, in the median round."""
    ready_seconds: float
    """To import, load, and answer the warm-up requests."""
    peak_mib: float
    answers: list[Any]
    """To the warm-up requests."""


class _Server:
    def __init__(self, contender: str, start: Start, warm_up: Sequence[Any]) -> None:
        began = time.perf_counter()
        self.serve = start(contender)
        self.answers = [np.array(self.serve(request)) for request in warm_up]
        self.ready_seconds = time.perf_counter() - began
        self.rounds = itertools.count()


_servers: dict[str, _Server] = {}


def _serve_round(contender: str, start: Start, warm_up: Sequence[Any], rounds: Sequence[Sequence[Any]]) -> Outcome:
    if contender not in _servers:
        _servers[contender] = _Server(contender, start, warm_up)
    server = _servers[contender]
    requests, began = rounds[next(server.rounds)], time.perf_counter()
    for request in requests:
        server.serve(request)
    seconds = (time.perf_counter() - began) / len(requests)
    return Outcome(seconds, server.ready_seconds, status_bytes("VmHWM") / 2**20, server.answers)


def serve_stream(
    start: Start, contenders: Sequence[str], draw: Callable[[np.random.Generator], Any], warm_up: int, per_round: int
) -> dict[str, Outcome]:
    """`draw` makes one request. A round's time is scaled by how hard its requests were for everyone."""
    rng = np.random.default_rng(0)
    first, *rounds = ([draw(rng) for _ in range(count)] for count in (warm_up, *[per_round] * ROUNDS))
    results = take_turns(_serve_round, contenders, start, first, rounds)
    times = np.array([[run.seconds for run in runs] for runs in results.values()])
    hardness = np.exp(np.log(times).mean(0))
    scaled = times / hardness * hardness.mean()
    return {
        name: runs[-1]._replace(seconds=statistics.median(row))
        for (name, runs), row in zip(results.items(), scaled, strict=True)
    }


def distance(got: Sequence[Any], expected: Sequence[Any]) -> float:
    """The largest error of an answer, in norm."""
    pairs = zip(got, expected, strict=True)
    return max(float(np.linalg.norm(x - y) / np.linalg.norm(y)) if x.shape == y.shape else np.inf for x, y in pairs)


def open_onnx(runtime: str, path: str, threads: int, precision: str | None = None) -> Serve:
    """Runs a feed through "fuelcpu", "onnxruntime" or "openvino", and gives the first output."""
    if runtime == "openvino":
        import openvino

        settings = {"INFERENCE_PRECISION_HINT": precision or "f32", "INFERENCE_NUM_THREADS": threads}
        request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
        return lambda feed: request.infer(feed, share_inputs=True, share_outputs=True)[0]
    module = importlib.import_module("fuelcpu.onnx" if runtime == "fuelcpu" else runtime)
    options = module.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = module.InferenceSession(path, options, **({"precision": precision} if precision else {}))
    return lambda feed: session.run(None, feed)[0]
