"""The hook by which `fuelcpu.compile` records ops in place of running them."""

import os
from _thread import get_ident
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

tracers: dict[int, Any] = {}
"""The active tracer of each thread that is tracing. It is usually empty, which an op can test cheaply.

A call of an op goes to the tracer's `apply`, and a call of a routine goes to its `run`.
"""


class Symbolic:
    """The base class of the placeholders that stand for arrays while a function is traced."""

    __slots__ = ()


def _forget_other_threads() -> None:
    """Drops other threads' tracers after a fork, since a new thread in the child may reuse one of their ids."""
    for thread in tracers.keys() - {get_ident()}:
        del tracers[thread]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)


def active_tracer() -> Any:
    return tracers.get(get_ident())


@contextmanager
def tracing(tracer: Any) -> Iterator[None]:
    """Makes `tracer` this thread's tracer inside the `with` block. With None, ops run eagerly."""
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
    """Suspends tracing, for one-time work such as packing. Yields the values of `source`, which must be constant."""
    if tracer := active_tracer():
        source = tracer.freeze(op, source)
    with tracing(None):
        yield source
