"""Builds bundles from the five instructions that a compiler emits, given tensors in place of bit fields."""

from collections.abc import Sequence
from enum import Enum
from typing import Any, NamedTuple

from fuelcpu._core import scalars
from fuelcpu._core.errors import FuelValueError, error_prefix
from fuelcpu.pool._bundles import (
    Aggregate,
    BackProp,
    Bundle,
    GradAccumulate,
    GradAccumulate2,
    ParamLoad,
    ParamLoad2,
    Stats,
    TransposeStats,
    places,
)
from fuelcpu.pool._fields import FLOAT_TAGS, BundleError, Descriptor, Dtype, Walk
from fuelcpu.pool._memory import memories
from fuelcpu.pool._rules import BY_REGISTER, validate


class Mode(Enum):
    """What an `Emitter` does with each instruction."""

    GENERATE_ISACODE = "check and write"
    RUN_ISA_CHECKS = "check only"
    COLLECT_OPCODES = "the set of opcodes only"


GENERATE_ISACODE, RUN_ISA_CHECKS, COLLECT_OPCODES = Mode

_TAGS = {**Dtype.__members__, **{name: tag for tag, name in FLOAT_TAGS.items()}}


class Tensor(NamedTuple):
    """A tensor operand: an address word, a dtype as a tag or a name, and its extent within each partition.

    `nums` are the sizes and `steps` the strides in elements, with the fastest dimension first. Without `steps`, the
    tensor is dense.
    """

    address: int
    dtype: int | str
    nums: Sequence[int]
    steps: Sequence[int] | None = None


class Coefficient(NamedTuple):
    """One element for each lane, at `address`, or at the address that `register` holds."""

    address: int | None = None
    dtype: int | str = "fp32"
    register: int | None = None
    offset_register: int | None = None


def _tag(dtype: Any) -> int:
    return _TAGS[scalars.one_of("dtype", dtype, _TAGS)] if isinstance(dtype, str) else scalars.size("dtype", dtype)


def _descriptor(name: str, tensor: Tensor, rank: int) -> Descriptor:
    """Converts a tensor to a descriptor of `rank` dimensions, dropping those of size 1 and then padding with such."""
    nums, dense = scalars.sizes(f"{name}.nums", tensor.nums), [1]
    for num in nums:
        dense.append(dense[-1] * num)
    steps = dense[:-1] if tensor.steps is None else scalars.sequence(f"{name}.steps", tensor.steps, len(nums))
    kept = [(step, num) for step, num in zip(steps, nums, strict=True) if num != 1]
    if len(kept) > rank:
        raise FuelValueError(f"{name} has {len(kept)} dimensions, expected at most {rank}")
    return Descriptor(tensor.address, *zip(*kept, *[(1, 1)] * (rank - len(kept)), strict=True))


def _pointer(kind: type[Bundle], name: str, given: Coefficient) -> dict[str, Any]:
    if given.offset_register is not None:
        raise FuelValueError(f"{name} has an offset register, expected none: a pointer field has no room for one")
    if (given.address is None) == (given.register is None):
        raise FuelValueError(f"{name} is {given}, expected either an address or a register")
    if given.register is not None and kind is GradAccumulate:
        raise FuelValueError(f"{name} is in a register, expected an address for opcode 0x63: ask for opcode=0x94")
    return {name: given.address} if given.register is None else {name: given.register, f"{name}_selector": BY_REGISTER}


