"""Times a step of SGD on a small BERT, Llama and ResNet: eagerly, through Inductor and through our backend."""

import timeit
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import transformers
from contest import arguments, take_turns

SIZES = {"vocab_size": 4096, "hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4}
MODELS: dict[str, Any] = {
    "BertForMaskedLM": SIZES | {"num_attention_heads": 4},
    "LlamaForCausalLM": SIZES | {"num_attention_heads": 4, "num_key_value_heads": 2, "use_cache": False},
    "ResNetForImageClassification": {"layer_type": "basic", "hidden_sizes": [64, 128, 256, 512], "depths": [1] * 4},
}


@cache
def stepper(backend: str, name: str, threads: int) -> Callable[[], None]:
    torch.set_num_threads(threads)
    kind, tokens = getattr(transformers, name), torch.randint(4096, (8, 128))
    model = kind(kind.config_class(**MODELS[name])).train()
    images = {"pixel_values": torch.randn(16, 3, 96, 96), "labels": torch.randint(2, (16,))}
    batch = images if "Image" in name else {"input_ids": tokens, "labels": tokens}
    optimiser = torch.optim.SGD(model.parameters(), 1e-3)
    if backend != "eager":
        model.compile(backend=backend)

    def step() -> None:
        model(**batch).loss.backward()
        optimiser.step()
        optimiser.zero_grad()

    return step


def seconds(backend: str, name: str, threads: int) -> float:
    return min(timeit.repeat(stepper(backend, name, threads), number=1, repeat=3))


def main() -> None:
    threads = arguments(__doc__).parse_args().threads
    for name in MODELS:
        rounds = take_turns(seconds, ["eager", "inductor", "fuelcpu"], name, threads)
        print(name, *(f"{backend} {1e3 * min(times):.0f} ms" for backend, times in rounds.items()), sep="   ")


if __name__ == "__main__":
    main()
