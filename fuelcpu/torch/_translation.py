"""Translates a surveyed ATen graph into the compiler's graph, on symbolic sizes.

An op that we cannot run becomes an external step, in which the program calls back into PyTorch.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.fx import Node, map_arg
from torch.fx.node import map_aggregate

from fuelcpu._compiler import Buffer, Builder, Form, Graph, Kind, Value, arrays, as_constant, form_of
from fuelcpu._core.dtypes import as_dtype
from fuelcpu._core.errors import FuelError
from fuelcpu._core.geometry import Shape
from fuelcpu._core.sizes import Size, Symbols, sample_of
from fuelcpu.ops._tracing import tracing
from fuelcpu.torch import _fused
from fuelcpu.torch._aten import Unsupported
from fuelcpu.torch._aten.arrays import to
from fuelcpu.torch._aten.table import expect
from fuelcpu.torch._handles import weight_of
from fuelcpu.torch._nodes import aten, example, name_of, root_of
from fuelcpu.torch._survey import Survey, SurveyedOp

_CPU = torch.device("cpu")

Layout = tuple[Shape, Shape]
"""A tensor's sizes, and its strides in elements."""


class FallBackToPyTorch(Exception):
    """Raised when a plan cannot finish a call. PyTorch then runs the whole graph, and raises its own error if any."""

    def __init__(self, why: object, after_write: bool = False) -> None:
        super().__init__(why)
        self.after_write = after_write
        """Whether an input may have been changed by then."""


@dataclass(frozen=True, slots=True)
class Slot:
    """A placeholder in an external step's arguments, which each call fills with the step's operand at index `at`."""

    at: int


def _form(layout: Layout, dtype: torch.dtype) -> Form:
    return form_of((*layout[0],), as_dtype(dtype), tuple([stride * dtype.itemsize for stride in layout[1]]))


def has_layout(x: torch.Tensor, layout: Layout) -> bool:
    """The strides of axes of size 1 do not matter, nor any of an empty tensor."""
    axes = zip(x.shape, x.stride(), layout[1], strict=True)
    return x.shape == layout[0] and (not x.numel() or all(size == 1 or a == b for size, a, b in axes))


def _allocate(dtype: torch.dtype, layout: Layout) -> torch.Tensor:
    return torch.empty_strided(*layout, dtype=dtype, device=_CPU)


def _conformed(dtype: torch.dtype, may_copy: bool, x: torch.Tensor, layout: Layout) -> torch.Tensor:
    """Returns a result from PyTorch in the layout that tracing predicted, copying it if that is needed and allowed.

    PyTorch's kernels do not always give the predicted strides, but the views that follow were chosen for them.
    """
    if x.shape != layout[0] or x.dtype != dtype or x.is_neg():
        raise FallBackToPyTorch("an op gave another shape or type than PyTorch foresaw")
    if x.stride() == layout[1] or has_layout(x, layout):
        return x
    if not may_copy:
        raise FallBackToPyTorch("a view has other strides than PyTorch foresaw")
    return _allocate(dtype, layout).copy_(x)


def _filled(item: Any, operands: tuple[Any, ...]) -> Any:
    """Replaces each `Slot` in nested arguments by its operand."""
    if isinstance(item, list | tuple):
        made = [operands[x.at] if type(x) is Slot else _filled(x, operands) for x in item]
        return made if isinstance(item, list) else tuple(made)
    if isinstance(item, dict):
        return {name: _filled(x, operands) for name, x in item.items()}
    return operands[item.at] if type(item) is Slot else item


def _call_op(op: Callable[..., Any], args: Any, kwargs: Any, *operands: Any) -> Any:
    return op(*_filled(args, operands), **(kwargs and _filled(kwargs, operands)))


