"""Pauses the garbage collector while a plan is built."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_paused: list[bool] = []


@contextmanager
def without_collections() -> Iterator[None]:
    """A trace makes thousands of objects and frees them all. Collecting meanwhile would add a fifth to its time."""
    if pauses := gc.isenabled():
        _paused.append(True)
        gc.disable()
    try:
        yield
    finally:
        if pauses:
            _collect_again()


def _collect_again() -> None:
    if _paused:
        _paused.clear()
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_collect_again)
