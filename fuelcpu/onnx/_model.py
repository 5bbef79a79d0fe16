"""A model as the rest of this package sees it: blocks of nodes over numbered values, and its constants."""

from dataclasses import dataclass, field
from typing import Any

from fuelcpu._compiler import Buffer
from fuelcpu.onnx._rules.table import Rule


@dataclass(eq=False, slots=True)
class Node:
    op: str
    """With its domain before a colon, unless that is the standard one."""
    name: str
    opset: int
    inputs: list[int | None]
    outputs: list[int | None]
    attributes: dict[str, Any]
    rule: Rule | None
    uses: set[int]
    """Its inputs, and what its subgraphs take from around it."""
    definition: bytes = b""
    """Its NodeProto, if it may need ONNX's own function for the op."""
    state: dict[Any, Any] = field(default_factory=dict)
    """What its rule keeps from plan to plan."""

    def __str__(self) -> str:
        return f"{self.op} {self.name!r}" if self.name else self.op


@dataclass(eq=False)
class Block:
    """A graph, a subgraph or a function's body. Nodes come after those that they read."""

    nodes: list[Node]
    inputs: list[int]
    outputs: list[int]
    declared: list[tuple[int, list[int]]] = field(default_factory=list)
    """Each output's element type and shape, for a loop that takes no turn."""

    def needs(self, start: int = 0) -> set[int]:
        """The values that the nodes from `start` on and the outputs use, and that those nodes do not make."""
        nodes = self.nodes[start:]
        used = {*self.outputs}.union(*(node.uses for node in nodes))
        return used.difference(*(node.outputs for node in nodes))


@dataclass
class Constants:
    """What no input can change. Any plan that needs one makes it, so none is passed from plan to plan."""

    given: dict[int, Any] = field(default_factory=dict)
    """A small one is an array, and a large one a `Value`."""
    makers: dict[int, Node] = field(default_factory=dict)
    parameters: set[Buffer] = field(default_factory=set)

    def __contains__(self, value: int) -> bool:
        return value in self.given or value in self.makers
