"""The function that Dynamo calls with each graph that it captures."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext
from torch.fx import GraphModule

from fuelcpu.torch._graph import CompiledGraph
from fuelcpu.torch._options import Options, parse
from fuelcpu.torch._training import decompositions, partition


def _ending(module: GraphModule) -> str:
    """Why Dynamo ended the graph, if it did so early."""
    reason = getattr(module, "compile_subgraph_reason", None)
    if not (reason and reason.graph_break):
        return ""
    places = [f" ({frame.filename}, line {frame.lineno})" for frame in reason.user_stack[-1:]]
    return "".join([*reason.reason.splitlines()[:1], *places])


def _compile(role: str, options: Options, ending: str, module: GraphModule, examples: Sequence[Any]) -> CompiledGraph:
    context = TracingContext.try_get()
    fixed = context.fw_metadata.static_input_indices if role != "backward" and context and context.fw_metadata else ()
    return CompiledGraph(module, frozenset(fixed), options, role, ending)


def compilers(options: Options, ending: str = "") -> dict[str, Any]:
    """The arguments of AOTAutograd."""
    return {
        "inference_compiler": partial(_compile, "inference", options, ending),
        "fw_compiler": partial(_compile, "forward", parse(None), ending),
        "bw_compiler": partial(_compile, "backward", parse(None), ""),
        "partition_fn": partition,
        "decompositions": decompositions(),
        "keep_inference_input_mutations": True,
    }


def backend(
    module: GraphModule, inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """What `torch.compile(backend="fuelcpu")` finds. The options are "freeze" and "precision". `mode` is ignored."""
    return aot_autograd(**compilers(parse(options), _ending(module)))(module, inputs)  # type: ignore[no-any-return]
