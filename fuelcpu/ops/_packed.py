"""`PackedWeight`: a weight laid out once for this CPU's micro-kernels."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Annotated, Any, TypeAlias

import numpy as np

from fuelcpu._core import routines, scalars
from fuelcpu._core.dtypes import Array, Dtype, short_name
from fuelcpu._core.errors import FuelValueError, error_prefix
from fuelcpu._core.geometry import Shape
from fuelcpu._core.native import lib
from fuelcpu._core.storage import CpuStorageBytes
from fuelcpu._core.weight_formats import Coding
from fuelcpu.ops._elementwise import cast
from fuelcpu.ops._move import write_slice
from fuelcpu.ops._quantized import QuantizedWeight
from fuelcpu.ops._registry import family
from fuelcpu.ops._runner import Call, Planner, as_operand, contiguous_copy, run
from fuelcpu.ops._samples import WEIGHT, Sample
from fuelcpu.ops._spec import Spec, readable_strides
from fuelcpu.ops._tracing import making_weight, tracing
from fuelcpu.ops._types import Operand

_op = family("products")

_PICKLE_VERSION = 1
_LEAST_INT16_CHANNELS = 24


def _aligned_zeros(shape: Shape, dtype: Dtype) -> Array:
    return CpuStorageBytes.alloc(math.prod(shape) * dtype.itemsize).as_slice_mut(dtype).reshape(shape)


def _zeroed_panels(rows: int, width: int, row_items: int, dtype: Dtype) -> Array:
    """Allocates aligned zeros of shape `[panels, row_items, width]`, with enough panels for `rows` rows."""
    return _aligned_zeros((-(-rows // width), row_items, width), dtype)


@Planner("w")
def _pack_coded(w: Spec, coding: Any, shape: Shape) -> Call:
    return Call(coding.kind.pack, coding.fields(), shape, w.dtype)


@Planner("w")
def _pack(w: Spec, shape: Shape, strides: Shape) -> Call:
    (row, column), in_place = readable_strides(w, strides)
    fields = {"dtype": w.tag(), "n": w.shape[0], "k": w.shape[1], "row": row, "column": column}
    return Call(routines.PACK, fields, shape, w.dtype, strided=in_place << 2, extras=[((), np.dtype(np.uint8))])


@Planner("w")
def _unpack(panels: Spec, shape: Shape) -> Call:
    return Call(
        routines.PACK, {"dtype": panels.tag(), "n": shape[0], "k": shape[1], "unpack": True}, shape, panels.dtype
    )


@Planner("x indices")
def _packed_rows(panels: Spec, indices: Spec, shape: Shape) -> Call:
    panels._replace(shape=shape).expect_rank(2)
    n, k = shape
    fields = {"dtype": panels.tag(), "index_dtype": indices.index_tag(), "n": n, "k": k, "indices": indices.size}
    return Call(routines.PACKED_ROWS, fields, (*indices.shape, k), panels.working_dtype())


@Planner("x indices")
def _block_rows(panels: Spec, indices: Spec, coding: Any) -> Call:
    fields = {**coding.fields(), "index_dtype": indices.index_tag(), "indices": indices.size}
    return Call(coding.kind.rows, fields, (indices.size, coding._replace(packed=False).row_bytes()), panels.dtype)


@Planner("w")
def _winograd_filters(w: Spec, shape: Shape, packed: bool = True) -> Call:
    fields = {"dtype": w.tag(), "outputs": w.shape[0], "inputs": w.shape[1], "packed": packed}
    return Call(routines.WINOGRAD_FILTERS, fields, shape, w.working_dtype(), extras=[((), np.dtype(np.uint8))])


@Planner("x indices")
def _panel_rows(panels: Spec, indices: Spec, n: int) -> Call:
    _, k, width = panels.shape
    fields = {"item_bytes": panels.item_bytes(), "n": n, "k": k, "width": width}
    return Call(
        routines.PANEL_ROWS,
        fields | {"index_dtype": indices.index_tag(), "indices": indices.size},
        (indices.size, k),
        panels.dtype,
    )


def _transposed_panels(rows: Array, width: int) -> Array:
    """Transposes each run of `width` rows into a panel, which is all the packing of int16 and blockwise formats."""
    panels, whole = _zeroed_panels(len(rows), width, rows.shape[1], rows.dtype), len(rows) // width
    write_slice(panels, rows[: whole * width].reshape(whole, width, rows.shape[1]).mT, (0, 0, 0))
    if whole < len(panels):
        write_slice(panels, rows[None, whole * width :].mT, (whole, 0, 0))
    return panels


@Planner("w scales")
def encode(w: Spec, *rest: Any) -> Call:
    coding = rest[-1]
    fields = {**coding.fields(), "dtype": w.tag()}
    return Call(coding.kind.encode, fields, (w.shape[0], coding.row_bytes()), np.dtype(np.uint8))


def _int16_panels(filters: Array) -> Array:
    """Quantises filters `[outputs, taps, inputs]` to int16 and packs them. Each tap has its own blocks."""
    rows = contiguous_copy(filters).reshape(-1, filters.shape[2])
    coding = Coding("int16", rows.shape, lib.FC_INT16_FILTER_BLOCK)
    words = run(encode, (coding,), None, rows).view(np.int32)
    return _transposed_panels(words.reshape(len(filters), -1), coding.panel_width())


def _int16_filters(w: Array, has_points: bool) -> Iterator[Array]:
    yield _int16_panels(w.reshape(*w.shape[:2], -1).mT)
    if has_points:
        points, is_mask = run(_winograd_filters, ((16, *w.shape[:2]), False), None, w)
        if not is_mask:
            yield _int16_panels(points.swapaxes(0, 1))


class PackedWeight:
    """A layer's weight, rearranged into the panels that this CPU's kernels read. `ops.pack` makes one.

    The weight keeps its dtype or quantised format. Its pickle holds the unpacked weight, so it loads on a machine with
    another instruction set.
    """

    __slots__ = ("__weakref__", "_coding", "_parts")
    _coding: Coding
    _parts: tuple[Array, ...]
    """The arrays that the kernels read: the panels of the codes, and then those of the format's extras.

    For a convolution they are the plain filters, then any panels, then any Winograd transform. For an int8 weight that
    rotates its input, the last one is the balance (see `pack_for_rotation`).
    """

    def __init__(self, w: Operand | QuantizedWeight) -> None:
        with making_weight("pack", w) as values, error_prefix("pack"):
            self._lay_out(values)

    def _lay_out(self, source: Any, rounding: str = "exact") -> None:
        if isinstance(source, QuantizedWeight):
            self._coding, parts = source._coding._replace(packed=True), source._typed_parts()
        else:
            parts = [as_operand("w", source)]
            self._coding = Coding(None, parts[0].shape, packed=True, rounding=rounding)
        w, routine = parts[0], self._coding.kind.pack
        spec = Spec("w", w.shape, w.dtype)
        if len(self.shape) == 3 and not self._is_filters:
            self._pack_experts(source._expert if self.format else w.__getitem__)
        elif routine is None:
            self._parts = tuple(_transposed_panels(x, self._coding.panel_width()) for x in parts)
        elif self._is_filters:
            spec.tag()
            self._parts = self._filter_forms(contiguous_copy(w))
        elif routine is routines.PACK:
            spec.expect_rank(2)
            self._parts = (self._dense_panels(w),)
        else:
            _, row_bytes, width = shape = self._coding.panels()
            panels = run(_pack_coded, (self._coding, shape), _zeroed_panels(len(w), width, row_bytes, w.dtype), w)
            self._parts = (panels, *map(contiguous_copy, parts[1:]))

    @property
    def _is_filters(self) -> bool:
        """Whether the weight is laid out for convolutions.

        A weight with three axes may be conv1d's filters or a stack of experts. Both ops accept both layouts, so a wrong
        guess costs only speed.
        """
        rank = len(self.shape)
        return not self.format and (rank == 4 or (rank == 3 and (min(self.shape[1:]) < 8 or not self.shape[0])))

    def _pack_experts(self, expert_at: Callable[[int], Any]) -> None:
        """Packs each expert, and stacks the results so that the first axis of each part is the experts."""
        no_specials = True
        for at in range(scalars.integer("the number of experts", self.shape[0], 1)):
            expert = object.__new__(PackedWeight)
            expert._lay_out(expert_at(at))
            if at == 0:
                self._parts = tuple(_aligned_zeros((self.shape[0], *x.shape), x.dtype) for x in expert._parts)
            for ours, theirs in zip(self._parts, expert._parts, strict=True):
                ours[at] = theirs
            no_specials &= expert._coding.no_specials
        self._coding = self._coding._replace(no_specials=no_specials)

    def _expert(self, index: int) -> PackedWeight:
        expert = object.__new__(PackedWeight)
        expert._coding, expert._parts = (
            self._coding._replace(shape=self.shape[1:]),
            tuple(x[index] for x in self._parts),
        )
        return expert

    def _filters(self) -> tuple[Array, ...]:
        """Returns the plain values of a weight with three or four axes, then any layouts prepared for convolutions."""
        if self._is_filters:
            return self._parts
        experts, panels, k, width = self._parts[0].shape
        rows = run(_unpack, ((experts * panels * width, k),), None, self._parts[0])
        return (rows.reshape(experts, panels * width, k)[:, : self.shape[1]],)

    def _filter_forms(self, w: Array) -> tuple[Array, ...]:
        """Prepares each layout that a convolution may read. The call's groups and stride decide which one it uses."""
        outputs, inputs, *taps = w.shape
        if inputs < 2 or not w.size:
            return (w,)
        has_points = taps == [3, 3] and min(outputs, inputs) >= lib.FC_LEAST_WINOGRAD_CHANNELS
        if self._coding.rounding == "to_int16":
            return w, *_int16_filters(w, has_points)
        to_bf16 = self._coding.rounding == "to_bf16" and w.ndim == 4
        together = 2 if (to_bf16 or short_name(w.dtype) == "bf16") and lib.fc_can_pair_channels(inputs) else 1
        steps = w.reshape(outputs, inputs // together, together, -1).mT.reshape(outputs, -1)
        panels = self._dense_panels(cast(steps, "bf16") if to_bf16 else steps)
        if not has_points:
            return w, panels
        points = _zeroed_panels(outputs, panels.shape[2], 16 * inputs, Spec("w", w.shape, w.dtype).working_dtype())
        _, is_mask = run(_winograd_filters, (points.shape,), points, w)
        if is_mask:
            return w, panels
        if to_bf16:
            pairs = points.reshape(len(points), -1, 2, points.shape[2]).mT
            points = cast(pairs, "bf16", out=_aligned_zeros(pairs.shape, panels.dtype))
        return w, panels, points

    def _dense_panels(self, w: Array) -> Array:
        tag = Spec("w", w.shape, w.dtype).tag()
        panels = _zeroed_panels(len(w), lib.fc_panel_width(getattr(lib, f"FC_{tag.upper()}")), w.shape[1], w.dtype)
        _, no_specials = run(_pack, (panels.shape, w.strides), panels, w)
        self._coding = self._coding._replace(no_specials=bool(no_specials))
        return panels

    @property
    def shape(self) -> Shape:
        """The weight's shape before packing: `(n, k)`, `(experts, n, k)`, or that of a convolution's weight."""
        return self._coding.shape

    @property
    def format(self) -> str | None:
        """The name of the quantised format, or None if the weight is not quantised."""
        return self._coding.format

    @property
    def dtype(self) -> Dtype:
        """The type that the weight is stored in: uint8 for most quantised codes, and int32 for int16's words."""
        return self._parts[0].dtype

    @property
    def nbytes(self) -> int:
        """The bytes of memory held, including padding."""
        return sum(part.nbytes for part in self._parts)

    def unpack(self) -> Any:
        """Returns the weight in its original form, as an array or a `QuantizedWeight` with the same values."""
        coding = self._coding._replace(packed=False, no_specials=False)
        with tracing(None):
            if self.format and len(self.shape) == 3:
                experts = [self._expert(at).unpack()._parts for at in range(self.shape[0])]
                return QuantizedWeight._of(coding, *map(np.concatenate, zip(*experts, strict=True)))
            if coding.kind.decode:
                return QuantizedWeight._of(coding, *self._coded_rows(np.arange(self.shape[0])))
            if len(self.shape) > 2:
                return np.array(self._filters()[0], order="C")
            values = run(_unpack, (self.shape,), None, *self._parts)
        return QuantizedWeight._of(coding, values) if self.format else values

    def _dense_rows(self, indices: Any, out: Any = None) -> Array:
        return run(_packed_rows, (self.shape,), out, self._parts[0], indices)

    def _coded_rows(self, indices: Any) -> list[Array]:
        """Returns the codes and the extras of some rows of a quantised weight. Float codes are widened."""
        if self._coding.kind.rows:
            codes = run(_block_rows, (self._coding,), None, self._parts[0], indices)
            extras = self._parts[1 : 1 + len(self._coding.kind.extras)]
            return [codes, *(run(_panel_rows, (self.shape[0],), None, x[..., None], indices) for x in extras)]
        if self._coding.kind.pack is routines.PACK:
            return [self._dense_rows(indices)]
        return [run(_panel_rows, (self.shape[0],), None, part, indices) for part in self._parts]

    def __getstate__(self) -> tuple[Any, ...]:
        if self.format:
            return _PICKLE_VERSION, "quantized", self.shape, self.unpack()
        return _PICKLE_VERSION, short_name(self.dtype), self.shape, CpuStorageBytes.borrow(self.unpack())

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        with error_prefix("PackedWeight"):
            scalars.one_of("the pickle's format version", state[0], [_PICKLE_VERSION])
            _, dtype, shape, weight = state
            if dtype != "quantized":
                if (values := weight.as_slice(dtype)).size != math.prod(shape):
                    raise FuelValueError(f"the pickle holds {values.size} elements, expected {math.prod(shape)}")
                weight = values.reshape(shape)
        PackedWeight.__init__(self, weight)

    def __repr__(self) -> str:
        return f"<PackedWeight {self.format or short_name(self.dtype)}{list(self.shape)}>"


def pack_for_rounding(w: Operand) -> PackedWeight:
    """Packs bf16 weights or f32 filters so that their products round an f32 input to bf16 where that is faster."""
    w, packed = as_operand("w", w), object.__new__(PackedWeight)
    packed._lay_out(w, "to_bf16" if w.ndim < 4 or lib.fc_can_pair_channels(w.shape[1]) else "exact")
    return packed


def pack_int16_filters(w: Operand) -> PackedWeight:
    """Packs finite f32 filters of four axes so that convolutions run in int16, if there are enough channels to gain."""
    w, packed = as_operand("w", w), object.__new__(PackedWeight)
    packed._lay_out(
        w, "to_int16" if lib.fc_can_pair_channels(w.shape[1]) and w.shape[1] >= _LEAST_INT16_CHANNELS else "exact"
    )
    return packed


def pack_for_rotation(w: QuantizedWeight, balance: Operand, size: int) -> PackedWeight:
    """Packs an int8 weight whose products first apply `hadamard(x, balance, size)`, without storing that result."""
    packed = PackedWeight(w)
    packed._coding = packed._coding._replace(block_size=size)
    packed._parts += (contiguous_copy(as_operand("balance", balance)),)
    return packed


Weight: TypeAlias = Annotated[Operand | PackedWeight | QuantizedWeight, "weight"]


@_op(Sample(WEIGHT, axes="nk"), axes="", moves=True, makes_weight=True)
def pack(w: Weight) -> PackedWeight:
    """Rearranges a weight for this CPU's kernels. Call it once, when the model loads.

    w is an array or a `QuantizedWeight`: `[n, k]` for `linear`, three axes for `grouped_linear` or `conv1d`, or four
    for `conv2d`.
    """
    return w if isinstance(w, PackedWeight) else PackedWeight(w)
