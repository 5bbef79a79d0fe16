"""Variants of a call that a kernel might compute by mistake, such as one with a missing bias or the other GELU."""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fuelcpu.check._arguments import Arguments, is_float
from fuelcpu.check._matrix_units import as_tf32
from fuelcpu.check._rules.scores import windows

_OTHER_GELU = {"gelu_tanh": "gelu_erf", "gelu_erf": "gelu_tanh"}
_ACTIVATIONS = ("relu", "silu", "gelu_erf")


def variants(given: Arguments) -> Iterator[tuple[str, Arguments]]:
    """Yields each likely mistake for this call: its description, and the call that the mistake would compute."""
    if given.op in _OTHER_GELU:
        yield f"the other GELU: it matches {_OTHER_GELU[given.op]}", given.changed(_OTHER_GELU[given.op])
    if other := _OTHER_GELU.get(given.get("activation") or ""):
        yield f"the other GELU: it matches {other}", given.changed(activation=other)
    if "approximate" in given:
        yield "the other GELU", given.changed(approximate="none" if given["approximate"] == "tanh" else "tanh")
    if "interleaved" in given:
        yield "the other RoPE convention", given.changed(interleaved=not given["interleaved"])
    if given.get("bias") is not None and given.op not in ("bias_gelu", "fused_linear"):
        yield "a missing bias", given.changed(bias=None)
    for eps in {0, 1e-5, 1e-6} - {given["eps"]} if "eps" in given else ():
        yield f"another eps: it matches {eps}", given.changed(eps=eps)
    if given.op in (*_ACTIVATIONS, "gelu_tanh"):
        others = (name for name in _ACTIVATIONS if name[:4] != given.op[:4])
        yield from ((f"another activation: it matches {name}", given.changed(name)) for name in others)
    if given.get("activation"):
        yield "a missing activation", given.changed(activation=None)
    if given.op == "silu_mul":
        yield "swapped operands", given.changed(gate=given["up"], up=given["gate"])
    if given.op.endswith("_norm") and given.get("weight") is not None:
        yield "a missing weight", given.changed(weight=None)
    if given.get("residual") is not None:
        yield "a missing residual", given.changed(residual=np.zeros_like(given["residual"]))
    if given.op == "rms_norm":
        yield "a mean that was taken out, as in layer_norm", given.changed("layer_norm")
    if given.op == "attention":
        yield from _attention_variants(given)


def tf32_variants(given: Arguments) -> Iterator[tuple[str, Arguments]]:
    if given.definition.costly and given.dtype.itemsize > 2:
        for nearest in (False, True):
            factors = {name: as_tf32(x, nearest).astype(x.dtype) for name, x in [*given.items()][:2] if is_float(x)}
            yield "TF32 operands", given.changed(**factors)


def rescaled(attention: Arguments, factor: float) -> Arguments:
    usual = max(np.shape(attention["q"])[-1], 1) ** -0.5
    return attention.changed(scale=factor * (usual if attention["scale"] is None else attention["scale"]))


def _attention_variants(given: Arguments) -> Iterator[tuple[str, Arguments]]:
    if given["scale"] != 1:
        yield "a missing scale", given.changed(scale=1.0)
    if 1 < (shared := np.shape(given["k"])[1]) < (heads := np.shape(given["q"])[1]):
        cycled = {name: np.asarray(given[name])[:, np.arange(heads) % shared] for name in "kv"}
        yield "the wrong heads: they take the key heads in turn, and not in groups", given.changed(**cycled)
    if given["sinks"] is not None:
        yield "missing sinks", given.changed(sinks=None)
    (queries, keys), (left, right) = (np.shape(given[name])[2] for name in "qk"), given["window"] or (None, None)
    live = keys if given["k_len"] is None else given["k_len"]
    if np.ndim(live):
        yield "ignored lengths: the padding was attended to", given.changed(k_len=None)
        return
    if queries != live:
        other = "top_left" if given["align"] == "bottom_right" else "bottom_right"
        yield f"a shifted mask: it matches align={other!r}", given.changed(align=other)
    if given["causal"]:
        yield "a missing causal mask", given.changed(causal=False)
        yield "a shifted mask: each query sees one future key", given.changed(causal=False, window=(left, 1))
        if given["mask"] is None:
            ahead = np.arange(1 - queries, keys) - windows(given, np.arange(1), live)[0].item()
            earlier = sliding_window_view(ahead < 0, keys)[::-1]
            yield "a shifted mask: no query sees its own key", given.changed(mask=earlier)
    for width in (left + 1, left - 1) if left else ():
        yield f"a shifted mask: it matches a left window of {width}", given.changed(window=(width, right))
    for tail in sorted({1, live % 16, live % 64} - {0, live}) if not given["causal"] else ():
        yield f"a dropped tail: the last {tail} keys are missing", given.changed(k_len=live - tail)
