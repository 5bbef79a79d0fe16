"""Hooks through which `explain` and PyTorch's profiler watch a call."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

import torch

graph_observer: ContextVar[Callable[..., Any] | None] = ContextVar("graph_observer", default=None)
"""If set, runs each graph. It is passed the `CompiledGraph`, a function that finds the plan, and the inputs."""

layer_observer: ContextVar[Callable[[str, float], None] | None] = ContextVar("layer_observer", default=None)
"""If set, is passed the kernel's name and the seconds of each packed layer that has run outside a graph."""

is_profiling: Callable[[], bool] = torch._C._autograd._profiler_enabled


def profiled(op: str) -> AbstractContextManager[Any]:
    return torch._C._profiler._RecordFunctionFast(f"fuelcpu::{op}")  # type: ignore[no-any-return]
