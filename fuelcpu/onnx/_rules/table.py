"""The table of rules, each of which translates an ONNX op into calls of our ops.

A rule takes a `Site`, the node's inputs in order, and its attributes by name. Its signature is its contract: a node
with other attributes, or with too few or too many inputs, is refused at load. An input's annotation says in what form
the rule gets it. An input that older opsets have as an attribute arrives by name, and needs no second rule.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any, NamedTuple, TypeAlias, TypeVar

from fuelcpu._compiler import Builder

Raw: TypeAlias = Annotated[Any, "raw"]
"""Marks an input that comes unconverted: a `Value`, a known tensor, or a list of those. Others become `Value`s."""
Numbers: TypeAlias = Annotated[Any, "numbers"]
"""Marks an input that comes as a flat list of its elements, in which an integer may be a symbolic size."""
Number: TypeAlias = Annotated[Any, "number"]
"""Marks an input that comes as its one element."""

MICROSOFT = "com.microsoft:"

_Function = TypeVar("_Function", bound=Callable[..., Any])


class NeedsValues(Exception):
    """Raised to end a plan before a node, so that the next plan can be compiled knowing these values' elements."""

    def __init__(self, values: set[int]) -> None:
        self.values = values


class Site(NamedTuple):
    """A rule's first argument: the node that is being translated, and its unconverted inputs."""

    translation: Any
    node: Any
    inputs: list[Any]

    @property
    def builder(self) -> Builder:
        return self.translation.builder  # type: ignore[no-any-return]

    def as_value(self, x: Any) -> Any:
        return self.translation.as_value(x)

    def elements(self, x: Any) -> Any:
        """Returns x as a known tensor, or None if only a run can give its elements."""
        return self.translation.elements(x)

    def wants(self, output: int) -> bool:
        return output < len(self.node.outputs) and self.node.outputs[output] is not None


class Host(NamedTuple):
    """The first argument, in place of a `Site`, of a rule that runs in Python on arrays, between two plans."""

    node: Any
    values: dict[int, Any]
    engine: Any
    run: Any


class Rule:
    """A function that translates an op, with the inputs and attributes that its signature allows."""

    def __init__(
        self,
        function: Callable[..., Any],
        only: Mapping[str, Collection[Any]] | None = None,
        may_decline: bool = False,
        is_pure: bool = True,
        runs_on_host: bool = False,
    ) -> None:
        """`only` lists the supported values of some attributes.

        A rule that `may_decline` can return NotImplemented, and ONNX's function for the op is then expanded instead.
        Only a rule that `is_pure` is treated as constant when its inputs are.
        """
        self._function, self._only, self.may_decline = function, only or {}, may_decline
        self.is_pure, self.runs_on_host = is_pure and not runs_on_host, runs_on_host
        code = function.__code__
        named = code.co_argcount + code.co_kwonlyargcount
        self._inputs, self._attributes = code.co_varnames[1 : code.co_argcount], {*code.co_varnames[1:named]}
        self._rest = code.co_varnames[named : named + bool(code.co_flags & 4)]
        marks = {name: getattr(kind, "__metadata__", ["value"])[0] for name, kind in function.__annotations__.items()}
        self._forms = [marks[name] for name in self._inputs + self._rest]
        self._required = self._inputs[: len(self._inputs) - len(function.__defaults__ or ())]
        self._required_attributes = {*code.co_varnames[code.co_argcount : named]} - {*(function.__kwdefaults__ or ())}

    def problems(self, node: Any) -> list[str]:
        """Lists the ways in which a node does not fit this rule."""
        found = [f"{node.op} with {name}" for name in node.attributes if name not in self._attributes]
        for name, choices in self._only.items():
            if name in node.attributes and node.attributes[name] not in choices:
                found.append(f"{node.op} with {name}={node.attributes[name]!r}")
        if len(node.inputs) > len(self._inputs) and not self._rest:
            found.append(f"{node.op} with {len(node.inputs)} inputs")
        given = {name for name, x in zip(self._inputs, node.inputs, strict=False) if x is not None}
        missing = self._required_attributes.union(self._required) - given - node.attributes.keys()
        return found + [f"{node.op} without {name}" for name in sorted(missing)]

    def apply(self, site: Site) -> Any:
        """Calls the rule with each input in the form that its annotation asks for, or raises `NeedsValues`."""
        arguments, unknown = [], set()
        for at, x in enumerate(site.inputs):
            form = self._forms[min(at, len(self._forms) - 1)]
            if x is None or form == "raw":
                arguments.append(x)
            elif form == "value":
                arguments.append(site.as_value(x))
            elif (elements := site.elements(x)) is None:
                unknown.add(site.node.inputs[at])
            else:
                numbers = elements.reshape((-1,)).tolist()
                if form == "number":
                    (numbers,) = numbers or [None]
                arguments.append(numbers)
        if unknown:
            raise NeedsValues(unknown)
        return self._function(site, *arguments, **site.node.attributes)

    def run_on_host(self, node: Any, values: dict[int, Any], engine: Any, run: Any) -> Any:
        arrays = (None if value is None else values[value] for value in node.inputs)
        return self._function(Host(node, values, engine, run), *arrays, **node.attributes)


RULES: dict[str, Rule] = {}


def translates(ops: str, **details: Any) -> Callable[[_Function], _Function]:
    """Returns a decorator that registers a rule. `ops` has names separated by spaces, with "ms:" for com.microsoft."""

    def enter(function: _Function) -> _Function:
        RULES.update(dict.fromkeys(ops.replace("ms:", MICROSOFT).split(), Rule(function, **details)))
        return function

    return enter
