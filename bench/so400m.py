"""Times one layer of SigLIP So400m/14, with its patch embedding and pooling head, on seeded weights."""

import statistics
import tempfile
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from contest import arguments, example, take_turns

import fuelcpu
from fuelcpu._core import terminal

siglip = example("siglip")

WIDTH, MLP, HEADS, PATCH, FP8_SCALE = 1152, 4304, 16, 14, 2**-4


def torch_model(size: int) -> Any:
    import torch
    from transformers import SiglipVisionConfig, SiglipVisionModel

    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    sizes = {"hidden_size": WIDTH, "intermediate_size": MLP, "num_attention_heads": HEADS, "patch_size": PATCH}
    model = SiglipVisionModel(SiglipVisionConfig(**sizes, num_hidden_layers=1, image_size=size)).eval()
    for name, parameter in model.named_parameters():
        parameter.normal_(float("norm" in name and "weight" in name), 0.02)
    return model


def pixels(batch: int, size: int) -> Any:
    return np.random.default_rng(0).uniform(-1, 1, (batch, 3, size, size)).astype(np.float32)


def export(folder: str, batch: int, size: int) -> Any:
    """Saves the weights and the ONNX model, and returns the float64 result."""
    import torch

    model, x = torch_model(size), torch.from_numpy(pixels(batch, size))
    np.savez(
        f"{folder}/weights.npz",
        **{name.removeprefix("vision_model."): w.numpy() for name, w in model.state_dict().items()},
    )
    torch.onnx.export(model, (x,), f"{folder}/model.onnx", input_names=["pixels"], opset_version=20, dynamo=False)
    return model.double()(x.double()).pooler_output.numpy()


@cache
def prepare(contender: str, folder: str, batch: int, size: int, threads: int) -> tuple[Callable[[], Any], str]:
    """The call, and its arena's size over the peak of live bytes if it has one."""
    x = pixels(batch, size)
    if contender == "torch":
        import torch

        torch.set_num_threads(threads)
        model = torch_model(size)
        return lambda: model(torch.from_numpy(x)).pooler_output.numpy(), ""
    if contender == "onnxruntime":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(f"{folder}/model.onnx", options)
        return lambda: session.run(None, {"pixels": x})[1], ""
    fuelcpu.set_num_threads(threads)
    tower = siglip.Tower(dict(np.load(f"{folder}/weights.npz")), "", HEADS, contender.split()[1], FP8_SCALE)
    plan = fuelcpu.compile(tower.embed_images, fuse="unfused" not in contender, pure=True).plan(x)
    return partial(plan, x), f"{terminal.size(plan.arena_bytes)} for {terminal.size(plan.peak_live_bytes)}"


def measure(contender: str, *setting: Any) -> tuple[float, str, Any]:
    call, arena = prepare(contender, *setting)
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, arena, result.astype(np.float64)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--image-size", type=int, default=378, help=f"a multiple of {PATCH}")
    parser.add_argument("--batch", type=int, nargs="+", default=[4])
    parser.add_argument("--types", nargs="+", choices=siglip.TYPES, default=["f32", "f16", "fp8"])
    args = parser.parse_args()
    if args.image_size < PATCH or args.image_size % PATCH:
        parser.error(f"--image-size is {args.image_size}, expected a multiple of {PATCH}")
    contenders = ["torch", "onnxruntime", *(f"fuelcpu {type}{how}" for type in args.types for how in ("", " unfused"))]
    for batch in args.batch:
        with tempfile.TemporaryDirectory() as folder:
            expected = export(folder, batch, args.image_size)
            results = take_turns(measure, contenders, folder, batch, args.image_size, args.threads)
        rows = [
            (
                name,
                *(terminal.duration(pick([run[0] for run in runs])) for pick in (min, statistics.median)),
                runs[0][1],
                f"{np.abs(runs[0][2] - expected).max():.1e}",
            )
            for name, runs in results.items()
        ]
        print(
            f"batch {batch}, {(args.image_size // PATCH) ** 2} tokens, {args.threads} threads;"
            f" results reach {np.abs(expected).max():.1f}"
        )
        print(terminal.columns(["", "best", "median", "arena, for the peak live", "largest error"], rows), end="\n\n")


if __name__ == "__main__":
    main()
