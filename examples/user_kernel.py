"""Your own numba kernel inside a compiled plan, and fuelcpu's kernels inside your own @njit code.

python examples/user_kernel.py
"""

from typing import Any

import numba
import numpy as np
from numba import carray  # type: ignore[attr-defined]

import fuelcpu
from fuelcpu import graph, ops
from fuelcpu.dispatch import Cost, default_table


@numba.cfunc("int32(CPointer(voidptr), CPointer(int64), CPointer(float64))")  # type: ignore[untyped-decorator]
def leaky_relu(data: Any, lengths: Any, params: Any) -> int:
    if lengths[0] != lengths[1]:
        return 1
    x, out = carray(data[0], lengths[0] // 4, np.float32), carray(data[1], lengths[1] // 4, np.float32)
    for at in range(len(x)):
        out[at] = x[at] if x[at] > 0 else params[0] * x[at]
    return 0


def main() -> None:
    table, rng = default_table(), np.random.default_rng(0)
    table.register("leaky_relu", ["f32", "f32"], leaky_relu, cost=lambda shapes, *_: Cost(int(np.prod(shapes[0]))))
    w, start = rng.standard_normal((64, 64), np.float32), rng.standard_normal((4, 64), np.float32)

    @fuelcpu.compile(pure=True)
    def layer(x: Any) -> Any:
        return ops.rms_norm(graph.call(table, "leaky_relu", ops.linear(x, w), params={"slope": 0.1}))

    print(layer.plan(start).explain())
    run_layer = layer.plan(start).for_numba()

    @numba.njit  # type: ignore[untyped-decorator]
    def three_times(x: Any) -> Any:
        for _ in range(3):
            y = np.empty_like(x)
            run_layer(x, y)
            x = y
        return x

    expected = start
    for _ in range(3):
        sums = expected.astype(np.float64) @ w.T
        expected = fuelcpu.reference.rms_norm(np.maximum(sums, 0.1 * sums))
    error = np.abs(three_times(start) - expected).max()
    print(f"three layers, looped in numba, are within {error:.1e} of float64")
    assert error < 1e-4


if __name__ == "__main__":
    main()