class Translation:
    """Builds the compiler's graph for one call's inputs.

    A node can have two forms. Its `value` is what our own steps read. Its `slot` is the index at which a running
    program keeps the Python object that PyTorch reads. A view gets either form on first use.
    """

    def __init__(self, survey: Survey, inputs: list[Any]) -> None:
        self.survey, self.inputs = survey, inputs
        self.graph = Graph("fuelcpu", symbols := Symbols(survey.symbols.sizes(inputs)), len(inputs))
        self.builder, self.names = Builder(self.graph), survey.symbols.names(inputs, symbols.sizes)
        self.values: dict[Node, Any] = {}
        self.slots: dict[Node, int] = dict(survey.inputs)
        self.written_buffers: set[Buffer] = set()
        """The buffers of the inputs that the graph writes to."""
        self._evaluated: dict[int, tuple[Any, ...]] = {}

    def translate(self) -> list[int]:
        """Translates the graph, leaving to PyTorch the ops that we cannot run. Returns the slots of the results."""
        with tracing(self.builder):
            self.written_buffers = {self.value(x).buffer for x in self.survey.written & self.survey.plain}
            for call in self.survey.work:
                if why := self._try_translate(call):
                    self._leave_to_pytorch(call, why)
                elif call.node in self.survey.escaping:
                    self.slot(call.node)
            results = [self.slot(x) if isinstance(x, Node) else self.graph.new_slot(x) for x in self.survey.results]
        self.graph.returned.update(results)
        return results

    def read(self) -> tuple[list[Any], list[Any]]:
        """Translates every op for the checker, or raises. Returns the values of the inputs and of the results."""
        with tracing(self.builder):
            self.written_buffers = {self.value(x).buffer for x in self.survey.written}
            for call in self.survey.work:
                if why := self._try_translate(call):
                    raise Unsupported(f"{name_of(call.node)} has no place among our ops: {why}")
            found = [*map(self.value, self.survey.inputs)], [*map_arg(self.survey.results, self.value)]
        if left := [node.name for node in self.graph.nodes if node.op.family == "host"]:
            raise Unsupported(f"{left[0] or 'a view'} has no place among our ops")
        return found

    def _numbers(self, node: Node) -> tuple[Any, ...]:
        if isinstance(formulas := self.survey.formulas[node], tuple):
            return formulas
        if id(formulas) not in self._evaluated:
            self._evaluated[id(formulas)] = eval(formulas, self.names)
        return self._evaluated[id(formulas)]

    def layout(self, node: Node) -> Layout:
        """Returns the layout that tracing predicted. Where an input differs, as a gradient may, its own numbers win."""
        if node.op != "placeholder":
            numbers = self._numbers(node)
        else:
            given = (*(x := self.inputs[self.survey.inputs[node]]).shape, *x.stride())
            pairs = zip(self._numbers(node) if node in self.survey.formulas else given, given, strict=True)
            numbers = tuple(formula if sample_of(formula) == number else number for formula, number in pairs)
        return numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :]

    def _pending_bases(self, node: Node, done: dict[Node, Any]) -> list[Node]:
        """Lists the nodes that a view is made from and that are not in `done`, earliest first.

        Callers loop over these, because recursion could go too deep.
        """
        chain: list[Node] = []
        while (call := self.survey.calls.get(node)) and call.is_view and (node := node.args[0]) not in done:
            chain.append(node)
        return chain[::-1]

    def value(self, node: Node) -> Any:
        if node not in self.values:
            for each in (*self._pending_bases(node, self.values), node):
                self.values[each] = self._new_value(each)
        return self.values[node]

    def _new_value(self, node: Node) -> Any:
        if node in self.survey.numbers:
            return self._numbers(node)[0]
        if (call := self.survey.calls.get(node)) and call.is_view and not self._try_translate(call):
            return self.values[node]
        if node not in self.survey.plain:
            return None  # A tuple of results stays with PyTorch until `getitem` picks one.
        slot, layout, dtype = self.slot(node), self.layout(node), example(node).dtype
        if call and call.is_view:
            slot = self.builder.external(partial(_conformed, dtype, False), [slot, self.builder.slot_for(layout)])
        value = Value.new(_form(layout, dtype), Kind.ARGUMENT, slot)
        if call and call.is_view and (root := root_of(node)) in self.survey.written:
            value.buffer.parent = self.value(root).buffer
        elif node in self.survey.frozen and (address := self.inputs[slot].data_ptr()):
            value.buffer.kind, value.buffer.address = Kind.CONSTANT, address
            self.graph.parameters.update([] if node.meta.get("is_buffer") else [value.buffer])
        return value

    def _try_translate(self, call: SurveyedOp) -> str | None:
        """Translates one op and returns None, or returns the reason why PyTorch must run it."""
        if call.refusal:
            return call.refusal
        if call.node in self.survey.handles:
            weight = weight_of(self.inputs[self.survey.handles[call.node]])
            self.values[call.node] = as_constant(self.builder, weight, call.site.dtype).reshape(
                self.layout(call.node)[0]
            )
            return None
        operands, count = [*map(self.value, call.sources)], len(self.graph.nodes)
        try:
            made = self._apply_rule(call, operands)
        except MemoryError:
            raise
        except (Unsupported, FuelError, OverflowError) as refusal:
            del self.graph.nodes[count:]
            return str(refusal)
        if self.written_buffers and call.rule and not call.is_view:
            made = self._unaliased(made)
        self.values[call.node] = made
        return None

    def _apply_rule(self, call: SurveyedOp, operands: list[Any]) -> Any:
        args, kwargs = map_arg((call.args, call.kwargs), self.values.__getitem__)
        expect(call.node.target is not operator.getitem or args[0] is not None, "PyTorch made it")
        if not (call.rule and call.rule.takes_empty):
            expect(all(x.size for x in operands if type(x) is Value), "it has an empty tensor")
        made = call.rule.translate(call.site, *args, **kwargs) if call.rule else self._write(*args[:2])
        expect(type(made) is not Value or made.dtype == call.site.dtype, "its result is of another type")
        if not call.rule:
            self.slots[call.node] = self.slots[call.args[0]]
        return made

    def _unaliased(self, made: Any) -> Any:
        """Copies results that are views of an input that the graph writes to, since they would change with it."""
        if isinstance(made, list | tuple):
            return [self._unaliased(x) for x in made]
        return arrays.writable_copy(made) if made is not None and made.buffer.root in self.written_buffers else made

    def _write(self, dest: Value, source: Value) -> Value:
        arrays.copy_into(dest, to(source, dest.dtype))
        return dest

    def slot(self, node: Node) -> int:
        if node not in self.slots:
            for each in (*self._pending_bases(node, self.slots), node):
                self._fill_slot(each)
        return self.slots[node]

    def _fill_slot(self, node: Node) -> None:
        if node in self.survey.numbers:
            self.slots[node] = self.graph.new_slot(self._numbers(node)[0])
        elif node.op == "get_attr":
            self.slots[node] = self.graph.new_slot(operator.attrgetter(node.target)(self.survey.module))
        elif self.survey.calls[node].is_view or node not in self.values:
            self._leave_to_pytorch(self.survey.calls[node], "")
        else:
            layout, dtype, value = self.layout(node), example(node).dtype, self.values[node]
            if value.shape != layout[0]:
                raise Unsupported(f"our {name_of(node)} has shape {value.shape}, expected {layout[0]}")
            result = self.builder.new_result(_form(layout, dtype), partial(_allocate, dtype), layout)
            self.builder.copy(value, result.viewed(value.shape, result.strides))
            self.slots[node] = result.buffer.slot or 0

    def _leave_to_pytorch(self, call: SurveyedOp, why: str) -> None:
        """Records an external step in which PyTorch runs the op."""
        node, slots = call.node, list[int]()

        def placeholder(x: Any) -> Any:
            if not isinstance(x, Node | Size):
                return x
            slots.append(self.slot(x) if isinstance(x, Node) else self.builder.slot_for(x))
            return Slot(len(slots) - 1)

        args = (*node.args, *self.layout(node)) if node.target is _fused.dropout_mask else node.args
        function = partial(_call_op, node.target, *map_aggregate((args, node.kwargs), placeholder))
        is_write = node.target is aten.copy_.default
        written = (self.values.get(node.args[0]) or arrays.uninitialised((), arrays.BOOL)) if is_write else None
        why = "" if call.is_view or node.target is operator.getitem else why
        slot = self.builder.external(function, slots, name_of(node), why, written)
        if not (call.is_view or is_write) and node in self.survey.formulas and node in self.survey.plain:
            conform = partial(_conformed, example(node).dtype, True)
            slot = self.builder.external(conform, [slot, self.builder.slot_for(self.layout(node))])
        self.slots[node] = slot
