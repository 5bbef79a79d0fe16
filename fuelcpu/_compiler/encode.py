"""Turns an optimised graph into a `Program`: one block of 64-bit words for `fc_replay`, and its relocations.

dispatch/replay.c declares the block's layout. A word needs a relocation if it depends on the call, because it holds a
symbolic `Size` or an offset in the arena.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from fuelcpu._compiler.ir import Buffer, Graph, Kind, Node, Value
from fuelcpu._compiler.listing import Listing
from fuelcpu._compiler.lower import LoweredStep, Lowering
from fuelcpu._compiler.schedule import stages_of
from fuelcpu._core.dtypes import Array, short_name
from fuelcpu._core.errors import FuelMemoryError
from fuelcpu._core.native import lib
from fuelcpu._core.routines import PACKET_HEAD
from fuelcpu._core.scalars import RunTime
from fuelcpu._core.sizes import Size, has_sizes
from fuelcpu._runtime import Program, Relocations, Segment, Temporaries

_NO_BASE, _ARENA, _FIRST_SLOT = 0, 1, 2


def _operand_words(x: Value | None, slot: int, as_span: bool) -> list[Any]:
    """Encodes one operand. `as_span` omits the shape and strides, for a routine that has them among its parameters."""
    if x is None:
        return [slot, 0, 0, 0, 0]
    start, form = x.buffer.address + x.offset, x.form
    if as_span or form.is_dense:
        return [slot, start + form.low, form.nbytes, 0, 0]
    return [slot, start, x.size * x.itemsize, x.itemsize, x.ndim, *form.shape, *form.strides]


def _step_words(call: Lowering, step: LoweredStep) -> list[Any]:
    """Encodes one routine call: its header, its parameters, the patches for run-time integers, and its operands."""
    packet = step.call.packet[PACKET_HEAD.size :]
    parameters, patches = np.frombuffer(packet + bytes(-len(packet) % 8), np.int64).tolist(), list[Any]()
    for offset, value in step.call.late_fields:
        if type(value) is RunTime:
            dtype = getattr(lib, f"FC_{short_name(call.read_forms[value.slot].dtype).upper()}")
            patches.append((value.slot, 0, dtype, value.addend, offset))
        else:
            parameters[offset // 8] = value
    words = [PACKET_HEAD.unpack_from(step.call.packet)[0], len(step.slots), len(patches), len(packet), *parameters]
    words += [word for patch in patches for word in patch]
    for from_last, (slot, x) in zip(reversed(range(len(step.slots))), zip(step.slots, step.values), strict=True):  # noqa: B905
        words += _operand_words(x, slot, step.call.strided >> from_last & 1)
    return words


def _slots_used(step: LoweredStep) -> set[int]:
    return {*step.slots, *(x.slot for _, x in step.call.late_fields if type(x) is RunTime)} - {-1}


def _int64_array(items: Iterable[Any]) -> Array:
    try:
        return np.array([*items], np.int64)
    except OverflowError:
        raise FuelMemoryError("its intermediates are too large to index") from None


class _Encoder:
    """Accumulates the words of a program, and the lifetimes of its temporaries."""

    def __init__(self) -> None:
        self.words: list[Any] = []
        self.lowerings: dict[Lowering, tuple[int, list[set[int]]]] = {}
        """For each lowering, the index of its first word, and which of the node's values each of its steps uses."""
        self.lifetimes: dict[Buffer, list[int]] = {}
        """Each temporary's number, first step and last step."""
        self.arena_words: list[tuple[int, int]] = []
        """The index of each word that holds an offset in the arena, with the number of its temporary."""
        self.steps = 0
        self._bounded: set[Any] = set()

    def add_lowering(self, call: Lowering) -> None:
        self.lowerings[call] = len(self.words), [*map(_slots_used, call.steps)]
        self.words += len(call.read_forms) + len(call.results), len(call.steps)
        for step in call.steps:
            self.words += _step_words(call, step)

    def add_segment(self, segment: Segment, nodes: list[Node]) -> None:
        segment.start, first_step, bases = len(self.words), self.steps, {x: at for at, x in enumerate(segment.slots)}
        self.words.append(len(nodes))
        for node in nodes:
            values, (start, uses) = node.reads + node.results, self.lowerings[node.call]
            for slots in uses:
                for buffer in (values[slot].buffer for slot in slots if values[slot].buffer.kind is Kind.TEMPORARY):
                    self.lifetimes.setdefault(buffer, [len(self.lifetimes), self.steps, 0])[2] = self.steps
                self.steps += 1
            self.words.append(start - len(self.words))
            for x in values:
                self._add_value(x, bases)
        segment.steps = slice(first_step, self.steps)

    def _add_value(self, x: Value, bases: dict[int, int]) -> None:
        buffer = x.buffer
        if (bounds := (x.form, x.offset, buffer.nbytes)) not in self._bounded and buffer.kind is not Kind.ARGUMENT:
            # C trusts these bounds. With symbolic sizes, the comparison below adds a guard.
            self._bounded.add(bounds)
            if x.size and not 0 <= x.offset + x.form.low <= buffer.nbytes - x.form.nbytes:
                raise RuntimeError(f"fuelcpu: a view of {x.form} does not lie in its buffer")
        if buffer in self.lifetimes:
            self.arena_words.append((len(self.words) + 1, self.lifetimes[buffer][0]))
            self.words += _ARENA, x.offset
        elif buffer.slot is None:
            self.words += _NO_BASE, buffer.address + x.offset
        else:
            self.words += _FIRST_SLOT + bases[buffer.slot], x.offset


def encode(graph: Graph, memory_budget: int | None = None) -> Program:
    """Schedules the graph and writes its program. `memory_budget` limits the arena, in bytes."""
    stages, encoder = stages_of(graph), _Encoder()
    nodes = [node for _, members in stages for node in members]
    for call in dict.fromkeys(node.call for node in nodes):
        encoder.add_lowering(call)
    for stage, members in stages:
        if type(stage) is Segment:
            encoder.add_segment(stage, members)

    formulas: dict[Any, int] = {}

    def number_of(size: Any) -> int:
        return formulas.setdefault(size, len(formulas))

    sized = [(at, number_of(word)) for at, word in enumerate(encoder.words) if type(word) is Size]
    words = _int64_array(0 if type(word) is Size else word for word in encoder.words)
    lifetimes = _int64_array((*life[1:], number_of(buffer.nbytes)) for buffer, life in encoder.lifetimes.items())
    first_steps, last_steps, size_formulas = lifetimes.reshape(-1, 3).T.copy()
    sized_slots = [at for at, content in enumerate(graph.slots) if has_sizes(content)]
    evaluate = graph.symbols.evaluator([(*formulas,), (*(graph.slots[at] for at in sized_slots),)])
    varies = np.array([type(formula) is Size for formula in formulas], bool)
    constants = {x.buffer for node in nodes for x in node.reads if x.buffer.kind is Kind.CONSTANT}
    return Program(
        graph.name,
        [stage for stage, _ in stages],
        words,
        Relocations(*_int64_array(sized).reshape(-1, 2).T.copy()),
        Relocations(*_int64_array(encoder.arena_words).reshape(-1, 2).T.copy()),
        Temporaries(first_steps, last_steps, size_formulas, varies, memory_budget),
        evaluate,
        graph.slots,
        sized_slots,
        Listing(graph.symbols, nodes, encoder.lifetimes).steps,
        {id(buffer.owner): (buffer.owner, buffer.nbytes) for buffer in constants if buffer.owner is not None},
    )
