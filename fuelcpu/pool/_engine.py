"""Executes bundles."""

import math
from typing import Any

import numpy as np

from fuelcpu import ops
from fuelcpu._core import native, scalars
from fuelcpu._core.dtypes import Array, as_dtype
from fuelcpu._core.errors import FuelValueError, error_prefix
from fuelcpu._core.interop import as_array
from fuelcpu._core.storage import CpuStorageBytes
from fuelcpu.pool._bundles import BackProp, split
from fuelcpu.pool._calls import BundleCalls, Loan, executable, plan_bundle
from fuelcpu.pool._fields import BundleError
from fuelcpu.pool._memory import PARTITIONS, REGISTERS, memories


def _invoke(packet: bytes, *operands: Any) -> None:
    if failure := native.invoke(packet, *operands):
        raise native.error_from(failure, ["an operand"] * len(operands))


class Engine:
    """Simulates one core: its memories, registers and latches, which all start at zero.

    `sbuf` and `psum` hold each partition's usable bytes, end to end. Level 50 has an empty `psum`.
    """

    def __init__(self, arch: int = 30) -> None:
        with error_prefix("Engine"):
            self._memories = memories(arch)
        self.arch = arch
        sizes = {name: PARTITIONS * memory.usable for name, memory in self._memories.items()}
        self.sbuf, self.psum = (CpuStorageBytes.alloc(sizes.get(name, 0)) for name in ("sbuf", "psum"))
        self.registers = [0] * REGISTERS
        self._latches: Array = np.zeros((0, 5), np.float32)
        self._loans: dict[Loan, Array] = {}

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
        with error_prefix("Engine.write"):
            array = as_array("array", array)
            window = self._window(memory, partition, offset, array.shape, array.dtype)
            ops.write_slice(window, array, (0,) * array.ndim)

    def read(self, memory: str, partition: int, offset: int, shape: Any, dtype: Any) -> Array:
        """Returns a copy of a region of memory, laid out as for `write`. `shape` is (partitions, elements)."""
        with error_prefix("Engine.read"):
            return ops.contiguize(
                self._window(memory, partition, offset, scalars.sizes("shape", shape), as_dtype(dtype))
            )

    def run(self, program: Any) -> None:
        """Runs any number of bundles. All are validated before the first one runs.

        Only an address from a register, or a 0x65 with no load before it, can stop a program midway.
        """
        bundles, loans = [], tuple(self._loans)
        buffers: dict[str | int, Any] = {"sbuf": self.sbuf.bytes_mut(), "psum": self.psum.bytes_mut()}
        buffers |= {loan.offset: array for loan, array in self._loans.items()}
        index = 0
        try:
            for index, raw in enumerate(split(program)):  # noqa: B007
                bundles.append((raw, executable(raw, self.arch)))
            for index, (raw, (bundle, _, registers)) in enumerate(bundles):  # noqa: B007
                words = tuple([scalars.integer(f"registers[{at}]", self.registers[at]) for at in registers])
                self._execute(bundle, plan_bundle(raw, self.arch, words, loans), buffers)
        except BundleError as error:
            raise error.at(index) from None

    def _execute(self, bundle: Any, calls: BundleCalls, buffers: dict[str | int, Any]) -> None:
        lanes, given = bundle.channels, []
        if not (calls.compute and calls.store):
            loaded = [np.empty((lanes, load.length), np.float32) for load in calls.loads]
            for load, values in zip(calls.loads, loaded, strict=True):
                _invoke(load.packet, buffers[load.memories[0]], values)
            self._latches = np.concatenate([np.full((lanes, 1), bundle.n, np.float32), *loaded], 1)
            return
        if calls.loads:
            given = [np.empty((len(calls.loads), lanes), np.float32)]
            for at, load in enumerate(calls.loads):
                _invoke(load.packet, buffers[load.memories[0]], given[0][at])
        elif isinstance(bundle, BackProp):
            if len(self._latches) < lanes:
                raise BundleError(
                    "params_loaded", "channels", f"is {lanes}, expected at most the {len(self._latches)} loaded"
                )
            given = [self._latches[:lanes]]
        packet, sources, count = calls.compute
        destination = buffers[calls.store.memories[0]]
        results = destination if calls.fills_loan else np.empty((lanes, count), np.float32)
        _invoke(packet, *[buffers[name] for name in sources], *given, results)
        if not calls.fills_loan:
            _invoke(calls.store.packet, results, destination)
