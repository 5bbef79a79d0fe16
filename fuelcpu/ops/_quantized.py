"""`QuantizedWeight`: a quantised weight, stored row by row as in a checkpoint file."""

from __future__ import annotations

import math
from importlib import import_module
from typing import Any, Self

import numpy as np

from fuelcpu._core import scalars
from fuelcpu._core.dtypes import Array, as_dtype
from fuelcpu._core.errors import FuelTypeError, FuelValueError, error_prefix
from fuelcpu._core.geometry import Shape
from fuelcpu._core.interop import as_array
from fuelcpu._core.storage import CpuStorageBytes
from fuelcpu._core.weight_formats import Coding, format_name
from fuelcpu.ops._spec import Spec, rounded

_PICKLE_VERSION = 1
_ORDERED_VERSION = 2
"""The pickle version that adds the columns' order. It is written only if the columns are permuted."""


def matrix_shape(shape: Any) -> Shape:
    """Checks a weight's shape, which is `(n, k)` or `(experts, n, k)`."""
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
    """Returns the data as uint8. Contiguous data is not copied, so a memory map stays a memory map."""
    if isinstance(data, np.ndarray) and not data.flags.c_contiguous:
        data = np.ascontiguousarray(data)
    return CpuStorageBytes.borrow(data).as_slice("u8")


def _sources() -> Any:
    """Imports the converters on first use, to keep `import fuelcpu` fast."""
    return import_module("fuelcpu.ops._sources")


