"""Chooses the order in which each result lies in memory. Front ends record every result as dense and row-major.

An op follows the order of its operands, so a layout spreads from where it is chosen: at a convolution, at attention, or
at an argument. A copy that this makes needless is dropped.
"""

import math
from collections import defaultdict
from functools import partial
from itertools import accumulate
from typing import Any

from fuelcpu import ops
from fuelcpu._compiler.arrays import (
    X,
    copy_into,
    expanded,
    inverse,
    moved,
    sliced,
    unbroadcast,
    uninitialised,
    without_axes,
)
from fuelcpu._compiler.ir import Buffer, Graph, Node, Value, form_of
from fuelcpu._compiler.lower import COPY, writing_to
from fuelcpu._compiler.passes.broadcasts import broadcasts_freely
from fuelcpu._compiler.passes.cleanup import rewrite
from fuelcpu._compiler.passes.images import channels_last_results, has_even_phases
from fuelcpu._compiler.passes.rewriter import Rewriter
from fuelcpu._core.conv_geometry import window
from fuelcpu._core.sizes import always_equal, sample_of

_REDUCTIONS = ("sum", "mean", "var", "std", "max", "min", "any", "all")


def _elementwise(rewriter: Rewriter, node: Node) -> X:
    """Redoes an elementwise op in the memory order of its largest operand. None if that order is row-major."""
    shape = node.result.shape
    operands = {
        name: unbroadcast(expanded(x, shape)) for name, x in node.arguments.items() if type(x) is Value and x.shape
    }
    lead = max(operands.values(), key=lambda x: (sample_of(x.size), x.form.is_dense))
    long_axes = [axis for axis, size in enumerate(lead.shape) if size != 1]
    places = dict(zip(long_axes, sorted(long_axes, key=lambda axis: -abs(sample_of(lead.strides[axis]))), strict=True))
    order = [places.get(axis, axis) for axis in range(len(shape))]
    if order == sorted(order):
        return None
    made = rewriter.repeat(node, **{name: x.transpose(order) for name, x in operands.items()})
    return expanded(made.transpose(inverse(order)), shape)


def _reduction(rewriter: Rewriter, node: Node) -> X:
    """Redoes a reduction with the axes in the memory order of its operand. None if that order is row-major."""
    x, given = node.reads[0], node.arguments
    order = sorted(range(x.ndim), key=lambda axis: -(abs(sample_of(x.strides[axis])) or math.inf))
    if order == sorted(order):
        return None
    listed = (
        range(x.ndim) if given["axis"] is None else given["axis"] if type(given["axis"]) is tuple else [given["axis"]]
    )
    axes = [int(axis) % x.ndim for axis in listed]
    made = rewriter.repeat(node, x=x.transpose(order), axis=tuple(sorted(map(order.index, axes))), keepdims=True)
    made = made.transpose(inverse(order))
    return made if given["keepdims"] else without_axes(made, axes)


def _channels_last_view(image: Value) -> X:
    """The image as a dense `[n, h, w, c]` view, if it is channels-last in memory. Otherwise None."""
    return pixels if not image.form.is_dense and (pixels := moved(image, 1, -1)).form.is_dense else None


def _channels_last_convolution(rewriter: Rewriter, node: Node, given: dict[str, Any]) -> X:
    """Records a convolution that gives `[n, h, w, c]`.

    With constant 1x1 filters and a channels-last input, the convolution becomes a linear layer.
    """
    pixels, filters, slide = _channels_last_view(given["x"]), given["weight"], window(given["stride"], given["padding"])
    is_pointwise = type(filters) is Value and rewriter.graph.is_constant(filters) and filters.shape[2:] == (1, 1)
    if pixels and is_pointwise and given["groups"] == 1 and not any(slide.before + slide.after):
        pixels = pixels[:, :: slide.stride[0], :: slide.stride[1]]
        return rewriter.mark_fused([node], ops.linear(pixels, filters[..., 0, 0], given["bias"], given["activation"]))
    given = given | {"x": pixels or given["x"], "layout": f"{'b01f' if pixels else 'bf01'}_oi01_b01f"}
    made = ops.conv2d(**given)
    rewriter.graph.nodes[-1].name, rewriter.graph.nodes[-1].fused = node.name, node.fused
    return made


def _convolution(rewriter: Rewriter, node: Node, to_pixels: bool) -> X:
    if node.arguments["layout"] or not (to_pixels or _channels_last_view(node.reads[0])):
        return None
    return moved(_channels_last_convolution(rewriter, node, node.arguments), -1, 1)


