"""ONNX Runtime's options and queries. Those that tune its own machinery are accepted, and change nothing."""

from dataclasses import dataclass, field
from enum import IntEnum

PROVIDER = "CPUExecutionProvider"


class GraphOptimizationLevel(IntEnum):
    """ORT_DISABLE_ALL turns off the compiler's rewrites, such as fusion. The other levels are all the same."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    """Has no effect: steps always run in order, each on all of the session's threads."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass
class SessionOptions:
    """Options for an `InferenceSession`. Only two have an effect.

    `intra_op_num_threads` is the session's thread count, where 0 stands for the process's. `graph_optimization_level`
    can turn off the compiler's rewrites.
    """

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    _entries: dict[str, str] = field(default_factory=dict, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Stores a configuration entry, which has no effect."""
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        """Returns the value that `add_session_config_entry` stored for a key."""
        return self._entries[key]


@dataclass
class RunOptions:
    """Options for `InferenceSession.run`. Only `terminate` has an effect.

    Setting it, from any thread, stops a run before its next plan or the next iteration of its loop.
    """

    terminate: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    _entries: dict[str, str] = field(default_factory=dict, repr=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        """Stores a configuration entry, which has no effect. Memory arenas shrink without being asked."""
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        """Returns the value that `add_run_config_entry` stored for a key."""
        return self._entries[key]


def get_available_providers() -> list[str]:
    """Returns ["CPUExecutionProvider"], the only provider."""
    return [PROVIDER]


def get_all_providers() -> list[str]:
    """Returns ["CPUExecutionProvider"], the only provider."""
    return [PROVIDER]


def get_device() -> str:
    """Returns "CPU"."""
    return "CPU"


def disable_telemetry_events() -> None:
    """Does nothing, since fuelcpu has no telemetry."""


def set_default_logger_severity(level: int) -> None:
    """Does nothing, since fuelcpu keeps no log."""
