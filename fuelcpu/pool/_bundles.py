"""A class for each of the eight opcodes. A field's position is declared once, for encoding, decoding and text."""

from dataclasses import MISSING, dataclass, field, fields
from typing import Any, ClassVar, dataclass_transform

from fuelcpu._core import scalars
from fuelcpu._core.errors import FuelValueError, error_prefix
from fuelcpu.pool._fields import BundleError, Descriptor, Integer, Real, Tag, walk

BUNDLE_BYTES = 64

OPCODES: dict[int, type["Bundle"]] = {}


def _at(place: Integer, default: Any = MISSING) -> Any:
    return field(default=default, metadata={"place": place})


@dataclass_transform(frozen_default=True, kw_only_default=True)
def _format(kind: Any) -> Any:
    if "opcode" in vars(kind):
        OPCODES[kind.opcode] = kind
    return dataclass(frozen=True, kw_only=True, eq=False)(kind)


def places(kind: Any) -> dict[str, Integer]:
    return {item.name: item.metadata["place"] for item in fields(kind) if item.metadata}


def _reserved_mask(kind: Any) -> int:
    used: int = sum(((1 << place.bits) - 1) << place.start for place in places(kind).values())
    return (1 << 8 * BUNDLE_BYTES) - 256 - used


@_format
class Bundle:
    """One 64-byte instruction. This base class has the header's fields. Bundles are equal if their bytes are."""

    opcode: ClassVar[int]
    inst_word_len: int = _at(Integer(0x01), 0x10)
    debug_cmd: int = _at(Integer(0x02), 0)
    debug_hint: int = _at(Integer(0x03), 0)
    wait_mode: int = _at(Integer(0x04), 0)
    wait_idx: int = _at(Integer(0x05), 0)
    update_mode: int = _at(Integer(0x06), 0)
    update_idx: int = _at(Integer(0x07), 0)
    sem_value: int = _at(Integer(0x08, 32), 0)
    reserved: int = 0
    """The bits that belong to no field, at their positions in the bundle read as one little-endian integer."""

    def encode(self) -> bytes:
        """Returns the 64 bytes, without validating them. A value that does not fit its field is an error."""
        kind = type(self)
        with error_prefix(kind.__name__):
            if (bits := scalars.integer("reserved", self.reserved, 0, 2**512)) & ~_reserved_mask(kind):
                raise FuelValueError(f"reserved is {bits:#x}, expected bits that belong to no field")
            bits += sum(place.to_bits(name, getattr(self, name)) << place.start for name, place in places(kind).items())
        return (bits + self.opcode).to_bytes(BUNDLE_BYTES, "little")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Bundle) and self.encode() == other.encode()

    def __hash__(self) -> int:
        return hash(self.encode())


@_format
class S4D2(Bundle):
    """The layout of the statistics bundles, with a 4-D source and a 2-D destination."""

    src: Descriptor = _at(walk(0x0C, 4))
    in_dtype: int = _at(Tag(0x20))
    out_dtype: int = _at(Tag(0x21))
    channels: int = _at(Integer(0x22))
    even_count: float = _at(Real(0x28, 32), 0.0)
    odd_count: float = _at(Real(0x2C, 32), 0.0)
    dst: Descriptor = _at(walk(0x30, 2))


@_format
class Stats(S4D2):
    """BatchNormStats2: [count, mean, count * variance] of the even elements, and then of the odd ones."""

    opcode = 0x61


@_format
class TransposeStats(S4D2):
    """TransposeBatchNormStats2: like `Stats`, but first transposes each block of 32 lanes by 32 elements."""

    opcode = 0x82


@_format
class Aggregate(S4D2):
    """BatchNormAggregate: merges the [count, mean, count * variance] triples of `Stats` into [mean, variance]."""

    opcode = 0x62


@_format
class S3S3D1(Bundle):
    """The layout of the gradient bundles, with two 3-D sources and a 1-D destination."""

    mean: int = _at(Integer(0x0C, 32))
    x: Descriptor = _at(walk(0x10, 3))
    dy: Descriptor = _at(walk(0x20, 3))
    dst: Descriptor = _at(walk(0x30, 1))
    inv_std: int = _at(Integer(0x38, 32))
    x_dtype: int = _at(Tag(0x3C, 4))
    dy_dtype: int = _at(Tag(0x3C, 4, 4))
    channels: int = _at(Integer(0x3F))


