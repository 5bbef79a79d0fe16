"""Times real checkpoints through the PyTorch backend, beside the other ways to run them."""

import statistics
import tempfile
import time
from collections.abc import Callable
from functools import cache
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
import transformers
from contest import arguments, take_turns, usable

PEERS = ["eager", "onnxruntime", "onnxruntime int8", "openvino", "openvino bf16"]
OURS = ["fuelcpu", "fuelcpu int16", "fuelcpu bf16", "fuelcpu int8"]
TIERS = {"exact": 1e-4, "close": 1e-3, "fast": 4e-2}
MODELS: dict[str, Any] = {
    "MiniLM 1x16": ("sentence-transformers/all-MiniLM-L6-v2", 1, 16),
    "MiniLM 8x128": ("sentence-transformers/all-MiniLM-L6-v2", 8, 128),
    "BERT 1x128": ("google-bert/bert-base-uncased", 1, 128),
    "ViT-B": ("google/vit-base-patch16-224", 1, 3, 224, 224),
    "ResNet-50": ("microsoft/resnet-50", 1, 3, 224, 224),
    "Whisper encoder": ("openai/whisper-tiny", 1, 80, 3000),
    "SmolLM2 1x256": ("HuggingFaceTB/SmolLM2-135M-Instruct", 1, 256),
}


class Body(torch.nn.Module):  # type: ignore[misc]
    """A model without its head, which takes and gives plain tensors so that it can be exported."""

    def __init__(self, name: str) -> None:
        super().__init__()
        model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
        model.config.use_cache = False
        self.model = model.encoder if model.config.is_encoder_decoder else model

    def forward(self, x: Any, *mask: Any) -> Any:
        return (self.model(x, attention_mask=mask[0]) if mask else self.model(x))[0]


def inputs_for(name: str, *shape: int) -> tuple[Any, ...]:
    """Python's own manual, in a batch that is a quarter padding, or else smooth noise."""
    if len(shape) > 2:
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(0)).cumsum(-1)
        return (noise / noise.std(),)
    (batch, length), manual = shape, " ".join(topics["execmodel"].split())
    ids = transformers.AutoTokenizer.from_pretrained(name)(manual, return_tensors="pt", verbose=False)["input_ids"][0]
    lengths = length - length * torch.arange(batch) // (2 * batch)
    return ids[: batch * length].reshape(shape), (torch.arange(length) < lengths[:, None]).long()


def with_onnxruntime(model: Any, inputs: Any, precision: str, threads: int) -> Callable[[], Any]:
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    with tempfile.TemporaryDirectory() as folder:
        torch.onnx.export(model, inputs, file := f"{folder}/model.onnx", dynamo=False, opset_version=20)
        if precision:
            quantize_dynamic(file, file, op_types_to_quantize=["MatMul"], per_channel=True)
        session = onnxruntime.InferenceSession(file, options)
    named = {entry.name: x.numpy() for entry, x in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: session.run(None, named)[0]


def with_openvino(model: Any, inputs: Any, precision: str, threads: int) -> Callable[[], Any]:
    import openvino

    graph = openvino.convert_model(model, example_input=inputs, input=[[*x.shape] for x in inputs])
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": precision or "f32"}
    ready = openvino.compile_model(graph, "CPU", settings)
    return lambda: ready([x.numpy() for x in inputs], share_inputs=True, share_outputs=True)[0]


@cache
def prepared(contender: str, case: str, threads: int) -> Callable[[], Any]:
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    model, inputs, (name, _, precision) = (
        Body(MODELS[case][0]).eval(),
        inputs_for(*MODELS[case]),
        contender.partition(" "),
    )
    if name == "onnxruntime":
        return with_onnxruntime(model, inputs, precision, threads)
    if name == "openvino":
        return with_openvino(model, inputs, precision, threads)
    if name == "fuelcpu":
        model.compile(backend="fuelcpu", options={"freeze": True, "precision": precision or None})
    else:
        model.to(memory_format=torch.channels_last)
    if name == "inductor":
        model.compile(options={"freezing": True})
    return lambda: model(*inputs)


def measure(contender: str, *job: Any) -> tuple[float, Any]:
    call, times = prepared(contender, *job), list[float]()
    result = np.array(call())
    while len(times) < 3 or sum(times) < 0.25:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times), result


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("-k", default="", help="only the models whose name has this in it")
    parser.add_argument("--without", nargs="*", default=[], choices=PEERS[1:] + OURS[1:])
    parser.add_argument("--inductor", action="store_true", help="add Inductor, which takes minutes to compile")
    args = parser.parse_args()
    peers, ours = ([name for name in usable(side) if name not in args.without] for side in (PEERS, OURS))
    peers += ["inductor"] * args.inductor
    columns = [f"{tier}: {what}" for tier in TIERS for what in ("best peer", "ours", "ratio")]
    print("| model | eager |", " | ".join(columns), "|\n|" + " --- |" * (2 + len(columns)))
    ratios: dict[str, list[float]] = {tier: [] for tier in TIERS}
    for case in (case for case in MODELS if args.k in case):
        rounds = take_turns(measure, peers + ours, case, args.threads)
        wanted, times = rounds["eager"][0][1], {name: 1e3 * min(x[0] for x in runs) for name, runs in rounds.items()}
        errors = {name: np.linalg.norm(runs[0][1] - wanted) / np.linalg.norm(wanted) for name, runs in rounds.items()}
        row = [case, f"{times['eager']:.3g} ms"]
        for tier, limit in TIERS.items():
            best = [min((x for x in side if errors[x] <= limit), key=times.__getitem__) for side in (peers, ours)]
            row += [f"{x} {times[x]:.3g} ms, error {errors[x]:.0e}" for x in best]
            ratios[tier].append(times[best[0]] / times[best[1]])
            row.append(f"{ratios[tier][-1]:.2f}")
        print("|", " | ".join(row), "|", flush=True)
    print(*(f"{tier}: {statistics.geometric_mean(found):.2f}" for tier, found in ratios.items() if found), sep=", ")


if __name__ == "__main__":
    main()
