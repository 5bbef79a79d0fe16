"""`QuantizedWeight`: a weight in its file layout."""

from __future__ import annotations

import math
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


class QuantizedWeight:
    """An `[n, k]` weight in GGML blocks, int8, NF4 or fp8. `ops.quantize` and the class methods make one."""

    __module__ = "fuelcpu"
    __slots__ = ("__weakref__", "_coding", "_parts")
    _coding: Coding
    _parts: tuple[Array, ...]
    """The codes, and then the format's extras."""

    def __init__(self) -> None:
        raise FuelTypeError("QuantizedWeight: called directly, expected ops.quantize or one of the from_ methods")

    @classmethod
    def _of(cls, coding: Coding, data: Any, *extras: Any) -> Self:
        return cls.__new__(cls)._hold(coding, data, *extras)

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
        """The results of bitsandbytes' `quantize_4bit` with `quant_type="nf4"`, double quantisation included."""
        with blaming("from_bitsandbytes"):
            scalars.one_of("quant_state.quant_type", getattr(quant_state, "quant_type", None), ["nf4"])
            if getattr(quant_state, "packing_format_for_cpu", False):
                raise FuelValueError("bitsandbytes has repacked this weight for its own kernel, expected it as loaded")
            absmax = as_array("absmax", quant_state.absmax.cpu())
            if quant_state.nested:
                inner = quant_state.state2
                table, scales = (as_array("state2", tensor.cpu()) for tensor in (inner.code, inner.absmax))
                absmax = table[absmax] * scales.repeat(inner.blocksize)[: absmax.size] + np.float32(
                    float(quant_state.offset)
                )
            shape, block_size = matrix_shape(quant_state.shape), quant_state.blocksize
            # Its blocks run on across rows. Shorter ones that end with each row describe the same values.
            size = math.gcd(block_size, shape[-1])
            absmax = absmax.astype(np.float32).repeat(block_size // size)[: math.prod(shape) // size]
            return cls.from_nf4(packed.cpu(), absmax, shape, size, "high")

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
        """NF4's scales, `[n, k / block_size]`, and None for other formats."""
        return self._parts[1] if self._coding.kind.has_block_size else None

    @property
    def scales(self) -> Array | None:
        """What each row of int8 codes is multiplied by, `[n]`, and None for other formats."""
        return self._parts[1][:, 0] if "scales" in self._coding.kind.extras else None

    @property
    def block_size(self) -> int | None:
        """NF4's, and None for other formats."""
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
        return _PICKLE_VERSION, *self._coding[:4], CpuStorageBytes.borrow(self.data), extra

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        with blaming("QuantizedWeight"):
            scalars.one_of("the pickle's format version", state[0], [_PICKLE_VERSION])
            *coding, data, extra = state[1:]
            self._hold(Coding(*coding), data, None if extra is None else extra.as_slice("f32"))

    def __repr__(self) -> str:
        return f"<QuantizedWeight {self.format}{list(self.shape)}>"
