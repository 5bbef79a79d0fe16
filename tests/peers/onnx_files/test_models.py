"""Published files, what ONNX Runtime's tools make of them, and fresh exports from PyTorch."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download

import fuelcpu.onnx as ort
from fuelcpu._core.runtime import int16_pays
from tests.peers.onnx_files.harness import assert_agrees, distance, peer_of, plans_of, steps_of

pytestmark = pytest.mark.peers


def minilm(name="model.onnx"):
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}")


def tokens(batch, length, vocabulary=20000):
    ids = np.random.default_rng(length).integers(vocabulary // 10, vocabulary, (batch, length))
    mask = np.arange(length) < length - np.arange(batch)[:, None]
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": 0 * ids}


FEEDS = [tokens(*shape) for shape in [(2, 9), (3, 40), (5, 17), (1, 8), (1, 70)]]


def test_minilm_has_one_plan_for_single_texts_and_one_for_batches():
    session = assert_agrees(minilm(), FEEDS)
    steps = steps_of(session, FEEDS[0])
    assert (plans_of(session), steps.count("attention"), steps.count("add_layer_norm")) == (2, 6, 12)


@pytest.mark.parametrize(("precision", "most"), [("int16", 1e-3), ("bf16", 0.02), ("int8", 0.06), ("q8_0", 0.04)])
def test_a_precision_narrows_the_weights_as_they_load(precision, most):
    (expected,) = peer_of(minilm()).run(None, FEEDS[1])
    got = ort.InferenceSession(minilm(), precision=precision).run(None, FEEDS[1])[0]
    assert 1e-5 * int16_pays() < distance(got, expected) < most


def test_quantised_minilm_is_as_near_its_twin_as_in_onnx_runtime():
    session, feed = ort.InferenceSession(path := minilm("model_quantized.onnx")), FEEDS[1]
    (exact,), (theirs,) = (peer_of(source).run(None, feed) for source in (minilm(), path))
    assert distance(session.run(None, feed)[0], exact) < 1.25 * distance(theirs, exact)
    assert steps_of(session, feed).count("integer_linear") == 36


def saved_after_optimising(path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(minilm(), options)


def fused_as_bert(path):
    from onnxruntime.transformers import optimizer

    optimizer.optimize_model(minilm(), "bert", 12, 384, opt_level=0).save_model_to_file(str(path))


def in_f16(path):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(minilm()), keep_io_types=True), path)


def in_4_bits(path):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    (quantizer := MatMulNBitsQuantizer(onnx.load(minilm()), block_size=32)).process()
    quantizer.model.save_model_to_file(str(path))


@pytest.mark.parametrize(
    ("make", "tolerance"), [(saved_after_optimising, 1e-5), (fused_as_bert, 1e-5), (in_f16, 5e-3), (in_4_bits, 1e-5)]
)
def test_what_onnx_runtimes_tools_save(make, tolerance, tmp_path):
    make(path := tmp_path / "made.onnx")
    assert_agrees(str(path), FEEDS[:2], tolerance)


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask):
        return self.model(input_ids=ids, attention_mask=mask, use_cache=False).logits


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("dynamo", "opset"), [(False, 17), (True, 20), (True, 23)])
def test_an_exported_llama_agrees_with_eager_at_any_size(dynamo, opset, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=100, num_hidden_layers=2, **sizes)
    model, path = Logits(transformers.LlamaForCausalLM(config)).eval(), tmp_path / "llama.onnx"
    feeds = [
        dict(zip(["ids", "mask"], tokens(*shape, 100).values(), strict=False)) for shape in [(2, 9), (3, 20), (4, 7)]
    ]
    axes = dict.fromkeys(["ids", "mask"], {0: "batch", 1: "length"})  # noqa: RUF024
    example, free = tuple(map(torch.from_numpy, feeds[0].values())), "dynamic_shapes" if dynamo else "dynamic_axes"
    torch.onnx.export(model, example, path, dynamo=dynamo, opset_version=opset, input_names=[*axes], **{free: axes})
    session = ort.InferenceSession(path)
    for feed in feeds:
        expected = model(*map(torch.from_numpy, feed.values())).detach().numpy()
        assert distance(session.run(None, feed)[0], expected) < 1e-5
    steps = steps_of(session, feeds[0])
    assert (plans_of(session), steps.count("attention"), steps.count("rope"), steps.count("rms_norm")) == (1, 2, 4, 5)
