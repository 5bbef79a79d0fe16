"""The optimisation passes, and the order in which they run. A rewrite must hold for all sizes that pass the guards."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from fuelcpu._compiler.ir import Graph
from fuelcpu._compiler.passes.activations import recognise_activations
from fuelcpu._compiler.passes.attention import recognise_attention
from fuelcpu._compiler.passes.batch_norm import fold_batch_norms
from fuelcpu._compiler.passes.broadcasts import compact_broadcasts
from fuelcpu._compiler.passes.chains import fuse_chains
from fuelcpu._compiler.passes.cleanup import drop_common_subexpressions, drop_dead
from fuelcpu._compiler.passes.constants import fold_constants
from fuelcpu._compiler.passes.copies import update_in_place
from fuelcpu._compiler.passes.epilogues import fuse_biases, fuse_epilogues, fuse_gates
from fuelcpu._compiler.passes.gated_layers import gate_layers
from fuelcpu._compiler.passes.in_place import write_in_place
from fuelcpu._compiler.passes.layouts import choose_layouts, split_concats
from fuelcpu._compiler.passes.merge_products import merge_products
from fuelcpu._compiler.passes.norms import recognise_norms
from fuelcpu._compiler.passes.precision import choose_formats, narrow_attention, pack_weights
from fuelcpu._compiler.passes.products import generalise_products
from fuelcpu._compiler.passes.quantised import recognise_integer_products
from fuelcpu._compiler.passes.rope import recognise_rope
from fuelcpu._compiler.passes.softmax import recognise_softmax
from fuelcpu._compiler.passes.unpacking import use_packed_weights
from fuelcpu._compiler.passes.wanted_rows import keep_wanted_rows

if TYPE_CHECKING:
    from fuelcpu.dispatch import KernelTable

__all__ = ["Settings", "drop_dead", "optimise"]


class Settings(NamedTuple):
    """The options of one compilation."""

    fuse: bool = True
    """Whether to fuse and rewrite ops. If False, results have the bits of the eager ops on packed weights."""
    precision: str | None = None
    table: KernelTable | None = None
    """A dispatch table whose costs decide each fusion. Without one all are made, since all pay with our kernels."""
    memory_budget: int | None = None


def optimise(graph: Graph, settings: Settings) -> None:
    drop_dead(graph)
    update_in_place(graph)
    if settings.fuse:
        for rewrite in (
            recognise_integer_products, compact_broadcasts, drop_common_subexpressions, recognise_norms,
            recognise_activations, recognise_rope, recognise_softmax, recognise_attention, drop_common_subexpressions,
        ):  # fmt: skip
            rewrite(graph)
    generalise_products(graph, reorders=settings.fuse)
    use_packed_weights(graph)
    if settings.fuse:
        fuse_biases(graph, settings.table)
        fold_batch_norms(graph)
        keep_wanted_rows(graph)
        choose_layouts(graph)
    formats = choose_formats(graph, settings.precision)
    if settings.fuse:
        merge_products(graph, formats)
        split_concats(graph)
        fuse_gates(graph, settings.table)
        gate_layers(graph, formats)
    pack_weights(graph, formats)
    narrow_attention(graph, settings.precision)
    fold_constants(graph)
    if settings.fuse:
        fuse_epilogues(graph, settings.table)
        fuse_chains(graph, settings.table)
    write_in_place(graph)
