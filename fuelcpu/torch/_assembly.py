"""Fuses the recorded nodes, places them all in one arena, and cuts the program where PyTorch takes a turn."""

from typing import Any, NamedTuple

import numpy as np

from fuelcpu.graph._chains import fuse_chains
from fuelcpu.graph._fusions import fuse_pairs, own_table
from fuelcpu.graph._ir import Buffer, Graph, Kind, Node, Value, form_of
from fuelcpu.graph._passes import drop_dead, drop_repeated, write_in_place
from fuelcpu.graph._program import Program
from fuelcpu.torch._schedule import Schedule, Segment, TorchStep, Writes, slots_in

_BYTE = form_of((), np.dtype(np.uint8))


class Run(NamedTuple):
    nodes: list[Node]


def _optimise(run: Run, needed: set[Buffer]) -> None:
    """It adds the buffers that it reads to those that are needed."""
    written = {node.written.buffer for node in run.nodes if node.written}
    made = {x.buffer for node in run.nodes for x in node.results} | written
    graph = Graph(run.nodes, [], written, [Value(buffer, _BYTE) for buffer in made & needed])
    drop_dead(graph)
    drop_repeated(graph)
    fuse_pairs(graph, own_table())
    fuse_chains(graph, None)
    write_in_place(graph)
    run.nodes[:] = graph.nodes
    needed.update(graph.uses)


def assemble(
    steps: list[TorchStep | Run],
    slot_of: dict[Buffer, int],
    inputs: int,
    slots: list[Any],
    results: Any,
    writes: Writes | None,
) -> Schedule:
    runs, needed = [step for step in steps if isinstance(step, Run)], set(slot_of)
    for run in reversed(runs):
        _optimise(run, needed)
    uses = [
        [*dict.fromkeys([x.buffer for node in run.nodes for x in node.reads + node.results if x.buffer in slot_of])]
        for run in runs
    ]
    bases = [Value(buffer, _BYTE) for buffer in dict.fromkeys(buffer for used in uses for buffer in used)]
    graph = Graph([node for run in runs for node in run.nodes], bases, set(), structure=())
    program = Program("fuelcpu", graph, None, None)
    pieces = zip(program.pieces([len(run.nodes) for run in runs]), uses, strict=True)

    schedule, adopted, first_write = list[TorchStep | Segment](), set[Buffer](), len(steps)
    for at, step in enumerate(steps):
        if isinstance(step, TorchStep):
            schedule.append(step)
            changes = bool(step.left and step.left[0] == "aten.copy_")
        else:
            piece, used = next(pieces)
            schedule.append(Segment(*piece, [slot_of[x] for x in used if x not in adopted], [slot_of[x] for x in used]))
            adopted.update(used)
            changes = bool(writes) and any(_changes_input(node) for node in step.nodes)
        first_write = min(first_write, at) if changes else first_write
    last_use = {slot: step for step in schedule for slot in step.reads if slot >= inputs}
    for slot in last_use.keys() - slots_in(results):
        last_use[slot].frees.append(slot)
    return Schedule(program, schedule, slots, results, writes, first_write)


def _changes_input(node: Node) -> bool:
    return any(x and x.buffer.kind is Kind.ARGUMENT for x in (node.written, *node.results))
