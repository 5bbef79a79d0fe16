"""Helpers that inspect and edit the nodes of FX graphs."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

aten = torch.ops.aten

FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
DTYPES = (*FLOATS, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)
_UNDECLARED_VIEWS = (aten._unsafe_view.default, aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default)


def example(node: Any) -> Any:
    """Returns a node's traced value: a fake tensor, a symbolic number, or several. A non-node is returned as is."""
    return node.meta.get("val") if isinstance(node, Node) else node


def flattened(value: Any) -> Iterator[Any]:
    """Yields the items of nested lists and tuples, leaving out None."""
    if isinstance(value, list | tuple):
        yield from (part for item in value for part in flattened(item))
    elif value is not None:
        yield value


def why_unsupported(tensor: torch.Tensor) -> str | None:
    """Returns the reason why our kernels cannot take a tensor, or None if they can."""
    if tensor.device.type != "cpu":
        return f"it is on {tensor.device.type}"
    if tensor.dtype not in DTYPES:
        return f"it is on {str(tensor.dtype).removeprefix('torch.')}"
    plain = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_neg() or tensor._is_zerotensor())
    return None if plain else "its tensors are not plain arrays"


def is_plain(node: Any) -> bool:
    """Whether a node's value is a single tensor that our kernels can take."""
    return isinstance(value := example(node), torch.Tensor) and not why_unsupported(value)


def name_of(node: Node) -> str:
    target = node.target
    return (
        str(target).removesuffix(".default") if hasattr(target, "_schema") else getattr(target, "__name__", str(target))
    )


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return node.target in _UNDECLARED_VIEWS or getattr(node.target, "is_view", False)


def root_of(node: Node) -> Node:
    """Follows a chain of views back to the node that owns the memory."""
    while is_view(node):
        node = node.args[0]
    return node


def is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def writes(node: Node) -> bool:
    return hasattr(node.target, "_schema") and node.target._schema.is_mutable


def arguments(node: Node) -> tuple[Any, ...]:
    """Returns a node's positional arguments, with defaults filled in."""
    if not hasattr(node.target, "_schema"):
        return (*node.args,)
    rest = [x for x in node.target._schema.arguments[len(node.args) :] if not x.kwarg_only]
    return (*node.args, *(node.kwargs.get(x.name, x.default_value) for x in rest))


def same_sizes(first: Any, second: Any) -> bool:
    """Whether two sequences of sizes are known to be equal for every value of their symbols."""
    return len(first) == len(second) and all(statically_known_true(a == b) for a, b in zip(first, second, strict=True))


def retarget(node: Node, target: Any, *args: Any) -> None:
    """Makes a node call another op. The node keeps its example value, and so its strides."""
    node.target, node.args, node.kwargs = target, args, {}
