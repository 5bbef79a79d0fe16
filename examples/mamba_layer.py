"""A Mamba-1 and a Mamba-2 mixer in fuelcpu.ops: a prompt in one call, and then single steps.

    python examples/mamba_layer.py

The weights are random, and go by the names of transformers' MambaMixer and Mamba2Mixer.
"""

import time
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fuelcpu import ops

Array = NDArray[Any]


class State(NamedTuple):
    """What a mixer remembers of the tokens so far."""

    samples: Array | None = None
    scan: Array | None = None


class Mixer:
    def __init__(self, weights: dict[str, Array]) -> None:
        self.weights = weights
        self.packed = {name: ops.pack(w) for name, w in weights.items() if name.endswith("proj.weight")}
        self.a = ops.neg(ops.exp(weights["A_log"]))

    def project(self, name: str, x: Array) -> Array:
        return ops.linear(x, self.packed[f"{name}_proj.weight"], self.weights.get(f"{name}_proj.bias"))

    def convolve(self, x: Array, earlier: Array | None) -> tuple[Array, Array]:
        """Also returns the samples that the next call will need."""
        x, taps = x.swapaxes(1, 2), self.weights["conv1d.weight"][:, 0]
        if earlier is None:
            earlier = np.zeros((*x.shape[:2], taps.shape[1] - 1), x.dtype)
        y = ops.causal_conv1d(x, taps, self.weights.get("conv1d.bias"), "silu", earlier)
        return ops.contiguize(y.swapaxes(1, 2)), ops.concat([earlier, x[..., -taps.shape[1] :]], 2)[
            ..., 1 - taps.shape[1] :
        ]

    def __call__(self, hidden: Array, state: State) -> tuple[Array, State]:
        """`hidden` is `[batch, tokens, width]`."""
        raise NotImplementedError


class Mamba1(Mixer):
    def __call__(self, hidden: Array, state: State) -> tuple[Array, State]:
        x, gate = np.split(self.project("in", hidden), 2, -1)
        x, samples = self.convolve(x, state.samples)
        steps, b, c = np.split(self.project("x", x), [-2 * self.a.shape[1], -self.a.shape[1]], -1)
        y, scan = ops.selective_scan(x, self.project("dt", steps), self.a, b, c, True, state.scan)
        y = ops.add(y, ops.mul(x, self.weights["D"]))
        return self.project("out", ops.silu_mul(gate, y)), State(samples, scan)


class Mamba2(Mixer):
    def __init__(self, weights: dict[str, Array], groups: int = 1) -> None:
        super().__init__(weights)
        self.groups = groups

    def __call__(self, hidden: Array, state: State) -> tuple[Array, State]:
        leading, inner, heads = hidden.shape[:2], len(self.weights["norm.weight"]), len(self.a)
        gate, mixed, steps = np.split(self.project("in", hidden), [inner, -heads], -1)
        mixed, samples = self.convolve(mixed, state.samples)
        x = mixed[..., :inner].reshape(*leading, heads, -1)
        b, c = (part.reshape(*leading, self.groups, -1) for part in np.split(mixed[..., inner:], 2, -1))
        steps = ops.softplus(ops.add(steps, self.weights["dt_bias"]))
        y, scan = ops.ssd_chunk_scan(x, steps, self.a, b, c, initial_state=state.scan)
        y = ops.add(y, ops.mul(x, self.weights["D"][:, None])).reshape(*leading, inner)
        y = ops.rms_norm(ops.silu_mul(gate, y).reshape(*leading, self.groups, -1), eps=1e-5)
        y = ops.mul(y.reshape(*leading, inner), self.weights["norm.weight"])
        return self.project("out", y), State(samples, scan)


def random_weights(shapes: dict[str, tuple[int, ...]]) -> dict[str, Array]:
    rng = np.random.default_rng(0)
    return {name: rng.standard_normal(shape, np.float32) / shape[-1] ** 0.5 for name, shape in shapes.items()}


def main() -> None:
    """At the sizes of the 130M models."""
    first = {
        "in_proj.weight": (3072, 768), "conv1d.weight": (1536, 1, 4), "x_proj.weight": (80, 1536),
        "dt_proj.weight": (1536, 48), "A_log": (1536, 16), "D": (1536,), "out_proj.weight": (768, 1536),
    }  # fmt: skip
    second = {
        "in_proj.weight": (3352, 768), "conv1d.weight": (1792, 1, 4), "dt_bias": (24,), "A_log": (24,), "D": (24,),
        "norm.weight": (1536,), "out_proj.weight": (768, 1536),
    }  # fmt: skip
    hidden = np.random.default_rng(1).standard_normal((1, 576, 768), np.float32)
    for mixer in (Mamba1(random_weights(first)), Mamba2(random_weights(second))):
        whole, _ = mixer(hidden, State())
        start = time.perf_counter()
        _, state = mixer(hidden[:, :512], State())
        prompted = time.perf_counter()
        for token in range(512, 576):
            y, state = mixer(hidden[:, token : token + 1], state)
        print(
            f"{type(mixer).__name__}: 512 tokens in {(prompted - start) * 1e3:.1f} ms,"
            f" then {(time.perf_counter() - prompted) / 64 * 1e3:.2f} ms a step;"
            f" the last step is within {np.abs(y - whole[:, -1:]).max():.1e} of one whole call"
        )


if __name__ == "__main__":
    main()
