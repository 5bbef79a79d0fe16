"""Works out, once for a graph, which of its nodes we can translate, and the formulas for their sizes."""

import operator
from collections.abc import Collection

import torch
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.fx import Graph, GraphModule, Node

from fuelcpu._core.dtypes import as_dtype
from fuelcpu.torch import _fused, _handles
from fuelcpu.torch._aten import Site, Unsupported, rule_for
from fuelcpu.torch._nodes import (
    DTYPES,
    FLOATS,
    arguments,
    aten,
    example,
    flattened,
    is_plain,
    is_random,
    is_view,
    name_of,
    root_of,
    same_sizes,
    why_unsupported,
    writes,
)
from fuelcpu.torch._symbols import SYMBOLIC, GraphSymbols
from fuelcpu.torch._training import split_dropout

_IMPLIED_BY_THE_RESULT = ("dtype", "device", "layout", "pin_memory", "memory_format", "non_blocking")
_READING_DATA = (aten._local_scalar_dense.default, aten.item.default)
_ONLY_CHECKING = (aten._assert_tensor_metadata.default, aten.sym_constrain_range_for_size.default)


class SurveyedOp:
    """A node that calls an op, with the rule that translates it and the rule's arguments.

    `refusal` is the reason why PyTorch must run the node, or None.
    """

    def __init__(self, node: Node, refusal: str | None) -> None:
        self.node, self.refusal, self.is_view = node, refusal, is_view(node)
        self.rule, self.args = rule_for(node.target), arguments(node)
        named = {x.name for x in node.target._schema.arguments if x.kwarg_only} if node.kwargs and not refusal else ()
        self.kwargs = {
            name: x for name, x in node.kwargs.items() if name in named and name not in _IMPLIED_BY_THE_RESULT
        }
        results = value if isinstance(value := example(node), list | tuple) else [value]
        dtypes = [as_dtype(x.dtype) if getattr(x, "dtype", None) in DTYPES else None for x in results]
        used = frozenset(user.args[1] for user in node.users if user.target is operator.getitem and user.users)
        self.site = Site(next(iter(dtypes), None), dtypes, used, node)  # type: ignore[arg-type]
        self.sources = node.all_input_nodes


class Survey:
    """The facts about a graph that hold for all sizes. Every `Translation` of the graph starts from them.

    `inputs`, `tensors` and `varying` map nodes to input indices: all inputs, the tensors that we can take, and those
    among them whose layouts may differ from call to call. `numbers` has the nodes that only compute on sizes, `calls`
    has the ops, and `work` has the ops that are not views.
    """

    def __init__(self, module: GraphModule, fixed: Collection[int], freeze: bool) -> None:
        """`fixed` has the indices of the parameters and buffers, whose sizes and strides Dynamo's guards pin."""
        self.module, graph = module, Graph()
        graph.output(graph.graph_copy(module.graph, {}))
        self.inputs = {node: at for at, node in enumerate(graph.find_nodes(op="placeholder"))}
        self.symbols = GraphSymbols([*map(example, self.inputs)])
        self.written = {node.args[0] for node in graph.nodes if writes(node)}
        _check_aliasing(graph)
        split_dropout(graph)

        self.tensors = {node: at for node, at in self.inputs.items() if is_plain(node) and not _is_token(node)}
        static = {
            node
            for node, at in self.tensors.items()
            if at in fixed and isinstance(self.symbols.formulas(example(node)), tuple)
        }
        self.varying = {node: at for node, at in self.tensors.items() if node not in static}
        self.frozen = {node for node in static - self.written if freeze and example(node).dtype in FLOATS}
        unpackings = graph.find_nodes(op="call_function", target=_handles.values)
        self.handles = {node: self.inputs[node.args[0]] for node in unpackings if node.args[0] in self.inputs}
        """For each node that unpacks a packed weight, the index of the input that is its handle."""
        self.escaping = {*map(root_of, graph.output_node().all_input_nodes)}
        """The nodes whose memory the caller gets."""

        self.plain = {node for node in graph.nodes if is_plain(node)}
        self.formulas = {
            node: self.symbols.formulas(value)
            for node in graph.nodes
            if (node in self.plain or isinstance(example(node), (*SYMBOLIC, int, float)))
            and node.target not in _READING_DATA
            if self.symbols.is_determined(value := example(node))
        }
        self.numbers = {node for node in self.formulas if node not in self.plain and _is_arithmetic(node)}
        self.calls = {
            node: SurveyedOp(node, self._refusal(node))
            for node in graph.nodes
            if node.op == "call_function" and node not in self.numbers and node.target not in _ONLY_CHECKING
        }
        self.work = [x for x in self.calls.values() if not x.is_view]
        self.results = graph.output_node().args[0]

    def _refusal(self, node: Node) -> str | None:
        """Returns the reason why PyTorch must run a node at any size, or None."""
        if not rule_for(node.target) and node.target is not aten.copy_.default and node not in self.handles:
            draws = node.target is _fused.dropout_mask or is_random(node)
            return "it draws PyTorch's random numbers" if draws else "we have no kernel for it"
        sources = [] if node.target is operator.getitem else node.all_input_nodes
        for source in (node, *(source for source in sources if source not in self.numbers)):
            for value in [*flattened(example(source))] or [None]:
                if not isinstance(value, torch.Tensor):
                    return "it takes a value that is only known as it runs"
                if why := why_unsupported(value) or (
                    None if self.symbols.is_determined(value) else "its sizes depend on data"
                ):
                    return why
        return None


def _is_token(node: Node) -> bool:
    """Whether an input is an effect token, which only orders ops with side effects, and arrives as None."""
    return any(user.target is torch.ops.higher_order.with_effects and user.args[0] is node for user in node.users)


def _is_arithmetic(node: Node) -> bool:
    """Whether a node's number follows from the inputs. An ATen op's plain number may hold only for the traced call."""
    return isinstance(example(node), SYMBOLIC) or node.op == "placeholder" or not hasattr(node.target, "_schema")


def _check_aliasing(graph: Graph) -> None:
    """Refuses a graph that depends on the memory of its intermediates, since we choose their strides ourselves."""
    for node in graph.nodes:
        if writes(node) and (node.target is not aten.copy_.default or node.args[0].op != "placeholder"):
            raise Unsupported(f"{name_of(node)} changes a tensor in place")
        if (
            node.op == "call_function"
            and "as_strided" in name_of(node)
            and not _fills_its_storage(root_of(node.args[0]))
        ):
            raise Unsupported(f"{name_of(node)} may read between the elements of a tensor")


def _fills_its_storage(node: Node) -> bool:
    """Whether a node's tensor is dense from the start of its storage, or is an input, whose storage is the caller's."""
    x = example(node)
    return node.op == "placeholder" or (
        is_non_overlapping_and_dense_or_false(x) and same_sizes([x.storage_offset()], [0])
    )
