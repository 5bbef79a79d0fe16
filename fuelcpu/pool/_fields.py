"""The kinds of field in a bundle. Each kind converts its values to and from bits, and to and from text."""

import math
import re
import struct
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from fuelcpu._core import scalars
from fuelcpu._core.errors import FuelTypeError, FuelValueError


class BundleError(FuelValueError):
    """Raised when `field` of a program's bundle number `index` breaks `rule`. A lone bundle has index 0."""

    def __init__(self, rule: str, field: str, detail: str, index: int = 0) -> None:
        super().__init__(f"bundle {index}: {rule}: {field} {detail}")
        self.rule, self.field, self.detail, self.index = rule, field, detail, index

    def __reduce__(self) -> tuple[Any, ...]:
        return BundleError, (self.rule, self.field, self.detail, self.index)

    def at(self, index: int) -> "BundleError":
        """Returns a copy of the error, for the bundle at this index of a program."""
        return BundleError(self.rule, self.field, self.detail, index)


class Dtype(IntEnum):
    """The codes by which a bundle's dtype fields name element types."""

    invalid, uint64, int8, uint8, int16, uint16, bf16, fp16 = range(8)
    int32, uint32, fp32, fp32r, int64, fp8_e3m4, fp8_e4m3, fp8_e5m2 = range(8, 16)


TAG_BYTES = (1, 8, 1, 1, 2, 2, 2, 2, 4, 4, 4, 4, 8, 1, 1, 1)
FLOAT_TAGS = {Dtype.bf16: "bf16", Dtype.fp16: "f16", Dtype.fp32: "f32"}


class Descriptor(NamedTuple):
    """Where a tensor lies: an address word, and a strided walk that is the same in each partition.

    `nums` are the sizes and `steps` the strides in elements. Dimension 0 is the fastest.
    """

    address: int
    steps: tuple[int, ...]
    nums: tuple[int, ...]

    @property
    def elements(self) -> int:
        """The number of elements that the walk visits in each partition."""
        return math.prod(self.nums)


@dataclass(frozen=True)
class Integer:
    """An unsigned field of `bits` bits, which starts at bit `shift` of byte `offset`. The other kinds extend it."""

    offset: int
    bits: int = 8
    shift: int = 0

    @property
    def start(self) -> int:
        return 8 * self.offset + self.shift

    def to_bits(self, name: str, value: Any) -> int:
        return scalars.integer(name, value, 0, 2**self.bits - 1)

    def from_bits(self, bits: int) -> Any:
        return bits

    def show(self, value: Any) -> str:
        return f"{value:#x}" if self.bits > 8 else str(value)

    def parse(self, text: str) -> Any:
        return int(text, 0)


class Tag(Integer):
    def from_bits(self, bits: int) -> Any:
        return Dtype(bits) if bits < len(Dtype) else bits

    def show(self, value: Any) -> str:
        return Dtype(value).name if value < len(Dtype) else str(value)

    def parse(self, text: str) -> Any:
        return Dtype[text] if text in Dtype.__members__ else int(text, 0)


class _NotANumber(float):
    """A NaN that remembers its original bits, which a conversion between float types could change."""

    bits = 0x7FC00000


class Real(Integer):
    def to_bits(self, name: str, value: Any) -> int:
        try:
            return getattr(value, "bits", 0) or int.from_bytes(struct.pack("<f", scalars.real(name, value)), "little")
        except OverflowError:
            raise FuelValueError(f"{name} is {value}, expected a number that fits fp32") from None

    def from_bits(self, bits: int) -> Any:
        (value,) = struct.unpack("<f", bits.to_bytes(4, "little"))
        if math.isnan(value):
            value = _NotANumber(value)
            value.bits = bits
        return value

    def show(self, value: Any) -> str:
        return f"{value:.9g}" if value == value else f"{self.to_bits('', value):#x}"

    def parse(self, text: str) -> Any:
        return self.from_bits(int(text, 16)) if text.startswith("0x") else float(text)


class Walk(Integer):
    """A field that holds a `Descriptor`. The field's width determines the rank."""

    @property
    def rank(self) -> int:
        return self.bits // 32 - 1

    def to_bits(self, name: str, value: Any) -> int:
        if not isinstance(value, Descriptor):
            raise FuelTypeError(f"{name} is {value!r}, expected a Descriptor")
        words = [scalars.integer(f"{name}.address", value.address, 0, 2**32 - 1)]
        for part, low in (("steps", -(2**15)), ("nums", 0)):
            items = scalars.sequence(f"{name}.{part}", getattr(value, part), self.rank)
            words += [scalars.integer(f"{name}.{part}", item, low, low + 2**16 - 1) for item in items]
        return int.from_bytes(struct.pack(f"<I{self.rank}h{self.rank}H", *words), "little")

    def from_bits(self, bits: int) -> Any:
        words = struct.unpack(f"<I{self.rank}h{self.rank}H", bits.to_bytes(self.bits // 8, "little"))
        return Descriptor(words[0], words[1 : 1 + self.rank], words[1 + self.rank :])

    def show(self, value: Any) -> str:
        return f"{value.address:#x}[{','.join(f'{n}*{s}' for s, n in zip(value.steps, value.nums, strict=True))}]"

    def parse(self, text: str) -> Any:
        if not (found := re.fullmatch(r"(\w+)\[(.*)\]", text)):
            raise ValueError("expected ADDRESS[NUM*STEP,...]")
        nums, steps = zip(*([int(x, 0) for x in pair.split("*")] for pair in found[2].split(",")), strict=True)
        spare = (1,) * (self.rank - len(nums))
        return Descriptor(int(found[1], 0), steps + spare, nums + spare)


def walk(offset: int, rank: int) -> Walk:
    return Walk(offset, 32 + 32 * rank)
