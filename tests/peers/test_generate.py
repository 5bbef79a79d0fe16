"""examples/generate.py against transformers."""

import importlib

import numpy as np
import pytest

import fuelcpu
from tests.harness import assert_same_bits, run_python

pytestmark = pytest.mark.peers

QUESTION = "Tell me about the history of Paris."


@pytest.fixture(scope="module")
def example():
    return importlib.import_module("generate")


def test_smollm2_matches_transformers(example, torch):
    from checkpoints import find_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder, checkpoint = find_model(example.DEFAULT_MODEL), example.load(example.DEFAULT_MODEL)
    prompt = checkpoint.encode(QUESTION)
    chat = [{"role": "user", "content": QUESTION}]
    assert prompt == AutoTokenizer.from_pretrained(folder).apply_chat_template(
        chat, add_generation_prompt=True, return_dict=False
    )

    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        tokens = theirs.generate(torch.tensor([prompt]), max_new_tokens=20, do_sample=False)
        expected = theirs(tokens).logits[0].numpy()
    tokens, ours = tokens[0].tolist(), example.Llama(checkpoint, len(prompt) + 20)
    assert len(tokens) == len(prompt) + 20
    assert list(ours.greedy(prompt, 20)) == tokens[len(prompt) :]

    def all_logits(threads):
        fuelcpu.set_num_threads(threads)
        first = ours.logits(prompt, 0, last=len(prompt))
        return np.concatenate([first, *(ours.logits([tokens[at]], at) for at in range(len(prompt), len(tokens)))])

    logits = all_logits(2)
    print("largest difference in the logits:", np.abs(logits - expected).max())
    assert np.abs(logits - expected).max() < 1e-3
    assert_same_bits(all_logits(1), logits)
    assert_same_bits(all_logits(3), logits)


def test_another_llama_shape_from_a_folder(example, torch, tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    rope = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
            "original_max_position_embeddings": 32, "rope_theta": 500.0}  # fmt: skip
    config = LlamaConfig(
        vocab_size=99,
        hidden_size=48,
        intermediate_size=70,
        num_hidden_layers=2,
        head_dim=20,
        num_attention_heads=4,
        num_key_value_heads=1,
        attention_bias=True,
        rope_parameters=rope,
    )
    theirs, prompt = LlamaForCausalLM(config), list(range(40))
    with torch.no_grad():
        for parameter in theirs.parameters():
            parameter.normal_(0, 0.3)
        expected = theirs(torch.tensor([prompt])).logits[0].numpy()
    theirs.save_pretrained(tmp_path, max_shard_size="50KB")
    np.testing.assert_allclose(
        example.Llama(example.load(str(tmp_path)), 40).logits(prompt, 0, last=40), expected, atol=1e-4
    )


def answer(*options):
    return run_python(f"""
        import runpy, sys
        sys.path.insert(0, "examples")
        sys.argv[1:] = ["What is the capital of France?", *{options}]
        runpy.run_path("examples/generate.py", run_name="__main__")
        assert "torch" not in sys.modules
    """)


@pytest.mark.parametrize("format", [None, "q4_0", "q6_k", "nf4", "f8e4m3", "iq4_nl", "iq4_xs", "mxfp4"])
def test_the_command_answers_without_torch(format):
    assert "Paris" in answer(*(["--quantize", format] if format else []))


def test_a_gguf_file(example, tmp_path):
    from gguf_writer import write_gguf

    original, path = example.load(example.DEFAULT_MODEL), str(tmp_path / "model.gguf")
    write_gguf(original, path, "q8_0")
    converted, prompt = example.load(path), original.encode("In 1889, what was built in Paris?")
    assert converted.encode("In 1889, what was built in Paris?") == prompt
    exact, quantised = (
        fuelcpu.ops.softmax(example.Llama(x, 64).logits(prompt, 0, last=12)) for x in (original, converted)
    )
    assert np.abs(exact - quantised).sum(1).mean() < 0.15
    assert "Paris" in answer("--model", path)


def test_prompts_decoded_together_give_the_tokens_that_each_gives_alone(example):
    from paged_decode import QUESTIONS, Server

    checkpoint = example.load(example.DEFAULT_MODEL)
    prompts, model = [checkpoint.encode(question) for question in QUESTIONS], example.Llama(checkpoint, 96)
    assert len(set(map(len, prompts))) == len(prompts)
    # The pool is too small for all at once, so later prompts join steps of earlier ones, in reused blocks.
    answers = Server(model, blocks=9).answer(prompts, 12)
    assert answers == [list(model.greedy(prompt, 12)) for prompt in prompts]
