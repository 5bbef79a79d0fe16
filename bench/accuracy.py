"""What each `precision` costs on real checkpoints, in their users' terms, against eager PyTorch in f32.

The text is Python's own manual, and the images are crops of scikit-learn's two photos.
"""

import argparse
import pydoc_data.topics
from collections.abc import Callable
from typing import Any

import torch
from contest import usable
from sklearn.datasets import load_sample_images
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForImageClassification, AutoTokenizer

PRECISIONS = ["int16", "bf16", "q8_0", "int8", "q4_k", "q4_0"]
TEXT = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
NEIGHBOURS = 10

Task = tuple[Any, Callable[[Any], Any], Callable[[Any, Any], list[str]]]
"""A model, how to get its answers, and the figures that compare ours with the exact ones."""


def agreement(got: Any, exact: Any) -> str:
    return f"{(got.argmax(-1) == exact.argmax(-1)).double().mean():.1%}"


def language() -> Task:
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    passages = AutoTokenizer.from_pretrained(name)(TEXT[:40_000], return_tensors="pt", verbose=False)["input_ids"]

    def answers(model: Any) -> Any:
        logits = [model(ids, use_cache=False).logits[0] for ids in passages[0, :2048].reshape(8, 1, 256)]
        return torch.cat(logits).log_softmax(-1)

    def figures(got: Any, exact: Any) -> list[str]:
        pairs = ((x.double().log_softmax(0), y.double().log_softmax(0)) for x, y in zip(got, exact, strict=True))
        return [f"{sum((y.exp() * (y - x)).sum() for x, y in pairs) / len(got):.2g}", agreement(got, exact)]

    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), answers, figures


def embeddings() -> Task:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    sentences = [*dict.fromkeys(x for x in TEXT.split(". ") if 40 < len(x) < 200)][:512]
    tokens = AutoTokenizer.from_pretrained(name)(sentences, padding=True, return_tensors="pt")

    def answers(model: Any) -> Any:
        batches = zip(tokens["input_ids"].split(32), tokens["attention_mask"].split(32), strict=True)
        sums = [(model(ids, mask)[0] * mask[..., None]).sum(1) for ids, mask in batches]
        return torch.nn.functional.normalize(torch.cat(sums).double())

    def figures(got: Any, exact: Any) -> list[str]:
        ours, theirs = ((x @ x.T).fill_diagonal_(-1).topk(NEIGHBOURS).indices for x in (got, exact))
        kept = (ours[:, :, None] == theirs[:, None]).any(-1).double().mean()
        return [f"{(got * exact).sum(1).mean():.7f}", f"{kept:.1%}"]

    return AutoModel.from_pretrained(name), answers, figures


def images() -> Task:
    photos, crops = torch.stack([*map(torch.tensor, load_sample_images().images)]).permute(0, 3, 1, 2) / 127.5 - 1, []
    for at, (size, top, left) in enumerate(torch.rand(128, 3, generator=torch.Generator().manual_seed(0)).tolist()):
        side = int(100 + 320 * size)
        crop = photos[at % 2, None, :, int(top * (427 - side)) :, int(left * (640 - side)) :][..., :side, :side]
        crops.append(torch.nn.functional.interpolate(crop, 224, mode="bilinear", antialias=True))

    def answers(model: Any) -> Any:
        return torch.cat([model(crop).logits for crop in crops])

    model = AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
    return model, answers, lambda got, exact: [agreement(got, exact)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("precisions", nargs="*", default=usable(PRECISIONS))
    rows = {precision: [f"`{precision}`"] for precision in parser.parse_args().precisions}
    torch.set_grad_enabled(False)
    for task in (language, embeddings, images):
        model, answers, figures = task()
        exact = answers(model.eval())
        for precision, row in rows.items():
            torch.compiler.reset()
            row += figures(answers(torch.compile(model, backend="fuelcpu", options={"precision": precision})), exact)
    print("| precision | SmolLM2: KL | top-1 | MiniLM: cosine | neighbours | ViT: top-1 |\n|" + " --- |" * 6)
    for row in rows.values():
        print("|", " | ".join(row), "|")


if __name__ == "__main__":
    main()
