"""What the comparisons share: each contender lives in its own process, and they take turns."""

import argparse
import importlib
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

ROUNDS = 5

Result = TypeVar("Result")

sys.path.append(str(Path(__file__).parent.parent / "examples"))
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reads it when a contender imports it.


def example(name: str) -> Any:
    return importlib.import_module(name)


def status_bytes(field: str) -> int:
    """A figure of this process's memory on Linux, such as "VmRSS", or its peak, "VmHWM"."""
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) << 10


def usable(contenders: Sequence[str]) -> list[str]:
    """Leaves out those in bf16 where the CPU has no instruction for it, since they would only repeat another."""
    has_bf16 = "bf16" in Path("/proc/cpuinfo").read_text()
    return [name for name in contenders if has_bf16 or "bf16" not in name]


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--threads", type=int, default=2)
    return parser


def take_turns(measure: Callable[..., Result], contenders: Sequence[str], *others: Any) -> dict[str, list[Result]]:
    """Each contender's `measure(contender, *others)` in each round."""
    results: dict[str, list[Result]] = {name: [] for name in contenders}
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        workers = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in contenders}
        for _ in range(ROUNDS):
            for name, worker in workers.items():
                results[name].append(worker.submit(measure, name, *others).result())
                time.sleep(0.2)  # Lets idle threads stop spinning before the next contender starts.
    return results
