"""Times `optimize` beside llama.cpp on a model of Llama 3.2 1B's shape, in q4_0, with random weights.

Both keep the tied embeddings in q6_k, as llama.cpp's own q4_0 files do.
"""

import tempfile
import time
from functools import cache
from typing import Any

import numpy as np
from contest import ROUNDS, arguments, status_bytes, take_turns
from llm import NEW_TOKENS, Timed, clocked, timed_generate, with_llama_cpp

from fuelcpu import ops

SIZES = {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8}
PROMPT_TOKENS = 64


def write_both(folder: str) -> None:
    import gguf
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**SIZES, **HEADS, tie_word_embeddings=True))
    values = (torch.randn(1 << 22) * 0.02).bfloat16().repeat(65)
    writer, names = gguf.GGUFWriter(f"{folder}/q4_0.gguf", "llama"), gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 16)
    state = {}
    for at, (name, form) in enumerate(model.named_parameters()):
        state[name] = x = values[at:][: form.numel()].view(form.shape).clone() + (form.ndim == 1)
        key, format = names.get_name(name, [".weight"]) or name, "q6_k" if "embed" in name else "q4_0"
        if x.ndim == 1:
            writer.add_tensor(key, x.float().numpy())
        else:
            writer.add_tensor(key, ops.quantize(x, format).data, raw_dtype=gguf.GGMLQuantizationType[format.upper()])
    model.load_state_dict(state, strict=False, assign=True)
    model.tie_weights()
    model.save_pretrained(folder)
    numbers = {"vocab_size": 128256, "embedding_length": 2048, "feed_forward_length": 8192, "block_count": 16}
    numbers |= {"head_count": 32, "head_count_kv": 8, "context_length": 1024}
    for name, value in (numbers | {"layer_norm_rms_eps": 1e-6, "tokenizer_model": "none"}).items():
        getattr(writer, f"add_{name}")(value)
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()


def resident_gib(field: str) -> float:
    return status_bytes(field) / 2**30


@cache
def load(contender: str, folder: str, threads: int) -> Timed:
    if contender.startswith("llama.cpp"):
        return clocked(with_llama_cpp(f"{folder}/q4_0.gguf", threads, "flash" in contender))
    import torch
    from transformers import AutoModelForCausalLM

    import fuelcpu.torch

    torch.set_num_threads(threads)
    model, start = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), time.perf_counter()
    loaded = resident_gib("VmHWM")
    timed = timed_generate(fuelcpu.torch.optimize(model, "q4_0", trace=contender == "traced"))
    timed([1] * PROMPT_TOKENS, 3)
    memory = f"{loaded:.1f} GiB to load, {resident_gib('VmHWM'):.1f} at the peak, {resident_gib('VmRSS'):.1f} now"
    print(f"  {contender:16} has answered {time.perf_counter() - start:.1f} s after loading; {memory}", flush=True)
    return timed


def rates(contender: str, *source: Any) -> tuple[float, float]:
    timed, start = load(contender, *source), time.perf_counter()
    times = timed(list(range(100, 100 + PROMPT_TOKENS)), NEW_TOKENS + 1)
    return PROMPT_TOKENS / (times[0] - start), NEW_TOKENS / (times[-1] - times[0])


def main() -> None:
    threads = arguments(__doc__).parse_args().threads
    with tempfile.TemporaryDirectory() as folder:
        write_both(folder)
        results = take_turns(rates, ["llama.cpp", "llama.cpp flash", "not traced", "traced"], folder, threads)
    print(f"{PROMPT_TOKENS}-token prompt, {threads} threads, tokens/s, best of {ROUNDS}")
    for name, runs in results.items():
        prompt, decoding = np.max(runs, 0)
        print(f"  {name:16} prompt {prompt:6.0f}   decoding {decoding:6.1f}")


if __name__ == "__main__":
    main()
