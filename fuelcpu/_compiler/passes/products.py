"""Canonicalises products to four ops that take a bias and an activation: linear, matmul, conv2d and its transpose."""

from typing import Any

from fuelcpu._compiler.ir import Graph, Node, Value, Weight
from fuelcpu._compiler.lower import with_arguments
from fuelcpu._core.conv_geometry import window
from fuelcpu._core.dtypes import FLOATS, short_name
from fuelcpu._core.sizes import always_equal, sample_of
from fuelcpu.ops._registry import OPS

LINEAR, PRODUCT, CONV, TRANSPOSED = (OPS[name] for name in ("linear", "matmul", "conv2d", "conv_transpose2d"))
_WIDEST_VECTOR = 16


def _as_transposed(grad: Value, weight: Any, input_shape: Any, **options: Any) -> dict[str, Any]:
    """Converts the arguments of `conv2d_backward_input` to those of `conv_transpose2d`."""
    kernel = (weight.coding if type(weight) is Weight else weight).shape[2:]
    slide = window(options["stride"], options["padding"], options["dilation"])
    axes = zip(input_shape[2:], grad.shape[2:], slide.stride, slide.extents(kernel), strict=True)
    extra = tuple(size - (count - 1) * stride - extent for size, count, stride, extent in axes)
    return {"x": grad, "weight": weight, "output_padding": extra, **options}


def _as_layer(graph: Graph, node: Node, reorders: bool) -> Node:
    """Turns a matmul by one matrix into `linear`, if that matrix is a constant or the left operand has dense rows."""
    a, b, bias, activation = node.arguments.values()
    if (
        not 2 <= b.ndim <= max(a.ndim, 2)
        or any(size != 1 for size in b.shape[:-2])
        or short_name(b.dtype) not in FLOATS
    ):
        return node
    weight, is_row_major = b.transpose([b.ndim - 1, b.ndim - 2]), always_equal(b.strides[-1], b.itemsize)
    if graph.is_constant(b):
        # Packing keeps the bits of a product only if b is row-major and fills a vector.
        is_layer = reorders or (is_row_major and sample_of(b.shape[-1]) >= _WIDEST_VECTOR)
    else:
        is_layer = reorders and (a.form.is_dense or (a.ndim == 2 and always_equal(a.strides[-1], a.itemsize)))
    if not is_layer:
        return node
    layer = with_arguments(node, LINEAR, x=a, w=weight, bias=bias, activation=activation)
    layer.name = "linear" if weight.form.is_dense else node.name
    return layer


def generalise_products(graph: Graph, reorders: bool) -> None:
    """Rewrites each product in its canonical form. Unless `reorders` is true, each keeps its order of summation."""
    for at, node in enumerate(graph.nodes):
        if node.op is OPS["conv2d_backward_input"]:
            node = with_arguments(node, TRANSPOSED, **_as_transposed(**node.arguments))
        graph.nodes[at] = _as_layer(graph, node, reorders) if node.op is PRODUCT else node
