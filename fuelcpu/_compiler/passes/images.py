"""Chooses which convolutions write their images channels-last, with each pixel's channels together."""

from collections import Counter

from fuelcpu._compiler.arrays import moved
from fuelcpu._compiler.ir import Buffer, Graph, Node, Value, form_of
from fuelcpu._compiler.passes.products import CONV, TRANSPOSED
from fuelcpu._compiler.passes.rewriter import view_in
from fuelcpu._core.conv_geometry import window
from fuelcpu._core.sizes import always_equal

_LAYOUT_AGNOSTIC_OPS = ("batch_norm", "max_pool2d")
_CONVOLUTIONS_FOR_A_COPY = 2
_RANKS = (3, 4)  # Between convolutions along one axis, an image has no height.


def _keeps_layout(node: Node) -> bool:
    """Whether the node works in either layout, and gives its result the layout of its operands."""
    return (node.op.elementwise or node.op.name in _LAYOUT_AGNOSTIC_OPS) and node.result.ndim in _RANKS


def _is_plain_image(x: Value) -> bool:
    return x.ndim in _RANKS and x.form.is_dense


def _is_vector(x: Value) -> bool:
    """Whether the image has one channel or one pixel, so that both layouts are the same."""
    return always_equal(x.shape[1], 1) or always_equal(x.shape[2:], (1,) * (x.ndim - 2))


def _stays_a_view(view: Value, image: Value) -> bool:
    """Whether `view` would still need no copy if the image were channels-last. A flattened image would need one."""
    pixels = Value.new(form_of(moved(image, 1, -1).shape, image.dtype))
    return view_in(view, image, moved(pixels, -1, 1)) is not None


def _regions(graph: Graph) -> dict[Buffer, list[Buffer]]:
    """Maps each buffer to its region: the buffers that elementwise and similar ops tie to the same layout."""
    regions = {x.buffer: [x.buffer] for node in graph.nodes for x in node.reads + node.results}
    for node in filter(_keeps_layout, graph.nodes):
        for x in (x for x in node.reads if _is_plain_image(x) and not _is_vector(x) and not graph.is_constant(x)):
            small, large = sorted([regions[x.buffer], regions[node.result.buffer]], key=len)
            if small is not large:
                large += small
                regions |= dict.fromkeys(small, large)
    return regions


def has_even_phases(graph: Graph, node: Node) -> bool:
    """Whether the node is a transposed convolution with constant filters whose size is a multiple of the stride.

    Every output pixel then takes the same number of taps, so the node can become an ordinary convolution.
    """
    if node.op is not TRANSPOSED or graph.is_constant(node.reads[0]):
        return False
    given = node.arguments
    if type(filters := given["weight"]) is not Value or not graph.is_constant(node.reads[1:]) or given["groups"] != 1:
        return False
    slide = window(given["stride"], given["padding"], given["dilation"])
    axes = zip(filters.shape[2:], slide.stride, slide.before, slide.after, strict=True)
    is_even = all(taps % stride == 0 and 0 <= min(sides) <= max(sides) < taps for taps, stride, *sides in axes)
    return is_even and slide.dilation == (1, 1) and bool(node.reads[0].size and filters.size)


def _has_constant_filters(graph: Graph, node: Node) -> bool:
    if node.op is not CONV or node.arguments["layout"] or graph.is_constant(node.reads[0]):
        return False
    return graph.is_constant(node.arguments["weight"])


def channels_last_results(graph: Graph) -> set[Buffer]:
    """The result buffers of the convolutions that should write channels-last.

    Each region takes a vote. Its convolutions count in favour, and the other ops at its border, which would need
    copies, count against.
    """
    layers = {node for node in graph.nodes if _has_constant_filters(graph, node) or has_even_phases(graph, node)}
    if not layers:
        return set()
    regions, votes, made = _regions(graph), Counter[Buffer](), dict[Buffer, Value]()
    for node in graph.nodes:
        made.update((x.buffer, x) for x in node.results)
        if not _keeps_layout(node):
            takes_any_layout = node.op.name == "mean" or (node.written and not node.written.form.is_dense)
            images = [x for x in ([] if takes_any_layout else node.reads) + node.results if _is_plain_image(x)]
            for x in (x for x in images if not graph.is_constant(x)):
                votes[regions[x.buffer][0]] += 1 if node in layers else -_CONVOLUTIONS_FOR_A_COPY
    for x in (x for node in graph.nodes for x in node.reads if x.buffer in made):
        if _is_plain_image(image := made[x.buffer]) and x.form is not image.form and not _stays_a_view(x, image):
            votes[regions[x.buffer][0]] -= _CONVOLUTIONS_FOR_A_COPY
    given = {x.buffer for node in graph.nodes for x in node.reads if _is_plain_image(x) and not graph.is_constant(x)}
    for buffer in given - made.keys():
        votes[regions[buffer][0]] -= _CONVOLUTIONS_FOR_A_COPY
    return {node.result.buffer for node in layers if votes[regions[node.result.buffer][0]] > 0}