class QuantizedWeight:
    """A quantised `[n, k]` or `[experts, n, k]` weight: GGML blocks, or integers or small floats with scales.

    Make one with `ops.quantize` or a `from_` method. Pass it to `ops.linear`, or to `ops.pack` first, and read its
    values back with `ops.dequantize`.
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
        """Makes a weight from parts without checking or converting them, so that they may be traced values."""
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
        """Wraps raw GGML blocks from an array or any buffer. Nothing is copied, so a memory map stays one."""
        with error_prefix("from_ggml"):
            return cls._of(Coding(format_name("format", format), matrix_shape(shape)), data)

    @classmethod
    def from_gguf(cls, tensor: Any) -> Self:
        """Wraps a quantised tensor from the `gguf` package's `GGUFReader`, without copying."""
        with error_prefix("from_gguf"):
            if not hasattr(tensor, "tensor_type"):
                raise FuelTypeError(f"tensor is a {type(tensor).__name__}, expected one of GGUFReader.tensors")
            if not np.asarray(tensor.shape).dtype.isnative:  # The blocks are plain bytes, so only the header tells.
                raise FuelValueError(f"{tensor.name} is from a big-endian file: convert it with gguf-convert-endian")
            format = format_name(f"the format of {tensor.name}", tensor.tensor_type.name)
            return cls._of(Coding(format, matrix_shape([int(size) for size in reversed(tensor.shape)])), tensor.data)

    @classmethod
    def from_nf4(cls, packed: Any, absmax: Any, shape: Any, block_size: int = 64, first_nibble: str = "low") -> Self:
        """Makes a weight from NF4 codes, two to a byte, and an f32 scale (`absmax`) for each block of a row.

        `first_nibble` says which half of a byte holds the first code. In bitsandbytes it is "high".
        """
        with error_prefix("from_nf4"):
            codes = _bytes_of(packed)
            if scalars.one_of("first_nibble", first_nibble, ("low", "high")) == "high":
                codes = codes << 4 | codes >> 4
            return cls._of(Coding("nf4", matrix_shape(shape), scalars.size("block_size", block_size)), codes, absmax)

    @classmethod
    def from_int8(cls, codes: Any, scales: Any) -> Self:
        """Wraps an int8 matrix and an f32 scale for each row. Contiguous arrays are not copied."""
        with error_prefix("from_int8"):
            codes = as_array("codes", codes)
            spec = Spec("codes", codes.shape, codes.dtype)
            spec.tag(["i8"])
            spec.expect_rank(3 if codes.ndim == 3 else 2)
            return cls._of(Coding("int8", codes.shape), codes, scales)

    @classmethod
    def from_bitsandbytes(cls, packed: Any, quant_state: Any) -> Self:
        """Converts the results of bitsandbytes' `quantize_4bit`: NF4 or FP4, with or without double quantisation."""
        with error_prefix("from_bitsandbytes"):
            return cls._of(*_sources().bitsandbytes(packed, quant_state))

    @classmethod
    def from_fp8(cls, weight: Any, scale: Any, block: Any = None) -> Self:
        """Makes a weight from f8e4m3 values times `scale`. A contiguous `weight` is not copied.

        `scale` is one value, one for each row, or one for each `block` of (rows, columns). A uint8 scale x stands for
        2^(x - 127).
        """
        with error_prefix("from_fp8"):
            return cls._of(*_sources().fp8(weight, scale, block))

    @classmethod
    def from_gptq(
        cls, qweight: Any, qzeros: Any, scales: Any, g_idx: Any = None, bits: int = 4, version: int = 1
    ) -> Self:
        """Converts a GPTQ layer's tensors. `qzeros` may be None. Pass `version=2` for the format "gptq_v2"."""
        with error_prefix("from_gptq"):
            return cls._of(*_sources().gptq(qweight, qzeros, scales, g_idx, bits, version))

    @classmethod
    def from_awq(cls, qweight: Any, qzeros: Any, scales: Any) -> Self:
        """Converts an AWQ layer's tensors, in the 4-bit "gemm" layout. `qzeros` may be None."""
        with error_prefix("from_awq"):
            return cls._of(*_sources().awq(qweight, qzeros, scales))

    @classmethod
    def from_matmul_nbits(
        cls, b: Any, scales: Any, zero_points: Any, shape: Any, bits: int = 4, block_size: int = 32
    ) -> Self:
        """Converts the inputs of ONNX Runtime's MatMulNBits.

        `shape` is (N, K). `zero_points` may be packed, floats or None.
        """
        with error_prefix("from_matmul_nbits"):
            return cls._of(*_sources().matmul_nbits(b, scales, zero_points, shape, bits, block_size))

    @classmethod
    def from_mxfp4(cls, blocks: Any, scales: Any) -> Self:
        """Converts gpt-oss's uint8 `blocks` `[n, k / 32, 16]` and `scales` `[n, k / 32]`.

        Both may have a leading axis of experts.
        """
        with error_prefix("from_mxfp4"):
            return cls._of(*_sources().mxfp4(blocks, scales))

    @classmethod
    def stack(cls, experts: Any) -> Self:
        """Stacks matrices of one format and shape into one `[experts, n, k]` weight, for `grouped_linear`."""
        with error_prefix("stack"):
            if not experts or not all(isinstance(w, QuantizedWeight) for w in experts):
                raise FuelTypeError("experts is empty or holds something else, expected a list of QuantizedWeight")
            coding = experts[0]._coding
            if len(coding.shape) != 2 or coding.order or any(w._coding != coding for w in experts):
                raise FuelValueError("expected matrices of one format, shape and scale, with their columns in order")
            parts = map(np.concatenate, zip(*(w._parts for w in experts), strict=True))
            return cls._of(coding._replace(shape=(len(experts), *coding.shape)), *parts)

    @property
    def format(self) -> str:
        """The name of the format, such as "q4_k", "int8", "nf4" or "f8e4m3"."""
        return str(self._coding.format)

    @property
    def shape(self) -> Shape:
        """The shape of the weight's values: `(n, k)` or `(experts, n, k)`."""
        return self._coding.shape

    @property
    def data(self) -> Array:
        """The blocks or codes, as read-only uint8 with a row for each row of the weight. Experts are concatenated."""
        return self._parts[0]

    @property
    def absmax(self) -> Array | None:
        """The f32 scale of each block, `[n, blocks]`, or None unless the format stores those apart, as NF4 does."""
        kind = self._coding.kind
        return self._parts[1][:, :: 1 + kind.has_zero_points] if kind.has_block_size else None

    @property
    def zero_points(self) -> Array | None:
        """The value subtracted from each block's codes, `[n, blocks]`, or None unless the format is affine."""
        return self._parts[1][:, 1::2] if self._coding.kind.has_zero_points else None

    @property
    def columns(self) -> Array | None:
        """The original index of each stored column, or None if the columns are stored in order."""
        return np.frombuffer(self._coding.order, np.int32) if self._coding.order else None

    @property
    def scales(self) -> Array | None:
        """The factor for each row of int8 codes, `[n]`, or None for other formats."""
        return self._parts[1][:, 0] if "scales" in self._coding.kind.extras else None

    @property
    def block_size(self) -> int | None:
        """How many columns share an entry of `absmax`, or a scale of int16. None for other formats."""
        return self._coding.block_size or None

    @property
    def scale(self) -> float | None:
        """The factor that all codes of an "f8e4m3" weight share, or None for other formats."""
        return self._coding.scale or None

    @property
    def nbytes(self) -> int:
        """The bytes of memory held, including scales."""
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
        with error_prefix("QuantizedWeight"):
            scalars.one_of("the pickle's format version", state[0], [_PICKLE_VERSION, _ORDERED_VERSION])
            *coding, data, extra = state[1:7]
            self._hold(
                Coding(*coding)._replace(order=b"".join(state[7:])),
                data,
                None if extra is None else extra.as_slice("f32"),
            )

    def __repr__(self) -> str:
        return f"<QuantizedWeight {self.format}{list(self.shape)}>"
