"""Traces a function, written with our ops or with PyTorch's, into a list of our ops."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fuelcpu._compiler import Graph, Node, Value, drop_dead, form_of, weights
from fuelcpu._core.dtypes import Array
from fuelcpu._core.errors import FuelTypeError, FuelValueError
from fuelcpu._core.interop import as_array
from fuelcpu._core.native import span_of
from fuelcpu._core.sizes import Symbols
from fuelcpu.check._arguments import has_floats, on_host
from fuelcpu.graph._arguments import ArrayKind, parse
from fuelcpu.graph._traced import Traced
from fuelcpu.graph._tracer import Tracer
from fuelcpu.ops._tracing import tracing

Reading = tuple[Graph, dict[Value, Any], list[Value], dict[str, Any]]
"""A graph, its arguments, its results, and more fields of a `Function`."""


class Function(NamedTuple):
    """A traced function: its ops in order, and the arrays that it was called with."""

    name: str
    nodes: list[Node]
    arguments: dict[Value, Array]
    results: list[Value]
    written: list[Value]
    """The arguments that the function changes and does not return."""
    choices: Sequence[Array] = ()
    """The device's integer results, which show how it breaks ties. With `ranks_in_any_order`, its floats too."""
    has_fp8: bool = False
    """Whether the function has fp8 values, which may be held in wider arrays."""
    ranks_in_any_order: bool = False
    """Whether the function calls `topk(sorted=False)`."""


def name_of(fn: Any) -> str:
    return str(getattr(getattr(fn, "func", fn), "__name__", type(fn).__name__))


def arrays_in(tree: Any) -> list[Any]:
    """Lists the arrays in nested lists, tuples and dicts. A dict's arrays go in the sorted order of their keys."""
    if isinstance(tree, Mapping):
        return arrays_in([tree[key] for key in sorted(tree, key=str)])
    if isinstance(tree, list | tuple):
        return [x for item in tree for x in arrays_in(item)]
    return [tree] if hasattr(tree, "shape") else []


def _tree_on_host(tree: Any, known: dict[int, Any]) -> Any:
    """Brings nested arguments to the CPU. A tensor stays a tensor, since the function may use its methods."""
    if type(tree) in (list, tuple):
        return type(tree)(_tree_on_host(item, known) for item in tree)
    if type(tree) is dict:
        return {key: _tree_on_host(item, known) for key, item in tree.items()}
    if id(tree) not in known:
        known[id(tree)] = tree.detach().cpu() if hasattr(tree, "detach") else on_host("", tree)
    return known[id(tree)]


class _Reader(Tracer):
    """A tracer that lets ops write to any array, which is safe since a function is judged on a copy of its memory."""

    def constant_of(self, array: Array) -> Value:
        """Returns the value for a constant array. Views of one array share one buffer."""
        whole = array
        while isinstance(whole.base, np.ndarray):
            whole = whole.base
        _, start, nbytes = span_of(whole)
        contents = start, nbytes, weights.Fingerprint([(start, nbytes)]).digest
        if contents not in self.graph.literals:
            copy = Value.holding(form_of((nbytes,), np.dtype(np.uint8)).at(start).copy())
            copy.buffer.owner = copy.buffer.owner, whole  # No other array may get its address.
            self.graph.literals[contents] = copy
        form = form_of(array.shape, array.dtype, array.strides)
        return Value(self.graph.literals[contents].buffer, form, span_of(array)[0] - start)

    def destination(self, x: Any, name: str) -> Value:
        return super().destination(x, name) if type(x) is Traced else self.value_of(x, name)


def _with_our_ops(fn: Any, args: Sequence[Any]) -> Reading:
    given = parse(name_of(fn), _tree_on_host(tuple(args), {}), {})
    reader = _Reader(name_of(fn), given, Symbols())
    returned = reader.call(fn, (form_of(*kind[:3]) for kind in given.kinds if type(kind) is ArrayKind))
    with tracing(reader):
        results = [reader.value_of(x) for x in arrays_in(returned)]
    return reader.graph, dict(zip(reader.arguments, given.arrays, strict=True)), results, {}


def _with_pytorch(fn: Any, args: Sequence[Any]) -> Reading:
    from fuelcpu.torch._reading import read

    return read(fn, args, arrays_in)


def read(fn: Callable[..., Any], args: Sequence[Any], is_torch: bool = False) -> Function:
    """Traces `fn(*args)`. It tries our own tracer first, unless `fn` is known to be PyTorch's."""
    if not callable(fn):
        raise FuelTypeError(f"fn is a {type(fn).__name__}, expected a function")
    if not isinstance(args, list | tuple):
        raise FuelTypeError(f"args is a {type(args).__name__}, expected a tuple of fn's arguments")
    torch = sys.modules.get("torch")
    has_tensors = bool(torch and any(map(torch.is_tensor, arrays_in(args))))
    is_torch |= bool(torch and has_tensors and isinstance(fn, torch.nn.Module))
    try:
        graph, arguments, results, traits = (_with_pytorch if is_torch else _with_our_ops)(fn, args)
    except (TypeError, AttributeError) as error:
        if isinstance(error, FuelTypeError) and torch and not is_torch and not has_tensors:
            error.add_note("If fn is written with PyTorch, pass tensors in args.")
        if is_torch or not has_tensors:
            raise
        graph, arguments, results, traits = _with_pytorch(fn, args)
    written = [x for x in arguments if x.buffer in graph.written and x not in results]
    if not (results or written):
        raise FuelValueError("fn returns no array and writes to no argument, expected something to judge")
    drop_dead(graph, results + written)
    arrays = {value: as_array("an argument", x) for value, x in arguments.items()}
    if any(x.dtype.itemsize == 1 and has_floats(x.dtype) for x in arrays.values()):
        traits["has_fp8"] = True
    return Function(name_of(fn), graph.nodes, arrays, results, written, **traits)
