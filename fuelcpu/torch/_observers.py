"""Who may be watching a call: `explain`, or PyTorch's profiler."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

import torch

graph_observer: ContextVar[Callable[..., Any] | None] = ContextVar("graph_observer", default=None)
"""If there is one, it gets a `CompiledGraph`, a function that finds its plan, and the inputs. It runs them."""

layer_observer: ContextVar[Callable[[str, float], None] | None] = ContextVar("layer_observer", default=None)
"""It is told the kernel and the seconds of each packed layer that has run outside a graph."""

is_profiling: Callable[[], bool] = torch._C._autograd._profiler_enabled


def profiled(op: str) -> AbstractContextManager[Any]:
    return torch._C._profiler._RecordFunctionFast(f"fuelcpu::{op}")  # type: ignore[no-any-return]
