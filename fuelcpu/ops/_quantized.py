"""`QuantizedWeight`: a weight in its file layout."""

from __future__ import annotations

import math
from importlib import import_module
from typing import Any, Self

import numpy as np

from fuelcpu._core import scalars
from fuelcpu._core.dtypes import Array, as_dtype
from fuelcpu._core.errors import FuelTypeError, FuelValueError, blaming
from fuelcpu._core.geometry import Shape
from fuelcpu._core.interop import as_array
from fuelcpu._core.storage import CpuStorageBytes
from fuelcpu._core.weight_formats import Coding, format_name
from fuelcpu.ops._spec import Spec, rounded

_PICKLE_VERSION = 1
_ORDERED_VERSION = 2
"""Only for a weight whose columns are out of order, which it adds."""


def matrix_shape(shape: Any) -> Shape:
    """With the experts' axis before it, if there is one."""
    axes = scalars.sequence("shape", shape)
    return scalars.sizes("shape", scalars.sequence("shape", axes, 3 if len(axes) == 3 else 2))


def checked_scale(scale: Any) -> float:
    value = float(rounded(scalars.real("scale", scale), np.float32))
    if not 0 < value < math.inf:
        raise FuelValueError(f"scale is {scale}, expected a positive f32")
    return value


def _rows_of(name: str, values: Array, coding: Coding, width: int, unit: str) -> Array:
    if values.size != (expected := coding.rows * width):
        raise FuelValueError(
            f"{name} holds {values.size} {unit}, expected {expected} for {coding.format} of shape {coding.shape}"
        )
    return np.ascontiguousarray(values).reshape(coding.rows, width)


def _bytes_of(data: Any) -> Array:
    """A view if the data is contiguous, so that a memory map stays one."""
    if isinstance(data, np.ndarray) and not data.flags.c_contiguous:
        data = np.ascontiguousarray(data)
    return CpuStorageBytes.borrow(data).as_slice("u8")


def _sources() -> Any:
    """Loaded on first use, to keep the import short."""
    return import_module("fuelcpu.ops._sources")


