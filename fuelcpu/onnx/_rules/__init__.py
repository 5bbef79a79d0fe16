"""The rule for each op, by family. Importing a family enters its rules in the table."""

from fuelcpu.onnx._rules import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    control,
    convolution,
    fused,
    indexing,
    norms,
    on_host,
    pooling,
    products,
    quantised,
    random,
    recurrent,
    reductions,
    resampling,
    sequences,
    shapes,
    views,
)  # fmt: skip
from fuelcpu.onnx._rules.table import RULES

__all__ = ["RULES"]
