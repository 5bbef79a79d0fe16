"""Estimates how whole models would scale to more cores than this machine has.

It builds the kernels with the option `simulate_threads`. Each parallel job is then cut for T threads and run on one,
its chunks are timed and dealt to the thread that is free first, and each join costs 3 us. Memory bandwidth and the
traffic between caches are left out, so these estimates flatter us. `--real` times the usual build, to check them.
"""

import argparse
import ctypes
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from contest import example

ROOT, JOIN_NANOSECONDS, RUNS = Path(__file__).parent.parent, 3000, 3
CASES = [
    *((model, precision) for model in ("BERT 1x128", "ViT-B", "Whisper encoder") for precision in (None, "int8")),
    ("ResNet-50", None),
    ("MiniLM 1x16", None),
    ("SmolLM2 decoding", "q4_0"),
]

Call = Callable[[int], Any]
"""It runs a model once, on that many threads."""


def use_simulating_build(folder: Path) -> None:
    isa = subprocess.check_output([sys.executable, "-c", "import fuelcpu; print(fuelcpu.isa())"], text=True).strip()
    options = ["-Dsimulate_threads=true", f"-Donly_isa={isa[:6] if '512' in isa else isa.replace('vnni', '2')[:4]}"]
    if not (folder / "build.ninja").exists():
        subprocess.run(["meson", "setup", folder, ROOT, *options], check=True, capture_output=True)
    subprocess.run(["ninja", "-C", folder], check=True, capture_output=True)
    sys.path.insert(0, str(folder))


def through_backend(name: str, precision: str | None) -> Call:
    import torch
    from models import MODELS, Body, inputs_for

    torch.compiler.reset()
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)  # Dynamo would trace again for another count, so only our kernels are told of it.
    model = torch.compile(
        Body(MODELS[name][0]).eval(), backend="fuelcpu", options={"freeze": True, "precision": precision}
    )
    inputs = inputs_for(*MODELS[name])

    def call(threads: int) -> Any:
        torch.get_num_threads = lambda: threads
        return model(*inputs)

    return call


def decoding(format: str) -> Call:
    """A token after 512, by examples/generate.py."""
    import fuelcpu

    generate = example("generate")
    model = generate.Llama(example("checkpoints").load(generate.DEFAULT_MODEL), 1024, format)
    tokens = model.greedy([*range(100, 612)], 500)

    def call(threads: int) -> Any:
        fuelcpu.set_num_threads(threads)
        return next(tokens)

    return call


def logged(call: Callable[[], Any]) -> tuple[int, Any, list[tuple[str, int, int]]]:
    """A call's nanoseconds, its jobs as native/simulation.c logs them, and each step's op, start and end."""
    import _fuelcpu_native

    from fuelcpu._core import native
    from fuelcpu._runtime import BoundProgram

    library, replay, replay_segment = ctypes.CDLL(_fuelcpu_native.__file__), native.replay, BoundProgram._replay
    count, segments = ctypes.c_int64.in_dll(library, "fc_simulated_count"), list[Any]()

    def timed_segment(program: Any, at: int, words: Any, steps: slice, arena: Any, bases: Any, _: Any) -> None:
        segments.append((program, steps, times := np.empty(steps.stop - steps.start + 1, np.int64)))
        if replay(words, times, arena, *bases):
            raise RuntimeError("a step has failed")

    BoundProgram._replay = timed_segment  # type: ignore[assignment]
    count.value, start = 0, time.perf_counter_ns()
    call()
    took = time.perf_counter_ns() - start
    BoundProgram._replay = replay_segment  # type: ignore[method-assign]
    jobs = np.array((ctypes.c_int64 * 4 * count.value).in_dll(library, "fc_simulated_jobs")).reshape(-1, 4)
    steps = [(step, *times[at : at + 2]) for x, some, times in segments for at, step in enumerate(x.steps[some])]
    return took, jobs, [(f"{x.op} {x._results[0][1] if x._results else ''}", begun, ended) for x, begun, ended in steps]


def estimates(call: Callable[[], Any]) -> dict[str, Any]:
    """For each kind of step: the predicted time, the serial time, the joins, and the work of all threads."""
    runs = []
    for took, jobs, steps in (logged(call) for _ in range(RUNS + 1)):
        rows = []
        for _, start, end in steps:
            _, elapsed, work, busiest = (own := jobs[(jobs[:, 0] >= start) & (jobs[:, 0] < end)]).sum(0)
            serial = end - start - elapsed
            rows.append((serial + busiest + JOIN_NANOSECONDS * len(own), serial, len(own), serial + work))
        python = took - sum(end - start for _, start, end in steps)
        runs.append([*rows, (python, python, 0, python)])
    found = defaultdict[str, Any](lambda: np.zeros(4))
    for name, row in zip([*(name for name, *_ in steps), "Python"], np.min(runs[1:], 0), strict=True):
        found[name] += row
    return found


def table(call: Call, counts: list[int], shown: int, by_step: bool) -> Iterator[str]:
    by_count = {threads: estimates(partial(call, threads)) for threads in (1, *counts)}
    totals = {threads: np.sum([*steps.values()], 0) for threads, steps in by_count.items()}

    def figures(alone: Any, many: Any) -> str:
        return (
            f"{many[0] / 1e6:7.2f} ms, serial {many[1] / 1e6:.2f}, {many[2]:3.0f} joins, work {many[3] / alone[3]:.2f}x"
        )

    speed_ups = "".join(f"{totals[1][0] / totals[threads][0]:6.1f}" for threads in counts)
    ours = (totals[1] - by_count[1]["Python"])[0] / (totals[shown] - by_count[shown]["Python"])[0]
    yield f"{totals[1][0] / 1e6:7.1f} {speed_ups}   {figures(totals[1], totals[shown])}; {ours:.1f}x without Python"
    for name, row in sorted(by_count[shown].items(), key=lambda item: -item[1][0])[: 8 * by_step]:
        yield f"    {name:38} {by_count[1][name][0] / row[0]:5.1f}x {figures(by_count[1][name], row)}"


def real_milliseconds(call: Call, threads: int) -> float:
    import timeit

    return min(timeit.repeat(partial(call, threads), number=1, repeat=2 * RUNS)) * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-k", default="", help="only the models whose name holds this text")
    parser.add_argument("--threads", type=int, nargs="+", default=[2, 4, 8, 16, 64])
    parser.add_argument("--at", type=int, default=16, help="the count whose serial time, joins and work are shown")
    parser.add_argument("--steps", action="store_true", help="show the slowest kinds of step too")
    parser.add_argument("--real", action="store_true", help="time 1 and 2 real threads")
    parser.add_argument("--build", type=Path, default=ROOT / "build/simulation")
    args = parser.parse_args()
    if not args.real:
        use_simulating_build(args.build)
        print(f"{'estimates':24}  ms on 1 {''.join(f'{count:6}' for count in args.threads)}   on {args.at}")
    for name, precision in (case for case in CASES if args.k in f"{case[0]} {case[1] or 'f32'}"):
        call = decoding(precision or "") if "decoding" in name else through_backend(name, precision)
        print(f"{name + ' ' + (precision or 'f32'):24}", end="")
        call(1)
        if args.real:
            one, two = (real_milliseconds(call, threads) for threads in (1, 2))
            print(f"{one:7.1f} ms on 1, and {one / two:.2f} times as fast on 2", flush=True)
        else:
            print(*table(call, args.threads, args.at, args.steps), sep="\n", flush=True)


if __name__ == "__main__":
    main()