@_format
class GradAccumulate(S3S3D1):
    """BatchNormGradAccumulate: the sums of dy, t * inv_std and t, where t = (x - mean) * dy * inv_std."""

    opcode = 0x63
    imm_dtype: int = _at(Tag(0x3D))
    out_dtype: int = _at(Tag(0x3E))


@_format
class GradAccumulate2(S3S3D1):
    """BatchNormGradAccumulate2: like `GradAccumulate`, but its pointers may come from registers."""

    opcode = 0x94
    imm_dtype: int = _at(Tag(0x3D, 4))
    out_dtype: int = _at(Tag(0x3D, 4, 4))
    mean_selector: int = _at(Integer(0x3E, 4), 1)
    inv_std_selector: int = _at(Integer(0x3E, 4, 4), 1)


@_format
class S2(Bundle):
    """The layout of the bundles that load parameters, with one 2-D source."""

    n: float = _at(Real(0x1C, 32))
    src_dtype: int = _at(Tag(0x20))
    channels: int = _at(Integer(0x22))
    mean: int = _at(Integer(0x2C, 32))


@_format
class ParamLoad(S2):
    """BatchNormParamLoad: latches n, the mean, and [scale, A, Bc] from `src`, for a later `BackProp`."""

    opcode = 0x64
    src: Descriptor = _at(walk(0x10, 2))
    mean_selector: int = _at(Integer(0x30), 1)


@_format
class ParamLoad2(S2):
    """BatchNormParamLoad2: latches n, the mean, the scale, and [A, Bc] from `src`, for a later `BackProp`."""

    opcode = 0x8E
    src: Descriptor = _at(walk(0x0C, 2))
    imm_dtype: int = _at(Tag(0x21))
    scale: int = _at(Integer(0x28, 32))
    scale_selector: int = _at(Integer(0x30), 1)
    mean_selector: int = _at(Integer(0x31), 1)


@_format
class BackProp(Bundle):
    """BatchNormBackProp: dx = (dy * n - ((x - mean) * Bc + A)) * scale, with the values that the last load latched."""

    opcode = 0x65
    x_dtype: int = _at(Tag(0x0C, 4))
    dy_dtype: int = _at(Tag(0x0C, 4, 4))
    out_dtype: int = _at(Tag(0x0D))
    alu_op: int = _at(Integer(0x0E), 0)
    channels: int = _at(Integer(0x0F))
    x: Descriptor = _at(walk(0x10, 3))
    dy: Descriptor = _at(walk(0x20, 3))
    dst: Descriptor = _at(walk(0x30, 3))


def decode(raw: Any) -> Bundle:
    """Decodes any 64 bytes with a known opcode, without validating them. `encode` gives the same bytes back."""
    raw = scalars.raw_bytes("decode: raw", raw)
    if len(raw) != BUNDLE_BYTES:
        raise BundleError("known_opcode", "length", f"is {len(raw)} bytes, expected {BUNDLE_BYTES}")
    if not (kind := OPCODES.get(raw[0])):
        raise BundleError("known_opcode", "opcode", f"is {raw[0]:#04x}, expected one of {', '.join(map(hex, OPCODES))}")
    bits = int.from_bytes(raw, "little")
    values = {name: place.from_bits(bits >> place.start & 2**place.bits - 1) for name, place in places(kind).items()}
    return kind(**values, reserved=bits & _reserved_mask(kind))


def split(program: Any) -> list[bytes]:
    program = scalars.raw_bytes("program", program)
    return [program[at : at + BUNDLE_BYTES] for at in range(0, len(program), BUNDLE_BYTES)]


def decode_program(program: Any) -> list[Bundle]:
    """Decodes a program into a list of bundles, without validating them."""
    bundles: list[Bundle] = []
    try:
        for raw in split(program):
            bundles.append(decode(raw))
    except BundleError as error:
        raise error.at(len(bundles)) from None
    return bundles
