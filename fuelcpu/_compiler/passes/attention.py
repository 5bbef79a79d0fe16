"""Recognises attention that is written as separate ops, and folds the ops around any attention into its options.

The separate ops are a product of queries and keys, any scales, a soft cap and masks, softmax, and a product with the
values.
"""

import math
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from fuelcpu import ops
from fuelcpu._compiler.arrays import BOOL, X, constant, expanded, is_float, unbroadcast, working
from fuelcpu._compiler.ir import Graph, Node, Value
from fuelcpu._compiler.passes.cleanup import rewrite
from fuelcpu._compiler.passes.masks import ABSORBING, as_flags, visibility
from fuelcpu._compiler.passes.matching import is_last_axis
from fuelcpu._compiler.passes.rewriter import Rewriter, view_in
from fuelcpu._core.geometry import broadcasts
from fuelcpu._core.sizes import always_equal

_LEAST_FACTOR = 1e-3  # A smaller factor stays on its operand, since the unscaled sums might overflow.


def _factor(rewriter: Rewriter, node: Node) -> tuple[Value, float] | None:
    """If the node multiplies or divides a value by a constant number, returns that value and the factor."""
    if node.op.name in ("mul", "div"):
        a, b = node.arguments.values()
        for x, other in [(a, b), (b, a)][: 1 + (node.op.name == "mul")]:
            number = rewriter.number(other)
            if number and math.isfinite(number) and type(x) is Value and always_equal(x.shape, node.result.shape):
                return x, number if node.op.name == "mul" else 1 / number
    return None


def _before_copies_and_scales(rewriter: Rewriter, x: Value) -> tuple[Value, float]:
    """Skips the copies and scalings that made x. Returns a view of their source, and the factor that was skipped."""
    best, scale = (x, 1.0), 1.0
    while node := rewriter.producer(x):
        found = (node.reads[0], 1.0) if node.op.name == "contiguize" else _factor(rewriter, node)
        if not found or (found[1] != 1 and (rewriter.uses[x.buffer] > 1 or not _LEAST_FACTOR < found[1] <= 1)):
            break
        if not (source := view_in(x, node.result, found[0])):
            break
        x, scale = source, scale * found[1]
        if always_equal(x.strides[-1], x.itemsize):
            best = x, scale
    return best


def _distinct_heads(rewriter: Rewriter, x: Value) -> Value:
    """Undoes the repetition of key or value heads for grouped-query attention. Returns x if no head is repeated."""
    node = rewriter.producer(x)
    if node and node.op.name == "contiguize" and x.is_whole and (spread := node.reads[0]).ndim == 5:
        batch, heads, repeats, *rest = spread.shape
        if not spread.strides[2] and always_equal(x.shape, (batch, heads * repeats, *rest)):
            return spread[:, :, 0]
    return x if x.strides[1] else x[:, :1]


def _simpler_arguments(rewriter: Rewriter, given: dict[str, Any]) -> dict[str, Any]:
    """Equivalent arguments for `ops.attention` that need fewer steps before it.

    Copies and repeated heads are bypassed, factors on q and k go into `scale`, and a causal mask becomes `causal`.
    """
    q, q_factor = _before_copies_and_scales(rewriter, given["q"])
    k, k_factor = _before_copies_and_scales(rewriter, given["k"])
    v, v_factor = _before_copies_and_scales(rewriter, given["v"])
    v = v if v_factor == 1 else given["v"]
    few = _distinct_heads(rewriter, k), _distinct_heads(rewriter, v)
    found = {"q": q} | dict(zip("kv", few if always_equal(few[0].shape[1], few[1].shape[1]) else (k, v), strict=True))
    if q_factor * k_factor != 1:
        found["scale"] = (q.shape[-1] ** -0.5 if given["scale"] is None else given["scale"]) * q_factor * k_factor
    if given["mask"] is not None:
        found["mask"] = mask = as_flags(rewriter, given["mask"], q.shape[2], k.shape[2])
        has_positions = given["causal"] or any(given.get(name) is not None for name in ("k_len", "alibi_slopes"))
        if mask.dtype == BOOL and not has_positions and not any(x is not None for x in given.get("window") or ()):
            align, flags = visibility(rewriter, mask, q.shape[2], k.shape[2])
            if align or not flags:
                found["mask"] = reduce(ops.logical_and, flags) if flags else None  # type: ignore[arg-type]
                found |= {"causal": True, "align": align} if align else {}
    return found


