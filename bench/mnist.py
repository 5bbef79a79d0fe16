"""Times a training step of examples/train_mnist.py beside the same step in PyTorch."""

import statistics
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from contest import arguments, example, take_turns

import fuelcpu

train_mnist = example("train_mnist")


def torch_step(parameters: list[Any], images: Any, labels: Any, rate: float) -> None:
    import torch
    from torch.nn import functional

    x = images
    for at in (0, 2):
        x = functional.conv2d(x, parameters[at], parameters[at + 1], padding=1).relu_()
    x = functional.max_pool2d(x, 2).flatten(1)
    for at in (4, 6, 8):
        x = torch.addmm(parameters[at + 1], x if at == 4 else x.relu_(), parameters[at])
    gradients = torch.autograd.grad(functional.cross_entropy(x, labels, reduction="sum"), parameters)
    with torch.no_grad():
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.sub_(gradient, alpha=rate)


@cache
def prepare(contender: str, threads: int) -> Callable[[], object]:
    rng = np.random.default_rng(0)
    parameters = train_mnist.initial_parameters(rng)
    batch = rng.standard_normal((128, 1, 28, 28), np.float32), rng.integers(0, 10, 128)
    if contender == "fuelcpu":
        fuelcpu.set_num_threads(threads)
        return partial(train_mnist.step, parameters, *batch, 1e-6)
    import torch

    torch.set_num_threads(threads)
    tensors = [torch.from_numpy(x) for x in parameters]
    if "channels_last" in contender:
        tensors[:4:2] = [x.to(memory_format=torch.channels_last) for x in tensors[:4:2]]
    images, labels = map(torch.from_numpy, batch)
    return partial(torch_step, [x.requires_grad_() for x in tensors], images, labels, 1e-6)


def seconds(contender: str, threads: int) -> float:
    step = prepare(contender, threads)
    return statistics.median(np.diff([(step(), time.perf_counter())[1] for _ in range(6)]).tolist())  # type: ignore[no-any-return]


def main() -> None:
    threads = arguments(__doc__).parse_args().threads
    print(f"MNIST training step, batch 128, {threads} threads")
    for name, runs in take_turns(seconds, ["fuelcpu", "torch", "torch channels_last"], threads).items():
        print(f"  {name:22} {min(runs) * 1e3:6.1f} ms")


if __name__ == "__main__":
    main()
