"""Encodes, validates and executes the batch-norm instructions of AWS NeuronCores' Pool engine.

A bundle is one 64-byte instruction, and a program is a sequence of bundles. They work on two memories, SBUF and PSUM,
of 128 partitions each. A bundle has a lane for each of its channels, and each lane works in its own partition. `arch`
is the level of the architecture: 20, 30, 40 or 50. See docs/pool.md.
"""

from fuelcpu._core.pickled_names import publish as _publish
from fuelcpu.pool._assembly import assemble, disassemble
from fuelcpu.pool._batch_norm import batch_norm, batch_norm_backward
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
    decode,
    decode_program,
)
from fuelcpu.pool._command import main
from fuelcpu.pool._emitter import COLLECT_OPCODES, GENERATE_ISACODE, RUN_ISA_CHECKS, Coefficient, Emitter, Mode, Tensor
from fuelcpu.pool._engine import Engine
from fuelcpu.pool._fields import BundleError, Descriptor, Dtype
from fuelcpu.pool._memory import Memory, address, through_register  # noqa: F401
from fuelcpu.pool._rules import validate

__all__ = [
    "COLLECT_OPCODES", "GENERATE_ISACODE", "RUN_ISA_CHECKS", "Aggregate", "BackProp", "Bundle", "BundleError",
    "Coefficient", "Descriptor", "Dtype", "Emitter", "Engine", "GradAccumulate", "GradAccumulate2", "Mode", "ParamLoad",
    "ParamLoad2", "Stats", "Tensor", "TransposeStats", "address", "assemble", "batch_norm", "batch_norm_backward",
    "decode", "decode_program", "disassemble", "main", "through_register", "validate",
]  # fmt: skip

_publish(__name__, [*__all__, "Memory"])  # An engine's pickle names its memories.