def _by_phases(rewriter: Rewriter, node: Node, to_pixels: bool) -> X:
    """Rewrites a transposed convolution as an ordinary convolution, whose filters can be packed.

    There is a set of filters for each phase, which is an output pixel's position modulo the stride.
    """
    given = node.arguments
    x, filters, bias, slide = given["x"], given["weight"], given["bias"], window(given["stride"], given["padding"])
    (inputs, outputs, *kernel), (down, across), sizes = filters.shape, slide.stride, node.result.shape[2:]
    taps = kernel[0] // down, kernel[1] // across
    phases = filters.reshape(inputs, outputs, taps[0], down, taps[1], across)[:, :, ::-1, :, ::-1]
    padding, crops = [], []
    for length, size, count, stride, before in zip(x.shape[2:], sizes, taps, slide.stride, slide.before, strict=True):
        padding.append((count - 1 - before // stride, max((before + size - 1) // stride + 1 - length, 0)))
        crops.append(slice(before % stride, before % stride + size))
    ordinary = {
        "weight": phases.transpose([3, 5, 1, 0, 2, 4]).reshape(down * across * outputs, inputs, *taps),
        "bias": bias and expanded(bias, (down * across, outputs)).reshape(-1),
    }
    ordinary |= {name: given[name] for name in ("x", "groups", "activation", "winograd")}
    made = _channels_last_convolution(rewriter, node, ordinary | {"stride": 1, "padding": padding})
    batch, rows, columns, _ = made.shape
    made = made.reshape(batch, rows, columns, down, across, outputs)
    if to_pixels:
        return moved(made.swapaxes(2, 3).reshape(batch, rows * down, columns * across, outputs)[:, *crops], -1, 1)
    planes: X = ops.contiguize(made.transpose([0, 5, 1, 3, 2, 4]))
    return planes.reshape(batch, outputs, rows * down, columns * across)[..., *crops]


def _max_pool(rewriter: Rewriter, node: Node) -> X:
    pixels = None if node.arguments["channels_last"] else _channels_last_view(node.reads[0])
    return pixels and moved(rewriter.repeat(node, x=pixels, channels_last=True), -1, 1)


def _batch_norm(rewriter: Rewriter, node: Node) -> X:
    if (x := node.reads[0]).ndim < 3 or not always_equal(x.strides[1], x.itemsize):
        return None
    rows = moved(x, 1, -1)
    return moved(rewriter.repeat(node, x=rows.reshape(-1, x.shape[1])).reshape(rows.shape), -1, 1)


def _attention(rewriter: Rewriter, node: Node, readers: list[Node]) -> X:
    """Has attention write each token's heads side by side, as the next layer usually wants them.

    Returns None if a reader takes the result in its present order.
    """
    batch, heads, queries, width = node.result.shape
    if any(x.is_whole and not (reader.written and not reader.written.form.is_dense) and not reader.op.elementwise
           for reader in readers for x in reader.reads if x.buffer is node.result.buffer):  # fmt: skip
        return None
    tokens = Value.new(form_of((batch, queries, heads, width), node.result.dtype)).swapaxes(1, 2)
    if tokens.form.is_dense or not (call := writing_to(node.call, tokens.form)):
        return None
    rewriter.append(made := Node(call, node.reads))
    made.fused = node.fused
    return (*made.results,)


def _in_memory_order(to_pixels: set[Buffer], readers: dict[Buffer, list[Node]], rewriter: Rewriter, node: Node) -> X:
    """The rule of this pass. `to_pixels` has the results of the convolutions that are to write channels-last."""
    name, result, graph = node.op.name, node.result, rewriter.graph
    if (
        result.buffer in graph.written
        or not result.size
        or (graph.is_constant(node.reads) and not node.call.is_symbolic)
    ):
        return None
    if name == "conv2d":
        return _convolution(rewriter, node, result.buffer in to_pixels)
    if has_even_phases(graph, node):
        return _by_phases(rewriter, node, result.buffer in to_pixels)
    if name == "attention":
        return _attention(rewriter, node, readers[result.buffer])
    if all(x.form.is_dense for x in node.reads):
        return node.reads[0] if name == "contiguize" and node.reads[0].buffer.root not in graph.written else None
    if broadcasts_freely(node):
        is_wanted_dense = all(
            x.op is COPY and x.reads[0] == result and x.reads[1].form.is_dense for x in readers[result.buffer]
        )
        return None if is_wanted_dense else _elementwise(rewriter, node)
    if name in _REDUCTIONS:
        return _reduction(rewriter, node)
    if name == "max_pool2d":
        return _max_pool(rewriter, node)
    return _batch_norm(rewriter, node) if name == "batch_norm" else None


def choose_layouts(graph: Graph) -> None:
    readers = defaultdict[Buffer, list[Node]](list)
    for node in graph.nodes:
        for x in node.reads:
            readers[x.buffer].append(node)
    rewrite(graph, partial(_in_memory_order, channels_last_results(graph), readers))


def _concat_by_copies(rewriter: Rewriter, node: Node) -> Any:
    parts = node.reads
    if node.op.name != "concat" or all(x.form.is_dense for x in parts) or rewriter.graph.is_constant(parts):
        return None
    joined, axis = uninitialised(node.result.shape, node.result.dtype), node.arguments["axis"]
    for x, end in zip(parts, accumulate(x.shape[axis] for x in parts), strict=True):
        copy_into(sliced(joined, axis, end - x.shape[axis], end), x)
    return joined


def split_concats(graph: Graph) -> None:
    """Replaces a `concat` of parts that are not all dense with one strided copy for each part.

    `concat` would first make such a part dense, and so move it twice.
    """
    rewrite(graph, _concat_by_copies)
