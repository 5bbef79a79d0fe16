"""Times calls at a size that a plan has not met, beside calls at one that it has."""

import statistics
import time
from collections.abc import Callable, Iterable
from functools import partial

import torch
from contest import arguments, example
from transformers import AutoModel

checkpoints, generate = example("checkpoints"), example("generate")

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def report(name: str, call: Callable[[int], object], lengths: Iterable[int]) -> None:
    runs = [[seconds(partial(call, length)) for _ in range(6)] for length in lengths]
    known = [statistics.median(run[1:]) for run in runs]
    ratio = statistics.median(run[0] / usual for run, usual in zip(runs, known, strict=True))
    added = statistics.median(run[0] - usual for run, usual in zip(runs, known, strict=True))
    print(f"{name}: {statistics.median(known) * 1e3:.2f} ms when known, {ratio:.2f}x when new, {added * 1e3:+.2f} ms")


def time_encoder() -> None:
    model = torch.compile(AutoModel.from_pretrained(ENCODER).eval(), backend="fuelcpu", options={"freeze": True})

    def embed(length: int) -> object:
        with torch.no_grad():
            return model(torch.arange(100, 100 + length)[None])

    for length in (30, 31, 32):
        embed(length)
    report("MiniLM through the backend, 8 to 24 tokens", embed, range(8, 25))


def time_prompts(name: str, format: str | None) -> None:
    model = generate.Llama(checkpoints.load(name), 256, format)

    def prompt(length: int) -> object:
        return model.logits(range(100, 100 + length), 0)

    for length in (2, 3, 50):
        prompt(length)
    for lengths in (range(4, 20), range(120, 128)):
        report(f"{format or 'as stored'}, {lengths[0]} to {lengths[-1]} tokens", prompt, lengths)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--model", default=generate.DEFAULT_MODEL)
    args = parser.parse_args()
    generate.fuelcpu.set_num_threads(args.threads)
    torch.set_num_threads(args.threads)
    for format in (None, "q4_0"):
        time_prompts(args.model, format)
    time_encoder()


if __name__ == "__main__":
    main()
