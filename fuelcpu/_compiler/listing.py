"""A program's steps as people read them, in explanations, profiles and errors."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import count

from fuelcpu._compiler.ir import Buffer, Form, Kind, Node, form_of
from fuelcpu._core.scalars import RunTime
from fuelcpu._core.sizes import Symbols
from fuelcpu._runtime import Step


class Listing:
    """What is needed to describe a program's steps, for any sizes.

    A listing keeps no node or buffer, so constants that the program does not read can be freed. It does keep each
    lowering alive, which owns the numbers and the callbacks that the program's words point at.
    """

    def __init__(self, symbols: Symbols, nodes: Sequence[Node], temporaries: Iterable[Buffer]) -> None:
        names, numbers = (
            {buffer: f"t{at}" for at, buffer in enumerate(temporaries)},
            defaultdict[Kind, Iterator[int]](count),
        )
        buffers = dict.fromkeys(x.buffer for node in nodes for x in node.reads + node.results)
        for buffer in sorted(buffers.keys() - names.keys(), key=lambda x: (x.slot or 0, x.address)):
            names[buffer] = f"{buffer.kind.value}{next(numbers[buffer.kind])}"
        self._symbols = symbols
        self._nodes = [
            (node.call, node.name, node.fused, [*(names[x.buffer] for x in node.reads + node.results), "const"])
            for node in nodes
        ]

    def steps(self, sizes: Sequence[int]) -> tuple[Step, ...]:
        """The program's steps, with the symbolic shapes evaluated for one call's sizes."""
        evaluate, steps = self._symbols.reader(sizes), []

        @cache
        def concrete(form: Form) -> Form:
            return form_of(evaluate(form.shape), form.dtype, evaluate(form.strides))

        for call, name, fused, names in self._nodes:
            for step in call.steps:
                shown = [(names[slot], concrete(x.form)) for slot, x in zip(step.slots, step.values, strict=True) if x]
                late = [x.slot for _, x in step.call.late_fields if type(x) is RunTime]
                positions, cut = [(names[slot], call.read_forms[slot]) for slot in late], -len(step.call.results)
                parts = step.call, evaluate(step.call.fields), step.names, shown[:cut], shown[cut:], positions
                steps.append(Step(step.name or name, *parts, () if step.name else fused))
        return tuple(steps)
