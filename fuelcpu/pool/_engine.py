"""Executes bundles, through the dispatch table."""

import math
from functools import cache, lru_cache
from typing import Any

import numpy as np

from fuelcpu import ops
from fuelcpu._core import scalars
from fuelcpu._core.dtypes import Array, as_dtype
from fuelcpu._core.errors import FuelValueError, blaming
from fuelcpu._core.interop import as_array
from fuelcpu._core.storage import CpuStorageBytes
from fuelcpu.dispatch import Layout, Storage, default_table
from fuelcpu.pool._bundles import S2, S3S3D1, S4D2, Aggregate, BackProp, TransposeStats, decode, split
from fuelcpu.pool._fields import FLOAT_TAGS, BundleError, Dtype, Tag
from fuelcpu.pool._memory import PARTITIONS, REGISTERS, memories
from fuelcpu.pool._rules import Operand, check_rules, checked_place, operands

_LONGEST_WALK, _MOST_ELEMENTS = 2**24, 2**26
_READABLE = {
    **FLOAT_TAGS,
    **{Dtype[f"{sign}int{bits}"]: f"{sign or 'i'}{bits}" for sign in ("", "u") for bits in (8, 16, 32)},
}

_table, _layout = cache(default_table), lru_cache(256)(Layout)

Walk = tuple[Storage, dict[str, Any]]
"""A memory, and a kernel's parameters for a walk in it."""


@lru_cache(4096)
def _executable(raw: bytes, arch: int) -> tuple[Any, dict[str, Operand]]:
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
    return bundle, found


