"""The error for what cannot be traced."""

import sys
from typing import Any

from fuelcpu._core.errors import FuelTypeError


class TracingError(FuelTypeError):
    """A compiled function did something that cannot be traced, such as branching on the contents of an array."""

    __module__ = "fuelcpu.graph"


def refuse_gradient(name: str, x: Any) -> None:
    if getattr(x, "requires_grad", False) and sys.modules["torch"].is_grad_enabled():
        raise TracingError(
            f"{name} needs a gradient, which a replay cannot give: pass it as an argument after detach(), call under "
            'torch.no_grad(), or use torch.compile(backend="fuelcpu")'
        )
