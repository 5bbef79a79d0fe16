"""Times streams of text requests whose sizes vary, at each accuracy, with the time that each runtime takes to be ready.

"optimize" is `fuelcpu.torch.optimize`, with PyTorch's cache empty. The other runtimes of MiniLM read its published
.onnx files. The text is Python's own manual.
"""

import os
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from contest import arguments, usable
from streams import Outcome, Serve, distance, open_onnx, serve_stream

ENCODER, ENCODER_FILES = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
ENCODER_CONTENDERS = [
    "eager", "onnxruntime", "onnxruntime int8", "openvino", "openvino bf16",
    "fuelcpu", "fuelcpu int16", "fuelcpu int8", "optimize", "optimize int16", "optimize int8", "untraced",
]  # fmt: skip
NEW_TOKENS = 24


def downloaded(name: str, *files: str) -> str:
    from huggingface_hub import snapshot_download

    return str(snapshot_download(name, allow_patterns=[*files] or ["*.json", "*.txt", "*.model", "model.safetensors"]))


def manual_tokens(folder: str) -> Any:
    from pydoc_data.topics import topics

    from tokenizers import Tokenizer

    (tokenizer := Tokenizer.from_file(f"{folder}/tokenizer.json")).no_truncation()
    tokenizer.no_padding()
    return np.array(
        tokenizer.encode(" ".join(" ".join(topics.values()).split()[:20_000]), add_special_tokens=False).ids
    )


def padded_batch(tokens: Any, batches: range, lengths: range, rng: np.random.Generator) -> dict[str, Any]:
    """The first row is full, and the others hold from half as many tokens."""
    batch, length = rng.choice(batches), rng.choice(lengths)
    counts = np.r_[length, rng.integers(length // 2, length + 1, batch - 1)]
    mask = (np.arange(length) < counts[:, None]).astype(np.int64)
    ids = tokens[rng.integers(len(tokens) - length, size=(batch, 1)) + np.arange(length)]
    return {"input_ids": ids * mask, "attention_mask": mask, "token_type_ids": 0 * mask}


def torch_model(kind: str, folder: str, threads: int, contender: str) -> Any:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp()
    import torch
    import transformers

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    model = getattr(transformers, kind).from_pretrained(folder, dtype=torch.float32).eval()
    name, _, precision = contender.partition(" ")
    if name != "eager":
        import fuelcpu.torch

        fuelcpu.torch.optimize(model, precision or None, trace=name == "optimize")
    return model


def start_encoder(folder: str, onnx_folder: str, threads: int, contender: str) -> Serve:
    name, _, precision = contender.partition(" ")
    if contender == "onnxruntime int8":
        return open_onnx(name, f"{onnx_folder}/onnx/model_quantized.onnx", threads)
    if name in ("onnxruntime", "openvino", "fuelcpu"):
        return open_onnx(name, f"{onnx_folder}/onnx/model.onnx", threads, precision)
    model = torch_model("AutoModel", folder, threads, contender)
    from torch import from_numpy

    return lambda feed: model(**{key: from_numpy(x) for key, x in feed.items()}).last_hidden_state


def start_ctranslate2(kind: str, folder: str, converted: str, threads: int, precision: str) -> Serve:
    import ctranslate2
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    settings = {"intra_threads": threads, "compute_type": precision or "float32"}
    if kind == "AutoModelForCausalLM":
        generator = ctranslate2.Generator(converted, **settings)
        options = {"min_length": NEW_TOKENS, "max_length": NEW_TOKENS, "include_prompt_in_result": False}
        return lambda ids: generator.generate_batch([[*map(tokenizer.id_to_token, ids)]], **options)[0].sequences_ids[0]
    translator = ctranslate2.Translator(converted, **settings)
    options = {"min_decoding_length": NEW_TOKENS, "max_decoding_length": NEW_TOKENS, "beam_size": 1}

    def translate(ids: list[int]) -> list[int]:
        (result,) = translator.translate_batch([[*map(tokenizer.id_to_token, ids)]], **options)
        return [*map(tokenizer.token_to_id, result.hypotheses[0])]

    return translate


def start_generator(kind: str, folder: str, converted: str, threads: int, contender: str) -> Serve:
    if contender.startswith("ctranslate2"):
        return start_ctranslate2(kind, folder, converted, threads, contender.partition(" ")[2])
    model = torch_model(kind, folder, threads, contender)
    import torch

    def generate(ids: list[int]) -> Any:
        prompt, counts = torch.tensor([ids]), {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        return model.generate(prompt, attention_mask=torch.ones_like(prompt), do_sample=False, **counts)[
            0, -NEW_TOKENS:
        ]

    return generate


def show(outcomes: dict[str, Outcome], accuracy: Callable[[Any, Any], str]) -> None:
    for name, x in outcomes.items():
        figures = f"{x.seconds * 1e3:8.1f} ms   ready in {x.ready_seconds:5.1f} s   {x.peak_mib:5.0f} MiB"
        print(f"  {name:18} {figures}   {accuracy(x.answers, outcomes['eager'].answers)}", flush=True)


def time_encoder(batches: range, lengths: range, per_round: int, threads: int) -> None:
    folder, files = downloaded(ENCODER), downloaded(ENCODER_FILES, "onnx/model.onnx", "onnx/model_quantized.onnx")
    draw = partial(padded_batch, manual_tokens(folder), batches, lengths)
    outcomes = serve_stream(
        partial(start_encoder, folder, files, threads), usable(ENCODER_CONTENDERS), draw, 4, per_round
    )
    show(outcomes, lambda got, expected: f"error {distance(got, expected):.0e}")


def time_generator(name: str, kind: str, lengths: range, contenders: list[str], threads: int) -> None:
    from ctranslate2.converters import TransformersConverter

    tokens = manual_tokens(folder := downloaded(name))
    TransformersConverter(folder).convert(converted := f"{tempfile.mkdtemp()}/model")

    def draw(rng: np.random.Generator) -> Any:
        return tokens[rng.integers(len(tokens) - lengths.stop) :][: rng.choice(lengths)].tolist()

    start = partial(start_generator, kind, folder, converted, threads)
    outcomes = serve_stream(start, ["eager", "ctranslate2", "optimize", "untraced", *contenders], draw, 2, 2)
    show(outcomes, lambda got, expected: f"{np.mean(np.equal(got, expected)):.0%} of the tokens as in eager")


STREAMS: dict[str, Callable[[int], None]] = {
    "queries": partial(time_encoder, range(1, 5), range(4, 48), 20),
    "passages": partial(time_encoder, range(2, 9), range(40, 200), 5),
    "chat": partial(
        time_generator, "HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM", range(20, 200),
        ["ctranslate2 int8", "optimize int8"],
    ),
    "translation": partial(time_generator, "google-t5/t5-small", "AutoModelForSeq2SeqLM", range(20, 120), []),
}  # fmt: skip


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("-k", default="", help="only the streams whose name holds this text")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TMPDIR"] = tempfile.tempdir = scratch  # The contenders' files go there too.
        for name in (name for name in STREAMS if args.k in name):
            print(name, flush=True)
            STREAMS[name](args.threads)


if __name__ == "__main__":
    main()