def _call(op: str, storages: list[Storage], params: dict[str, Any]) -> None:
    layouts = [_layout((len(x.bytes) // (4 if x.dtype == "f32" else 1),)) for x in storages]
    _table().lookup(op, [x.dtype for x in storages])(storages[:-1], storages[-1:], layouts, params)


def _stored(values: Array) -> Storage:
    return Storage(CpuStorageBytes.borrow(values), "f32")


class Engine:
    """The memories, registers and latches of one core. Everything starts at zero.

    `sbuf` and `psum` hold each partition's usable bytes, end to end. Level 50 has an empty `psum`.
    """

    __module__ = "fuelcpu.pool"

    def __init__(self, arch: int = 30) -> None:
        with blaming("Engine"):
            self._memories = memories(arch)
        self.arch = arch
        sizes = {name: PARTITIONS * memory.usable for name, memory in self._memories.items()}
        self.sbuf, self.psum = (CpuStorageBytes.alloc(sizes.get(name, 0)) for name in ("sbuf", "psum"))
        self.registers = [0] * REGISTERS
        self._latches: Array = np.zeros((0, 5), np.float32)

    def _window(self, memory: str, partition: int, offset: int, shape: tuple[int, ...], dtype: Any) -> Array:
        usable = self._memories[scalars.one_of("memory", memory, self._memories)].usable
        if not shape or dtype.hasobject or not dtype.itemsize:
            raise FuelValueError(f"the array is {dtype}{list(shape)}, expected numbers, [partitions, elements]")
        partition, offset, width = (
            scalars.size("partition", partition),
            scalars.size("offset", offset),
            math.prod(shape[1:]) * dtype.itemsize,
        )
        if partition + shape[0] > PARTITIONS or offset + width > usable:
            raise FuelValueError(
                f"the array ends at partition {partition + shape[0]} and byte {offset + width}, "
                f"expected at most {PARTITIONS} and {usable}"
            )
        whole: Array = getattr(self, memory).as_slice_mut("u8").reshape(PARTITIONS, usable)
        window: Array = whole[partition : partition + shape[0], offset : offset + width].view(dtype)
        return window.reshape(shape)

    def write(self, memory: str, partition: int, offset: int, array: Any) -> None:
        """Puts row i of `array` at byte `offset` of partition `partition` + i, in "sbuf" or "psum"."""
        with blaming("Engine.write"):
            array = as_array("array", array)
            window = self._window(memory, partition, offset, array.shape, array.dtype)
            # A copy for each large slice spares a dense copy of the whole.
            sliced = array.ndim == 3 and array[:, :1].nbytes >= 1 << 16
            for to, part in (
                zip(window.swapaxes(0, 1), array.swapaxes(0, 1), strict=True) if sliced else [(window, array)]
            ):
                ops.write_slice(to, part, (0,) * part.ndim)

    def read(self, memory: str, partition: int, offset: int, shape: Any, dtype: Any) -> Array:
        """A copy of what `write` would put there, for `shape` = (partitions, elements)."""
        with blaming("Engine.read"):
            return ops.contiguize(
                self._window(memory, partition, offset, scalars.sizes("shape", shape), as_dtype(dtype))
            )

    def run(self, program: Any) -> None:
        """Runs any number of bundles. All are validated before the first one runs.

        Only an address from a register, or a 0x65 with no load before it, can stop a program midway.
        """
        bundles = []
        index = 0
        try:
            for index, raw in enumerate(split(program)):  # noqa: B007
                bundles.append(_executable(raw, self.arch))
            for index, (bundle, found) in enumerate(bundles):  # noqa: B007
                self._execute(
                    bundle, {name: self._resolve(operand, bundle.channels) for name, operand in found.items()}
                )
        except BundleError as error:
            raise error.at(index) from None

    def _resolve(self, operand: Operand, channels: int) -> Walk:
        word, steps, nums = operand.walk
        if operand.register is not None:
            word = scalars.integer(f"registers[{operand.register}]", self.registers[operand.register])
        memory, partition, offset = checked_place(operand, word, channels, self.arch)
        spare = (1,) * (4 - len(nums))
        where = {"partition_bytes": memory.usable, "offset": partition * memory.usable + offset}
        walk = {"dtype": _READABLE[Dtype(operand.dtype)], "steps": steps + spare, "nums": nums + spare, **where}
        return Storage(getattr(self, memory.name), "u8"), walk

    def _execute(self, bundle: Any, walks: dict[str, Walk]) -> None:
        lanes = bundle.channels

        def compute(op: str, sources: list[str], given: list[Array], count: int = 0, **params: Any) -> Array:
            results = np.empty((lanes, count or math.prod(walks[sources[0]][1]["nums"])), np.float32)
            params |= {key: walks[name][1] for key, name in zip(("x", "dy"), sources, strict=False)}
            _call(
                op, [*(walks[name][0] for name in sources), *map(_stored, [*given, results])], params | {"lanes": lanes}
            )
            return results

        def load(name: str) -> Array:
            return compute("bundle_load", [name], [])

        if isinstance(bundle, S2):
            loaded = [load(name) for name in ("mean", "scale", "src") if name in walks]
            self._latches = np.concatenate([np.full((lanes, 1), bundle.n, np.float32), *loaded], 1)
            return
        if isinstance(bundle, Aggregate):
            results = compute("bn_aggregate", ["src"], [], 2)
        elif isinstance(bundle, S4D2):
            counts = {"even_count": bundle.even_count, "odd_count": bundle.odd_count}
            results = compute("bn_stats", ["src"], [], 6, transposed=isinstance(bundle, TransposeStats), **counts)
        elif isinstance(bundle, S3S3D1):
            results = compute("bn_gradient_sums", ["x", "dy"], [np.stack([load("mean"), load("inv_std")])], 3)
        else:
            assert isinstance(bundle, BackProp)
            if len(self._latches) < lanes:
                raise BundleError(
                    "params_loaded", "channels", f"is {lanes}, expected at most the {len(self._latches)} loaded"
                )
            results = compute("bn_backprop", ["x", "dy"], [self._latches[:lanes]])
        _call("bundle_store", [_stored(results), walks["dst"][0]], {"lanes": lanes, "x": walks["dst"][1]})
