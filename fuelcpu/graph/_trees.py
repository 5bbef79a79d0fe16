"""Flattens nested arguments and results into leaves, and rebuilds them.

Tuples, lists and dicts with string keys are taken apart here, and all other containers by pickle.
"""

import io
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

ATOMS = frozenset([type(None), type(...), bool, int, float, complex, str, bytes])


class _Pickler(pickle.Pickler):
    found: list[Any]
    is_leaf: Callable[[Any], bool]

    def persistent_id(self, part: Any) -> int | None:
        if type(part) in ATOMS or not self.is_leaf(part):
            return None
        self.found.append(part)
        return len(self.found) - 1


class _Unpickler(pickle.Unpickler):
    items: list[Any]

    def persistent_load(self, at: int) -> Any:
        return self.items[at]


def flatten(tree: Any, leaves: list[Any], is_leaf: Callable[[Any], bool]) -> Any:
    """Appends the leaves, and returns the structure, which is hashable and equal only for the same containers."""
    kind = type(tree)
    if kind is tuple or kind is list:
        children = [leaves.append(x) if type(x) is np.ndarray else flatten(x, leaves, is_leaf) for x in tree]  # type: ignore[func-returns-value]
        return kind, None, tuple(children)
    if kind is dict and all(type(key) is str for key in tree):
        return dict, tuple(tree), tuple([flatten(item, leaves, is_leaf) for item in tree.values()])
    if kind is np.ndarray or kind in ATOMS or is_leaf(tree):
        leaves.append(tree)
        return None
    pickler = _Pickler(stream := io.BytesIO(), 4)
    pickler.found, pickler.is_leaf = [], is_leaf
    pickler.dump(tree)
    leaves += pickler.found
    return pickle, stream.getvalue(), (None,) * len(pickler.found)


def unflatten(structure: Any, leaves: Iterator[Any]) -> Any:
    """The inverse of `flatten`: rebuilds the containers around the given leaves."""
    if structure is None:
        return next(leaves)
    kind, keys, children = structure
    items = [unflatten(child, leaves) for child in children]
    if kind is not pickle:
        return dict(zip(keys, items, strict=True)) if kind is dict else kind(items)
    unpickler = _Unpickler(io.BytesIO(keys))
    unpickler.items = items
    return unpickler.load()
