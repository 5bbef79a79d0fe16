"""The geometry of SBUF and PSUM, and address words."""

from typing import Any, NamedTuple

from fuelcpu._core import scalars
from fuelcpu._core.errors import error_prefix
from fuelcpu._core.native import lib

PARTITIONS: int = lib.FC_PARTITIONS
REGISTERS, REGISTER_MARK = 64, 0x80000000


class Memory(NamedTuple):
    name: str
    base: int
    stride: int
    """The difference between the addresses of consecutive partitions."""
    usable: int


class Place(NamedTuple):
    memory: Memory
    partition: int
    offset: int


_PSUM = Memory("psum", 0x2000000, 0x8000, 16 << 10)
_MEMORIES = {
    **{arch: (Memory("sbuf", 0, 0x40000, size << 10), _PSUM) for arch, size in ((20, 192), (30, 224), (40, 256))},
    50: (Memory("sbuf", 0, 0x100000, 512 << 10),),
}


def memories(arch: Any) -> dict[str, Memory]:
    return {memory.name: memory for memory in _MEMORIES[scalars.one_of("arch", arch, _MEMORIES)]}


def locate(word: int, arch: int) -> Place | None:
    for memory in _MEMORIES[arch]:
        if 0 <= word - memory.base < PARTITIONS * memory.stride:
            return Place(memory, *divmod(word - memory.base, memory.stride))
    return None


def address(memory: str, partition: int, offset: int, arch: int = 30) -> int:
    """Returns the address word of byte `offset` in a partition of "sbuf" or "psum"."""
    with error_prefix("address"):
        found = memories(arch)[scalars.one_of("memory", memory, memories(arch))]
        start = found.base + found.stride * scalars.integer("partition", partition, 0, PARTITIONS - 1)
        return start + scalars.integer("offset", offset, 0, found.usable - 1)


def through_register(register: int) -> int:
    """Returns the address word that makes a descriptor take its address from this register."""
    return REGISTER_MARK + scalars.integer("through_register: register", register, 0, REGISTERS - 1)
