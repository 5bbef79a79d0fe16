"""Times examples/generate.py beside transformers on PyTorch, each in its own process, taking turns.

python bench/llm.py [--model NAME] [--threads 2] [--prompt-tokens 32 512]
"""

import argparse
import importlib
import multiprocessing
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "examples"))
checkpoints, generate = map(importlib.import_module, ["checkpoints", "generate"])

NEW_TOKENS, ROUNDS, CONTEXT = 32, 5, 4096

Greedy = Callable[[list[int], int], Iterator[int]]


@cache
def load(contender: str, folder: Path, threads: int) -> Greedy:
    name, dtype = contender.split()
    if name == "fuelcpu":
        generate.fuelcpu.set_num_threads(threads)
        ours: Greedy = generate.Llama(
            checkpoints.load(str(folder)), CONTEXT, None if dtype == "stored" else dtype
        ).greedy
        return ours

    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(threads)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype)).eval()

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def greedy(tokens: list[int], count: int) -> Iterator[int]:
        past = None
        for _ in range(count):
            result = model(torch.tensor([tokens]), past_key_values=past, use_cache=True, logits_to_keep=1)
            tokens, past = [int(result.logits[0, -1].argmax())], result.past_key_values
            yield tokens[0]

    return greedy  # type: ignore[no-any-return]


def rates(contender: str, folder: Path, threads: int, prompt_tokens: int) -> tuple[float, float]:
    """Tokens per second on the prompt, and in decoding."""
    greedy, start = load(contender, folder, threads), time.perf_counter()
    times = [time.perf_counter() for _ in greedy(list(range(100, 100 + prompt_tokens)), NEW_TOKENS + 1)]
    time.sleep(0.3)  # Lets idle threads stop spinning before the next contender starts.
    return prompt_tokens / (times[0] - start), NEW_TOKENS / (times[-1] - times[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=generate.DEFAULT_MODEL)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--prompt-tokens", type=int, nargs="+", default=[32, 512])
    args = parser.parse_args()
    folder, spawn = checkpoints.find_model(args.model), multiprocessing.get_context("spawn")
    workers = {
        name: ProcessPoolExecutor(1, spawn)
        for name in ("fuelcpu stored", "fuelcpu q8_0", "fuelcpu q4_0", "transformers float32", "transformers bfloat16")
    }
    for length in args.prompt_tokens:
        runs = [
            {name: w.submit(rates, name, folder, args.threads, length).result() for name, w in workers.items()}
            for _ in range(ROUNDS)
        ]
        print(f"{length}-token prompt, {args.threads} threads, tokens/s, best of {ROUNDS}")
        for name in workers:
            prompt, decode = (max(run[name][phase] for run in runs) for phase in (0, 1))
            print(f"  {name:22} prompt {prompt:6.0f}   decoding {decode:6.1f}")


if __name__ == "__main__":
    main()
