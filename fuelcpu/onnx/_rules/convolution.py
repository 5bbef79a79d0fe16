"""Convolutions of any rank, on the kernels for two axes."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

from fuelcpu import ops
from fuelcpu._compiler.arrays import X, copy_into, moved, sliced, writable_copy
from fuelcpu.onnx._rules.common import along, expect, full
from fuelcpu.onnx._rules.table import Site, translates

AUTO_PADS = {"auto_pad": ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", "")}


class Sliding(NamedTuple):
    """The geometry of a sliding window. Each field has an entry for each spatial axis."""

    kernel: list[Any]
    strides: list[int]
    dilations: list[int]
    pads: list[tuple[Any, Any]]

    @property
    def extents(self) -> list[Any]:
        return [(taps - 1) * dilation + 1 for taps, dilation in zip(self.kernel, self.dilations, strict=True)]

    def with_height(self) -> "Sliding":
        return Sliding([1, *self.kernel], [1, *self.strides], [1, *self.dilations], [(0, 0), *self.pads])

    def without_first(self) -> "Sliding":
        return Sliding(self.kernel[1:], self.strides[1:], self.dilations[1:], self.pads[1:])


def _halves(total: Any, auto_pad: str) -> tuple[Any, Any]:
    return (total // 2, total - total // 2) if auto_pad == "SAME_UPPER" else (total - total // 2, total // 2)


def sliding(
    sizes: Sequence[Any], kernel: Sequence[Any], strides: Any, dilations: Any, pads: Any, auto_pad: str
) -> Sliding:
    rank = len(kernel)
    pads = pads if pads and auto_pad in ("NOTSET", "") else [0] * (2 * rank)
    found = Sliding([*kernel], strides or [1] * rank, dilations or [1] * rank, [*zip(pads, pads[rank:], strict=False)])
    expect(rank and all(len(x) == rank for x in (sizes, *found)), "its input, kernel and attributes differ in rank")
    expect(min(found.strides + found.dilations) > 0, "a stride or a dilation is not positive")
    if not auto_pad.startswith("SAME"):
        return found
    axes = zip(sizes, found.strides, found.extents, strict=True)
    totals = (max((size - 1) // stride * stride + extent - size, 0) for size, stride, extent in axes)
    return found._replace(pads=[_halves(total, auto_pad) for total in totals])


def convolved(x: X, weight: X, bias: X, slide: Sliding, groups: int) -> X:
    if x.ndim == 3:
        return convolved(x[:, :, None], weight[:, :, None], bias, slide.with_height(), groups)[:, :, 0]
    if x.ndim == 4:
        return ops.conv2d(x, weight, bias, slide.strides, slide.pads, slide.dilations, groups)
    # Sum a convolution of lower rank for each tap along the first spatial axis, with that axis folded into the batch.
    x = ops.pad(x, [(0, 0), (0, 0), slide.pads[0], *[(0, 0)] * (x.ndim - 3)])
    count, stride = (x.shape[2] - slide.extents[0]) // slide.strides[0] + 1, slide.strides[0]
    expect(count > 0, "its kernel does not fit its input")
    parts = []
    for tap in range(slide.kernel[0]):
        first = tap * slide.dilations[0]
        planes = moved(sliced(x, 2, first, first + (count - 1) * stride + 1, stride), 2, 1)
        planes = planes.reshape((x.shape[0] * count, *planes.shape[2:]))
        parts.append(convolved(planes, weight[:, :, tap], None if tap else bias, slide.without_first(), groups))
    total = reduce(ops.add, parts)
    return moved(total.reshape((x.shape[0], count, *total.shape[1:])), 1, 2)


@translates("Conv", only=AUTO_PADS)
def conv(
    site: Site, x: X, weight: X, bias: X = None, *, auto_pad: str = "NOTSET", dilations: Any = None, group: int = 1,
    kernel_shape: Any = None, pads: Any = None, strides: Any = None,
) -> X:  # fmt: skip
    return convolved(x, weight, bias, sliding(x.shape[2:], weight.shape[2:], strides, dilations, pads, auto_pad), group)


def _by_inserting_zeros(x: X, weight: X, slide: Sliding, groups: int) -> X:
    """Computes an uncropped transposed convolution as a plain one, with zeros between the input's elements."""
    sizes = [(size - 1) * stride + 1 for size, stride in zip(x.shape[2:], slide.strides, strict=True)]
    spread = writable_copy(full((*x.shape[:2], *sizes), 0, x.dtype))
    copy_into(spread[(..., *(slice(None, None, stride) for stride in slide.strides))], x)
    filters = weight.reshape((groups, -1, *weight.shape[1:])).swapaxes(1, 2)
    filters = filters[(..., *[slice(None, None, -1)] * len(sizes))].reshape((-1, *filters.shape[2:]))
    whole = slide._replace(strides=[1] * len(sizes), pads=[(extent - 1, extent - 1) for extent in slide.extents])
    return convolved(spread, filters, None, whole, groups)


@translates("ConvTranspose", only=AUTO_PADS)
def _conv_transpose(
    site: Site, x: X, weight: X, bias: X = None, *, auto_pad: str = "NOTSET", dilations: Any = None, group: int = 1,
    kernel_shape: Any = None, output_padding: Any = None, output_shape: Any = None, pads: Any = None,
    strides: Any = None,
) -> X:  # fmt: skip
    slide, sizes = sliding(x.shape[2:], weight.shape[2:], strides, dilations, pads, "NOTSET"), x.shape[2:]
    extra = output_padding or [0] * len(sizes)
    reach = [(n - 1) * s + e + more for n, s, e, more in zip(sizes, slide.strides, slide.extents, extra, strict=True)]
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[-len(sizes) :] if output_shape else map(lambda n, s: n * s, sizes, slide.strides)
        totals = [whole - size for whole, size in zip(reach, wanted, strict=True)]
        slide = slide._replace(pads=[_halves(total, auto_pad) if total > 0 else (0, total) for total in totals])
    fits = all(more < max(steps) for more, *steps in zip(extra, slide.strides, slide.dilations, strict=True))
    if x.ndim <= 4 and fits and all(side >= 0 for sides in slide.pads for side in sides):
        if is_line := x.ndim == 3:
            x, weight, slide, extra = x[:, :, None], weight[:, :, None], slide.with_height(), [0, *extra]
        made = ops.conv_transpose2d(x, weight, bias, slide.strides, slide.pads, extra, slide.dilations, group)
        return made[:, :, 0] if is_line else made
    made = _by_inserting_zeros(x, weight, slide, group)
    margins = [
        (max(-before, 0), more + max(-after, 0)) for (before, after), more in zip(slide.pads, extra, strict=True)
    ]
    made = ops.pad(made, [(0, 0), (0, 0), *margins])
    made = made[(..., *(slice(max(before, 0), -after if after > 0 else None) for before, after in slide.pads))]
    return made if bias is None else ops.add(made, along(bias, 1, made.ndim))
