"""Compares the RMS error of our quantisers with that of ggml's own. It needs llama-cpp-python.

python bench/quantizers.py
"""

import ctypes
import sys
from pathlib import Path

import gguf
import llama_cpp
import numpy as np

from fuelcpu import QuantizedWeight, ops

FORMATS = ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k"]
SHAPE = (256, 2048)


def main() -> int:
    quantize = ctypes.CDLL(str(Path(llama_cpp.__file__).parent / "lib/libggml-base.so")).ggml_quantize_chunk
    quantize.argtypes = [ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 3, ctypes.c_void_p]
    rng, worst = np.random.default_rng(0), 0.0
    samples = {
        "normal": rng.standard_normal(SHAPE),
        "heavy tails": rng.standard_t(3, SHAPE),
        "uniform": rng.uniform(-1, 1, SHAPE),
        "offset": rng.normal(1, 0.5, SHAPE),
    }
    print("our RMS error over ggml's:", ", ".join(samples))
    for format in FORMATS:
        ratios = []
        for values in (sample.astype(np.float32) for sample in samples.values()):
            ours = ops.quantize(values, format)
            blocks = np.empty_like(ours.data)
            quantize(gguf.GGMLQuantizationType[format.upper()], values.ctypes.data, blocks.ctypes.data, 0, *SHAPE, None)
            errors = [
                np.linalg.norm(ops.dequantize(w) - values)
                for w in (ours, QuantizedWeight.from_ggml(blocks, format, SHAPE))
            ]
            ratios.append(float(errors[0] / errors[1]))
        print(format, *(f"{ratio:.3f}" for ratio in ratios))
        worst = max(worst, *ratios)
    return int(worst > 1.02)


if __name__ == "__main__":
    sys.exit(main())
