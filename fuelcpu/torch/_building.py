"""Translates a surveyed graph for one set of sizes."""

import operator
from functools import lru_cache, partial
from typing import Any

import torch
from torch.fx import Node, map_arg

from fuelcpu import PackedWeight
from fuelcpu._core.dtypes import as_dtype
from fuelcpu._core.errors import FuelError
from fuelcpu._core.geometry import Shape
from fuelcpu.graph._collector import without_collections
from fuelcpu.graph._ir import Buffer, Form, Kind, Value, form_of
from fuelcpu.graph._traced import Traced
from fuelcpu.ops._tracing import tracing
from fuelcpu.torch import _fused
from fuelcpu.torch._assembly import Run, assemble
from fuelcpu.torch._aten import Unsupported
from fuelcpu.torch._aten.arrays import assign, scratch, to
from fuelcpu.torch._aten.table import expect
from fuelcpu.torch._nodes import aten, example, name_of
from fuelcpu.torch._recorder import Recorder, lasting
from fuelcpu.torch._schedule import Schedule, Slot, TorchStep, Unsuitable, Writes, slots_in
from fuelcpu.torch._survey import Call, Survey
from fuelcpu.torch._templates import Template, describe

_CPU = torch.device("cpu")


@lru_cache(1024)
def _form(shape: Shape, strides: Shape, dtype: torch.dtype) -> Form:
    return form_of((*shape,), as_dtype(dtype), tuple([stride * dtype.itemsize for stride in strides]))


def _conformed(x: torch.Tensor, shape: Shape, strides: Shape, dtype: torch.dtype, may_copy: bool) -> torch.Tensor:
    """Kernels do not always give the strides that PyTorch foresaw, and on which it chose the views that follow."""
    if x.shape != shape or x.dtype != dtype or x.is_neg():
        raise Unsuitable("an op gave another shape or type than PyTorch foresaw", False)
    if x.stride() == strides or _same_strides(_form(shape, x.stride(), dtype), _form(shape, strides, dtype)):
        return x
    if not may_copy:
        raise Unsuitable("a view has other strides than PyTorch foresaw", False)
    return torch.empty_strided(shape, strides, dtype=dtype, device=_CPU).copy_(x)


