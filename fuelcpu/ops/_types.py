"""The types of ops' parameters. Each annotation also gives its parameter a role, which `OpDef` reads."""

from collections.abc import Sequence
from typing import Annotated, Any, Protocol, SupportsIndex, TypeAlias

import numpy as np

from fuelcpu._core.dtypes import Array


class Tensor(Protocol):
    """An array, or a CPU tensor of PyTorch or JAX."""

    def __dlpack_device__(self) -> Any: ...


def is_several(lengths: Any) -> bool:
    return type(lengths) in (list, tuple) or getattr(lengths, "ndim", 0) != 0


Operand: TypeAlias = Annotated[Tensor | np.generic | Sequence[Any] | float, "read"]
Operands: TypeAlias = Annotated[Sequence[Operand], "several"]
Indices: TypeAlias = Annotated[Tensor | np.generic | Sequence[Any] | int, "indices"]
Mask: TypeAlias = Annotated[Tensor | np.generic | Sequence[Any] | int, "mask"]
Destination: TypeAlias = Annotated[Tensor, "written"]
Out: TypeAlias = Tensor | None

# A compiled plan can read these when it runs.
Position: TypeAlias = Annotated[SupportsIndex, "position"]
Positions: TypeAlias = Annotated[Sequence[SupportsIndex], "position"]
# A single length is treated as a position, and several as indices.
Lengths: TypeAlias = Annotated[SupportsIndex | Tensor | Sequence[int], "lengths"]

DtypeLike: TypeAlias = str | type | np.dtype[Any]
Sizes: TypeAlias = Sequence[int] | Array
Pair: TypeAlias = int | Sizes
Padding: TypeAlias = Sequence[Sequence[int]] | Array
