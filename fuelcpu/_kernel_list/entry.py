"""What an entry of the kernel list is made of."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, NamedTuple, TypeVar

from fuelcpu import _scalars
from fuelcpu._dtype_names import FLOATS, ITEM_BYTES
from fuelcpu._errors import FuelValueError
from fuelcpu._geometry import ACTIVATIONS, Fields, Shape

Key = tuple[str, ...]
Flops = Callable[[Sequence[Shape], Mapping[str, Any]], int]
_Preset = TypeVar("_Preset", bound=Callable[..., Fields])

# A preset's annotations say how each parameter is checked, and what the stub calls it.
Size = Annotated[int, _scalars.size, "int"]
Signed = Annotated[int, _scalars.integer, "int"]
Real = Annotated[float, _scalars.real, "float"]
Int32 = Annotated[int, _scalars.int32, "int"]
Bytes = Annotated[bytes, _scalars.raw_bytes, "bytes"]
Flag = Annotated[bool, _scalars.flag, "bool"]
Sizes = Annotated[Shape, _scalars.sizes, "Sequence[int]"]
ItemBytes = Annotated[int, _scalars.item_bytes, "int"]
Activation = Annotated[str | None, lambda name, value: _scalars.one_of(name, value, ACTIVATIONS), "str | None"]
Pairs = Annotated[tuple[Shape, ...], _scalars.size_pairs, "Sequence[Sequence[int]]"]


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
    """A key such as "T u32 T" for each dtype T."""
    return tuple(tuple(dtype if word == "T" else word for word in pattern.split()) for dtype in dtypes)


@dataclass(frozen=True)
class Kernel:
    op: str
    """The name in dispatch keys."""
    routine: str
    """The C function, with its `fc_<routine>_params` and `fc_check_<routine>`."""
    buffers: str
    """The buffers' names, with the output last. `x?` may be None, and `*x` is a list."""
    keys: tuple[Key, ...]
    """The dtypes of each dispatch key. With none, the kernel is only in `byte_kernels`."""
    preset: Callable[..., Fields]
    """From `Operands` and the kernel's parameters to the routine's. A `bytes` field becomes the slot of that name."""
    name: str | None = "{op}_{0}"
    """The name in `byte_kernels`, filled in from a key. None leaves the kernel to the dispatch table."""
    slots: str = ""
    """The routine's buffers where they differ from `buffers`. `-` is one that is absent."""
    implied: Callable[[Key, Sequence[Any]], Fields] = lambda key, layouts: {}
    """The parameters that a dispatch call takes from its key and layouts."""
    allocates: Callable[..., int] | None = None
    """From the parameters to the output's size, for a byte kernel that returns a new buffer."""
    works_in: str = "either"
    """The working type that the routine is compiled for. One that only moves bytes goes with "f32"."""
    flops: Flops = field(default=per_element(0))
    overhead_ns: int = 50
    max_ulp: float | None = None
    notes: str = ""

    @cached_property
    def parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.preset).parameters.values())[1:]

    def names(self) -> dict[str, Key]:
        """Where several keys share a name, it stands for the first."""
        named: dict[str, Key] = {}
        for key in (self.keys or [()]) if self.name else ():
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


def kernel(op: str, routine: str, buffers: str, keys: tuple[Key, ...], **details: Any) -> Callable[[_Preset], _Preset]:
    """Lists the decorated preset. `details` are the other fields of `Kernel`."""

    def add(preset: _Preset) -> _Preset:
        KERNELS.append(Kernel(op, routine, buffers, keys, preset, **details))
        return preset

    return add
