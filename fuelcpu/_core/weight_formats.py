"""The formats of quantised weights, as data."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

from fuelcpu._core import routines, scalars
from fuelcpu._core.errors import FuelValueError
from fuelcpu._core.geometry import Fields, Shape
from fuelcpu._core.native import lib
from fuelcpu._core.routines import Routine

WHOLE_ROW = -1


class WeightFormat(NamedTuple):
    """Describes one format of weights: its geometry, and its routines to multiply, pack, encode and decode."""

    name: str
    multiply: Routine
    pack: Routine | None
    """The routine that packs a weight, or None if packing only transposes each array into panels."""
    encode: Routine | None = None
    decode: Routine | None = None
    """`encode` and `decode` are both None if each code is a float of type `element`, times one shared scale."""
    element: str = "u8"
    code_bits: int = 0
    """The bits in one code. This is 0 for a GGML format, whose geometry is in `BLOCK_FORMATS` in C."""
    extras: tuple[str, ...] = ()
    """The names, for error messages, of the f32 arrays beside the codes, with a scale for each block or row."""
    activation_block: int = 0
    """If nonzero, products quantise the activations to 8 bits, in blocks of this size or by WHOLE_ROW."""
    spelling: str = ""
    """How the format is spelled in the name of its byte kernel, or "" if it has none."""
    rows: Routine | None = None
    """The routine that reads rows of codes back from the output of `pack`."""
    load_only: bool = False
    """Whether the format can only be loaded, so that `quantize` cannot produce it."""
    has_zero_points: bool = False
    """Whether each block has a zero point, which follows the block's scale in the same array."""

    @property
    def has_block_size(self) -> bool:
        """Whether each weight chooses its own block size, and keeps the blocks' scales in a separate array."""
        return self.multiply is routines.BLOCKWISE_MATMUL

    @property
    def takes_residual(self) -> bool:
        return "residual?" in self.multiply.reads

    @property
    def takes_balance(self) -> bool:
        return "balance?" in self.multiply.reads


def _ggml(name: str, activation_block: int = 32, spelling: str = "") -> WeightFormat:
    used = routines.QMATMUL, routines.PACK_BLOCKS, routines.QUANTIZE, routines.DEQUANTIZE
    return WeightFormat(
        name, *used, activation_block=activation_block, spelling=spelling or name, rows=routines.PACKED_BLOCK_ROWS
    )


def _decoded_only(format: WeightFormat) -> WeightFormat:
    return format._replace(load_only=True, spelling="")


def _blockwise(name: str, bits: int, has_zero_points: bool = False) -> WeightFormat:
    used = routines.BLOCKWISE_MATMUL, None, routines.NF4_QUANTIZE, routines.BLOCKWISE_DEQUANTIZE
    extras = ("absmax" if name == "nf4" else "block_scales",)
    return WeightFormat(name, *used, "u8", bits, extras, load_only=name != "nf4", has_zero_points=has_zero_points)


