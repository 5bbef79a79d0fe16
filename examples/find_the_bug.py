"""Finds the bug in a kernel, with no tolerance to guess.

python examples/find_the_bug.py [REPORT.html]
"""

import sys
from typing import Any

import numpy as np

from fuelcpu import check, ops

TILE = 16


def tiled_matmul(a: Any, b: Any, mended: bool = False) -> Any:
    """A bf16 product as a device might do it: f32 sums, one tile of the depth at a time."""
    depth = a.shape[1] if mended else a.shape[1] // TILE * TILE
    sums = np.zeros((len(a), b.shape[1]), np.float32)
    for at in range(0, depth, TILE):
        sums += a[:, at : at + TILE].astype(np.float32) @ b[at : at + TILE].astype(np.float32)
    return sums.astype(a.dtype)


def main() -> None:
    rng = np.random.default_rng(0)
    a, b = (ops.cast(rng.uniform(0, 1, shape), "bf16") for shape in [(64, 4099), (4099, 64)])
    got = tiled_matmul(a, b)
    close = np.allclose(got.astype(float), a.astype(float) @ b.astype(float), rtol=1.6e-2, atol=1e-5)
    print(f"With PyTorch's tolerances for bf16, the kernel {'passes' if close else 'fails'}. The checker says:\n")
    print(report := check.compare("matmul", got, a, b))
    for path in sys.argv[1:]:
        report.save(path)

    print("\nexplore makes its own inputs, and shrinks the failure:\n")
    print(shrunk := check.explore("matmul", tiled_matmul, dtype="bf16"))
    print("  a and b:", *(x.tolist() for x in shrunk.inputs))

    print("\nWith the last tile added:\n")
    print(mended := check.explore("matmul", lambda a, b: tiled_matmul(a, b, mended=True), dtype="bf16", trials=16))
    assert (report.verdict, shrunk.verdict, mended.verdict) == ("fail", "fail", "pass")


if __name__ == "__main__":
    main()
