"""What the dispatch table's cost model says of a step."""

import math
from collections.abc import Iterable
from functools import cache
from typing import Any

from fuelcpu._dtypes import short_name
from fuelcpu._layout import Layout
from fuelcpu.dispatch import Cost, KernelTable, default_table
from fuelcpu.graph._ir import Step

# A core's rough rates. Only their ratio matters, since costs are only compared.
_FLOPS_PER_NS, _BYTES_PER_NS = 50, 15

_TABLE_NAMES = {
    "gelu_tanh": "gelu",
    **{op: f"{op}_reduce" for op in ("sum", "mean", "max", "min")},
    **{f"{op}{end}": f"{op}_last_dim{end}" for op in ("softmax", "log_softmax") for end in ("", "_backward")},
}

own_table = cache(default_table)


def _table_call(step: Step) -> tuple[str, dict[str, Any]]:
    routine, fields = step._call.routine, step._call.fields
    if routine in ("matmul", "qmatmul", "nf4_matmul"):
        return "linear", {"m": fields["m"] * math.prod(fields.get("batch", ())), "n": fields["n"], "k": fields["k"]}
    if routine in ("attention", "attention_backward"):
        names = {"b": "batch", "hq": "heads", "sq": "queries", "sk": "keys", "d": "head_dim"}
        op = "flash_attn" if routine == "attention" else "flash_attn_backward_q"
        return op, {theirs: fields[ours] for theirs, ours in names.items()}
    if routine in ("conv", "conv_weight_gradient"):
        return "conv_transpose2d" if fields.get("transposed") else "conv2d", fields
    return (_TABLE_NAMES.get(step.op, step.op), {}) if routine in ("map", "norm", "softmax", "reduce") else ("", {})


def cost_of(table: KernelTable, step: Step) -> Cost | None:
    """None if the table has no such kernel."""
    views = [*filter(None, step._operands), *step._results]
    layouts = [Layout(view.shape) for view in views]
    if step._call.routine == "user":
        return step._call.entry.cost(layouts, step._call.fields)  # type: ignore[no-any-return]
    op, params = _table_call(step)
    for count in (len(views), 2, 3, 4, 5):
        for entry in table.lookup_alternatives(op, [short_name(views[0].dtype)] * count):
            return entry.cost(layouts, params)
    return None


def nanoseconds(table: KernelTable, steps: Iterable[Step]) -> float:
    costs = [cost_of(table, step) for step in steps]
    return sum(
        c.kernel_overhead_ns + c.flops / _FLOPS_PER_NS + c.bytes_moved / _BYTES_PER_NS if c else math.inf for c in costs
    )
