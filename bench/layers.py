"""Times real models' products and convolutions against this machine's limits, in turns so that both see one clock.

python bench/layers.py [THREADS]
"""

import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import fuelcpu
from fuelcpu import QuantizedWeight, ops
from fuelcpu.bench._limits import probe

Call = Callable[[], object]

# m, k, n: ViT-B, ConvNeXt-T, SigLIP So400m, MiniLM, SmolLM2-135M and a 7B Llama.
PRODUCTS = [
    (197, 768, 2304), (197, 768, 768), (197, 3072, 768), (3136, 96, 384), (196, 1536, 384), (49, 768, 3072),
    (729, 1152, 4304), (1024, 384, 384), (48, 576, 1536), (512, 1536, 576), (128, 4096, 4096),
]  # fmt: skip
# Input channels, side, output channels, kernel, stride and groups: ResNet-50, ConvNeXt-T, ViT-B and MobileNetV2.
CONVOLUTIONS = {
    "stems": [(3, 224, 64, 7, 2, 1), (3, 224, 96, 4, 4, 1), (3, 224, 768, 16, 16, 1)],
    "1x1": [(64, 56, 256, 1, 1, 1), (512, 28, 128, 1, 1, 1), (1024, 14, 256, 1, 1, 1), (512, 7, 2048, 1, 1, 1)],
    "stride 2": [(128, 56, 128, 3, 2, 1), (512, 14, 512, 3, 2, 1), (256, 56, 512, 1, 2, 1), (96, 56, 192, 2, 2, 1)],
    "3x3": [(64, 56, 64, 3, 1, 1), (128, 28, 128, 3, 1, 1), (256, 14, 256, 3, 1, 1), (512, 7, 512, 3, 1, 1)],
    "depthwise 7x7": [(96, 56, 96, 7, 1, 96), (384, 14, 384, 7, 1, 384), (768, 7, 768, 7, 1, 768)],
    "depthwise 3x3": [(144, 56, 144, 3, 1, 144), (96, 112, 96, 3, 2, 96)],
}
STREAMED_BYTES = 256 << 20
RNG = np.random.default_rng(0)


def normal(*shape: int, dtype: str = "f32") -> np.ndarray:
    return ops.cast(np.resize(RNG.standard_normal(1_000_003, np.float32), shape), dtype)


def weight(format: str, n: int, k: int) -> fuelcpu.PackedWeight:
    if format in ("f32", "bf16", "f16"):
        return ops.pack(normal(n, k, dtype=format))
    few = ops.quantize(normal(64, k), format)
    parts = (np.resize(part, (n, part.shape[1])) for part in few._parts)
    return ops.pack(QuantizedWeight._of(few._coding._replace(shape=(n, k)), *parts))


def seconds(call: Call) -> float:
    start, calls = time.perf_counter(), 0
    while (spent := time.perf_counter() - start) < 0.005 or not calls:
        call()
        calls += 1
    return spent / calls


def share(call: Call, *limits: tuple[float, str, bytes | memoryview]) -> float:
    """Each limit is the call's work, and what the probe runs to find the rate for it. The tightest one counts."""
    probes = [
        partial(probe, dtype, data, fuelcpu.get_num_threads(), 1 if data else 1 << 20) for _, dtype, data in limits
    ]
    calls: list[Call] = [call, *probes]
    ours, *theirs = np.quantile([[seconds(each) for each in calls] for _ in range(15)], 0.2, axis=0)
    return float(
        max(work / run()[:, 0].sum() * t for (work, *_), run, t in zip(limits, probes, theirs, strict=True)) / ours
    )


def product_share(format: str, m: int, k: int, n: int, memory: memoryview | None = None) -> float:
    x, w = normal(m, k, dtype="bf16" if format == "bf16" else "f32"), weight(format, n, k)
    arithmetic = (2.0 * m * k * n, "i8" if format[0] in "qi" else "f32", b"")
    call = partial(ops.linear, x, w, out=ops.linear(x, w))
    if memory is None:
        return share(call, arithmetic)
    return share(call, (w.nbytes, "f32", memory), *[arithmetic] * (m > 1))


def convolution_share(layout: str, inputs: int, side: int, outputs: int, taps: int, stride: int, groups: int) -> float:
    x = normal(1, inputs, side, side) if layout == "bf01" else normal(1, side, side, inputs)
    w, padding = ops.pack(normal(outputs, inputs // groups, taps, taps)), taps // 2 * (taps % 2)
    call = partial(ops.conv2d, x, w, normal(outputs), stride, padding, 1, groups, None, f"{layout}_oi01_{layout}")
    out = call()
    return share(partial(call, out=out), (2.0 * out.size * inputs // groups * taps**2, "f32", b""))


def rows() -> Iterator[tuple[str, list[float]]]:
    for format in ("f32", "bf16", "int8"):
        yield f"products, {format}", [product_share(format, *shape) for shape in PRODUCTS]
    for format in ("q4_0", "q8_0", "q4_k", "q6_k", "nf4"):
        yield f"a prompt, {format}", [product_share(format, 128, 4096, 4096)]
    memory = np.ones(STREAMED_BYTES, np.uint8).data
    yield "2 to 47 rows, f32", [product_share("f32", m, 4096, 16384, memory) for m in (2, 4, 8, 12, 16, 24, 47)]
    for format in ("f32", "bf16", "f16", "int8", "f8e4m3", "q8_0", "q6_k", "q5_k", "q5_0", "q4_k", "q4_0", "nf4"):
        n = STREAMED_BYTES // weight(format, 64, 4096).nbytes * 64
        yield f"decoding, {format}", [product_share(format, 1, 4096, n, memory)]
    for name, shapes in CONVOLUTIONS.items():
        for layout in ("bf01", "b01f"):
            yield f"{name}, {layout}", [convolution_share(layout, *shape) for shape in shapes]


def main() -> None:
    fuelcpu.set_num_threads(int(sys.argv[1]) if sys.argv[1:] else fuelcpu.get_num_threads())
    print(f"{'share of the limit':24} mean  worst")
    for name, shares in rows():
        print(f"{name:24} {statistics.geometric_mean(shares):4.0%}  {min(shares):4.0%}")


if __name__ == "__main__":
    main()
