"""Times each op that the PyTorch backend maps against eager, on small, large, strided and oddly shaped inputs.

It lists those that are over 1.5 times slower. Our time is that of the steps, without the fixed cost of a call, which a
graph pays once.
"""

import ctypes
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from contest import arguments

from fuelcpu.torch._explain import run_and_report

MOST_RATIO, LEAST_SECONDS = 1.5, 5e-6
LAYOUTS: dict[str, Callable[[], Any]] = {
    "small": lambda: torch.randn(8, 64),
    "large": lambda: torch.randn(512, 1024),
    "transposed": lambda: torch.randn(1024, 512).T,
    "sliced": lambda: torch.randn(512, 2048)[:, ::2],
    "tall": lambda: torch.randn(70001, 7),
    "wide": lambda: torch.randn(3, 160001),
}

# x and y are alike, m is a mask, i has an index along the rows for each element, and r one for each row. v has x's
# values as images, and u as volumes.
NAMES_BY_CALL = {
    "torch.{}(x)": "abs atan ceil cos erf exp exp2 expm1 floor isinf isnan log log10 log1p log2 neg reciprocal round "
    "rsqrt sigmoid sign sin sqrt tan tanh tril triu trunc",
    "F.{}(x)": "elu gelu hardsigmoid hardswish hardtanh leaky_relu mish relu silu softplus",
    "torch.{}(x, y)": "add sub mul div maximum pow remainder floor_divide eq lt atan2",
    **dict.fromkeys(
        ["torch.{}(x, 0)", "torch.{}(x, 1)"], "sum mean amax argmax var logsumexp cumsum softmax log_softmax max sort"
    ),
}
OTHERS = """
    x.sum(); x.max(); x.norm(); m.any(1); m.sum(0); m & ~m; i & 3; i // 3; x.clamp(0, 1); x ** 2; x.long()
    x.bfloat16(); torch.where(m, x, y); x.masked_fill(m, 0); x.addcmul(x, y); x.lerp(y, 0.3); x.topk(3); i.topk(3)
    x.flatten().topk(5); i.flatten().topk(5); x.clone(); x.T.contiguous(); x.flip(0); x.flip(1); x.roll(1, 1)
    x.repeat(2, 1); torch.cat([x, y]); torch.cat([x, y], 1); torch.stack([x, y], 2); F.pad(x, (1, 1))
    F.pad(x[None], (1, 1), "reflect"); torch.zeros_like(x); x[r]; x[:, i[0]]; x[r[:, None], i]; x.gather(1, i)
    x.gather(0, r[:, None].expand_as(x)); x.scatter(1, i, 1.0); x.scatter_add(1, i, y)
    x.scatter_add(0, r[:, None].expand_as(x), y); x.scatter_reduce(1, i, y, "amax")
    x.scatter_reduce(0, r[:, None].expand_as(x), y, "mean"); x.index_add(0, r, y); x.index_fill(0, r, 0)
    F.embedding(r, x); F.embedding_bag(r[None], x); x.index_put((r,), y, True); x.histc(10, -1, 1)
    F.layer_norm(x, x.shape[1:]); F.rms_norm(x, x.shape[1:]); F.cross_entropy(x, i[:, 0]); F.mse_loss(x, y)
    F.normalize(x); F.glu(x[:, :6]); x @ y[:5].T; x.T @ y[:, :5]; x @ y[0]; F.group_norm(v, 1); F.instance_norm(v)
    v.softmax(1); F.max_pool2d(v, 2); F.avg_pool2d(v, 2); F.adaptive_avg_pool2d(v, 2)
    F.interpolate(v, scale_factor=2.0); F.interpolate(v, scale_factor=2.0, mode="bilinear")
    F.conv2d(v, v[:1, :, :2, :2]); F.max_pool3d(u, 2); F.avg_pool3d(u, 2); F.conv3d(u, u[:, :, :2, :2, :2])
    F.scaled_dot_product_attention(*[v[..., :200, :64]] * 3)
"""
OPS = [call.format(name) for call, names in NAMES_BY_CALL.items() for name in names.split()]
OPS += [text for line in OTHERS.strip().splitlines() for text in line.strip().split("; ")]


def operands(make: Callable[[], Any]) -> dict[str, Any]:
    x, y = make(), make()
    rows, columns = x.shape
    v = x[: rows // 2 * 2].unflatten(0, (1, 2, -1)) if rows > 3 else x[:, 1:].unflatten(1, (400, -1))[None]
    indices = {"i": torch.randint(columns, x.shape), "r": torch.randint(rows, (rows,))}
    return {"x": x, "y": y, "m": y > 0, "v": v, "u": v[None], **indices}


def best(measure: Callable[[Any], float], call: Callable[[], Any]) -> float:
    return min(measure(call) for _ in range(4))


def our_seconds(call: Callable[[], Any]) -> float:
    return float(sum(step["seconds"] for graph in run_and_report(call)[1] for step in graph.steps))


def eager_seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def timings(text: str, inputs: dict[str, dict[str, Any]]) -> Iterator[tuple[str, float, float]]:
    """For each layout, our steps' time and eager's."""
    function = eval(f"lambda x, y, m, v, u, i, r: {text}", {"torch": torch, "F": F})
    compiled = torch.compile(function, backend="fuelcpu", dynamic=False)
    for layout, given in inputs.items():
        ours, theirs = partial(compiled, **given), partial(function, **given)
        yield layout, best(our_seconds, ours), best(eager_seconds, theirs)


def keep_freed_memory() -> None:
    """Whether glibc gives a result fresh pages is luck, for both sides, and costs more than most of these ops."""
    trim_threshold, mmap_threshold = -1, -3
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(trim_threshold, 1 << 30)
        mallopt(mmap_threshold, 1 << 25)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("-k", default="", help="only the ops that hold this text")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    keep_freed_memory()
    torch.compiler.config.force_disable_caches = True
    inputs, ratios = {name: operands(make) for name, make in LAYOUTS.items()}, []
    for text in (text for text in OPS if args.k in text):
        found = [*timings(text, inputs)]
        ratios += [theirs / ours for _, ours, theirs in found if ours]
        if slow := [x for x in found if x[1] > max(MOST_RATIO * x[2], x[2] + LEAST_SECONDS)]:
            print(f"{text:50}", *(f"{name} {ours / theirs:.1f} ({ours * 1e6:.0f} us)" for name, ours, theirs in slow))
    slower = sum(ratio < 1 / MOST_RATIO for ratio in ratios)
    mean = torch.tensor(ratios).log().mean().exp()
    print(
        f"{len(ratios)} cases: {mean:.2f} times eager's speed as a geometric mean, and {slower} over 1.5 times slower"
    )


if __name__ == "__main__":
    main()
