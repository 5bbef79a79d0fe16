"""Branches and loops. A branch becomes part of the plan, and a loop's body has plans of its own."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fuelcpu._core.dtypes import Array
from fuelcpu.onnx._rules.common import expect
from fuelcpu.onnx._rules.table import Host, Number, Site, translates
from fuelcpu.onnx._types import dtype_of

_TRUE = np.array(True)


@translates("If", is_pure=False)
def _if(site: Site, condition: Number, *, then_branch: Any, else_branch: Any) -> Any:
    return then_branch if condition else else_branch


class _Body:
    """The body of a `Loop` or a `Scan`. Calling it runs one iteration."""

    def __init__(self, host: Host, block: Any, inputs: int) -> None:
        expect(len(block.inputs) == inputs, f"its body has {len(block.inputs)} inputs, expected {inputs}")
        self._host, self._block, self._stage = host, block, host.engine.stage(((block, 0),))
        self._values = host.values.copy()

    def __call__(self, *inputs: Any) -> list[Any]:
        self._values.update(zip(self._block.inputs, inputs, strict=False))
        return [*map(self._host.engine.run(self._stage, self._values, self._host.run).__getitem__, self._block.outputs)]

    def stacked(self, iterations: Sequence[Sequence[Array]], first: int) -> list[Array]:
        """Stacks the iterations' outputs along a new first axis. They are the body's outputs from number `first` on."""
        if iterations:
            return [np.stack(parts) for parts in zip(*iterations, strict=True)]
        return [np.zeros((0, *shape), dtype_of(code)) for code, shape in self._block.declared[first:]]


@translates("Loop", runs_on_host=True)
def _loop(host: Host, limit: Any = None, condition: Any = None, *carried: Any, body: Any) -> list[Any]:
    run_body, iterations, count = _Body(host, body, 2 + len(carried)), list[list[Array]](), 0
    limit, condition = float("inf") if limit is None else limit.item(), _TRUE if condition is None else condition
    values, end = [*carried], 1 + len(carried)
    while count < limit and condition.item():
        results, count = run_body(np.array(count, np.int64), condition, *values), count + 1
        condition, values = results[0], results[1:end]
        if len(results) > end:
            iterations.append(results[end:])
    return values + run_body.stacked(iterations, end)


@translates("Scan", runs_on_host=True)
def _scan(
    host: Host, first: Any, *others: Any, body: Any, num_scan_inputs: int, scan_input_axes: Any = None,
    scan_input_directions: Any = None, scan_output_axes: Any = None, scan_output_directions: Any = None,
) -> list[Any]:  # fmt: skip
    def in_order(x: Array, at: int, directions: Any) -> Array:
        return x[::-1] if directions and directions[at] else x

    inputs, end = [first, *others], 1 + len(others) - num_scan_inputs
    run_body, states, iterations = _Body(host, body, len(inputs)), inputs[:end], []
    scanned = [np.moveaxis(x, scan_input_axes[at] if scan_input_axes else 0, 0) for at, x in enumerate(inputs[end:])]
    for slices in zip(*(in_order(x, at, scan_input_directions) for at, x in enumerate(scanned)), strict=True):
        results = run_body(*states, *(np.asarray(x, order="C") for x in slices))
        states = results[:end]
        iterations.append(results[end:])
    outputs = [in_order(x, at, scan_output_directions) for at, x in enumerate(run_body.stacked(iterations, end))]
    return states + [
        np.moveaxis(x, 0, scan_output_axes[at] if scan_output_axes else 0).copy() for at, x in enumerate(outputs)
    ]
