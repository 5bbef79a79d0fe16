"""Moves a selection of rows ahead of the row-wise ops that compute them, so that the other rows are never computed.

A classifier reads only one token's row, for example, and so does a language model's last layer on a prompt.
"""

import math
from collections import defaultdict
from typing import Any

from fuelcpu._compiler.arrays import expanded, unbroadcast
from fuelcpu._compiler.ir import Buffer, Graph, Node, Value
from fuelcpu._compiler.lower import node_of, with_reads
from fuelcpu._compiler.passes.broadcasts import broadcasts_freely
from fuelcpu._core.geometry import dense_strides
from fuelcpu._core.sizes import always_equal, exact_quotient, sample_of
from fuelcpu._core.views import View, relocated

_BY_ROWS = ("linear", "rms_norm", "layer_norm")


def _in_rows(view: Value, width: int) -> Value:
    """The view with its last axes joined, if they are a row of `width` elements that has been split, as into heads."""
    for axis in range(view.ndim - 1):
        tail = view.viewed(view.shape[axis:], view.strides[axis:])
        if tail.form.is_dense and always_equal(tail.size, width) and not always_equal(view.shape[-1], width):
            return view.viewed((*view.shape[:axis], width), (*view.strides[:axis], view.itemsize))
    return view


def _rows_of(view: Value, whole: Value) -> View | None:
    """The rows of the dense `whole` that `view` selects, as a `View` whose strides and offset count rows.

    Returns None unless the view takes complete rows, and at most half of them.
    """
    if not view.shape or view.dtype != whole.dtype or not always_equal(view.shape[-1], whole.shape[-1]):
        return None
    if not view.size or 2 * sample_of(view.size) > sample_of(whole.size):
        return None
    if not always_equal(view.shape[-1], 1) and not always_equal(view.strides[-1], view.itemsize):
        return None
    steps = [0 if size == 1 else stride for size, stride in zip(view.shape[:-1], view.strides, strict=False)]
    offset, *strides = (exact_quotient(x, whole.shape[-1] * whole.itemsize) for x in (view.offset, *steps))
    return None if any(x is None for x in (offset, *strides)) else View(view.shape[:-1], (*strides,), offset)


def _narrowed_operand(x: Value, rows: View, leading: tuple[int, ...]) -> Value | None:
    """A view of just the selected rows of an operand, or None if its strides allow no such view."""
    if math.prod(x.shape[:-1]) == 1:
        return x.transpose([-1]) if x.shape else x
    full = expanded(x, (*leading, x.shape[-1]))
    found = relocated(rows, View(leading, dense_strides(leading)), View(leading, full.strides[:-1], full.offset))
    return x.viewed((*found.shape, x.shape[-1]), (*found.strides, full.strides[-1]), found.offset) if found else None


def _narrowed(node: Node, view: Value) -> Node | None:
    """A node that computes only the rows that `view` takes from the result of `node`, or None."""
    if not (rows := _rows_of(view, node.result)):
        return None
    count = 1 if node.op.name in _BY_ROWS else len(node.reads)
    reads: list[Any] = [_narrowed_operand(x, rows, node.result.shape[:-1]) for x in node.reads[:count]]
    if None in reads:
        return None
    reads = [*map(unbroadcast, reads)] if count > 1 else reads
    made = node_of(node.op, node.call.filled(reads + node.reads[count:]))
    made.name, made.fused = node.name, node.fused
    return made


def keep_wanted_rows(graph: Graph) -> None:
    """Narrows nodes from the last to the first, since a narrowed node in turn reads only some rows of its operands."""
    readers, nodes = defaultdict[Buffer, list[int]](list), graph.nodes
    for at in reversed(range(len(nodes))):
        node = nodes[at]
        is_layer = node.op.name in _BY_ROWS and not node.arguments.get("residual")
        is_by_rows = is_layer or (broadcasts_freely(node) and not node.call.may_fail)
        if is_by_rows and (buffer := node.result.buffer) not in graph.written and buffer not in graph.recipes:
            view, *others = {x for place in readers[buffer] for x in nodes[place].reads if x.buffer is buffer} or [None]
            taken = view and not others and node.result.shape and _in_rows(view, node.result.shape[-1])
            if view and taken and (narrowed := _narrowed(node, taken)):
                node, rows = narrowed, expanded(narrowed.result, taken.shape)
                split = dense_strides(view.shape[taken.ndim - 1 :], rows.strides[-1])
                rows = rows.viewed(view.shape, rows.strides[:-1] + split)
                for place in readers[buffer]:
                    nodes[place] = with_reads(nodes[place], [rows if x == view else x for x in nodes[place].reads])
                nodes[at] = node
        for x in node.reads:
            readers[x.buffer].append(at)
