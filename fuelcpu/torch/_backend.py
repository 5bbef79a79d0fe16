"""The function that Dynamo calls with each graph that it captures."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import SkipFrame
from torch._functorch._aot_autograd.schemas import SerializableAOTDispatchCompiler
from torch._guards import TracingContext
from torch.fx import GraphModule

from fuelcpu._compiler import weights
from fuelcpu._core.collector import collector_paused
from fuelcpu.torch import _handles
from fuelcpu.torch._frozen import compiles_so_far
from fuelcpu.torch._options import Options, parse
from fuelcpu.torch._packed_tensor import refuse_write
from fuelcpu.torch._storing import StoredGraph, caching
from fuelcpu.torch._training import decompositions, partition
from fuelcpu.torch._whole_ops import keep_whole

_warned: set[int] = set()
"""The values of `compiles_so_far` at which we have already warned that `precision` is ignored."""


def _graph_break_reason(module: GraphModule) -> str:
    """Returns the reason for the graph break that ended this graph, or "" if there was none."""
    reason = getattr(module, "compile_subgraph_reason", None)
    if not (reason and reason.graph_break):
        return ""
    places = [f" ({frame.filename}, line {frame.lineno})" for frame in reason.user_stack[-1:]]
    return "".join([*reason.reason.splitlines()[:1], *places])


def _records_gradients(module: GraphModule) -> bool:
    results = (node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes)
    return any(getattr(x, "grad_fn", None) is not None for x in results)


def _check_packed_weights(module: GraphModule) -> None:
    """Refuses a graph that writes to a packed weight, and skips one that returns a view of such a weight.

    A graph has only a copy of the weight's values, so a write to them would be lost, whether in the graph or after it.
    """
    results = [node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes]
    for node in module.graph.find_nodes(op="call_function", target=_handles.values):
        if not (values := node.meta["example_value"]).is_inference() and values._version:
            refuse_write()
        if any(isinstance(x, torch.Tensor) and torch._C._is_alias_of(x, values) for x in results):
            raise SkipFrame("fuelcpu: a view of a packed weight would leave the graph")


def _warn_of_ignored_precision(precision: str) -> None:
    if compiles_so_far() not in _warned:
        _warned.add(compiles_so_far())
        warnings.warn(
            f"fuelcpu: precision={precision!r} is not applied, because this call records gradients. Call the model "
            "under torch.no_grad() or torch.inference_mode(). A new thread starts with gradients on.",
            stacklevel=1,
        )


def _compile(
    role: str,
    options: Options,
    graph_break: str,
    buffers: Collection[int],
    module: GraphModule,
    examples: Sequence[Any],
) -> StoredGraph:
    """Wraps one ATen graph from AOTAutograd. Only an inference graph gets the options `freeze` and `precision`."""
    context = TracingContext.try_get()
    fixed = context.fw_metadata.static_input_indices if role != "backward" and context and context.fw_metadata else ()
    for node in module.graph.find_nodes(op="placeholder"):
        node.meta["is_buffer"] = getattr(node.meta.get("desc"), "idx", None) in buffers
    applied = options if role == "inference" else Options(False, None, options.strict)
    return StoredGraph(module, frozenset(fixed), applied, role, graph_break)


def compilers(options: Options, graph_break: str = "", buffers: Collection[int] = ()) -> dict[str, Any]:
    """Returns the keyword arguments for AOTAutograd. `buffers` has the indices of the inputs that are no parameters."""

    def compiler(*settings: Any) -> SerializableAOTDispatchCompiler:
        return SerializableAOTDispatchCompiler(StoredGraph, partial(_compile, *settings))

    return {
        "inference_compiler": compiler("inference", options, graph_break, buffers),
        "fw_compiler": compiler("forward", options, graph_break, ()),
        "bw_compiler": compiler("backward", options, "", ()),
        "partition_fn": partition,
        "decompositions": decompositions(),
        "keep_inference_input_mutations": True,
    }


def backend(
    module: GraphModule, inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """Compiles a graph that Dynamo has captured. `torch.compile(backend="fuelcpu")` calls this function.

    The options are `freeze` (treat the weights as constants, and pack them), `precision` (also narrow them, as to
    "int16" or "q4_k") and `strict` (raise instead of leaving an op to PyTorch). `mode` is ignored.
    """
    buffers = {at for at, x in enumerate(inputs) if not isinstance(x, torch.nn.Parameter)}
    parsed, graph_break = parse(options), _graph_break_reason(module)
    if parsed.precision and len(buffers) < len(inputs) and _records_gradients(module):
        _warn_of_ignored_precision(parsed.precision)
    _check_packed_weights(module)
    keep_whole(module)
    with collector_paused(), caching(inputs, parsed, graph_break, sorted(buffers)):
        return aot_autograd(**compilers(parsed, graph_break, buffers))(module, inputs)  # type: ignore[no-any-return]


def _reset() -> None:
    """`torch.compiler.reset()` calls this."""
    weights.forget_all()
    _warned.clear()


backend.reset = _reset  # type: ignore[attr-defined]
