"""Turns a bundle into calls of the C routines. The results are cached, since a program repeats its bundles."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

from fuelcpu._core import routines
from fuelcpu._core.geometry import Fields
from fuelcpu.pool._bundles import S2, S3S3D1, S4D2, Aggregate, TransposeStats, decode
from fuelcpu.pool._fields import FLOAT_TAGS, BundleError, Dtype, Tag
from fuelcpu.pool._rules import Operand, check_rules, checked_place, operands

_LONGEST_WALK, _MOST_ELEMENTS = 2**24, 2**26
_READABLE = {
    **FLOAT_TAGS,
    **{Dtype[f"{sign}int{bits}"]: f"{sign or 'i'}{bits}" for sign in ("", "u") for bits in (8, 16, 32)},
}


class Loan(NamedTuple):
    """A range of each SBUF partition that a caller's array stands in for, which avoids copying the array in and out."""

    offset: int
    size: int
    row_bytes: int


class PackedCall(NamedTuple):
    packet: bytes
    memories: tuple[str | int, ...]
    """Where each operand lies: the name of a memory, or the offset of a loan."""
    length: int
    """The number of results in each lane."""


class BundleCalls(NamedTuple):
    loads: list[PackedCall]
    compute: PackedCall | None
    store: PackedCall | None
    fills_loan: bool = False
    """Whether the results already have the layout of the lent destination, so that `store` can be skipped."""


@lru_cache(4096)
def executable(raw: bytes, arch: int) -> tuple[Any, dict[str, Operand], tuple[int, ...]]:
    """Decodes a bundle and checks that it can run. Returns it, its operands, and the registers that they name."""
    bundle: Any = decode(raw)
    check_rules(bundle, arch)
    found = operands(bundle)
    for name, walk, field, tag, *_ in found.values():
        if tag not in (FLOAT_TAGS if name == "dst" else _READABLE):
            raise BundleError("unsupported", field, f"is {Tag(0).show(tag)}, which is valid but is not executed")
        if walk.elements > min(_LONGEST_WALK, _MOST_ELEMENTS // bundle.channels):
            raise BundleError(
                "unsupported", name, f"is {walk.elements} elements, expected at most 2^24, and 2^26 in all"
            )
    return bundle, found, tuple(x.register for x in found.values() if x.register is not None)


def _walk(operand: Operand, word: int, lanes: int, arch: int, loans: tuple[Loan, ...]) -> tuple[str | int, Fields]:
    memory, partition, offset = checked_place(operand, word, lanes, arch)
    _, steps, nums = operand.walk
    spare = (1,) * (4 - len(nums))
    walk = {"dtype": _READABLE[Dtype(operand.dtype)], "steps": steps + spare, "nums": nums + spare}
    for loan in loans:
        if 0 <= offset - loan.offset < loan.size:
            return loan.offset, walk | {"partition_bytes": loan.row_bytes, "offset": offset - loan.offset}
    return memory.name, walk | {"partition_bytes": memory.usable, "offset": partition * memory.usable + offset}


@lru_cache(4096)
def plan_bundle(raw: bytes, arch: int, words: tuple[int, ...], loans: tuple[Loan, ...]) -> BundleCalls:
    """Plans a bundle's routine calls. `words` holds the values of the registers that the bundle names."""
    bundle, found, registers = executable(raw, arch)
    held = dict(zip(registers, words, strict=True))
    walks = {
        name: _walk(x, x.walk[0] if x.register is None else held[x.register], bundle.channels, arch, loans)
        for name, x in found.items()
    }

    def call(routine: routines.Routine, *names: str, count: int = 0, **fields: Any) -> PackedCall:
        fields |= {key: walks[name][1] for key, name in zip(("x", "dy"), names, strict=False)}
        packet = routine.packet(fields | {"lanes": bundle.channels})
        return PackedCall(packet, tuple(walks[name][0] for name in names), count or math.prod(fields["x"]["nums"]))

    def loads(*names: str) -> list[PackedCall]:
        return [call(routines.BUNDLE_LOAD, name) for name in names if name in walks]

    if isinstance(bundle, S2):
        return BundleCalls(loads("mean", "scale", "src"), None, None)
    store = call(routines.BUNDLE_STORE, "dst")
    if isinstance(bundle, Aggregate):
        return BundleCalls([], call(routines.BN_AGGREGATE, "src", count=2), store)
    if isinstance(bundle, S4D2):
        counts, transposed = [bundle.even_count, bundle.odd_count], isinstance(bundle, TransposeStats)
        return BundleCalls([], call(routines.BN_STATS, "src", count=6, counts=counts, transposed=transposed), store)
    if isinstance(bundle, S3S3D1):
        return BundleCalls(loads("mean", "inv_std"), call(routines.BN_GRADIENT_SUMS, "x", "dy", count=3), store)
    memory, dst = walks["dst"]
    fills = type(memory) is int and dst["dtype"] == "f32" and dst["partition_bytes"] == 4 * store.length
    return BundleCalls([], call(routines.BN_BACKPROP, "x", "dy"), store, fills)
