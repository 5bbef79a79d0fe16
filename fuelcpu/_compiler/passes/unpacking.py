"""Lets a front end treat a weight that is already packed as a plain constant.

The front end records an `unpack` node. Products and lookups that read the whole result are given the packed weight
instead. For any other reader, constant folding unpacks the weight once.
"""

from typing import Any

import numpy as np

from fuelcpu import PackedWeight
from fuelcpu._compiler import packing
from fuelcpu._compiler.arrays import F32, X
from fuelcpu._compiler.builder import Builder
from fuelcpu._compiler.ir import Graph, Node, Value, Weight, form_of
from fuelcpu._compiler.passes.cleanup import rewrite
from fuelcpu._compiler.passes.rewriter import Rewriter
from fuelcpu._core.dtypes import Array, Dtype, as_dtype
from fuelcpu._core.sizes import always_equal
from fuelcpu.ops import _packed
from fuelcpu.ops._elementwise import cast
from fuelcpu.ops._registry import OpDef

_READERS = {"linear": "w", "grouped_linear": "w", "index_select": "x", "embedding_bag": "table"}


def _unpack(w: _packed.Weight, dtype: str) -> Array:
    weight: Any = w
    if type(weight._parts[0]) is Value:  # Lowering needs only the form, since the node is folded before it could run.
        return Value.new(form_of(weight.shape, as_dtype(dtype)))  # type: ignore[return-value]
    return packing.values_of(weight, dtype)


UNPACK = OpDef(_unpack, "movement", name="unpack")


def as_constant(builder: Builder, weight: packing.StoredWeight, dtype: Dtype) -> X:
    """Adds a weight to the graph, and returns a value for its unpacked elements."""
    if isinstance(weight, np.ndarray):
        builder.graph.parameters.add((value := Value.holding(weight)).buffer)
        return value
    if isinstance(weight, PackedWeight):
        held = builder.weight(weight)
    else:
        held = Weight(weight._coding, (*map(Value.holding, weight._parts),))
    return builder.apply(UNPACK, (held, dtype.name), {})


def _on_packed_weight(rewriter: Rewriter, node: Node) -> Any:
    name = _READERS.get(node.op.name)
    source = name and rewriter.producer(values := node.arguments[name])
    if not name or not source or source.op is not UNPACK or not values.is_whole:
        return None
    weight = source.arguments["w"]
    if not always_equal(values.shape, weight.coding.shape) or node.arguments.get("axis", 0) not in (0, -2):
        return None
    if name != "w" and (values.ndim != 2 or packing.is_rotated(weight.coding)):
        return None
    if (weights := node.arguments.get("per_sample_weights")) and weights.dtype != F32:
        return None
    made = rewriter.repeat(node, **{name: weight})
    if name != "w":  # The table stays as it is held.
        rewriter.mark_fused([source], made)
    return made if made.dtype == node.result.dtype else cast(made, node.result.dtype)


def use_packed_weights(graph: Graph) -> None:
    if any(node.op is UNPACK for node in graph.nodes):
        rewrite(graph, _on_packed_weight)
