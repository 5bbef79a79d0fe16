"""Fuses a step with the one that feeds it, and removes steps that nothing needs."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from fuelcpu import ops
from fuelcpu._dtype_names import FLOATS
from fuelcpu._geometry import ACTIVATIONS
from fuelcpu.dispatch import KernelTable
from fuelcpu.graph._costs import nanoseconds
from fuelcpu.graph._ir import Buffer, Kind, Step, View
from fuelcpu.graph._traced import Traced
from fuelcpu.graph._tracer import Tracer

_BIAS_SLOTS = {"matmul": 2, "qmatmul": 2, "nf4_matmul": 3, "conv": 2}

Emit = Callable[[], object] | None
"""Records the fused step, or is None where a rule does not fit."""


class _Pair:
    """`first` makes `link`, which nothing but operand `slot` of `second` reads."""

    def __init__(self, tracer: Tracer, first: Step, second: Step, slot: int, link: View) -> None:
        self.tracer, self.first, self.second, self.slot, self.link = tracer, first, second, slot, link
        self.inputs, self.others = tracer.values_of(first._operands), tracer.values_of(second._operands)
        self.out = Traced(tracer, second._results[0])
        self.same_shape = link.shape == first._results[0].shape
        self.same_dtypes = all(view.dtype == link.dtype for view in first._reads())

    def as_product(self, inputs: Sequence[Any], **fields: Any) -> Emit:
        first = self.first
        call, out = first._call.changed(**fields), self.out.reshape(first._results[0].shape)
        return partial(self.tracer.record, first.op, call, first._names, inputs, out)

    @property
    def is_open_product(self) -> bool:
        call = self.first._call
        fits = (
            call.routine in _BIAS_SLOTS
            and call.fields["dtype"] in FLOATS
            and self.out.size == Traced(None, self.link).size
        )
        return fits and call.fields.get("activation", "identity") == "identity"


def _bias_into_product(pair: _Pair) -> Emit:
    if pair.second.op != "add" or not pair.is_open_product:
        return None
    call, bias, shape = pair.first._call, pair.others[1 - pair.slot], pair.link.shape
    if call.routine == "conv":
        axis, fields = call.fields["out_order"].index(1) - 4, {}
        fits = pair.same_shape
    else:
        axis, fields = -1, {"bias_dtype": call.fields["dtype"]}
        fits = shape[-1:] == (call.fields["n"],)
    slot = _BIAS_SLOTS[call.routine]
    if not fits or pair.inputs[slot] is not None or bias.dtype != pair.link.dtype:
        return None
    if bias.ndim < -axis or not bias.size == bias.shape[axis] == shape[axis]:
        return None
    return pair.as_product([*pair.inputs[:slot], bias.reshape(-1), *pair.inputs[slot + 1 :]], **fields)


def _silu_mul(pair: _Pair) -> Emit:
    if (pair.first.op, pair.second.op) != ("silu", "mul") or pair.others[1 - pair.slot].dtype != pair.link.dtype:
        return None
    return partial(ops.silu_mul, pair.inputs[0].reshape(pair.link.shape), pair.others[1 - pair.slot], out=pair.out)


def _activation_into_product(pair: _Pair) -> Emit:
    fits = pair.second.op in ACTIVATIONS and pair.is_open_product
    return pair.as_product(pair.inputs, activation=pair.second.op) if fits else None


def _bias_gelu(pair: _Pair) -> Emit:
    form = {"gelu_tanh": "tanh", "gelu_erf": "none"}.get(pair.second.op)
    if pair.first.op != "add" or not form or not pair.same_dtypes:
        return None
    return partial(
        ops.bias_gelu, pair.inputs[0], pair.inputs[1], form, out=pair.out.reshape(pair.first._results[0].shape)
    )


def _add_layer_norm(pair: _Pair) -> Emit:
    if (pair.first.op, pair.second.op, pair.slot) != ("add", "layer_norm", 0) or not pair.same_dtypes:
        return None
    if any(x.shape != pair.first._results[0].shape for x in pair.inputs):
        return None
    x, residual = (x.reshape(pair.link.shape) for x in pair.inputs)
    weight, bias = pair.others[2:]
    return partial(ops.add_layer_norm, x, residual, weight, bias, pair.second._call.fields["eps"], out=pair.out)


_RULES = (_bias_into_product, _silu_mul, _activation_into_product, _bias_gelu, _add_layer_norm)


def _pairs(tracer: Tracer, done: list[Step], second: Step, uses: Counter[Buffer]) -> Iterator[_Pair]:
    """The fused step takes the second one's place, so nothing in between may write to what the first one reads."""
    for slot, link in enumerate(second._operands):
        if not link or link.buffer.kind is not Kind.TEMPORARY or uses[link.buffer] != 2 or not link.is_whole:
            continue
        at = next(at for at in reversed(range(len(done))) if any(v.buffer is link.buffer for v in done[at]._results))
        written = [view.buffer for step in done[at + 1 :] for view in step._results]
        if not any(view.buffer.may_share_memory(buffer) for view in done[at]._reads() for buffer in written):
            yield _Pair(tracer, done[at], second, slot, link)


def fuse(tracer: Tracer, table: KernelTable) -> None:
    uses = Counter(view.buffer for step in tracer.steps for view in step._views())
    for rule in _RULES:
        done: list[Step] = []
        for step in tracer.steps:
            replacement = [step]
            for pair in _pairs(tracer, done, step, uses) if step._call.routine in ("map", "norm") else ():
                fused = tracer.steps_of(emit) if (emit := rule(pair)) else []
                if len(fused) == 1 and nanoseconds(table, fused) < nanoseconds(table, [pair.first, step]):
                    fused[0].fused = (*(pair.first.fused or [pair.first.op]), step.op)
                    done.remove(pair.first)
                    replacement = fused
                    break
            done += replacement
        tracer.steps = done


def without_dead_steps(steps: Sequence[Step]) -> list[Step]:
    needed: set[Buffer] = set()
    kept = []
    for step in reversed(steps):
        if any(view.buffer.kind is not Kind.TEMPORARY or view.buffer in needed for view in step._results):
            needed.update(view.buffer for view in step._reads())
            kept.append(step)
    return kept[::-1]
