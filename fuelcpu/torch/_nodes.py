"""Questions about the nodes of PyTorch's graphs, and edits to them."""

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
    """A tensor without data, a symbolic number, or several. What is no node stands for itself."""
    return node.meta.get("val") if isinstance(node, Node) else node


def parts(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        yield from (part for item in value for part in parts(item))
    elif value is not None:
        yield value


def oddity(tensor: torch.Tensor) -> str | None:
    """Why our kernels cannot take it."""
    if tensor.device.type != "cpu":
        return f"it is on {tensor.device.type}"
    if tensor.dtype not in DTYPES:
        return f"it is on {str(tensor.dtype).removeprefix('torch.')}"
    plain = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_neg() or tensor._is_zerotensor())
    return None if plain else "its tensors are not plain arrays"


def is_plain(node: Any) -> bool:
    return isinstance(value := example(node), torch.Tensor) and not oddity(value)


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
    """The node whose memory it shares."""
    while is_view(node):
        node = node.args[0]
    return node


def is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def writes(node: Node) -> bool:
    return hasattr(node.target, "_schema") and node.target._schema.is_mutable


def arguments(node: Node) -> tuple[Any, ...]:
    """The positional ones, with their defaults."""
    if not hasattr(node.target, "_schema"):
        return (*node.args,)
    rest = [x for x in node.target._schema.arguments[len(node.args) :] if not x.kwarg_only]
    return (*node.args, *(node.kwargs.get(x.name, x.default_value) for x in rest))


def same_sizes(first: Any, second: Any) -> bool:
    """For every value of their symbols."""
    return len(first) == len(second) and all(statically_known_true(a == b) for a, b in zip(first, second, strict=True))


def become(node: Node, target: Any, *args: Any) -> None:
    """It keeps its example, and so its strides."""
    node.target, node.args, node.kwargs = target, args, {}
