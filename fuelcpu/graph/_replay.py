"""One trace of a function, compiled, and how a call runs it."""

from collections.abc import Callable
from typing import Any

from fuelcpu._compiler import Settings, compile_graph
from fuelcpu._core.errors import FuelError, FuelMemoryError, FuelValueError, error_prefix
from fuelcpu._core.interop import as_view, note_write
from fuelcpu._core.native import span_of
from fuelcpu._core.sizes import Symbols
from fuelcpu._runtime import BoundProgram, StepFailure, Timing
from fuelcpu.graph._arguments import Arguments
from fuelcpu.graph._results import Results
from fuelcpu.graph._signatures import Signature, forms_of
from fuelcpu.graph._tracer import ChangedConstant, Tracer


def _trace(name: str, fn: Callable[..., Any], given: Arguments, signature: Signature, copies_all: bool) -> Any:
    """Traces the function once, and returns the tracer and the `Results`."""
    tracer = Tracer(name, given, symbols := Symbols(signature.sizes), copies_all)
    returned = tracer.call(fn, forms_of(given, signature, symbols.sizes))
    with error_prefix(name):
        results = Results(tracer, returned)
    tracer.scalars.clear()  # These refer to the tracer, which only the garbage collector could then free.
    tracer.leaves.clear()
    return tracer, results


class Replay:
    """Traces and compiles a function for one signature, and then runs the program for each call that fits."""

    def __init__(
        self, name: str, fn: Callable[..., Any], settings: Settings, given: Arguments, signature: Signature
    ) -> None:
        try:
            tracer, self.results = _trace(name, fn, given, signature, copies_all=False)
        except ChangedConstant:
            tracer, self.results = _trace(name, fn, given, signature, copies_all=True)
        self.symbols, self.argument_forms = tracer.graph.symbols, [x.form for x in tracer.arguments]
        self.written = {at for at, x in enumerate(tracer.arguments) if x.buffer in tracer.graph.written}
        self._distinct = [at for at, x in enumerate(tracer.arguments) if x.buffer.slot == at]
        self.program = compile_graph(tracer.graph, settings)

    def takes(self, given: Arguments) -> bool:
        """Whether the program can run on these arguments.

        A program that writes to an argument cannot run if that array overlaps another, or if any is a converted copy.
        """
        if not self.written:
            return True
        end = written_end = 0
        for start, length, written in sorted(
            (*span_of(given.arrays[at])[1:], at in self.written) for at in self._distinct
        ):
            if length and start < (end if written else written_end):
                return False
            end, written_end = max(end, start + length), max(written_end, (start + length) * written)
        return not given.converted

    def run(self, bound: BoundProgram, given: Arguments, timing: Timing | None = None) -> Any:
        """Runs the bound program on the arguments, and returns what the function would."""
        name = self.program.name
        for at in self.written:
            if not given.arrays[at].flags.writeable:
                raise FuelValueError(f"{name}: array {at} is read-only, expected writable memory")
            if (source := given.sources[at]) is not given.arrays[at]:
                as_view(f"{name}: array {at}", source)
                note_write(source)
        try:
            return self.results.of(bound.run(given.arrays, None, timing), given)
        except StepFailure as failure:
            raise failure.error from None
        except MemoryError as error:
            raise (
                error if isinstance(error, FuelError) else FuelMemoryError(f"{name}: could not allocate its results")
            ) from None