@dataclass
class _AttentionMatcher:
    """Matches the ops of an attention, walking back from the product with the values, and collects what it finds."""

    rewriter: Rewriter
    steps: list[Node]
    shape: tuple[int, ...] = ()
    """The shape of the scores where a mask is applied, or () if there is no mask."""
    scale: float = 1.0
    softcap: float | None = None
    masks: list[tuple[Any, ...]] = field(default_factory=list)
    """Each is a value to add, or the three operands of a `where` with 0 in place of the scores."""

    def producer(self, x: Any) -> Node | None:
        """The node that produced x, ignoring casts and any splitting or joining of the scores' leading axes."""
        while (node := self.rewriter.producer(x)) and x.is_whole and always_equal(x.shape[-2:], node.result.shape[-2:]):
            if node.op.name != "cast":
                return node
            x = node.reads[0]
            if not is_float(x.dtype) or working(x.dtype) != working(node.result.dtype) or x.itemsize < 2:
                break
            self.steps.append(node)
        return None

    def softmax(self, x: Value) -> tuple[Node | None, bool]:
        """The softmax behind x, and whether the rows that see no key have been made zeros."""
        node, zeroes = self.producer(x), False
        if node and node.op.name == "where" and self.rewriter.number(node.arguments["a"]) == 0:
            softmax = self.producer(weights := node.arguments["b"])
            test = self.rewriter.producer_of_whole(node.reads[0])
            if not softmax or not test:
                return None, False
            if test.op.name == "ne" and test.reads == [weights, weights]:
                self.steps += node, test
            elif top := self._masked_row_maximum(test, softmax.reads[0]):
                self.steps += node, test, top
            else:
                return None, False
            node, zeroes = softmax, True
        is_softmax = node and node.op.name == "softmax" and is_last_axis(node.arguments["axis"], node.result)
        return node if is_softmax else None, zeroes

    def _masked_row_maximum(self, test: Node, scores: Value) -> Node | None:
        """The `max` node, if `test` is `max(scores) == -inf` along the last axis, which finds fully masked rows."""
        if test.op.name != "eq" or self.rewriter.number(test.arguments["b"]) != -math.inf:
            return None
        top = self.rewriter.producer_of_whole(test.reads[0])
        is_maximum = top and top.op.name == "max" and top.reads == [scores] and top.arguments["keepdims"]
        return top if top and is_maximum and is_last_axis(top.arguments["axis"], scores) else None

    def product(self, x: Value) -> Node | None:
        """Walks back from the scores x to their matmul, collecting scales, a soft cap and masks.

        Returns None if there is no such matmul, or if a mask is applied before a scale.
        """
        is_scaled = False
        while (node := self.producer(x)) and node.op.name != "matmul":
            self.steps.append(node)
            if found := _factor(self.rewriter, node):
                x, self.scale, is_scaled = found[0], self.scale * found[1], True
            elif node.op.name == "tanh" and self.scale > 0 and not self.softcap:
                x, self.softcap, is_scaled = node.reads[0], self.scale, True
            elif is_scaled or not (unmasked := self._unmasked(node)):
                return None
            else:
                x = unmasked
        return node

    def _has_product(self, x: Any, node: Node) -> bool:
        trial = _AttentionMatcher(self.rewriter, [])
        return type(x) is Value and always_equal(x.shape, node.result.shape) and bool(trial.product(x))

    def _unmasked(self, node: Node) -> Value | None:
        """If the node applies a mask, collects that mask and returns the scores from before it."""
        given, number = node.arguments, self.rewriter.number
        if self.shape and not always_equal(self.shape, node.result.shape):
            return None
        self.shape = node.result.shape
        if node.op.name == "add" and len(node.reads) == 2:
            for scores, mask in (node.reads, node.reads[::-1]):
                if self._has_product(scores, node):
                    self.masks.append((mask,))
                    return scores
        if node.op.name in ("where", "masked_fill") and not self.masks:
            flags, a, b = given.values() if node.op.name == "where" else (given["mask"], given["value"], given["x"])
            for scores, fill in ((a, b), (b, a)):
                hidden = number(fill)
                if hidden is not None and hidden <= ABSORBING and self._has_product(scores, node):
                    self.masks.append((flags, 0.0, hidden) if scores is a else (flags, hidden, 0.0))
                    return scores  # type: ignore[no-any-return]
        return None

    def mask(self, dtype: Any) -> X:
        """Records the ops that combine the collected masks into one. Returns None if there are no masks."""

        def made(first: Value, *choices: float) -> X:
            if choices == (0, -math.inf) and first.dtype == BOOL and len(self.masks) == 1:
                return first
            return (
                ops.where(unbroadcast(first), *(constant(x, dtype) for x in choices)) if choices else unbroadcast(first)
            )

        return reduce(ops.add, (made(*mask) for mask in self.masks)) if self.masks else None


