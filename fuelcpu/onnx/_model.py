"""A model as the rest of this package sees it: blocks of nodes over numbered values, and its constants."""

from dataclasses import dataclass, field
from typing import Any

from fuelcpu._compiler import Buffer
from fuelcpu.onnx._rules.table import Rule


@dataclass(eq=False, slots=True)
class Node:
    """One op of a model. Its inputs and outputs are the numbers of values, with None for one that is absent."""

    op: str
    """The op's name, after its domain and a colon unless the domain is the standard one."""
    name: str
    opset: int
    inputs: list[int | None]
    outputs: list[int | None]
    attributes: dict[str, Any]
    rule: Rule | None
    uses: set[int]
    """The node's inputs, and the values that its subgraphs read from the enclosing scope."""
    definition: bytes = b""
    """The serialised NodeProto, kept only if the node may have to be expanded by ONNX's function for the op."""
    state: dict[Any, Any] = field(default_factory=dict)
    """What the node's rule keeps from one plan to the next, such as a random generator."""

    def __str__(self) -> str:
        return f"{self.op} {self.name!r}" if self.name else self.op


@dataclass(eq=False)
class Block:
    """A graph, a subgraph or a function's body. Nodes come after those that they read."""

    nodes: list[Node]
    inputs: list[int]
    outputs: list[int]
    declared: list[tuple[int, list[int]]] = field(default_factory=list)
    """Each output's declared element type and shape, which a loop needs if it runs zero times."""

    def needs(self, start: int = 0) -> set[int]:
        """Returns the values that the outputs and the nodes from `start` on use, and that those nodes do not make."""
        nodes = self.nodes[start:]
        used = {*self.outputs}.union(*(node.uses for node in nodes))
        return used.difference(*(node.outputs for node in nodes))


@dataclass
class Constants:
    """The values that depend on no input. Each plan computes those that it needs, so none is passed between plans."""

    given: dict[int, Any] = field(default_factory=dict)
    """The constants that the file holds. A small one is an array, and a large one a `Value`."""
    producers: dict[int, Node] = field(default_factory=dict)
    """The node that computes each of the other constants."""
    parameters: set[Buffer] = field(default_factory=set)

    def __contains__(self, value: int) -> bool:
        return value in self.given or value in self.producers
