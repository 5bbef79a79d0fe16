"""The cases that are bound by memory or by vector math, at the sizes of a small language model."""

from collections.abc import Callable, Iterator
from typing import Any

from fuelcpu._kernel_list import FORMULAS, KERNELS
from fuelcpu.bench._case import Case, Inputs, Job

Build = Callable[..., Job]


def _matrices(count: int = 1, positive: bool = False, **options: Any) -> Build:
    def build(new: Inputs, rows: int = 1024, width: int = 1024) -> Job:
        first = new.positive(rows, width) if positive else new.normal(rows, width)
        return Job(first, *(new.normal(rows, width) for _ in range(count - 1)), **options)

    return build


def _with_vectors(matrices: int, vectors: int) -> Build:
    def build(new: Inputs, rows: int = 256, width: int = 4096) -> Job:
        return Job(*new.normal(matrices, rows, width), *new.normal(vectors, width))

    return build


def _on_matrix(job: Callable[..., Job]) -> Build:
    """From `job(new, x, rows, width)`."""
    return lambda new, rows=1024, width=1024: job(new, new.normal(rows, width), rows, width)


def _logits(new: Inputs, rows: int = 32, vocab: int = 49152) -> Job:
    return Job(new.normal(rows, vocab), new.indices(vocab, rows))


def _padding(mode: str, margin: int = 0) -> Build:
    def build(new: Inputs, planes: int = 256, side: int = 56) -> Job:
        return Job(new.normal(planes, side + margin, side + margin), padding=((0, 0), (2, 2), (2, 2)), mode=mode)

    return build


def _rope(new: Inputs, heads: int = 32, tokens: int = 256, head_dim: int = 128) -> Job:
    return Job(new.normal(heads, tokens, head_dim), *new.normal(2, tokens, head_dim))


_SCALARS: dict[str, dict[str, Any]] = {
    "affine": {"mul": 2, "add": 3}, "clamp": {"min": -1, "max": 1}, "powi": {"n": 3}, "powi_backward": {"n": 3},
}  # fmt: skip


def _formulas() -> Iterator[Case]:
    listed = {kernel.op for kernel in KERNELS}
    for formula in (formula for formula in FORMULAS if formula.name in listed and formula.name != "bias_gelu"):
        name, propagates = formula.name, formula.name.endswith("_propagate")
        op = "gelu_tanh" if name == "gelu" else name.removesuffix("_propagate")
        options = {"nan": "propagate"} if propagates else _SCALARS.get(name, {})
        build = _matrices(formula.inputs, name in ("sqrt", "rsqrt", "recip", "log", "pow"), **options)
        yield Case(op, build, name, "propagate" * propagates)
        for in_place in listed & {f"{name}_inplace", f"inplace_{name}"}:
            yield Case(op, build, in_place, "in place", in_place=True)


STREAMING_CASES = [
    *_formulas(),
    Case("where", _on_matrix(lambda new, x, *shape: Job(new.mask(*shape), x, new.normal(*shape)))),
    Case("bias_gelu", _with_vectors(1, 1)),
    Case("cast", _matrices(dtype="f16"), variant="to f16"),
    Case("sum", _matrices(axis=0), "sum_reduce"),
    Case("mean", _matrices(axis=1), "mean_reduce"),
    Case("max", _matrices(axis=1), "max_reduce"),
    Case("min", _matrices(axis=0), "min_reduce"),
    Case("sum_to", _on_matrix(lambda new, x, rows, _: Job(x, shape=(rows, 1))), "reduce_sum_to"),
    Case("max_to", _on_matrix(lambda new, x, _, width: Job(x, shape=(width,))), "reduce_max_to"),
    Case("max_to_backward", _on_matrix(lambda new, x, rows, _: Job(x, new.normal(rows, 1))), "reduce_max_to_backward"),
    Case("cumsum", _matrices()),
    Case("argmax", lambda new, rows=32, vocab=49152: Job(new.normal(rows, vocab), axis=-1), "argmax_dim"),
    Case("argmin", _matrices(axis=0), "argmin_dim"),
    *(Case(op, _matrices(), f"{op}_last_dim") for op in ("softmax", "log_softmax", "rms_norm", "layer_norm")),
    *(
        Case(f"{op}_backward", _matrices(2), f"{op}_last_dim_backward")
        for op in ("softmax", "log_softmax", "rms_norm", "layer_norm")
    ),
    Case("rms_norm", _with_vectors(1, 1), variant="weighted"),
    Case("layer_norm", _with_vectors(1, 2), variant="weighted"),
    Case("add_layer_norm", _with_vectors(2, 2)),
    Case("cross_entropy", _logits, "fused_softmax_cross_entropy"),
    Case("cross_entropy_backward", _logits, "fused_softmax_cross_entropy_backward"),
    Case("rope", _rope),
    Case("contiguize", _on_matrix(lambda new, x, *_: Job(x.T))),
    Case("index_select", _on_matrix(lambda new, x, rows, _: Job(x, new.indices(rows, rows)))),
    Case("gather", _on_matrix(lambda new, x, *shape: Job(x, new.indices(shape[1], *shape), axis=1))),
    Case("index_add", _on_matrix(lambda new, x, rows, _: Job(x, new.indices(rows, rows), x.copy(), axis=0))),
    Case("scatter_add", _on_matrix(lambda new, x, *shape: Job(x, new.indices(shape[1], *shape), x.copy(), axis=1))),
    Case("flip", _matrices(axis=1)),
    Case("roll", _matrices(shift=100, axis=1)),
    Case("concat", _on_matrix(lambda new, x, *shape: Job([x, new.normal(*shape)], axis=1))),
    Case("triu", _matrices(), "triu triangular"),
    Case("tril", _matrices()),
    Case("masked_fill", _on_matrix(lambda new, x, *shape: Job(x, new.mask(*shape), value=2))),
    Case("pad", _padding("constant"), "pad pad_const", "constant"),
    *(Case("pad", _padding(mode), f"pad_{mode}", mode) for mode in ("reflect", "replicate")),
    Case("pad_backward", _padding("reflect", margin=4)),
    Case("write_slice", _on_matrix(lambda new, x, rows, width: Job(new.normal(2 * rows, width), x, start=(1, 0)))),
    Case(
        "write_slice_rotating",
        _on_matrix(lambda new, x, rows, width: Job(new.normal(2 * rows, width), x, position=3 * rows // 2)),
    ),
    Case(
        "write_rows",
        _on_matrix(
            lambda new, x, rows, width: Job(new.normal(2 * rows, width), x, new.rng.permutation(2 * rows)[::2].copy())
        ),
    ),
]
