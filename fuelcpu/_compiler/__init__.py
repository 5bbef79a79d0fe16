"""The model compiler: from a graph of our ops to a program that serves many sizes. It imports no framework.

A front end records ops with a `Builder`, and calls `compile_graph`. docs/architecture.md has the stages.
"""

from fuelcpu._compiler import arrays, integer_products, weights
from fuelcpu._compiler.builder import Builder, size_as_operand, size_as_value
from fuelcpu._compiler.encode import encode
from fuelcpu._compiler.evaluation import evaluate, key_of
from fuelcpu._compiler.ir import Buffer, External, Form, Graph, Kind, Node, Position, Value, Weight, form_of
from fuelcpu._compiler.lower import COPY, node_of
from fuelcpu._compiler.passes import Settings, drop_dead, optimise
from fuelcpu._compiler.passes.unpacking import as_constant
from fuelcpu._core.errors import error_prefix
from fuelcpu._runtime import Program

__all__ = [
    "COPY", "Buffer", "Builder", "External", "Form", "Graph", "Kind", "Node", "Position", "Settings", "Value", "Weight",
    "arrays", "as_constant", "compile_graph", "drop_dead", "evaluate", "form_of", "integer_products", "key_of",
    "node_of", "size_as_operand", "size_as_value", "weights",
]  # fmt: skip


def compile_graph(graph: Graph, settings: Settings) -> Program:
    """Runs the optimisation passes on the graph, in place, and encodes the result as a program."""
    with error_prefix(graph.name):
        optimise(graph, settings)
        return encode(graph, settings.memory_budget)
