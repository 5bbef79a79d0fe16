"""`PackedWeight`: a weight laid out once for this CPU's micro-kernels."""

import math
from typing import Any

import numpy as np

from fuelcpu import _scalars
from fuelcpu._dtype_names import GGML_FORMATS
from fuelcpu._dtypes import Array, Dtype, as_dtype, short_name
from fuelcpu._errors import FuelValueError, blaming
from fuelcpu._geometry import Shape
from fuelcpu._native import lib
from fuelcpu._storage import CpuStorageBytes
from fuelcpu.ops._move import write_slice
from fuelcpu.ops._quantized import Coding, QuantizedWeight
from fuelcpu.ops._runner import Call, Plan, contiguous_copy, intake, run
from fuelcpu.ops._spec import Spec, readable_strides
from fuelcpu.ops._tracing import making_weight

_PICKLE_VERSION = 1


def _zeroed_panels(rows: int, width: int, row_items: int, dtype: Dtype) -> Array:
    """`[panels, row_items, width]`, enough for `rows`."""
    panels = -(-rows // width)
    storage = CpuStorageBytes.alloc(panels * width * row_items * dtype.itemsize)
    return storage.as_slice_mut(dtype).reshape(panels, row_items, width)


@Plan("w")
def _pack(op: str, w: Spec, coding: Coding, shape: Shape, strides: Shape) -> Call:
    if coding.format in GGML_FORMATS:
        return Call("pack_blocks", coding.fields(), shape, w.dtype)
    (row, column), in_place = readable_strides(w, strides)
    fields = {"dtype": w.tag(), "n": w.shape[0], "k": w.shape[1], "row": row, "column": column}
    return Call("pack", fields, shape, w.dtype, strided=in_place << 1)


@Plan("w")
def _unpack(op: str, panels: Spec, shape: Shape) -> Call:
    return Call("pack", {"dtype": panels.tag(), "n": shape[0], "k": shape[1], "unpack": True}, shape, panels.dtype)


@Plan("x indices")
def _block_rows(op: str, panels: Spec, indices: Spec, coding: Coding) -> Call:
    fields = {**coding.fields(), "index_dtype": indices.index_tag(), "indices": indices.size}
    return Call("packed_block_rows", fields, (indices.size, coding._replace(packed=False).row_bytes()), panels.dtype)


@Plan("w")
def _winograd_filters(op: str, w: Spec) -> Call:
    fields = {"dtype": w.tag(), "outputs": w.shape[0], "inputs": w.shape[1]}
    return Call("winograd_filters", fields, (16, *w.shape[:2]), w.working_dtype())


@Plan("x indices")
def _panel_rows(op: str, panels: Spec, indices: Spec, n: int) -> Call:
    _, k, width = panels.shape
    fields = {"item_bytes": panels.item_bytes(), "n": n, "k": k, "width": width}
    return Call(
        "panel_rows",
        fields | {"index_dtype": indices.index_tag(), "indices": indices.size},
        (indices.size, k),
        panels.dtype,
    )


def _transposed_panels(rows: Array) -> Array:
    """NF4's codes and scales need nothing but this."""
    panels = _zeroed_panels(len(rows), lib.fc_vector_bytes(), rows.shape[1], rows.dtype)
    whole, width = len(rows) // panels.shape[2], panels.shape[2]
    write_slice(panels, rows[: whole * width].reshape(whole, width, rows.shape[1]).mT, (0, 0, 0))
    if whole < len(panels):
        write_slice(panels, rows[None, whole * width :].mT, (whole, 0, 0))
    return panels


class PackedWeight:
    """A layer's weight in its own storage type or format, laid out for this CPU. `ops.pack` makes one.

    Its pickle holds the plain weight, so it loads on a machine with another instruction set.
    """

    __module__ = "fuelcpu"
    __slots__ = ("_absmax", "_coding", "_data", "_transformed")
    _absmax: Array | None
    _coding: Coding
    _data: Array
    _transformed: Array | None

    def __init__(self, w: Any) -> None:
        with making_weight("pack", w):
            self._lay_out(w)

    def _lay_out(self, w: Any) -> None:
        self._absmax = self._transformed = None
        if isinstance(w, QuantizedWeight):
            self._coding = w._coding._replace(packed=True)
            if w.absmax is not None:
                self._data, self._absmax = _transposed_panels(w.data), _transposed_panels(w.absmax)
                return
            w = w.data.view(as_dtype("f8e4m3")) if w.format == "f8e4m3" else w.data
        else:
            w = intake("pack", "w", w)
            self._coding = Coding(None, w.shape, packed=True)
        with blaming("pack"):
            spec = Spec("w", w.shape, w.dtype)
            if w.ndim == 4:
                self._hold_filters(w, spec)
                return
            spec.expect_rank(2)
            if self.format in GGML_FORMATS:
                width, row_items = lib.fc_vector_bytes() // 4, self._coding.row_bytes()
            else:
                width, row_items = lib.fc_panel_width(getattr(lib, f"FC_{spec.tag().upper()}")), w.shape[1]
            self._data = _zeroed_panels(len(w), width, row_items, w.dtype)
        run(_pack, "pack", (self._coding, self._data.shape, w.strides), self._data, w)

    def _hold_filters(self, w: Array, spec: Spec) -> None:
        """Convolutions read filters as they lie. Only Winograd's method, from 16 channels on, wants another form."""
        spec.tag()
        self._data = contiguous_copy("pack", w)
        if w.shape[2:] == (3, 3) and min(w.shape[:2]) >= 16:
            self._transformed = run(_winograd_filters, "pack", (), None, self._data)

    @property
    def shape(self) -> Shape:
        """`(n, k)`, or the four axes of a convolution's weight."""
        return self._coding.shape

    @property
    def format(self) -> str | None:
        """The format of a quantised weight, and None for any other."""
        return self._coding.format

    @property
    def dtype(self) -> Dtype:
        """The type that the weight is stored in, which is uint8 for blocks and NF4 codes."""
        return self._data.dtype

    @property
    def nbytes(self) -> int:
        """The memory held, padding included."""
        return sum(part.nbytes for part in (self._data, self._absmax, self._transformed) if part is not None)

    def unpack(self) -> Any:
        """The array or `QuantizedWeight` that was packed, with the same values."""
        if self.format not in (None, "f8e4m3"):
            return QuantizedWeight._of(
                self._coding._replace(packed=False), *self._coded_rows("unpack", np.arange(self.shape[0]))
            )
        if len(self.shape) == 4:
            return self._data.copy()
        values = run(_unpack, "unpack", (self.shape,), None, self._data)
        return QuantizedWeight._of(self._coding._replace(packed=False), values) if self.format else values

    def _coded_rows(self, op: str, indices: Any) -> list[Array]:
        """The codes, and for NF4 the scales, of a quantised weight's rows."""
        if self.format in GGML_FORMATS:
            return [run(_block_rows, op, (self._coding,), None, self._data, indices)]
        parts = (part for part in (self._data, self._absmax) if part is not None)
        return [run(_panel_rows, op, (self.shape[0],), None, part, indices) for part in parts]

    def __getstate__(self) -> tuple[Any, ...]:
        if self.format:
            return _PICKLE_VERSION, "quantized", self.shape, self.unpack()
        return _PICKLE_VERSION, short_name(self.dtype), self.shape, CpuStorageBytes.borrow(self.unpack())

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        with blaming("PackedWeight"):
            _scalars.one_of("the pickle's format version", state[0], [_PICKLE_VERSION])
            _, dtype, shape, weight = state
            if dtype != "quantized":
                if (values := weight.as_slice(dtype)).size != math.prod(shape):
                    raise FuelValueError(f"the pickle holds {values.size} elements, expected {math.prod(shape)}")
                weight = values.reshape(shape)
        PackedWeight.__init__(self, weight)

    def __repr__(self) -> str:
        return f"<PackedWeight {self.format or short_name(self.dtype)}{list(self.shape)}>"


def pack(w: Any) -> PackedWeight:
    """Lays an `[n, k]` array or a `QuantizedWeight` out for `linear`, or a weight of 4 axes for `conv2d`.

    Do it once, when the model loads.
    """
    return w if isinstance(w, PackedWeight) else PackedWeight(w)
