"""`InferenceSession`, which loads a model and runs it."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from fuelcpu._compiler import Settings
from fuelcpu._core import scalars
from fuelcpu._core.collector import collector_paused
from fuelcpu._core.errors import error_prefix
from fuelcpu._core.native import lib
from fuelcpu._core.runtime import get_num_threads, using_threads
from fuelcpu._core.weight_formats import precision_name
from fuelcpu._runtime import BoundProgram, Report, timed_steps
from fuelcpu.onnx._errors import InvalidArgument, Unsupported
from fuelcpu.onnx._files import read_model
from fuelcpu.onnx._interface import Declaration, ModelMetadata, NodeArg, metadata_of
from fuelcpu.onnx._options import PROVIDER, RunOptions, SessionOptions
from fuelcpu.onnx._reader import Reader
from fuelcpu.onnx._stages import Engine, RunContext

_DEFAULT_CONTEXT = RunContext()


class MissingInput(InvalidArgument, ValueError):
    """An input is missing. This is the one bad argument for which ONNX Runtime raises a ValueError."""


class Explanation(Report):
    """The report from `InferenceSession.explain`. Print it, or `save` it as an HTML page.

    Each of its graphs is one plan. The times of a plan that ran repeatedly, as a loop's body does, are summed.
    """

    _HOST = "NumPy"


@dataclass
class _PlanReport:
    role: str
    graph_break: str
    steps: list[Mapping[str, Any]]


class IOBinding:
    """A stub that binds nothing. Some libraries make an `IOBinding` and, on a CPU, never use it."""

    def __init__(self, session: "InferenceSession") -> None:
        pass

    def __getattr__(self, name: str) -> NoReturn:
        raise (AttributeError if name.startswith("_") else Unsupported)(f"IOBinding has no {name}: call `run`")


class InferenceSession:
    """Loads an ONNX model from a path or from bytes, to be run with `run`. Several threads may call it at once.

    `precision`, such as "int16", "int8" or "q4_k", narrows the weights as the PyTorch backend's option does. The model
    always runs on the CPU: any other provider gets a warning, and `provider_options` is ignored.
    """

    @collector_paused()
    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        precision: str | None = None,
    ) -> None:
        self._options = options = sess_options or SessionOptions()
        with error_prefix("InferenceSession"):
            threads = scalars.integer("intra_op_num_threads", options.intra_op_num_threads)
            settings = Settings(int(options.graph_optimization_level) != 0, precision_name(precision))
        self._threads = min(max(threads, 0), lib.FC_MAX_THREADS)
        names = (
            x if isinstance(x, str) else x[0] for x in ([providers] if isinstance(providers, str) else providers or ())
        )
        if others := [name for name in names if name != PROVIDER]:
            warnings.warn(f"fuelcpu has no {', '.join(others)}, so the model runs on the CPU", stacklevel=2)

        model, path = read_model(path_or_bytes)
        self._model_path, self._metadata = path and os.fspath(path_or_bytes), metadata_of(model)
        root = (reader := Reader(path)).read(model)
        self._defaults = {tensor.name for tensor in model.graph.initializer}
        inputs = {info.name: Declaration(info) for info in model.graph.input if info.name not in self._defaults}
        self._inputs = [*zip(root.inputs, inputs.values(), strict=True)]
        self._outputs = [*map(Declaration, model.graph.output)]
        self._output_values = {x.name: value for x, value in zip(self._outputs, root.outputs, strict=True)}
        self._repeats_outputs = len({*root.outputs}) < len(root.outputs)
        self._engine = Engine(path.name if path else "the model", reader, root, settings)
        self._first_stage = self._engine.stage(((root, 0),), self._scalar_inputs(self._engine.needs(((root, 0),))))
        for value, declared in self._inputs:
            if declared.rank is None:
                self._engine.mark_varying(value)
            self._engine.mark_varying(
                value, (axis for axis, size in enumerate(declared.shape) if type(size) is not int)
            )

    def _scalar_inputs(self, used: set[int]) -> list[int]:
        """Returns the inputs that are a single integer or flag.

        Such an input usually picks a branch or sets a size, so reading its value from the start saves a stage.
        """
        lone = [(value, x) for value, x in self._inputs if value in used and x.rank is not None and not x.is_sequence]
        return [value for value, x in lone if x.dtype.kind in ("iub" if not x.shape else "b" * (x.shape == [1]))]

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """Runs the model on the inputs in `input_feed`, which maps names to arrays.

        Returns a list of new arrays: the outputs in `output_names`, or all outputs if that is None or empty.
        """
        try:
            wanted = (
                [*map(self._output_values.__getitem__, output_names)] if output_names else self._engine.root.outputs
            )
        except KeyError as error:
            raise InvalidArgument(f"the model has no output {error}, only {[*self._output_values]}") from None
        results = self._results(input_feed, RunContext(run_options) if run_options else _DEFAULT_CONTEXT)
        if self._repeats_outputs:
            return [results[value].copy() for value in wanted]
        return [*map(results.__getitem__, wanted)]

    def _results(self, feed: Mapping[str, Any], run: RunContext) -> dict[int, Any]:
        try:
            values = {value: declared.checked(feed[declared.name]) for value, declared in self._inputs}
        except KeyError:
            missing = [x.name for _, x in self._inputs if x.name not in feed]
            raise MissingInput(f"the inputs {missing} are missing from {[*feed]}") from None
        if len(feed) > len(values):
            name = next(name for name in feed if all(name != x.name for _, x in self._inputs))
            why = (
                "it is an initializer, which fuelcpu holds constant"
                if name in self._defaults
                else "it has no such input"
            )
            raise InvalidArgument(f"the model does not take {name!r}: {why}")
        try:
            with using_threads(self._threads):
                return self._engine.run(self._first_stage, values, run)
        except InvalidArgument as error:  # A node's message has symbols, such as s0, in place of the open sizes.
            shapes = (f"{x.name} {list(values[value].shape)}" for value, x in self._inputs if not x.is_sequence)
            error.args = (f"{error}. The inputs are {', '.join(shapes)}",)
            raise

    def explain(self, input_feed: Mapping[str, Any]) -> Explanation:
        """Runs the model twice, and reports the steps of the second run."""
        reports: dict[Any, _PlanReport] = {}

        def observe(bound: BoundProgram, inputs: list[Any], end_reason: str) -> list[Any]:
            slots = bound.run(inputs, None, timing := bound.new_timing())
            steps = [*timed_steps("NumPy", bound, timing)]
            if (report := reports.setdefault(bound, _PlanReport("inference", end_reason, steps))).steps is not steps:
                report.steps[:] = (
                    {**total, **{name: total[name] + step[name] for name in ("seconds", "flops", "bytes")}}
                    for total, step in zip(report.steps, steps, strict=True)
                )
            return slots

        self._results(input_feed, _DEFAULT_CONTEXT)
        self._results(input_feed, RunContext(None, observe))
        return Explanation(self._engine.name, self._threads or get_num_threads(), [*reports.values()])

    def get_inputs(self) -> list[NodeArg]:
        """Describes the inputs that `run` needs. Initializers are not among them."""
        return [declared.described() for _, declared in self._inputs]

    def get_outputs(self) -> list[NodeArg]:
        """Describes the outputs, in the order that `run` returns them by default."""
        return [declared.described() for declared in self._outputs]

    def get_modelmeta(self) -> ModelMetadata:
        """Returns the metadata that is stored in the model's file."""
        return self._metadata

    def get_session_options(self) -> SessionOptions:
        """Returns the options that the session was made with. Changing them now has no effect."""
        return self._options

    def get_providers(self) -> list[str]:
        """Returns ["CPUExecutionProvider"], the only provider."""
        return [PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """Returns the CPU provider's options, which are empty."""
        return {PROVIDER: {}}

    def __reduce__(self) -> NoReturn:
        raise TypeError("an InferenceSession cannot be pickled: open the model again where it is needed")
