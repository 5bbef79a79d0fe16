"""Times examples/generate.py beside llama.cpp, on the same .gguf files, and beside transformers and our backend."""

import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np
from contest import ROUNDS, arguments, example, take_turns
from gguf_writer import write_gguf

checkpoints, generate = example("checkpoints"), example("generate")

NEW_TOKENS, CONTEXT, FORMATS = 32, 1024, ("q4_0", "q4_k", "q8_0")

Greedy = Callable[[list[int], int], Iterator[int]]
Timed = Callable[[list[int], int], list[float]]
"""Gives the time at which each token was ready."""


def with_llama_cpp(file: str, threads: int, flash: bool) -> Greedy:
    import llama_cpp

    model = llama_cpp.Llama(
        file, n_ctx=CONTEXT, n_threads=threads, n_threads_batch=threads, flash_attn=flash, verbose=False
    )

    def greedy(tokens: list[int], count: int) -> Iterator[int]:
        model.reset()
        for _ in range(count):
            model.eval(tokens)
            logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(model.ctx, -1), (model.n_vocab(),))
            tokens = [int(logits.argmax())]
            yield tokens[0]

    return greedy


def requantise_to_q4_k(source: str, target: str) -> None:
    """llama.cpp's Q4_K_M, which gives a wider format to some layers and to rows that are not whole blocks."""
    import llama_cpp

    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype, options.allow_requantize = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_K_M, True
    if llama_cpp.llama_model_quantize(source.encode(), target.encode(), options):
        raise RuntimeError(f"llama.cpp could not quantise {source}")


def with_transformers(name: str, threads: int) -> Greedy:
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()

    def greedy(tokens: list[int], count: int) -> Iterator[int]:
        past = None
        for _ in range(count):
            result = model(torch.tensor([tokens]), past_key_values=past, use_cache=True, logits_to_keep=1)
            tokens, past = [int(result.logits[0, -1].argmax())], result.past_key_values
            yield tokens[0]

    return greedy


def with_backend(name: str, format: str, threads: int) -> Timed:
    """transformers' own `generate`, on a static cache."""
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(threads)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    model.compile(backend="fuelcpu", options={"precision": format})
    return timed_generate(model, cache_implementation="static")


def timed_generate(model: Any, **options: Any) -> Timed:
    import torch
    from transformers.generation import BaseStreamer

    class Clock(BaseStreamer):  # type: ignore[misc]
        def put(self, tokens: Any) -> None:
            times.append(time.perf_counter())

        def end(self) -> None:
            del times[0]  # The prompt is streamed too.

    def timed(tokens: list[int], count: int) -> list[float]:
        times.clear()
        counts = {"min_new_tokens": count, "max_new_tokens": count}
        model.generate(torch.tensor([tokens]), **counts, do_sample=False, streamer=Clock(), **options)
        return times

    times: list[float] = []
    return timed


def clocked(greedy: Greedy) -> Timed:
    return lambda tokens, count: [time.perf_counter() for _ in greedy(tokens, count)]


@cache
def load(contender: str, model: str, folder: str, threads: int) -> Timed:
    name, format, *flash = contender.split()
    source = f"{folder}/{format}.gguf" if format in FORMATS else model
    if name == "backend":
        return with_backend(model, format, threads)
    if name == "fuelcpu":
        generate.fuelcpu.set_num_threads(threads)
        return clocked(generate.Llama(checkpoints.load(source), CONTEXT).greedy)
    return clocked(
        with_llama_cpp(source, threads, bool(flash)) if name == "llama.cpp" else with_transformers(source, threads)
    )


def rates(contender: str, prompt_tokens: int, *source: Any) -> tuple[float, float]:
    """Tokens per second on the prompt, and in decoding."""
    timed, start = load(contender, *source), time.perf_counter()
    times = timed(list(range(100, 100 + prompt_tokens)), NEW_TOKENS + 1)
    return prompt_tokens / (times[0] - start), NEW_TOKENS / (times[-1] - times[0])


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--model", default=generate.DEFAULT_MODEL)
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--quantised-only", action="store_true")
    args = parser.parse_args()
    contenders = [
        name.format(format) for format in FORMATS for name in ("fuelcpu {}", "llama.cpp {}", "llama.cpp {} flash")
    ]
    contenders += [] if args.quantised_only else ["backend q4_0", "fuelcpu stored", "transformers f32"]
    with tempfile.TemporaryDirectory() as folder:
        for format in ("q4_0", "q8_0"):
            write_gguf(checkpoints.load(args.model), f"{folder}/{format}.gguf", format)
        requantise_to_q4_k(f"{folder}/q8_0.gguf", f"{folder}/q4_k.gguf")
        results = take_turns(rates, contenders, args.prompt_tokens, args.model, folder, args.threads)
    print(f"{args.prompt_tokens}-token prompt, {args.threads} threads, tokens/s, best of {ROUNDS}")
    for name, runs in results.items():
        prompt, decoding = np.max(runs, 0)
        print(f"  {name:22} prompt {prompt:6.0f}   decoding {decoding:6.1f}")


if __name__ == "__main__":
    main()
