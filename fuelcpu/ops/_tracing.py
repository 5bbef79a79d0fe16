"""The hook by which `fuelcpu.compile` records ops in place of running them."""

import os
from _thread import get_ident
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

tracers: dict[int, Any] = {}
"""By thread. It is empty unless some thread is tracing, which costs an op two tests.

An op goes to the tracer's `apply`, and a call of a routine to its `run`.
"""


class Symbolic:
    """What stands for an array while a function is traced."""

    __slots__ = ()


def _forget_other_threads() -> None:
    """A new thread of the child may get the identity of one that was tracing."""
    for thread in tracers.keys() - {get_ident()}:
        del tracers[thread]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)


def active_tracer() -> Any:
    return tracers.get(get_ident())


@contextmanager
def tracing(tracer: Any) -> Iterator[None]:
    """With None, ops run as usual."""
    previous = tracers.pop(get_ident(), None)
    if tracer:
        tracers[get_ident()] = tracer
    try:
        yield
    finally:
        tracers.pop(get_ident(), None)
        if previous:
            tracers[get_ident()] = previous


@contextmanager
def making_weight(op: str, source: Any) -> Iterator[Any]:
    """Runs ops as usual, for work that is done once. It gives the source's values, which must be constants."""
    if tracer := active_tracer():
        source = tracer.freeze(op, source)
    with tracing(None):
        yield source
