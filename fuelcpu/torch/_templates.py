"""A model's layers repeat, so a translation is recorded once and then stamped out on other operands."""

from typing import Any

from fuelcpu import PackedWeight
from fuelcpu.graph._ir import Buffer, Kind, Node, Value, new_tuple
from fuelcpu.graph._traced import Traced
from fuelcpu.torch._recorder import Recorder

_CONSTANT = Kind.CONSTANT


def describe(recorder: Recorder, operands: list[Any], key: list[Any]) -> list[Value]:
    """Adds to the key all that a translation may depend on, and gives the values that it may read."""
    values = []
    for x in operands:
        if type(x) is Traced:
            values.append(value := x._value)
            key.append(value if value.buffer.kind is _CONSTANT else value.form)
        elif type(x) is PackedWeight:
            values += (parts := recorder.weight(x).parts)
            key += x._coding, *[part.form for part in parts]
        else:
            key.append(x if type(x) is int else repr(x))
    return values


class Template:
    def __init__(self, operands: list[Value], nodes: list[Node], result: Any) -> None:
        """The operands must lie in different buffers."""
        self._several = type(result) is not Traced
        results = [None if x is None else x._value for x in (result if self._several else [result])]
        used = [x for node in nodes for x in node.reads] + [*filter(None, results)]
        made = [x for node in nodes for x in node.results]
        known = {x.buffer for x in operands + made}
        others = [*dict.fromkeys(x.buffer for x in used if x.buffer not in known)]
        self._constants = [(x, None, 0) for x in others if x.kind is _CONSTANT]
        blanks = [(x, None, 0) for x in others if x.kind is not _CONSTANT]
        self._blanks = [x[0].nbytes for x in blanks]
        places = {x[0]: (at, x[2]) for at, x in enumerate([*operands, *self._constants, *blanks, *made])}

        def relative(x: Value) -> tuple[Any, ...]:
            at, offset = places[x.buffer]
            return at, x.form, x.offset - offset

        self._nodes = [(node.call, [*map(relative, node.reads)]) for node in nodes]
        self._results = [x and relative(x) for x in results]

    def apply(self, recorder: Recorder, values: list[Any]) -> Any:
        values += self._constants
        for size in self._blanks:
            values.append((Buffer(Kind.TEMPORARY, size), None, 0))
        for call, reads in self._nodes:
            node = Node(call, [new_tuple(Value, (values[at][0], form, values[at][2] + by)) for at, form, by in reads])
            recorder.nodes.append(node)
            values += node.results
        results = [
            x and Traced(recorder, new_tuple(Value, (values[x[0]][0], x[1], values[x[0]][2] + x[2])))
            for x in self._results
        ]
        return results if self._several else results[0]
