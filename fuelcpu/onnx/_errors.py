"""The errors that a session raises. All but `Unsupported` are named as in ONNX Runtime."""

from fuelcpu._core.errors import FuelError


class NoSuchFile(FuelError, FileNotFoundError):
    """The model's file, or a file of its external data, does not exist."""


class InvalidProtobuf(FuelError):
    """The bytes are not an ONNX model: they may be damaged, cut short, or a Git LFS pointer."""


class InvalidGraph(FuelError):
    """The model breaks the rules of ONNX, or exceeds one of fuelcpu's limits."""


class Unsupported(FuelError, NotImplementedError):
    """The model needs ops, attributes or types that fuelcpu lacks."""


class InvalidArgument(FuelError):
    """The inputs do not suit the model: one is missing or unknown, or has a wrong type, size or index."""


class Fail(FuelError):
    """The run was stopped by `RunOptions.terminate`."""
