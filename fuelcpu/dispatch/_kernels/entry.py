"""`Kernel`, an entry of the kernel list, and the helpers that declare one."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, NamedTuple, TypeVar

from fuelcpu._core import scalars
from fuelcpu._core.dtypes import FLOATS, ITEM_BYTES, working_type
from fuelcpu._core.errors import FuelValueError
from fuelcpu._core.geometry import ACTIVATIONS, Fields, Shape
from fuelcpu._core.routines import Routine

Key = tuple[str, ...]
Flops = Callable[[Sequence[Shape], Mapping[str, Any]], int]
_Preset = TypeVar("_Preset", bound=Callable[..., Fields])

# A preset's annotations say how each parameter is checked, and what the stub calls it.
Size = Annotated[int, scalars.size, "int"]
Signed = Annotated[int, scalars.integer, "int"]
Real = Annotated[float, scalars.real, "float"]
Int32 = Annotated[int, scalars.int32, "int"]
Bytes = Annotated[bytes, scalars.raw_bytes, "bytes"]
Flag = Annotated[bool, scalars.flag, "bool"]
Sizes = Annotated[Shape, scalars.sizes, "Sequence[int]"]
ItemBytes = Annotated[int, scalars.item_bytes, "int"]
Activation = Annotated[str | None, lambda name, value: scalars.one_of(name, value, ACTIVATIONS), "str | None"]
Pairs = Annotated[tuple[Shape, ...], scalars.size_pairs, "Sequence[Sequence[int]]"]


class Operands(NamedTuple):
    """The dtypes and buffers of one call, which a preset gets as its first argument."""

    dtypes: Key
    buffers: Mapping[str, Any]

    @property
    def dtype(self) -> str:
        """The dtype of the output."""
        return self.dtypes[-1]

    def elements(self, name: str, item_bytes: int) -> int:
        """The number of elements in the buffer that sets a call's length."""
        count, rest = divmod(len(self.buffers[name]), item_bytes)
        if rest:
            raise FuelValueError(f"{name} holds {count * item_bytes + rest} bytes, expected a multiple of {item_bytes}")
        return count


def per_element(flops: int) -> Flops:
    """Returns a cost function that charges `flops` for each element of the largest operand."""
    return lambda shapes, params: flops * max(map(math.prod, shapes))


def keys(pattern: str, dtypes: Iterable[str] = FLOATS) -> tuple[Key, ...]:
    """Expands a pattern such as "T u32 T" into a key for each dtype T. W stands for T's working type."""
    return tuple(tuple({"T": x, "W": working_type(x)}.get(word, word) for word in pattern.split()) for x in dtypes)


@dataclass(frozen=True, eq=False)
class Kernel:
    """A preset of a C routine, which is exposed under dispatch keys, as byte kernels, or both."""

    op: str
    """The name in dispatch keys."""
    routine: Routine
    buffers: str
    """The buffers' names, with the output last. `x?` may be None, and `*x` is a list."""
    keys: tuple[Key, ...]
    """The dtypes of each dispatch key. With none, the kernel is only in `byte_kernels`."""
    preset: Callable[..., Fields]
    """Maps `Operands` and the kernel's parameters to the routine's. A `bytes` value is passed as a buffer."""
    name: str | None = "{op}_{0}"
    """The name in `byte_kernels`, filled in from a key. None leaves the kernel to the dispatch table."""
    slots: str = ""
    """The buffers to pass to the routine. By default they are `buffers`, with optional ones matched by name."""
    implied: Callable[[Key, Sequence[Any]], Fields] = lambda key, layouts: {}
    """The parameters that a dispatch call takes from its key and layouts."""
    allocates: Callable[..., int] | None = None
    """Computes the output's size from the parameters, for a byte kernel that returns a new buffer."""
    flops: Flops | None = None
    """Computes a call's flops from its shapes and parameters, if the routine's own count does not apply."""
    max_ulp: float | None = None
    notes: str = ""
    further: Key = ("W",)
    """The dtypes of the outputs after the first."""
    unnamed: int = 0
    """How many keys, at the end of `keys`, have no byte kernel."""

    @cached_property
    def parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.preset).parameters.values())[1:]

    @cached_property
    def buffer_names(self) -> list[str]:
        return [word.strip("*?") for word in self.buffers.split()]

    @cached_property
    def further_outputs(self) -> list[str]:
        """The names of the optional outputs that a dispatch call may pass after the first."""
        return [word[:-1] for word in self.routine.writes.split() if word.endswith("?")]

    @cached_property
    def routine_buffers(self) -> list[str]:
        reads = self.routine.reads.split()
        if self.slots or not reads or reads[0].startswith("*"):
            return self.slots.split() or self.buffer_names
        required = (name for name in self.buffer_names if f"{name}?" not in reads)
        return [*(word[:-1] if word.endswith("?") else next(required) for word in reads), *required]

    def __reduce__(self) -> tuple[Any, ...]:
        return _listed, (self.op,)

    def names(self) -> dict[str, Key]:
        """Maps each of its names in `byte_kernels` to a key. If several keys give one name, the first wins."""
        named: dict[str, Key] = {}
        for key in (self.keys[: len(self.keys) - self.unnamed] or [()]) if self.name else ():
            named.setdefault(str(self.name).format(*key, op=self.op), key)
        return named

    def public_signature(self) -> dict[str, str]:
        """The byte kernel's arguments, with their types as text. Keyword-only parameters are for dispatch."""
        kinds = {"?": "CpuStorageBytes | None", "*": "Sequence[CpuStorageBytes]"}
        signature = {
            word.strip("*?"): kinds.get(word[0], kinds.get(word[-1], "CpuStorageBytes"))
            for word in self.buffers.split()[: -1 if self.allocates else None]
        }
        positional = (parameter for parameter in self.parameters if parameter.kind != parameter.KEYWORD_ONLY)
        return signature | {parameter.name: parameter.annotation.__metadata__[1] for parameter in positional}

    def dispatch_implied(self, key: Key, layouts: Sequence[Any]) -> Fields:
        sized = any(parameter.name == "dtype_size" for parameter in self.parameters)
        return ({"dtype_size": ITEM_BYTES[key[-1]]} if sized else {}) | self.implied(key, layouts)


KERNELS: list[Kernel] = []


def _listed(op: str) -> Kernel:
    return next(kernel for kernel in KERNELS if kernel.op == op and kernel.keys)


def with_parameters(
    preset: Callable[..., Fields], parameters: Mapping[str, Any], optional: Mapping[str, Any] | None = None
) -> Callable[..., Fields]:
    """Gives `preset(call, **params)` an explicit signature. The mappings go from names to annotations."""
    new, annotations = inspect.Parameter, {"call": Operands, **parameters}
    vars(preset)["__signature__"] = inspect.Signature(
        [new(name, new.POSITIONAL_OR_KEYWORD, annotation=kind) for name, kind in annotations.items()]
        + [new(name, new.KEYWORD_ONLY, default=0, annotation=kind) for name, kind in (optional or {}).items()]
    )
    return preset


def kernel(
    op: str, routine: Routine, buffers: str, keys: tuple[Key, ...], unnamed: tuple[Key, ...] = (), **details: Any
) -> Callable[[_Preset], _Preset]:
    """Returns a decorator that adds a preset to `KERNELS`. `details` are the other fields of `Kernel`."""

    def add(preset: _Preset) -> _Preset:
        KERNELS.append(Kernel(op, routine, buffers, keys + unnamed, preset, unnamed=len(unnamed), **details))
        return preset

    return add