def _is_plain_product(product: Node) -> bool:
    has_epilogue = product.arguments["bias"] or product.arguments["activation"]
    return not has_epilogue and is_float(product.result.dtype) and product.result.itemsize > 1


def _from_separate_ops(rewriter: Rewriter, node: Node) -> Any:
    """Replaces the ops that end at a matmul with `ops.attention`, if they compute attention."""
    matcher, (weights, v, *_) = _AttentionMatcher(rewriter, []), node.reads
    softmax, zeroes = matcher.softmax(weights) if _is_plain_product(node) else (None, False)
    if not softmax or not (product := matcher.product(softmax.reads[0])) or not _is_plain_product(product):
        return None
    (q, k), steps, shape = product.reads, [*matcher.steps, softmax, product], matcher.shape or softmax.result.shape
    operands = [(q, product), (k, product), (v, node)]
    if (
        not 2 <= len(shape) <= 4
        or not always_equal(node.result.shape[:-1], weights.shape[:-1])
        or any(x.ndim < 2 or not x.size or not broadcasts(x.shape[:-2], by.result.shape[:-2]) for x, by in operands)
        or any(x.dtype != v.dtype for x in (q, *(mask[0] for mask in matcher.masks if len(mask) == 1)))
        or not rewriter.have_no_other_readers(steps, node)
    ):
        return None
    heads = (1, 1, *shape[:-2])[-2:]
    q, k, v = (expanded(x, (*by.result.shape[:-2], *x.shape[-2:])).reshape(*heads, *x.shape[-2:]) for x, by in operands)
    given = {"q": q, "k": k.mT, "v": v, "scale": matcher.scale, "causal": False, "mask": matcher.mask(q.dtype)}
    given |= _simpler_arguments(rewriter, given)
    # Our attention gives zeros for a row that sees no key, where a plain softmax gives NaN.
    needs_nan = not zeroes and given["mask"] is not None
    given |= {"softcap": matcher.softcap, "return_lse": needs_nan}
    made = rewriter.mark_fused([*steps, node], ops.attention(**given))
    if needs_nan:
        made = ops.where(ops.eq(made[1], -math.inf)[..., None], math.nan, made[0])
    return made.reshape(node.result.shape)


def _as_attention(rewriter: Rewriter, node: Node) -> Any:
    if node.op.name == "matmul":
        return _from_separate_ops(rewriter, node)
    if node.op.name == "attention" and all(x.size for x in node.reads):
        given = node.arguments
        simpler = {name: x for name, x in _simpler_arguments(rewriter, given).items() if x != given[name]}
        return rewriter.repeat(node, **simpler) if simpler else None
    return None


def recognise_attention(graph: Graph) -> None:
    rewrite(graph, _as_attention)