class Builder:
    """A node is `traced` if our steps can read it, and `held` if PyTorch can. Views become either when first needed."""

    def __init__(self, survey: Survey, inputs: list[Any]) -> None:
        self.survey, self.inputs, self.recorder = survey, inputs, Recorder()
        self.names = survey.symbols.values(inputs)
        self.evaluated: dict[Any, tuple[Any, ...]] = {}
        self.traced: dict[Node, Any] = {}
        self.held: dict[Node, Any] = {node: Slot(at) for node, at in survey.inputs.items()}
        self.slots: list[Any] = []
        self.slot_of: dict[Buffer, int] = {}
        self.steps: list[TorchStep | Run] = []
        self.unfilled: set[int] = set()
        """The slots that the recorded nodes have yet to write."""
        self.earlier: set[Buffer] = set()
        self.changing: set[Buffer] = set()
        self.templates: dict[tuple[Any, ...], Template] = {}

    @without_collections()
    def build(self) -> Schedule:
        with tracing(self.recorder):
            self.changing = {self._traced(x)._value.buffer for x in self.survey.written & self.survey.plain}
            for call in self.survey.work:
                if why := self._translate(call):
                    self._leave(call, why)
            results = map_arg(self.survey.results, self._held)
            self._end_run()
        writes = self._writes() if self.survey.written else None
        return assemble(self.steps, self.slot_of, len(self.inputs), self.slots, results, writes)

    def read(self) -> tuple[list[Any], list[Any]]:
        """Only records, with nothing folded or left to PyTorch. Gives the traced inputs and results."""
        self.recorder.folds = False
        with tracing(self.recorder):
            self.changing = {self._traced(x)._value.buffer for x in self.survey.written}
            for call in self.survey.work:
                if why := self._translate(call):
                    raise Unsupported(f"{name_of(call.node)} has no place among our ops: {why}")
            found = [*map(self._traced, self.survey.inputs)], [*map_arg(self.survey.results, self._traced)]
        if self.steps:
            raise Unsupported(f"{getattr(self.steps[0], 'function', 'a view')} has no place among our ops")
        return found

    def _writes(self) -> Writes:
        given = {at: self.inputs[at] for node, at in self.survey.inputs.items() if node in self.survey.plain}
        spans = {at: _form(x.shape, x.stride(), x.dtype).nbytes for at, x in given.items() if x is not None}
        return Writes(spans, [self.survey.inputs[node] for node in self.survey.written])

    def _numbers(self, node: Node) -> tuple[Any, ...]:
        if isinstance(formulas := self.survey.formulas[node], tuple):
            return formulas
        if (numbers := self.evaluated.get(id(formulas))) is None:
            numbers = self.evaluated[id(formulas)] = eval(formulas, self.names)
        return numbers  # type: ignore[no-any-return]

    def _layout(self, node: Node) -> tuple[Shape, Shape, torch.dtype]:
        rank = len(numbers := self._numbers(node)) // 2
        return numbers[:rank], numbers[rank:], example(node).dtype

    def _traced(self, node: Node) -> Any:
        if (known := self.traced.get(node)) is not None:
            return known
        if node in self.survey.numbers:
            made = self._numbers(node)[0]
        elif node in self.survey.recipes:
            made = self._in_place(self._frozen(node))
        elif node.op == "get_attr":
            made = self._in_place(self._attribute(node))
        elif (call := self.survey.calls.get(node)) and call.is_view and not self._translate(call):
            return self.traced[node]
        else:
            made = self._adopted(node)
        self.traced[node] = made
        return made

    def _frozen(self, node: Node) -> Any:
        recipe = self.survey.recipes[node]
        with tracing(None):
            return recipe.result([self.inputs[self.survey.inputs[source]] for source in recipe.sources])

    def _attribute(self, node: Node) -> Any:
        return operator.attrgetter(node.target)(self.survey.module)

    def _in_place(self, x: Any) -> Any:
        if isinstance(x, PackedWeight):
            return x
        return Traced(self.recorder, lasting(x.data_ptr(), _form(x.shape, x.stride(), x.dtype), x))

    def _adopted(self, node: Node) -> Any:
        """Several results stay with PyTorch until one is picked."""
        if node not in self.survey.plain:
            return None
        slot = self._held(node)
        if node in self.survey.inputs:
            given = self.inputs[slot.at]
            layout = given.shape, given.stride(), given.dtype
        else:
            layout = self._layout(node)
            if slot.at in self.unfilled:
                self._end_run()
            if self.survey.calls[node].is_view:
                slot = self._step(_conformed, (slot, *layout, False))
        value = Value.new(_form(*layout), Kind.ARGUMENT)
        self.slot_of[value.buffer] = slot.at
        if self.survey.written and node in self.survey.calls and self.survey.calls[node].is_view:
            self.changing.add(value.buffer)
        return Traced(self.recorder, value)

    def _translate(self, call: Call) -> str | None:
        """Gives the reason if it cannot."""
        if call.refusal:
            return call.refusal
        traced, recorder, key = self.traced, self.recorder, [call.kind]
        operands = [traced[x] if x in traced else self._traced(x) for x in call.sources]
        values = describe(recorder, operands, key) if call.repeats else []
        count = len(recorder.nodes)
        if call.repeats and (template := self.templates.get((*key,))):
            made = template.apply(recorder, values)
        else:
            try:
                made = self._translated(call, operands)
            except MemoryError:
                raise
            except (Unsupported, FuelError, OverflowError) as refusal:
                del recorder.nodes[count:]
                return str(refusal)
            if call.repeats and len({x.buffer for x in values}) == len(values):
                self.templates[*key] = Template(values, recorder.nodes[count:], made)
        if self.changing and call.rule and not call.is_view:
            made = self._apart(made, call.site.in_place and len(recorder.nodes) > count)
        traced[call.node] = made
        return None

    def _translated(self, call: Call, operands: list[Any]) -> Any:
        args, kwargs = map_arg((call.args, call.kwargs), self.traced.__getitem__)
        expect(call.node.target is not operator.getitem or args[0] is not None, "PyTorch made it")
        if not (call.rule and call.rule.takes_empty):
            expect(all(x.size for x in operands if type(x) is Traced), "it has an empty tensor")
        made = call.rule.translate(call.site, *args, **kwargs) if call.rule else self._write(*args[:2])
        expect(type(made) is not Traced or made.dtype == call.site.dtype, "its result is of another type")
        if not call.rule:
            self.held[call.node] = self.held[call.args[0]]
        return made

    def _apart(self, made: Any, in_place: bool) -> Any:
        """A copy that was left as a view of an input would change with it."""
        if isinstance(made, list | tuple):
            return [self._apart(x, False) for x in made]
        return scratch(made) if made is not None and made._value.buffer in self.changing and not in_place else made

    def _write(self, dest: Traced, source: Traced) -> Traced:
        if source._value != dest._value:
            assign(dest, scratch(source) if source._value.buffer is dest._value.buffer else to(source, dest.dtype))
        return dest

    def _held(self, node: Node) -> Any:
        if node in self.survey.numbers:
            return self._numbers(node)[0]
        if node not in self.held:
            if node.target is _fused.packed:
                self.held[node] = self._held(node.args[0])
            elif node.op == "get_attr":
                self.held[node] = self._new_slot(self._attribute(node))
            elif node in self.survey.recipes:
                self.held[node] = self._new_slot(self._frozen(node))
            elif self.survey.calls[node].is_view or node not in self.traced:
                self._leave(self.survey.calls[node], None)
            else:
                self.held[node] = self._materialised(node)
        return self.held[node]

    def _materialised(self, node: Node) -> Any:
        shape, strides, dtype = self._layout(node)
        slot = self._step(partial(torch.empty_strided, shape, strides, dtype=dtype, device=_CPU), ())
        value, form = self.traced[node]._value, _form(shape, strides, dtype)
        if value.form.shape != form.shape:
            raise Unsupported(f"our {name_of(node)} has shape {value.form.shape}, expected {shape}")
        buffer, fits = value.buffer, not value.offset and _same_strides(value.form, form)
        if fits and buffer.kind is Kind.TEMPORARY and buffer.nbytes == form.nbytes and buffer not in self.earlier:
            buffer.kind = Kind.RESULT
        else:
            self.recorder.copy(value, dest := Value.new(form, Kind.RESULT))
            buffer = dest.buffer
        self.slot_of[buffer] = slot.at
        self.unfilled.add(slot.at)
        return slot

    def _new_slot(self, content: Any = None) -> Slot:
        self.slots.append(content)
        return Slot(len(self.inputs) + len(self.slots) - 1)

    def _step(self, function: Any, args: Any, kwargs: Any = None, left: tuple[str, str] | None = None) -> Slot:
        """It runs before the nodes that are being recorded."""
        reads, slot = slots_in((args, kwargs)), self._new_slot()
        self.steps.append(TorchStep(function, args, kwargs or {}, slot.at, reads, left))
        return slot

    def _leave(self, call: Call, why: str | None) -> None:
        node = call.node
        args, kwargs = map_arg((node.args, node.kwargs), self._held)
        if node.target is _fused.dropout_mask:
            args = (*args, *self._layout(node)[:2])
        waits = not self.unfilled.isdisjoint(slots_in((args, kwargs)))
        if not call.is_view and (waits or (self.survey.written and self._must_keep_order(node))):
            self._end_run()
        counts = why and not call.is_view and node.target is not operator.getitem
        slot = self._step(node.target, args, kwargs, (name_of(node), why) if why and counts else None)
        if call.is_view and waits:
            self.unfilled.add(slot.at)
        elif (
            not call.is_view
            and node in self.survey.formulas
            and node in self.survey.plain
            and node.target is not aten.copy_.default
        ):
            slot = self._step(_conformed, (slot, *self._layout(node), True))
        self.held[node] = slot

    def _must_keep_order(self, node: Node) -> bool:
        recorded = self.recorder.nodes
        return node.target is aten.copy_.default or any(
            x.written and x.written.buffer in self.changing for x in recorded
        )

    def _end_run(self) -> None:
        if nodes := self.recorder.nodes:
            self.steps.append(Run(nodes))
            self.earlier.update(x.buffer for node in nodes for x in (*node.results, *filter(None, [node.written])))
        self.recorder.nodes, self.unfilled = [], set()


def _same_strides(first: Form, second: Form) -> bool:
    return all(size < 2 or a == b for size, a, b in zip(first.shape, first.strides, second.strides, strict=True))
