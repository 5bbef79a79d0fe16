"""A model's declared inputs, outputs and metadata, and the check of a call's inputs against the declarations."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fuelcpu._core.dtypes import Array
from fuelcpu._core.errors import FuelError
from fuelcpu._core.interop import as_array
from fuelcpu.onnx._errors import InvalidArgument
from fuelcpu.onnx._types import dtype_of, tensor_name


@dataclass(frozen=True)
class NodeArg:
    """Describes an input or an output. `shape` has a number for a fixed size, and a name or None for any other."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    """The names, descriptions, version and custom entries that are stored in a model's file."""

    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


def metadata_of(model: Any) -> ModelMetadata:
    entries, graph = {entry.key: entry.value for entry in model.metadata_props}, model.graph
    texts = model.producer_name, graph.name, graph.doc_string, model.domain, model.doc_string
    return ModelMetadata(*texts, model.model_version, entries)


def tensor_type_of(info: Any) -> Any:
    """Returns the tensor type of a ValueInfoProto that is a tensor or a sequence of tensors, and otherwise None."""
    kind = info.type.sequence_type.elem_type if info.type.HasField("sequence_type") else info.type
    return kind.tensor_type if kind.HasField("tensor_type") else None


class Declaration:
    """The name, dtype and shape that a model declares for one input or output."""

    def __init__(self, info: Any) -> None:
        tensor = tensor_type_of(info)
        self.name, self.is_sequence, self._code = info.name, info.type.HasField("sequence_type"), tensor.elem_type
        self.dtype, self.rank = dtype_of(self._code), len(tensor.shape.dim) if tensor.HasField("shape") else None
        self.shape = [
            dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
            for dim in tensor.shape.dim
        ]
        self._fixed = [(axis, size) for axis, size in enumerate(self.shape) if type(size) is int]

    def described(self) -> NodeArg:
        name = tensor_name(self._code)
        return NodeArg(
            self.name, f"seq({name})" if self.is_sequence else name, [] if self.is_sequence else self.shape[:]
        )

    def checked(self, given: Any) -> Any:
        """Checks an input, and returns it as a contiguous array, or a list of them for a sequence.

        Only Python's lists, tuples and numbers are converted to the declared dtype.
        """
        if not self.is_sequence:
            return self._tensor(given)
        if not isinstance(given, list | tuple):
            raise InvalidArgument(f"the input {self.name!r} is a {type(given).__name__}, expected a list of arrays")
        return [*map(self._tensor, given)]

    def _tensor(self, x: Any) -> Array:
        if type(x) is not np.ndarray:
            try:
                x = np.array(x, self.dtype) if isinstance(x, list | tuple | int | float) else as_array("it", x)
            except (FuelError, TypeError, ValueError, OverflowError) as error:
                raise InvalidArgument(f"the input {self.name!r} is no array of {self.dtype}: {error}") from None
        if x.dtype != self.dtype:
            raise InvalidArgument(f"the input {self.name!r} has dtype {x.dtype}, expected {self.dtype}")
        shape = x.shape
        if self.rank is not None and len(shape) != self.rank:
            raise self._shape_error(x)
        for axis, size in self._fixed:
            if shape[axis] != size:
                raise self._shape_error(x)
        return np.asarray(x, order="C")

    def _shape_error(self, x: Array) -> InvalidArgument:
        return InvalidArgument(f"the input {self.name!r} has shape {list(x.shape)}, expected {self.shape}")
