"""Streams the answer of a Llama, Mistral, Qwen2, Qwen3 or Qwen3-MoE model, without PyTorch.

    python examples/generate.py "What is the capital of France?"

It needs the `examples` extra, and downloads the model (270 MB) the first time. The model's own settings for sampling
hold unless an option replaces them.
"""

import argparse
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from chat import read_tokenizer
from checkpoints import Checkpoint, load, refuse_unsupported
from llama import Array, Llama
from tokenizers.decoders import DecodeStream

import fuelcpu
from fuelcpu import ops

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Settings that would change the answer, and the value at which each does not.
NOT_SUPPORTED: dict[str, Any] = {
    "num_beams": 1, "typical_p": 1, "no_repeat_ngram_size": 0, "min_length": 0, "min_new_tokens": 0, "mirostat": 0,
    "epsilon_cutoff": 0, "eta_cutoff": 0, "penalty_alpha": 0, "guidance_scale": 1, "xtc_probability": 0, "top_h": None,
    "bad_words_ids": [], "suppress_tokens": [], "begin_suppress_tokens": [], "sequence_bias": [], "stop_strings": [],
    "forced_bos_token_id": None, "forced_eos_token_id": None, "exponential_decay_length_penalty": None,
    "encoder_repetition_penalty": 1, "encoder_no_repeat_ngram_size": 0, "watermarking_config": None, "constraints": [],
    "dola_layers": None, "force_words_ids": [], "token_healing": False,
}  # fmt: skip


class Sampler:
    def __init__(self, settings: dict[str, Any], args: argparse.Namespace, prompt: list[int]) -> None:
        refuse_unsupported(Path(args.model), settings, NOT_SUPPORTED)
        given = {name: x for name in ("temperature", "top_k", "top_p") if (x := getattr(args, name)) is not None}
        usual = {"temperature": 1.0, "top_k": 50, "top_p": None, "min_p": None}
        own = {name: settings[name] for name in usual if settings.get(name) is not None}
        self.filters: dict[str, Any] = usual | own | given if given or settings.get("do_sample") else {"temperature": 0}
        self.filters["top_k"] = self.filters.get("top_k") or None
        self.penalty, self.seen = settings.get("repetition_penalty") or 1, set(prompt)
        self.random = np.random.default_rng(args.seed)

    def __call__(self, logits: Array) -> int:
        if self.penalty != 1:
            seen = [*self.seen]
            logits[seen] *= np.where(logits[seen] > 0, 1 / self.penalty, self.penalty)
        self.seen.add(token := int(ops.sample(logits, np.array(self.random.random()), **self.filters)))
        return token


def answer(checkpoint: Checkpoint, args: argparse.Namespace) -> None:
    prompt = checkpoint.encode(args.prompt)
    if not prompt or args.max_tokens < 1:
        raise ValueError("the prompt must not be empty, and --max-tokens must be at least 1")
    sampler = Sampler(checkpoint.config["generation"], args, prompt)
    model = Llama(checkpoint, len(prompt) + args.max_tokens, args.quantize)
    stream, times = DecodeStream(skip_special_tokens=True), [time.perf_counter()]
    for token in model.tokens(prompt, args.max_tokens, sampler):
        times.append(time.perf_counter())
        if token in checkpoint.config["end_ids"]:
            break
        print(stream.step(checkpoint.tokenizer, token) or "", end="", flush=True)
    print()
    rates = f"prompt {len(prompt) / (times[1] - times[0]):.0f} tokens/s"
    if len(times) > 2:
        rates += f", answer {(len(times) - 2) / (times[-1] - times[1]):.0f} tokens/s"
    print(f"[{rates}; {fuelcpu.isa()}, {args.threads} threads]", file=sys.stderr)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prompt")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a name on Hugging Face, a folder or a .gguf file")
    parser.add_argument("--quantize", metavar="FORMAT", help="such as q8_0, q4_0, q4_k, iq4_nl, int8, nf4 or f8e4m3")
    parser.add_argument("--tokenizer", type=Path, help="a tokenizer.json to use in place of the model's own")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--temperature", type=float, help="0 always takes the likeliest token")
    parser.add_argument("--top-k", type=int, help="sample among this many tokens, or with 0 among all")
    parser.add_argument("--top-p", type=float, help="sample among the fewest tokens that have this probability")
    parser.add_argument("--seed", type=int)
    parser.add_argument("--threads", type=int, default=fuelcpu.get_num_threads())
    args = parser.parse_args(argv)
    try:
        fuelcpu.set_num_threads(args.threads)
        checkpoint = load(args.model)
        answer(
            checkpoint._replace(tokenizer=read_tokenizer(args.tokenizer, {})) if args.tokenizer else checkpoint, args
        )
    except KeyError as error:
        parser.exit(2, f"{parser.prog}: {args.model} lacks the setting {error}\n")
    except (OSError, ValueError, fuelcpu.FuelError) as error:
        parser.exit(2, f"{parser.prog}: {' '.join(str(error).split())}\n")


if __name__ == "__main__":
    main()
