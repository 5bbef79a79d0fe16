"""Average pooling and resizing."""

from __future__ import annotations

from typing import Any

from fuelcpu._core import routines, scalars
from fuelcpu._core.conv_geometry import pair, pool_fields
from fuelcpu._core.dtypes import Array
from fuelcpu._core.errors import FuelValueError
from fuelcpu._core.geometry import Fields, Shape
from fuelcpu.ops._reduce import mean
from fuelcpu.ops._registry import family
from fuelcpu.ops._runner import Call, Planner, as_operand, run
from fuelcpu.ops._samples import Sample
from fuelcpu.ops._spec import Spec
from fuelcpu.ops._types import Operand, Out, Pair, Sizes

_op = family("convolution", key="resample", axes="")

_IMAGES = "b:batch=4 c:channels=64 yx:side=56"


def _window_fields(shape: Shape, kernel: Any, stride: Any, padding: Any, count_include_pad: Any) -> Fields:
    fields = pool_fields(shape, kernel, stride, padding)
    counts = scalars.flag("count_include_pad", count_include_pad)
    return {"method": "average", "resampled": fields.pop("pooled"), "counts_padding": counts, **fields}


def _size_fields(shape: Shape, size: Any, method: Any = "adaptive", align_corners: Any = False) -> Fields:
    if scalars.flag("align_corners", align_corners) and method == "nearest":
        raise FuelValueError('align_corners is True, expected False, since mode="nearest" does not interpolate')
    sizes = {"planes": shape[0] * shape[1], "size": shape[2:], "resampled": pair("size", size, 0)}
    return {"method": method, "align_corners": align_corners, **sizes}


@Planner("x")
def _forward(x: Spec, by_window: bool, *options: Any) -> Call:
    x.expect_rank(4)
    fields = (_window_fields if by_window else _size_fields)(x.shape, *options)  # type: ignore[operator]
    return Call(routines.RESAMPLE, fields | {"dtype": x.tag()}, x.shape[:2] + fields["resampled"], x.dtype)


@Planner("grad")
def _backward(grad: Spec, input_shape: Any, *window: Any) -> Call:
    grad.expect_rank(4)
    shape = scalars.sizes("input_shape", scalars.sequence("input_shape", input_shape, 4))
    fields = _window_fields(shape, *window) if window else _size_fields(shape, grad.shape[2:])
    grad.expect_shape(shape[:2] + fields["resampled"])
    return Call(routines.RESAMPLE, fields | {"dtype": grad.tag(), "transposed": True}, shape, grad.dtype)


@_op(Sample(_IMAGES, kernel=3, stride=2, padding=1), axes="bcyx")
def avg_pool2d(
    x: Operand,
    kernel: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    count_include_pad: bool = True,
    *,
    out: Out = None,
) -> Array:
    """The mean of each window of x `[n, c, h, w]`. The stride defaults to the kernel."""
    return run(_forward, (True, kernel, stride, padding, count_include_pad), out, x)


@_op(Sample("b:batch=8 c:channels=512 yx:side=14", size=6), axes="bcyx")
def adaptive_avg_pool2d(x: Operand, size: Pair, *, out: Out = None) -> Array:
    """Averages x `[n, c, h, w]` over windows that cover it evenly, so that the result's (h, w) is `size`."""
    x = as_operand("x", x)
    if pair("size", size, 0) == (1, 1) and x.ndim == 4 and all(x.shape[2:]):
        return mean(x, (2, 3), keepdims=True, out=out)
    return run(_forward, (False, size), out, x)


@_op(
    *(
        Sample("b=1 c:channels=64 yx:side=64", mode, size=lambda new, n: 5 * n.y // 2, mode=mode)
        for mode in ("nearest", "bilinear", "bicubic")
    ),
    axes="bcyx",
)
def resize(x: Operand, size: Pair, mode: str = "nearest", align_corners: bool = False, *, out: Out = None) -> Array:
    """Resizes x `[n, c, h, w]` to `size` by "nearest", "bilinear" or "bicubic", as PyTorch's `interpolate` does."""
    scalars.one_of("mode", mode, ("nearest", "bilinear", "bicubic"))
    return run(_forward, (False, size, mode, align_corners), out, x)


@_op(Sample(_IMAGES, axes="bcyx", input_shape=lambda new, n: (n.b, n.c, 2 * n.y, 2 * n.x), kernel=2))
def avg_pool2d_backward(
    grad: Operand,
    input_shape: Sizes,
    kernel: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    count_include_pad: bool = True,
    *,
    out: Out = None,
) -> Array:
    """The gradient of `avg_pool2d`."""
    return run(_backward, (input_shape, kernel, stride, padding, count_include_pad), out, grad)


@_op(Sample("b:batch=8 c:channels=2048 y:side=7", axes="bc11", input_shape=lambda new, n: (n.b, n.c, n.y, n.y)))
def adaptive_avg_pool2d_backward(grad: Operand, input_shape: Sizes, *, out: Out = None) -> Array:
    """The gradient of `adaptive_avg_pool2d`."""
    return run(_backward, (input_shape,), out, grad)
