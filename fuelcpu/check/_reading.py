"""A function as a list of ops, from one written with ours or with PyTorch's."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from fuelcpu._core.dtypes import Array
from fuelcpu._core.errors import FuelTypeError, FuelValueError
from fuelcpu._core.interop import as_array
from fuelcpu.check._arguments import on_host
from fuelcpu.graph._arguments import parse
from fuelcpu.graph._capture import Capture, Unrepeatable
from fuelcpu.graph._constants import Constants
from fuelcpu.graph._ir import Graph, Node, Value
from fuelcpu.graph._passes import drop_dead
from fuelcpu.graph._surroundings import Surroundings
from fuelcpu.graph._traced import TracingError
from fuelcpu.graph._walk import Walk
from fuelcpu.ops._tracing import tracing


class Function(NamedTuple):
    name: str
    nodes: list[Node]
    arguments: dict[Value, Array]
    results: list[Value]
    written: list[Value]
    """The arguments that it changes and does not return."""
    choices: Sequence[Array] = ()
    """The device's integer results, which show how it breaks ties."""


def name_of(fn: Any) -> str:
    return str(getattr(getattr(fn, "func", fn), "__name__", type(fn).__name__))


def arrays_in(tree: Any) -> list[Any]:
    """Those of a dict go in the order of their keys."""
    if isinstance(tree, Mapping):
        return arrays_in([tree[key] for key in sorted(tree, key=str)])
    if isinstance(tree, list | tuple):
        return [x for item in tree for x in arrays_in(item)]
    return [tree] if hasattr(tree, "shape") else []


def _brought_home(tree: Any, known: dict[int, Any]) -> Any:
    """A tensor stays one, since the function may use its methods."""
    if type(tree) in (list, tuple):
        return type(tree)(_brought_home(item, known) for item in tree)
    if type(tree) is dict:
        return {key: _brought_home(item, known) for key, item in tree.items()}
    if id(tree) not in known:
        known[id(tree)] = tree.detach().cpu() if hasattr(tree, "detach") else on_host("", tree)
    return known[id(tree)]


def _traced(fn: Any, args: Sequence[Any], folds: bool) -> tuple[list[Node], dict[Value, Any], list[Value]]:
    given = parse(name_of(fn), _brought_home(tuple(args), {}), {}, lambda _: ())
    capture = Capture(given, Surroundings(Walk([fn, *given.objects], [])), Constants())
    capture.tracer.folds = folds
    returned = capture.call(fn)
    with tracing(capture.tracer):
        results = [capture.tracer.value_of(x) for x in arrays_in(returned)]
    capture.tracer.settle(once=True)
    try:
        capture.check()
    except Unrepeatable as reason:
        raise TracingError(f"fn cannot be judged, because {reason}") from None
    return capture.tracer.nodes, dict(zip(capture.graph.arguments, given.arrays, strict=True)), results


def _with_our_ops(fn: Any, args: Sequence[Any]) -> tuple[list[Node], dict[Value, Any], list[Value]]:
    """An op on constants is rounded like any other, unless the function needs its values."""
    try:
        return _traced(fn, args, folds=False)
    except TracingError:
        return _traced(fn, args, folds=True)


def _with_pytorch(fn: Any, args: Sequence[Any]) -> tuple[list[Node], dict[Value, Any], list[Value]]:
    from fuelcpu.torch._reading import read

    return read(fn, args, arrays_in)


def read(fn: Callable[..., Any], args: Sequence[Any]) -> Function:
    if not callable(fn):
        raise FuelTypeError(f"fn is a {type(fn).__name__}, expected a function")
    if not isinstance(args, list | tuple):
        raise FuelTypeError(f"args is a {type(args).__name__}, expected a tuple of fn's arguments")
    torch = sys.modules.get("torch")
    has_tensors = bool(torch and any(map(torch.is_tensor, arrays_in(args))))
    is_torch = bool(torch and has_tensors and isinstance(fn, torch.nn.Module))
    try:
        nodes, arguments, results = (_with_pytorch if is_torch else _with_our_ops)(fn, args)
    except (TypeError, AttributeError):
        if is_torch or not has_tensors:
            raise
        nodes, arguments, results = _with_pytorch(fn, args)
    changed = {node.written.buffer for node in nodes if node.written}
    written = [x for x in arguments if x.buffer in changed and x not in results]
    if not (results or written):
        raise FuelValueError("fn returns no array and writes to no argument, expected something to judge")
    drop_dead(graph := Graph(nodes, [], changed, results + written))
    arrays = {value: as_array("an argument", x) for value, x in arguments.items()}
    return Function(name_of(fn), graph.nodes, arrays, results, written)