def _build(kind: type[Bundle], **given: Any) -> Bundle:
    fields: dict[str, Any] = {}
    tags = {name: _tag(value.dtype) for name, value in given.items() if isinstance(value, Coefficient)}
    for name, value in given.items():
        if isinstance(place := places(kind)[name], Walk):
            field = "out_dtype" if name == "dst" else "in_dtype" if "in_dtype" in places(kind) else f"{name}_dtype"
            fields |= {name: _descriptor(name, value, place.rank), field: _tag(value.dtype)}
        else:
            fields |= _pointer(kind, name, value) if name in tags else {name: value}
    if len(set(tags.values())) > 1:
        raise FuelValueError(f"{' and '.join(tags)} have different dtypes, expected one: the bundle has a single tag")
    if kind is ParamLoad and tags["mean"] != Dtype.fp32:
        raise FuelValueError(f"mean has dtype {given['mean'].dtype}, expected fp32 for opcode 0x64")
    if "imm_dtype" in places(kind):
        fields["imm_dtype"] = tags["mean"]
    if kind in (Stats, TransposeStats):
        fields |= {"even_count": (fields["src"].elements + 1) // 2, "odd_count": fields["src"].elements // 2}
    return kind(**fields)


class Emitter:
    """Builds a program, one instruction at a time. An instruction that raises leaves the emitter unchanged."""

    def __init__(self, arch: int = 30, mode: Mode = GENERATE_ISACODE) -> None:
        with error_prefix("Emitter"):
            memories(arch)
            self.arch, self.mode = arch, scalars.one_of("mode", mode, list(Mode))
        self.opcodes: set[int] = set()
        self._bundles: list[bytes] = []

    @property
    def program(self) -> bytes:
        """The bundles emitted so far, as bytes. It is empty unless the mode is GENERATE_ISACODE."""
        return b"".join(self._bundles)

    def _emit(self, instruction: str, *bundles: tuple[type[Bundle], dict[str, Any]]) -> None:
        encoded: list[bytes] = []
        for kind, given in bundles if self.mode is not COLLECT_OPCODES else ():
            with error_prefix(instruction):
                raw = _build(kind, **given).encode()
            try:
                validate(raw, self.arch)
            except BundleError as error:
                raise error.at(len(self._bundles) + len(encoded)) from None
            encoded.append(raw)
        self.opcodes |= {kind.opcode for kind, _ in bundles}
        self._bundles += encoded * (self.mode is GENERATE_ISACODE)

    def stats(self, src: Tensor, dst: Tensor, channels: int, transposed: bool = False) -> None:
        """Emits `Stats`, or `TransposeStats` if `transposed`, which writes six values for each channel.

        They are the count, mean and sum of squared deviations of its even elements, and then of its odd ones.
        """
        self._emit("stats", (TransposeStats if transposed else Stats, {"src": src, "dst": dst, "channels": channels}))

    def aggregate(self, src: Tensor, dst: Tensor, channels: int) -> None:
        """Emits `Aggregate`, which merges triples from `stats` into the mean and the population variance."""
        self._emit("aggregate", (Aggregate, {"src": src, "dst": dst, "channels": channels}))

    def gradients(
        self,
        x: Tensor,
        dy: Tensor,
        mean: Coefficient,
        inv_std: Coefficient,
        dst: Tensor,
        channels: int,
        opcode: int | None = None,
    ) -> None:
        """Emits `GradAccumulate` (0x63) below level 50, or else `GradAccumulate2` (0x94). `opcode` overrides that."""
        newer = scalars.one_of("gradients: opcode", opcode, (None, 0x63, 0x94)) == 0x94 if opcode else self.arch >= 50
        given = {"x": x, "dy": dy, "mean": mean, "inv_std": inv_std, "dst": dst, "channels": channels}
        self._emit("gradients", (GradAccumulate2 if newer else GradAccumulate, given))

    def backprop(
        self, x: Tensor, dy: Tensor, dst: Tensor, src: Tensor, mean: Coefficient, n: float, channels: int
    ) -> None:
        """Emits `ParamLoad` (0x64) and then `BackProp` (0x65). `src` holds [scale, A, Bc]."""
        load = {"src": src, "mean": mean, "n": n, "channels": channels}
        self._emit("backprop", (ParamLoad, load), (BackProp, {"x": x, "dy": dy, "dst": dst, "channels": channels}))

    def backprop2(
        self,
        x: Tensor,
        dy: Tensor,
        dst: Tensor,
        src: Tensor,
        scale: Coefficient,
        mean: Coefficient,
        n: float,
        channels: int,
    ) -> None:
        """Emits `ParamLoad2` (0x8E) and then `BackProp` (0x65). `src` holds [A, Bc]."""
        load = {"src": src, "scale": scale, "mean": mean, "n": n, "channels": channels}
        self._emit("backprop2", (ParamLoad2, load), (BackProp, {"x": x, "dy": dy, "dst": dst, "channels": channels}))
