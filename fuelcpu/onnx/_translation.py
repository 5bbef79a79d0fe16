"""Translates nodes into the compiler's graph, up to one that needs values which only a run can give."""

from typing import Any

import numpy as np

from fuelcpu import ops
from fuelcpu._compiler import Builder, Value, evaluate, size_as_value
from fuelcpu._core.errors import FuelError
from fuelcpu._core.sizes import Size
from fuelcpu.onnx._errors import InvalidArgument, InvalidGraph, Unsupported
from fuelcpu.onnx._functions import function_for
from fuelcpu.onnx._known import SymbolicArray, is_known
from fuelcpu.onnx._model import Block, Node
from fuelcpu.onnx._reader import MOST_DEPTH, Reader
from fuelcpu.onnx._rules.table import NeedsValues, Site

Cursor = tuple[tuple[Block, int], ...]
"""A position in nested blocks: each block with the index of its next node, outermost first."""

_MOST_DEPTH = 2 * MOST_DEPTH


def node_error(node: Node, error: Exception) -> Exception:
    """Converts an error from a node's rule to the error that the caller gets, which names the node.

    An error of Python's own means that the node is malformed, or does not suit its inputs.
    """
    if isinstance(error, MemoryError | Unsupported | InvalidGraph):
        return type(error)(f"{node}: {error}") if isinstance(error, FuelError) else error
    detail = error if isinstance(error, FuelError) else f"it is malformed, or its inputs do not fit it ({error!r})"
    return InvalidArgument(f"{node}: {detail}")


class Translation:
    """Records the nodes of one plan into a `Builder`. Indexing it by a value's number gives the translated value."""

    def __init__(self, reader: Reader, expansions: dict[Any, Block], builder: Builder, values: dict[int, Any]) -> None:
        """Each of `values` is a `Value`, a known tensor, or a list of those."""
        self._reader, self._constants, self._expansions = reader, reader.constants, expansions
        self.builder, self.values = builder, values

    def advance(self, cursor: Cursor) -> tuple[Cursor, Node | None, set[int]]:
        """Translates nodes from a cursor until the outermost block ends or the plan must end.

        Returns the cursor where it stopped, the node just before that if the host must run it, and the values whose
        elements the next stage must read.
        """
        frames = [*cursor]
        while True:
            block, at = frames.pop()
            inner = None
            while inner is None and at < len(block.nodes):
                node, at = block.nodes[at], at + 1
                if node.rule and node.rule.runs_on_host:
                    return (*frames, (block, at)), node, set()
                try:
                    inner = self._translate(node)
                except NeedsValues as need:
                    return (*frames, (block, at - 1)), None, need.values
            frames += [(block, at), (inner, 0)] if inner else [] if frames else [(block, at)]
            if len(frames) > _MOST_DEPTH:
                raise InvalidGraph(f"its subgraphs and functions are nested over {_MOST_DEPTH} deep")
            if inner is None and frames[-1][0] is block:
                return (*frames,), None, set()

    def __getitem__(self, value: int | None) -> Any:
        if value is None:
            return None
        if value not in self.values:
            self._make_constant(value)
        return self.values[value]

    def _make_constant(self, value: int) -> None:
        waiting = [value]
        while waiting:
            if (last := waiting[-1]) in self._constants.given:
                self.values[last] = self._constants.given[last]
            elif last not in self.values:
                node = self._constants.producers[last]
                if missing := [x for x in node.uses if x not in self.values]:
                    waiting += missing
                    continue
                self._translate(node)
            waiting.pop()

    def _translate(self, node: Node) -> Block | None:
        """Translates one node, or returns a block to translate instead: a branch, or ONNX's function for the op."""
        site = Site(self, node, [*map(self.__getitem__, node.inputs)])
        try:
            made = node.rule.apply(site) if node.rule else NotImplemented
            if made is NotImplemented:
                return self._expansion(site)
            if type(made) is Block:
                return made
            results = made if type(made) is tuple else (made,)
            for at, output in enumerate(node.outputs):
                if output is not None and (at >= len(results) or results[at] is None):
                    raise Unsupported(f"fuelcpu lacks its output {at}")
                if output is not None:
                    self.values[output] = (
                        np.asarray(results[at]) if isinstance(results[at], np.generic) else results[at]
                    )
        except NeedsValues:
            raise
        except Exception as error:
            raise node_error(node, error) from error
        return None

    def _expansion(self, site: Site) -> Block:
        shapes = [None if x is None else tuple(None if type(n) is Size else n for n in x.shape) for x in site.inputs]
        kinds = tuple(None if x is None else (x.dtype, shape) for x, shape in zip(site.inputs, shapes, strict=True))
        if (key := (site.node, kinds)) not in self._expansions:
            self._expansions[key] = self._reader.expansion(site.node, function_for(site.node, kinds))
        return self._expansions[key]

    def as_value(self, x: Any) -> Any:
        """Converts a known tensor to a `Value`, which ops take. Anything else is returned as is."""
        if type(x) is np.ndarray:
            return self.builder.constant(x)
        if type(x) is not SymbolicArray:
            return x
        parts: list[Any] = [
            size_as_value(item) if type(item) is Size else self.builder.constant(np.array(item, np.int64))
            for item in x.items.flat
        ]
        joined = ops.concat([part[None] for part in parts]) if len(parts) > 1 else parts[0]
        return (joined if x.dtype == np.int64 else ops.cast(joined, x.dtype)).reshape(x.shape)

    def elements(self, x: Any) -> Any:
        """Returns x as a known tensor, or None if only a run can give its elements."""
        if is_known(x):
            return x
        if type(x) is Value and not x.size:
            return np.zeros([*map(int, x.shape)], x.dtype)
        return evaluate(self.builder.graph, x) if self.builder.graph.is_constant(x) else None
