"""Python functions that a replay calls from C, and their errors."""

import threading
from collections.abc import Callable
from typing import Any

from fuelcpu._core.native import ffi

_raised = threading.local()


def _keep(kind: object, error: BaseException, traceback: Any) -> None:
    _raised.error = error.with_traceback(traceback)


def as_callback(function: Callable[[Any], object]) -> Any:
    """A C function that calls `function` with the addresses of a step's operands. Keep it for as long as C may."""

    def through_python(addresses: Any, *_: Any) -> int:
        function(addresses)
        return 0

    # A `try` would miss a KeyboardInterrupt, which is raised as the function is entered.
    return ffi.callback("int32_t(uintptr_t *, void *, void *)", through_python, 1, _keep)


def reraise() -> None:
    """Raises what Python code raised inside this thread's replay, if any did."""
    if error := vars(_raised).pop("error", None):
        raise error
