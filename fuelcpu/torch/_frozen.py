"""What is made of frozen weights. All graphs and shapes share it, and it goes when a source changes or dies."""

import weakref
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch.fx import Node, map_arg

from fuelcpu._core.native import ffi
from fuelcpu.torch import _fused, _precision

_address, _version = torch.Tensor.data_ptr, attrgetter("_version")

_made: dict[Any, Any] = {}
_watches: dict[int, "_Watch"] = {}


class _Stamp:
    """Tells quickly whether tensors are as they were. It does not keep them alive."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._versioned = not any(x.is_inference() for x in tensors)
        self._places = self._places_of(tensors)
        # Batch norm changes its running statistics and not their version.
        vectors = (x for x in tensors if x.ndim == 1 and x.is_contiguous())
        self._vectors = [ffi.buffer(ffi.cast("char *", x.data_ptr()), x.nbytes) for x in vectors]
        self._contents = [*map(bytes, self._vectors)]

    def _places_of(self, tensors: Sequence[torch.Tensor]) -> list[int]:
        counted = tensors if self._versioned else (x for x in tensors if not x.is_inference())
        return [*map(_address, tensors), *map(_version, counted)]

    def fits(self, tensors: Sequence[torch.Tensor]) -> bool:
        return self._places_of(tensors) == self._places and self._vectors == self._contents


class _Watch:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.key, self.stamp = id(tensor), _Stamp([tensor])
        self.dependants: dict[Any, Callable[[], Any]] = {}
        # PyTorch refuses to swap a tensor to which there is a weak reference.
        self._reference: Any = weakref.ref(tensor.untyped_storage(), self.end)

    def end(self, _: Any = None, watches: dict[int, "_Watch"] = _watches) -> None:
        self._reference = None
        watches.pop(self.key, None)
        while self.dependants:
            self.dependants.popitem()[1]()


def _watch(tensor: torch.Tensor) -> _Watch:
    if (watch := _watches.get(id(tensor))) and not watch.stamp.fits([tensor]):
        watch.end()
    return _watches.get(id(tensor)) or _watches.setdefault(id(tensor), _Watch(tensor))


def forget(changed: Sequence[torch.Tensor]) -> None:
    """A tensor that was made in inference mode has no version to tell that it changed."""
    for watch in filter(None, map(_watches.get, map(id, changed))):
        watch.end()


class ByWeights:
    """A dictionary for each set of weights that a graph is called with, which lasts while they stay the same."""

    def __init__(self) -> None:
        self._entries: dict[tuple[int, ...], tuple[_Stamp, dict[Any, Any]]] = {}

    def __getitem__(self, weights: Sequence[torch.Tensor]) -> dict[Any, Any]:
        entry = self._entries.get(key := (*map(id, weights),))
        if entry and entry[0].fits(weights):
            return entry[1]
        owner = weakref.ref(self)

        def forget() -> None:
            if alive := owner():
                alive._entries.pop(key, None)

        for watch in [*map(_watch, weights)]:
            watch.dependants[id(self), key] = forget
        entry = self._entries[key] = _Stamp(weights), {}
        return entry[1]


class Recipe:
    """How a constant node is made. Graphs that spell it alike share the result."""

    def __init__(self, node: Node, precision: str | None) -> None:
        self._node, self._precision = node, precision
        self.sources: list[Node] = []
        self._spelled: dict[Node, str] = {}
        self._lines: list[str] = [str(precision) if node.target is _fused.packed else ""]
        self._spell(node)

    def _spell(self, node: Node) -> str:
        if node not in self._spelled:
            if node.op == "placeholder":
                self.sources.append(node)
                self._lines.append(f"{node.meta['val'].shape} {node.meta['val'].stride()}")
            else:
                self._lines.append(f"{node.target}{map_arg((node.args, node.kwargs), self._spell)}")
            self._spelled[node] = f"line {len(self._lines)}"
        return self._spelled[node]

    def result(self, sources: Sequence[torch.Tensor]) -> Any:
        key = (*self._lines, *map(id, sources))
        if (made := _made.get(key)) is None:
            made = _made[key] = self._make(sources)
            for source in sources:
                _watches[id(source)].dependants[key] = lambda made=_made: made.pop(key, None)  # type: ignore[misc]
        return made

    def _make(self, sources: Sequence[torch.Tensor]) -> Any:
        values = {node: x.detach() for node, x in zip(self.sources, sources, strict=True)}
        for node in (node for node in self._spelled if node not in values):
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            is_last = node is self._node and node.target is _fused.packed
            values[node] = _precision.packed(self._precision, *args) if is_last else node.target(*args, **kwargs)
        return values[self._node]
