"""The errors of a session. But for `Unsupported`, they have the names of ONNX Runtime's."""

from fuelcpu._core.errors import FuelError


class NoSuchFile(FuelError, FileNotFoundError):
    """A model, or its external data, that is not there."""


class InvalidProtobuf(FuelError):
    """Bytes that are no model."""


class InvalidGraph(FuelError):
    """A model that breaks the rules of ONNX, or one of our limits."""


class Unsupported(FuelError, NotImplementedError):
    """Ops, attributes or types that we lack."""


class InvalidArgument(FuelError):
    """Inputs that the model does not take."""


class Fail(FuelError):
    """A run that was asked to stop."""