class QuantizedWeight:
    """An `[n, k]` weight in GGML blocks, or as integers or small floats with scales.

    `ops.quantize` and the class methods make one.
    """

    __slots__ = ("__weakref__", "_coding", "_parts")
    _coding: Coding
    _parts: tuple[Array, ...]
    """The codes, and then the format's extras."""

    def __init__(self) -> None:
        raise FuelTypeError("QuantizedWeight: called directly, expected ops.quantize or one of the from_ methods")

    @classmethod
    def _of(cls, coding: Coding, data: Any, *extras: Any) -> Self:
        return cls.__new__(cls)._hold(coding, data, *extras)

    @classmethod
    def _of_parts(cls, coding: Coding, parts: tuple[Array, ...]) -> Self:
        """Takes the parts unchecked and as they are, so they may be traced."""
        weight = cls.__new__(cls)
        weight._coding, weight._parts = coding, parts
        return weight

    def _hold(self, coding: Coding, data: Any, *extras: Any) -> Self:
        self._coding, self._parts = coding, (_rows_of("data", _bytes_of(data), coding, coding.row_bytes(), "bytes"),)
        for name, extra in zip(coding.kind.extras, extras, strict=False):
            scales = as_array(name, extra)
            Spec(name, scales.shape, scales.dtype).tag(["f32"])
            self._parts += (_rows_of(name, scales, coding, coding.row_extras(), "scales"),)
        return self

    @classmethod
    def from_ggml(cls, data: Any, format: str, shape: Any) -> Self:
        """Raw GGML blocks, from an array or any buffer. Nothing is copied, so a memory map stays a memory map."""
        with blaming("from_ggml"):
            return cls._of(Coding(format_name("format", format), matrix_shape(shape)), data)

    @classmethod
    def from_gguf(cls, tensor: Any) -> Self:
        """A quantised matrix from the `gguf` package's reader, with no copy."""
        with blaming("from_gguf"):
            if not hasattr(tensor, "tensor_type"):
                raise FuelTypeError(f"tensor is a {type(tensor).__name__}, expected one of GGUFReader.tensors")
            if not np.asarray(tensor.shape).dtype.isnative:  # The blocks are plain bytes, so only the header tells.
                raise FuelValueError(f"{tensor.name} is from a big-endian file: convert it with gguf-convert-endian")
            format = format_name(f"the format of {tensor.name}", tensor.tensor_type.name)
            return cls._of(Coding(format, matrix_shape([int(size) for size in reversed(tensor.shape)])), tensor.data)

    @classmethod
    def from_nf4(cls, packed: Any, absmax: Any, shape: Any, block_size: int = 64, first_nibble: str = "low") -> Self:
        """Two codes to a byte, and an f32 scale for each block of a row. bitsandbytes' `first_nibble` is "high"."""
        with blaming("from_nf4"):
            codes = _bytes_of(packed)
            if scalars.one_of("first_nibble", first_nibble, ("low", "high")) == "high":
                codes = codes << 4 | codes >> 4
            return cls._of(Coding("nf4", matrix_shape(shape), scalars.size("block_size", block_size)), codes, absmax)

    @classmethod
    def from_int8(cls, codes: Any, scales: Any) -> Self:
        """An int8 matrix, and an f32 scale for each row. Contiguous ones are not copied."""
        with blaming("from_int8"):
            codes = as_array("codes", codes)
            spec = Spec("codes", codes.shape, codes.dtype)
            spec.tag(["i8"])
            spec.expect_rank(3 if codes.ndim == 3 else 2)
            return cls._of(Coding("int8", codes.shape), codes, scales)

    @classmethod
    def from_bitsandbytes(cls, packed: Any, quant_state: Any) -> Self:
        """The results of bitsandbytes' `quantize_4bit`, NF4 or FP4, double quantisation included."""
        with blaming("from_bitsandbytes"):
            return cls._of(*_sources().bitsandbytes(packed, quant_state))

    @classmethod
    def from_fp8(cls, weight: Any, scale: Any, block: Any = None) -> Self:
        """An f8e4m3 weight times `scale`: one value, one for each row, or one for each `block` of (rows, columns).

        A uint8 scale x stands for 2^(x - 127). A contiguous weight is not copied.
        """
        with blaming("from_fp8"):
            return cls._of(*_sources().fp8(weight, scale, block))

    @classmethod
    def from_gptq(
        cls, qweight: Any, qzeros: Any, scales: Any, g_idx: Any = None, bits: int = 4, version: int = 1
    ) -> Self:
        """A GPTQ layer's tensors. `version` is 2 for the checkpoint format "gptq_v2", and `qzeros` may be None."""
        with blaming("from_gptq"):
            return cls._of(*_sources().gptq(qweight, qzeros, scales, g_idx, bits, version))

    @classmethod
    def from_awq(cls, qweight: Any, qzeros: Any, scales: Any) -> Self:
        """An AWQ layer's tensors, in the 4-bit layout "gemm". `qzeros` may be None."""
        with blaming("from_awq"):
            return cls._of(*_sources().awq(qweight, qzeros, scales))

    @classmethod
    def from_matmul_nbits(
        cls, b: Any, scales: Any, zero_points: Any, shape: Any, bits: int = 4, block_size: int = 32
    ) -> Self:
        """The inputs of ONNX Runtime's MatMulNBits, for `shape` (N, K). `zero_points` may be packed, floats or None."""
        with blaming("from_matmul_nbits"):
            return cls._of(*_sources().matmul_nbits(b, scales, zero_points, shape, bits, block_size))

    @classmethod
    def from_mxfp4(cls, blocks: Any, scales: Any) -> Self:
        """gpt-oss's uint8 `blocks` `[n, k / 32, 16]` and `scales` `[n, k / 32]`, with or without an axis of experts."""
        with blaming("from_mxfp4"):
            return cls._of(*_sources().mxfp4(blocks, scales))

    @classmethod
    def stack(cls, experts: Any) -> Self:
        """Matrices of one format and shape as one weight `[experts, n, k]`, for `grouped_linear`."""
        with blaming("stack"):
            if not experts or not all(isinstance(w, QuantizedWeight) for w in experts):
                raise FuelTypeError("experts is empty or holds something else, expected a list of QuantizedWeight")
            coding = experts[0]._coding
            if len(coding.shape) != 2 or coding.order or any(w._coding != coding for w in experts):
                raise FuelValueError("expected matrices of one format, shape and scale, with their columns in order")
            parts = map(np.concatenate, zip(*(w._parts for w in experts), strict=True))
            return cls._of(coding._replace(shape=(len(experts), *coding.shape)), *parts)

    @property
    def format(self) -> str:
        """Such as "q4_k", "int8", "nf4" or "f8e4m3"."""
        return str(self._coding.format)

    @property
    def shape(self) -> Shape:
        """`(n, k)`, or `(experts, n, k)`."""
        return self._coding.shape

    @property
    def data(self) -> Array:
        """Read-only uint8, one row of blocks or codes for each row of the weight, with any experts end to end."""
        return self._parts[0]

    @property
    def absmax(self) -> Array | None:
        """The f32 scale of each block, `[n, blocks]`, and None for a format with no `block_size`."""
        kind = self._coding.kind
        return self._parts[1][:, :: 1 + kind.has_zero_points] if kind.has_block_size else None

    @property
    def zero_points(self) -> Array | None:
        """What is taken off the codes of each block, `[n, blocks]`, and None unless the format is affine."""
        return self._parts[1][:, 1::2] if self._coding.kind.has_zero_points else None

    @property
    def columns(self) -> Array | None:
        """The column that each one of `data` stands for, and None if they are in order."""
        return np.frombuffer(self._coding.order, np.int32) if self._coding.order else None

    @property
    def scales(self) -> Array | None:
        """What each row of int8 codes is multiplied by, `[n]`, and None for other formats."""
        return self._parts[1][:, 0] if "scales" in self._coding.kind.extras else None

    @property
    def block_size(self) -> int | None:
        """How many columns share an entry of `absmax`, or a scale of int16. None for other formats."""
        return self._coding.block_size or None

    @property
    def scale(self) -> float | None:
        """What an fp8 code is multiplied by, and None for other formats."""
        return self._coding.scale or None

    @property
    def nbytes(self) -> int:
        """The memory held, scales included."""
        return sum(part.nbytes for part in self._parts)

    def _expert(self, index: int) -> QuantizedWeight:
        rows = slice(index * self.shape[1], (index + 1) * self.shape[1])
        return self._of(self._coding._replace(shape=self.shape[1:]), *(part[rows] for part in self._parts))

    def _typed_parts(self) -> list[Array]:
        return [self._parts[0].view(as_dtype(self._coding.kind.element)), *self._parts[1:]]

    def __getstate__(self) -> tuple[Any, ...]:
        extra = CpuStorageBytes.borrow(self._parts[1]) if self._parts[1:] else None
        state = *self._coding[:4], CpuStorageBytes.borrow(self.data), extra
        return (_ORDERED_VERSION, *state, self._coding.order) if self._coding.order else (_PICKLE_VERSION, *state)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        with blaming("QuantizedWeight"):
            scalars.one_of("the pickle's format version", state[0], [_PICKLE_VERSION, _ORDERED_VERSION])
            *coding, data, extra = state[1:7]
            self._hold(
                Coding(*coding)._replace(order=b"".join(state[7:])),
                data,
                None if extra is None else extra.as_slice("f32"),
            )

    def __repr__(self) -> str:
        return f"<QuantizedWeight {self.format}{list(self.shape)}>"
