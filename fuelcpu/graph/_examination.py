"""Traces a function again under changed conditions, to learn whether its graph says all that it does.

A tracer cannot see NumPy read an array that ops write, nor a look at the clock. But either makes two traces differ.
This is done once for each sequence of ops, and not for each shape.
"""

import functools
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from fuelcpu.graph._arguments import is_integer
from fuelcpu.graph._capture import Capture, Unrepeatable
from fuelcpu.graph._ir import Buffer, Form, Graph, Kind
from fuelcpu.graph._memory import Memory, memory_of
from fuelcpu.graph._shadow import Shadow, poison
from fuelcpu.graph._traced import TracingError
from fuelcpu.graph._trees import ATOMS
from fuelcpu.graph._walk import Walk

_MOST_TRIES = 4
_VOLATILE = "urandom getpid get_ident now utcnow today input read readline readinto recv fromfile stat listdir".split()  # noqa: SIM905
_TRUSTED = ("fuelcpu", "threading", "importlib", "logging", "linecache", "numpy._core")

Trace = Callable[..., Capture]
"""From a poison, a swap of objects, and the integers to stand in for."""


def _spelled(item: Any) -> Any:
    if type(item) is Form:
        return item.shape, item.dtype, item.strides
    return [*map(_spelled, item)] if isinstance(item, tuple) else repr(item)


def _essence(graph: Graph) -> list[Any]:
    """What two traces that mean the same have in common."""
    numbers: dict[Buffer, int] = {x.buffer: at for at, x in enumerate(graph.arguments)}
    found: list[Any] = []
    for node in graph.nodes:
        found.append((node.name, _spelled(node.call.pattern)))
        for buffer, _, offset in node.reads + node.results:
            if buffer not in numbers and buffer.kind is Kind.CONSTANT:
                owner = buffer.owner
                found.append(
                    owner
                    if type(owner) is bytes
                    else (owner if type(owner) is Memory else memory_of(owner)).fingerprint()
                )
                found.append(memory_of(owner).checksum() if buffer.memory and type(owner) is np.ndarray else None)
            found.append((numbers.setdefault(buffer, len(numbers)), offset))
    fixed = [repr(x.at) if type(x.at) in ATOMS or isinstance(x.at, np.generic) else None for x in graph.leaves]
    return [found, graph.structure, fixed, [numbers.get(x.buffer) for x in graph.outputs]]


@contextmanager
def _watching_calls(noticed: list[str]) -> Iterator[None]:
    """Notes calls whose answers change by themselves. Under another profiler, only their effects can show."""

    def notice(frame: Any, event: str, function: Any) -> None:
        if frame.f_globals.get("__name__", "").startswith(_TRUSTED):
            return
        if event == "c_call":
            clock = function.__module__ == "time" and function.__name__ != "sleep"
            if clock or function.__name__ in _VOLATILE or function.__qualname__ == "ContextVar.get":
                noticed.append(function.__qualname__)
        elif frame.f_code.co_qualname == "_Environ.__getitem__":
            noticed.append("os.environ")

    if free := sys.getprofile() is None:
        sys.setprofile(notice)
    try:
        yield
    finally:
        if free:
            sys.setprofile(None)


def _sums(memories: Collection[Memory]) -> list[Any]:
    return [memory.checksum() for memory in memories]


def examine(first: Capture, trace: Trace, walk: Callable[[], Walk], fully: bool) -> Capture:
    """Gives a trace that can be trusted. Unless it is done `fully`, it only tells state from scratch."""
    constants = [x for x, buffer in first.tracer.buffers.items() if buffer.owner is x and x.writable and not x.changing]
    sums, noticed = _sums(constants) if fully else [], list[str]()
    with _watching_calls(noticed):
        plain = trace()
    if fully and sums != _sums(constants):
        raise TracingError("it changes an array that it closes over with NumPy: write to it with an op's out=")
    if noticed:
        raise Unrepeatable(f"it calls {noticed[0]}")
    changing, expected = (
        {x for x in (*plain.tracer.buffers, *plain.around.memories) if x.changing},
        _essence(plain.graph),
    )
    if not changing and plain.given.kinds == first.given.kinds and expected != _essence(first.graph):
        raise Unrepeatable("it does not do the same on each call")
    for scale in (1, -1, np.nan) if fully and changing else ():
        shadow, reason = Shadow(walk(), changing, scale), "NumPy reads an array that ops write"
        sums = _sums(shadow.doubles.values())
        try:
            with np.errstate(all="ignore"):
                same = _essence(trace(functools.partial(poison, scale), shadow.swap).graph) == expected
        except Exception as error:
            same, reason = False, str(error) if isinstance(error, Unrepeatable) else reason
        if sums != _sums(shadow.doubles.values()):
            raise TracingError("both NumPy and ops write to an array that it closes over: use only ops, with out=")
        if shadow.reads or not same:
            raise Unrepeatable(reason)
        del shadow  # It is as large as the state.
    return plain


def integers_that_may_vary(plain: Capture, trace: Trace) -> set[int]:
    """The leaves whose integers are only positions and indices."""
    integers = {at for at, leaf in enumerate(plain.given.leaves) if is_integer(leaf)}
    for _ in range(_MOST_TRIES):
        if not integers:
            break
        escaped: set[int] = set()
        with suppress(Exception):
            if _essence(trace(integers=integers, escaped=escaped).graph) == _essence(plain.graph) and not escaped:
                return integers
        integers = integers - escaped if escaped else set()
    return set()
