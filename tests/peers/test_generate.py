"""examples/generate.py against transformers."""

import runpy

import numpy as np
import pytest

import fuelcpu
from tests.harness import ROOT, assert_same_bits, run_python

pytestmark = pytest.mark.peers

QUESTION = "Tell me about the history of Paris."


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(ROOT / "examples/generate.py"))


def test_smollm2_matches_transformers(example, torch):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = example["find_model"](example["DEFAULT_MODEL"])
    tokenizer = example["Tokenizer"].from_file(str(folder / "tokenizer.json"))
    prompt = example["encode_prompt"](folder, tokenizer, QUESTION)
    chat = [{"role": "user", "content": QUESTION}]
    assert prompt == AutoTokenizer.from_pretrained(folder).apply_chat_template(
        chat, add_generation_prompt=True, return_dict=False
    )

    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        tokens = theirs.generate(torch.tensor([prompt]), max_new_tokens=20, do_sample=False)
        expected = theirs(tokens).logits[0].numpy()
    tokens, ours = tokens[0].tolist(), example["Llama"](folder, len(prompt) + 20)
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
    np.testing.assert_allclose(example["Llama"](tmp_path, 40).logits(prompt, 0, last=40), expected, atol=1e-4)


def test_the_command_answers_without_torch():
    program = """
        import runpy, sys
        sys.argv[1:] = ["What is the capital of France?"]
        runpy.run_path("examples/generate.py", run_name="__main__")
        assert "torch" not in sys.modules
    """
    assert "Paris" in run_python(program)
