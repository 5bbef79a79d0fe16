"""examples/train_mnist.py against PyTorch's autograd, and on real digits."""

import gzip

import numpy as np
import pytest
import train_mnist
from mnist import torch_step

from tests.harness import assert_close, assert_same_bits

pytestmark = pytest.mark.peers


@pytest.fixture(scope="module")
def digits():
    return train_mnist.load(None)


@pytest.fixture
def parameters():
    rng = np.random.default_rng(1)
    return [x + rng.normal(0, 0.01, x.shape).astype(np.float32) for x in train_mnist.initial_parameters(rng)]


# In f32 a few of the millions of ReLUs and maxima fall the other way, which moves whole terms of a gradient.
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-10), (np.float32, 2e-3)])
def test_a_step_matches_autograd(dtype, tolerance, digits, parameters, torch):
    images, labels = digits[0].images[:128], digits[0].labels[:128].astype(np.int64)
    ours, theirs = (
        [x.astype(dtype) for x in parameters],
        [torch.from_numpy(x).double().requires_grad_() for x in parameters],
    )
    train_mnist.step(ours, images.astype(dtype), labels, 2**-7)
    torch_step(theirs, torch.from_numpy(images).double(), torch.from_numpy(labels), 2**-7)
    for got, expected, before in zip(ours, (x.detach().numpy() for x in theirs), parameters, strict=True):
        assert np.linalg.norm(got - expected) < tolerance * np.linalg.norm(expected - before)


def test_an_example_has_the_same_bits_alone(digits, parameters):
    def everything(chosen):
        values = train_mnist.forward(parameters, digits[0].images[chosen])
        return values + train_mnist.backward(parameters, values, digits[0].labels[chosen])

    whole = everything(slice(128))
    for chosen in (slice(0, 1), slice(77, 78), slice(127, 128)):
        for alone, batched in zip(everything(chosen), whole, strict=True):
            assert_same_bits(alone, batched[chosen])


def test_training_reaches_95_percent(digits):
    assert train_mnist.train(*digits, epochs=8, rate=1e-3) >= 0.95


def test_idx_files(tmp_path):
    images = bytes.fromhex("00000803 00000002 0000001c 0000001c") + bytes([112] * 1568)
    for part in ("train", "t10k"):
        (tmp_path / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
        (tmp_path / f"{part}-labels.idx1-ubyte").write_bytes(bytes.fromhex("00000801 00000002 0709"))
    training, held_out = train_mnist.load(tmp_path)
    assert_close(training.images, np.ones((2, 1, 28, 28)))
    assert held_out.labels.tolist() == [7, 9]
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(images[:-1])
    with pytest.raises(ValueError, match="is cut short"):
        train_mnist.load(tmp_path)
