"""Arguments and results are trees: tuples, lists and dicts, with anything else as leaves."""

from collections.abc import Iterator
from typing import Any


def flatten(tree: Any, leaves: list[Any]) -> Any:
    """Appends the leaves, and returns the structure, which is hashable."""
    if isinstance(tree, tuple | list):
        return type(tree), None, tuple([flatten(item, leaves) for item in tree])
    if isinstance(tree, dict):
        return dict, tuple(tree), tuple([flatten(item, leaves) for item in tree.values()])
    leaves.append(tree)
    return None


def unflatten(structure: Any, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, children = structure
    items = [unflatten(child, leaves) for child in children]
    return (
        dict(zip(keys, items, strict=True))
        if kind is dict
        else kind(*items)
        if hasattr(kind, "_fields")
        else kind(items)
    )
