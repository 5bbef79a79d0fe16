"""Embeds sentences with all-MiniLM-L6-v2, in eager PyTorch and then on fuelcpu. It needs transformers."""

import argparse
import timeit
from typing import Any

import torch
from transformers import AutoModel, AutoTokenizer

SENTENCES = [
    "How do I bake bread at home?",
    "Mix flour, water, salt and yeast, let the dough rise, and put it in a hot oven.",
    "The train to the airport leaves every twenty minutes.",
    "Interest rates were left unchanged on Thursday.",
]


def embed(model: Any, tokens: Any) -> Any:
    """The mean over each sentence's tokens, at unit length."""
    states = model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]
    return torch.nn.functional.normalize(states.sum(1))


def milliseconds(model: Any, tokens: Any) -> float:
    return 1e3 * min(timeit.repeat(lambda: embed(model, tokens), number=1, repeat=30))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", nargs="*", default=SENTENCES, help="each is compared with the first")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--precision", help="bf16, int8, or a weight format such as q4_0")
    args = parser.parse_args(argv)
    model = AutoModel.from_pretrained(args.model).eval()
    tokens = AutoTokenizer.from_pretrained(args.model)(
        args.sentences, padding=True, truncation=True, return_tensors="pt"
    )

    with torch.no_grad():
        expected, eager = embed(model, tokens), milliseconds(model, tokens)
        model.compile(backend="fuelcpu", options={"freeze": True, "precision": args.precision})
        embeddings, ours = embed(model, tokens), milliseconds(model, tokens)

    for sentence, similarity in zip(args.sentences, embeddings @ embeddings[0], strict=True):
        print(f"{similarity:5.2f}  {sentence}")
    print(f"eager {eager:.1f} ms, fuelcpu {ours:.1f} ms: {eager / ours:.1f} times as fast")
    print(f"largest difference {(embeddings - expected).abs().max():.0e}")


if __name__ == "__main__":
    main()
