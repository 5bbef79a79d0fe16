"""Runs a compiled, quantised layer and batch-norm statistics over blocks on a Dask cluster, and checks both.

    pip install ".[dask]"
    python examples/dask_cluster.py                       # starts a LocalCluster
    python examples/dask_cluster.py tcp://scheduler:8786  # each worker needs fuelcpu installed

Everything is a task and nothing is scattered, so the scheduler can make again whatever a lost worker held.
"""

import argparse
import copy
import operator
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from dask.distributed import Client, Future, LocalCluster

import fuelcpu
from fuelcpu import PackedWeight, QuantizedWeight, ops, reference


class Moments(NamedTuple):
    """For each channel. `squares` is the sum of squared distances from the mean."""

    values: int
    mean: Any
    squares: Any

    @property
    def variance(self) -> Any:
        return self.squares / self.values


def moments(images: Any) -> Moments:
    """Of `[n, c, h, w]`. Centring first keeps the variance's digits under a large mean."""
    axes, values = (0, 2, 3), images[:, 0].size
    centre = ops.mean(images, axes, keepdims=True)
    centred = ops.sub(images, centre)
    rounding, squares = (ops.sum(x, axes).astype(np.float64) for x in (centred, ops.sqr(centred)))
    return Moments(values, centre.ravel() + rounding / values, squares - rounding**2 / values)


def merged(*parts: Moments) -> Moments:
    values = sum(part.values for part in parts)
    mean = sum(part.values * part.mean for part in parts) / values
    return Moments(values, mean, sum(part.squares + part.values * (part.mean - mean) ** 2 for part in parts))


def layer(weight: QuantizedWeight | PackedWeight, x: Any) -> Any:
    return ops.silu(ops.linear(x, weight))


def submit_linear(client: Client, blocks: Sequence[Any], weight: QuantizedWeight) -> list[Future]:
    """The compiled layer leaves this process once. A worker that needs it gets one copy, and traces it for itself."""
    compiled = client.submit(copy.copy, fuelcpu.compile(partial(layer, weight), pure=True))
    return [client.submit(operator.call, compiled, block) for block in blocks]


def submit_moments(client: Client, blocks: Sequence[Any]) -> Future:
    """The parts are merged in the blocks' order, so the result does not depend on who computed what."""
    return client.submit(merged, *(client.submit(moments, block) for block in blocks))


def workload() -> tuple[Any, QuantizedWeight, Any]:
    rng = np.random.default_rng(0)
    weight = ops.quantize(rng.standard_normal((2048, 1024), np.float32), "q4_k")
    images = rng.standard_normal((50, 16, 28, 28), np.float32) + 100
    return rng.standard_normal((1000, 1024), np.float32), weight, images


def compare(y: Any, found: Moments, x: Any, weight: QuantizedWeight, images: Any) -> None:
    """Workers with this process's instruction set give its very bits, and others differ by rounding."""
    alone, exact = layer(ops.pack(weight), x), reference.contiguize(images)
    np.testing.assert_allclose(y, alone, atol=1e-5 * np.abs(alone).max())
    np.testing.assert_allclose(found.mean, exact.mean((0, 2, 3)), rtol=1e-7)
    np.testing.assert_allclose(found.variance, exact.var((0, 2, 3)), rtol=1e-6)
    print(f"linear: {'the same bits as' if y.tobytes() == alone.tobytes() else 'within rounding of'} one process")
    print(f"statistics: within {np.abs(found.variance / exact.var((0, 2, 3)) - 1).max():.0e} of float64")


def local_cluster(workers: int) -> LocalCluster:
    # Each process has a pool of its own, so they share out the cores.
    threads = {"FUELCPU_NUM_THREADS": str(max(fuelcpu.get_num_threads() // workers, 1))}
    return LocalCluster(n_workers=workers, threads_per_worker=1, dashboard_address=None, env=threads)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("scheduler", nargs="?", help="its address; a local cluster by default")
    parser.add_argument("--workers", type=int, default=2, help="in the local cluster")
    args = parser.parse_args()
    if args.workers < 1:
        parser.error(f"--workers is {args.workers}, expected at least 1")
    x, weight, images = workload()
    with ExitStack() as stack:
        client = stack.enter_context(Client(args.scheduler or stack.enter_context(local_cluster(args.workers))))
        rows = submit_linear(client, np.array_split(x, 12), weight)
        found = submit_moments(client, np.array_split(images, 7))
        compare(np.concatenate(client.gather(rows)), found.result(), x, weight, images)


if __name__ == "__main__":
    main()
