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
    name: str
    multiply: Routine
    pack: Routine | None
    """None where packing only transposes each array into panels."""
    encode: Routine | None = None
    decode: Routine | None = None
    """None for both where a code is a float of type `element`, times one scale."""
    element: str = "u8"
    code_bits: int = 0
    """0 for a row of `BLOCK_FORMATS` in C, which has its geometry."""
    extras: tuple[str, ...] = ()
    """What errors call the f32 arrays beside the codes, which hold a scale for each block or each row."""
    activation_block: int = 0
    """Its product quantises the activations to 8 bits, in blocks of this size, or of a WHOLE_ROW."""
    spelling: str = ""
    """In its byte kernel's name, if it has one."""
    rows: Routine | None = None
    """Reads codes back from what its own `pack` made."""
    only_read: bool = False
    """`quantize` does not make it."""
    has_zero_points: bool = False
    """Each block's zero point follows its scale, in the same array."""

    @property
    def has_block_size(self) -> bool:
        """Whether it is blockwise: the blocks' size is chosen for each weight, and their scales lie apart."""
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
    return format._replace(only_read=True, spelling="")


def _blockwise(name: str, bits: int, has_zero_points: bool = False) -> WeightFormat:
    used = routines.BLOCKWISE_MATMUL, None, routines.NF4_QUANTIZE, routines.BLOCKWISE_DEQUANTIZE
    extras = ("absmax" if name == "nf4" else "block_scales",)
    return WeightFormat(name, *used, "u8", bits, extras, only_read=name != "nf4", has_zero_points=has_zero_points)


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
QUANTIZABLE = {format.name: format for format in _ROWS if not format.only_read}
DENSE = WeightFormat("", routines.MATMUL, routines.PACK)


def format_name(name: str, value: Any, choices: Collection[str] = GGML_FORMATS) -> str:
    """Checks a format in any letter case and either spelling."""
    spelled = {format.spelling: format.name for format in GGML_FORMATS.values() if format.spelling}
    return scalars.one_of(name, spelled.get(value.lower(), value.lower()) if isinstance(value, str) else value, choices)


def precision_name(value: Any) -> str | None:
    """Checks a front end's `precision`."""
    return None if value is None else format_name("precision", value, ("bf16", *QUANTIZABLE))


class Coding(NamedTuple):
    """How one weight's bytes are to be read. A dense weight's format is None."""

    format: str | None
    shape: Shape
    block_size: int = 0
    scale: float = 0
    packed: bool = False
    no_specials: bool = False
    """Packing found no value that needs a slower path: an fp8 NaN, or a bf16 below 2**-50."""
    order: bytes = b""
    """If its columns are stored out of order, the one that each stands for, as int32."""
    rounding: str = "exact"
    """With "to_bf16" or "to_int16", a dense weight's panels are in that, and its products may round their input."""

    @property
    def kind(self) -> WeightFormat:
        return FORMATS[self.format] if self.format else DENSE

    @property
    def rows(self) -> int:
        """Of all the experts together, if it has some."""
        return math.prod(self.shape[:-1])

    def fields(self) -> Fields:
        """For its format's own routines."""
        sizes = {"block_size": self.block_size, "packed": self.packed, "n": self.rows, "k": self.shape[-1]}
        return sizes if self.kind.code_bits and not self.kind.has_block_size else {"format": self.format, **sizes}

    def row_extras(self) -> int:
        """The values that a row has in each of the extras."""
        if not self.kind.has_block_size:
            return 1
        return -(-self.shape[-1] // self.block_size) * (1 + self.kind.has_zero_points)

    def panel_width(self) -> int:
        """The rows of the weight in one packed panel."""
        return int(lib.fc_quantized_panel_width(getattr(lib, f"FC_BY_{self.kind.multiply.name.upper()}")))

    def panels(self) -> Shape:
        """The shape in bytes of what the format's own `pack` makes. A row of int8 is padded to whole words."""
        row_bytes = -(-self.shape[1] // 4) * 4 if self.kind.code_bits else self.row_bytes()
        return -(-self.shape[0] // self.panel_width()), row_bytes, self.panel_width()

    def row_bytes(self) -> int:
        """The bytes of codes that a row takes. It checks that k fits the format."""
        k, kind = self.shape[-1], self.kind
        if kind.name == "int16":
            return 4 * int(lib.fc_int16_words(k, scalars.integer("block_size", self.block_size, 1)))
        if kind.code_bits:
            block_size = scalars.integer("block_size", self.block_size, 1) if kind.has_block_size else 1
            size = math.lcm(8 // kind.code_bits, 1 if kind.only_read else block_size)
            width = size * kind.code_bits // 8
        else:
            code = getattr(lib, f"FC_{kind.name.upper()}")
            size, width = int(lib.fc_block_size(code)), int(lib.fc_block_bytes(code, self.packed))
        if k % size or (k == 0 and kind.has_block_size):
            raise FuelValueError(f"k is {k}, expected a {'positive ' * (k == 0)}multiple of {size} for {self.format}")
        return k // size * width
