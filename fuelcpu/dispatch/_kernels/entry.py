"""What an entry of the kernel list is made of."""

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
    """What a preset may know of a call's buffers."""

    dtypes: Key
    buffers: Mapping[str, Any]

    @property
    def dtype(self) -> str:
        """The output's."""
        return self.dtypes[-1]

    def elements(self, name: str, item_bytes: int) -> int:
        """The number of elements in the buffer that sets a call's length."""
        count, rest = divmod(len(self.buffers[name]), item_bytes)
        if rest:
            raise FuelValueError(f"{name} holds {count * item_bytes + rest} bytes, expected a multiple of {item_bytes}")
        return count


def per_element(flops: int) -> Flops:
    """Counts the elements of the largest operand."""
    return lambda shapes, params: flops * max(map(math.prod, shapes))


def keys(pattern: str, dtypes: Iterable[str] = FLOATS) -> tuple[Key, ...]:
    """A key such as "T u32 T" for each dtype T. W is its working type."""
    return tuple(tuple({"T": x, "W": working_type(x)}.get(word, word) for word in pattern.split()) for x in dtypes)


@dataclass(frozen=True, eq=False)
class Kernel:
    op: str
    """The name in dispatch keys."""
    routine: Routine
    buffers: str
    """The buffers' names, with the output last. `x?` may be None, and `*x` is a list."""
    keys: tuple[Key, ...]
    """The dtypes of each dispatch key. With none, the kernel is only in `byte_kernels`."""
    preset: Callable[..., Fields]
    """From `Operands` and the kernel's parameters to the routine's. A `bytes` field becomes the slot of that name."""
    name: str | None = "{op}_{0}"
    """The name in `byte_kernels`, filled in from a key. None leaves the kernel to the dispatch table."""
    slots: str = ""
    """The routine's buffers, where they are not `buffers` with its optional ones put in by name."""
    implied: Callable[[Key, Sequence[Any]], Fields] = lambda key, layouts: {}
    """The parameters that a dispatch call takes from its key and layouts."""
    allocates: Callable[..., int] | None = None
    """From the parameters to the output's size, for a byte kernel that returns a new buffer."""
    flops: Flops | None = None
    """From the shapes and the kernel's parameters, where the routine's count for each element will not do."""
    max_ulp: float | None = None
    notes: str = ""
    further: Key = ("W",)
    """The dtypes of its further outputs."""
    unnamed: int = 0
    """This many of the last keys have no byte kernel."""

    @cached_property
    def parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.preset).parameters.values())[1:]

    @cached_property
    def buffer_names(self) -> list[str]:
        return [word.strip("*?") for word in self.buffers.split()]

    @cached_property
    def further_outputs(self) -> list[str]:
        """Those that a dispatch call may add."""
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
        """Where several keys share a name, it stands for the first."""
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
    """Gives `preset(call, **params)` these parameters, by their annotations."""
    new, annotations = inspect.Parameter, {"call": Operands, **parameters}
    vars(preset)["__signature__"] = inspect.Signature(
        [new(name, new.POSITIONAL_OR_KEYWORD, annotation=kind) for name, kind in annotations.items()]
        + [new(name, new.KEYWORD_ONLY, default=0, annotation=kind) for name, kind in (optional or {}).items()]
    )
    return preset


def kernel(
    op: str, routine: Routine, buffers: str, keys: tuple[Key, ...], unnamed: tuple[Key, ...] = (), **details: Any
) -> Callable[[_Preset], _Preset]:
    """Lists the decorated preset. `details` are the other fields of `Kernel`."""

    def add(preset: _Preset) -> _Preset:
        KERNELS.append(Kernel(op, routine, buffers, keys + unnamed, preset, unnamed=len(unnamed), **details))
        return preset

    return add