_ROWS = [
    *map(_ggml, ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q8_1"]),
    _ggml("q2_k", 256, "q2k"),
    _ggml("q3_k", 256, "q3k"),
    _ggml("q4_k", 256, "q4_k_m"),
    _ggml("q5_k", 256, "q5k"),
    _ggml("q6_k", 256, "q6k"),
    *(_ggml(name)._replace(spelling="") for name in ("iq4_nl", "iq4_xs", "mxfp4")),
    *(_decoded_only(_ggml(name)) for name in ("nvfp4", "tq1_0", "tq2_0")),
    *(_blockwise(name, 4) for name in ("nf4", "fp4", "e2m1")),
    *(_blockwise(f"affine{bits}", bits, has_zero_points=True) for bits in (4, 8)),
    _blockwise("f8e4m3_blocks", 8),
    WeightFormat("f8e4m3", routines.MATMUL, routines.PACK, element="f8e4m3", code_bits=8),
    WeightFormat(
        "int8", routines.INT8_MATMUL, routines.INT8_PACK, routines.INT8_QUANTIZE, routines.INT8_DEQUANTIZE, "u8", 8,
        ("scales",), WHOLE_ROW, rows=routines.INT8_ROWS,
    ),
    WeightFormat("int16", routines.INT16_MATMUL, None, routines.INT16_QUANTIZE, routines.INT16_DEQUANTIZE, "i32", 16),
]  # fmt: skip
FORMATS = {format.name: format for format in _ROWS}
GGML_FORMATS = {format.name: format for format in _ROWS if not format.code_bits}
QUANTIZABLE = {format.name: format for format in _ROWS if not format.load_only}
DENSE = WeightFormat("", routines.MATMUL, routines.PACK)


def format_name(name: str, value: Any, choices: Collection[str] = GGML_FORMATS) -> str:
    """Checks a format's name and returns its standard form. Any letter case and the byte kernels' spelling work."""
    spelled = {format.spelling: format.name for format in GGML_FORMATS.values() if format.spelling}
    return scalars.one_of(name, spelled.get(value.lower(), value.lower()) if isinstance(value, str) else value, choices)


def precision_name(value: Any) -> str | None:
    """Checks a front end's `precision`."""
    return None if value is None else format_name("precision", value, ("bf16", *QUANTIZABLE))


class Coding(NamedTuple):
    """Describes how to interpret one weight's bytes. `format` is None for a weight that is not quantised."""

    format: str | None
    shape: Shape
    block_size: int = 0
    scale: float = 0
    packed: bool = False
    no_specials: bool = False
    """Whether packing found no value that needs a slower path: an fp8 NaN, or a bf16 below 2**-50."""
    order: bytes = b""
    """If the columns are stored permuted, the original index of each stored column, as int32 bytes."""
    rounding: str = "exact"
    """With "to_bf16" or "to_int16", a dense weight's panels have that type, and products may round their input too."""

    @property
    def kind(self) -> WeightFormat:
        return FORMATS[self.format] if self.format else DENSE

    @property
    def rows(self) -> int:
        """The number of rows, summed over the experts if the weight has several."""
        return math.prod(self.shape[:-1])

    def fields(self) -> Fields:
        """Builds the parameters that the format's own routines share."""
        sizes = {"block_size": self.block_size, "packed": self.packed, "n": self.rows, "k": self.shape[-1]}
        return sizes if self.kind.code_bits and not self.kind.has_block_size else {"format": self.format, **sizes}

    def row_extras(self) -> int:
        """Returns how many values one row has in each of the format's `extras` arrays."""
        if not self.kind.has_block_size:
            return 1
        return -(-self.shape[-1] // self.block_size) * (1 + self.kind.has_zero_points)

    def panel_width(self) -> int:
        """Returns how many rows of the weight one packed panel holds."""
        return int(lib.fc_quantized_panel_width(getattr(lib, f"FC_BY_{self.kind.multiply.name.upper()}")))

    def panels(self) -> Shape:
        """Returns the shape, in bytes, of the output of the format's `pack`. int8 rows are padded to whole words."""
        row_bytes = -(-self.shape[1] // 4) * 4 if self.kind.code_bits else self.row_bytes()
        return -(-self.shape[0] // self.panel_width()), row_bytes, self.panel_width()

    def row_bytes(self) -> int:
        """Returns the bytes of codes in one row. Raises if the row's length k does not fit the format."""
        k, kind = self.shape[-1], self.kind
        if kind.name == "int16":
            return 4 * int(lib.fc_int16_words(k, scalars.integer("block_size", self.block_size, 1)))
        if kind.code_bits:
            block_size = scalars.integer("block_size", self.block_size, 1) if kind.has_block_size else 1
            size = math.lcm(8 // kind.code_bits, 1 if kind.load_only else block_size)
            width = size * kind.code_bits // 8
        else:
            code = getattr(lib, f"FC_{kind.name.upper()}")
            size, width = int(lib.fc_block_size(code)), int(lib.fc_block_bytes(code, self.packed))
        if k % size or (k == 0 and kind.has_block_size):
            raise FuelValueError(f"k is {k}, expected a {'positive ' * (k == 0)}multiple of {size} for {self.format}")
        return k // size * width
