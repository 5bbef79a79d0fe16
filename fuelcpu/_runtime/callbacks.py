"""Python functions that a replay calls from C, and their errors."""

import threading
from collections.abc import Callable
from typing import Any

from fuelcpu._core.native import ffi

_raised = threading.local()


def _save_error(kind: object, error: BaseException, traceback: Any) -> None:
    _raised.error = error.with_traceback(traceback)


def as_callback(function: Callable[[Any], object]) -> Any:
    """Wraps `function` as a C function, which passes it the addresses of a step's operands.

    Keep the result alive for as long as C may call it. An exception is saved for `reraise`.
    """

    def through_python(addresses: Any, *_: Any) -> int:
        function(addresses)
        return 0

    # A `try` would miss a KeyboardInterrupt, which is raised as the function is entered.
    return ffi.callback("int32_t(uintptr_t *, void *, void *)", through_python, 1, _save_error)


def reraise() -> None:
    """Raises the exception that a callback raised during this thread's replay, if there was one."""
    if error := vars(_raised).pop("error", None):
        raise error
