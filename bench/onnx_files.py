"""Times published .onnx files beside ONNX Runtime and OpenVINO, on requests whose sizes vary.

The files come from Hugging Face, and from the packages magika, silero-vad and rapidocr. The inputs are seeded noise,
since these models do the same work whatever the values are. Speech is the exception, so it gets real phonemes.
"""

import importlib.metadata
import json
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from contest import arguments
from huggingface_hub import hf_hub_download
from streams import distance, open_onnx, serve_stream
from traffic import ENCODER_FILES, padded_batch

RUNTIMES = ["onnxruntime", "openvino", "fuelcpu"]
PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
WORDS = "ðə tɹˈeɪn lˈiːvz ˈɜːli ænd ɚɹˈaɪvz bɪfˌɔːɹ nˈuːn wɪð fɹˈɛʃ bɹˈɛd".split()  # noqa: RUF001, SIM905

Rng = np.random.Generator
Feed = dict[str, Any]


class File(NamedTuple):
    path: Callable[[], str]
    draw: Callable[[Rng], Feed]
    per_round: int


def in_package(package: str, name: str) -> str:
    return str(importlib.metadata.distribution(package).locate_file(name))


def noise(rng: Rng, *shape: Any) -> Any:
    return rng.uniform(-1, 1, shape).astype(np.float32)


def sentences(rng: Rng) -> Feed:
    return padded_batch(rng.integers(1000, 20_000, 1000), range(1, 9), range(8, 128), rng)


def phonemes(rng: Rng, most_words: int) -> str:
    return " ".join(rng.choice(WORDS, rng.integers(2, most_words))) + "."


def piper_sentence(rng: Rng) -> Feed:
    """The scales of its two kinds of noise are 0, so that runtimes can be compared."""
    table = json.loads(Path(hf_hub_download(PIPER[0], f"{PIPER[1]}.json")).read_bytes())["phoneme_id_map"]
    ids = [table[sign][0] for sign in "_".join(f"^{phonemes(rng, 12)}$")]
    return {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": np.array([0, 1, 0], np.float32)}


def kokoro_sentence(rng: Rng) -> Feed:
    """The voice is made up. The model takes the phase of rounding noise, so no two runtimes give the same waveform."""
    table = json.loads(Path(hf_hub_download(KOKORO, "tokenizer.json")).read_bytes())["model"]["vocab"]
    ids = [0, *(table[sign] for sign in phonemes(rng, 4)), 0]
    return {"input_ids": np.array([ids]), "style": noise(rng, 1, 256) / 6, "speed": np.ones(1, np.float32)}


def file_bytes(rng: Rng) -> Feed:
    return {"bytes": rng.integers(32, 127, (rng.integers(1, 17), 2048), np.int32)}


def audio_frames(rng: Rng) -> Feed:
    batch = rng.choice([1, 1, 2, 8])
    return {"input": noise(rng, batch, 576) / 4, "state": noise(rng, 2, batch, 128) / 8, "sr": np.array(16_000)}


def page(rng: Rng) -> Feed:
    return {"x": noise(rng, 1, 3, *32 * rng.integers(6, 20, 2))}


def text_lines(rng: Rng) -> Feed:
    return {"x": noise(rng, rng.integers(1, 5), 3, 48, rng.integers(320, 700))}


FILES = {
    "MiniLM": File(partial(hf_hub_download, ENCODER_FILES, "onnx/model.onnx"), sentences, 6),
    "MiniLM, its int8 file": File(partial(hf_hub_download, ENCODER_FILES, "onnx/model_quantized.onnx"), sentences, 6),
    "Piper": File(partial(hf_hub_download, *PIPER), piper_sentence, 2),
    "Kokoro": File(partial(hf_hub_download, KOKORO, "onnx/model.onnx"), kokoro_sentence, 1),
    "Magika": File(partial(in_package, "magika", "magika/models/standard_v3_3/model.onnx"), file_bytes, 8),
    "Silero VAD": File(partial(in_package, "silero-vad", "silero_vad/data/silero_vad.onnx"), audio_frames, 500),
    "PP-OCR detector": File(partial(in_package, "rapidocr", "rapidocr/models/PP-OCRv6_det_small.onnx"), page, 3),
    "PP-OCR recogniser": File(
        partial(in_package, "rapidocr", "rapidocr/models/PP-OCRv6_rec_small.onnx"), text_lines, 3
    ),
}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("-k", default="", help="only the files whose name holds this text")
    args, ratios = parser.parse_args(), []
    print("| file | ms:", ", ".join(RUNTIMES), "| speed-up | ready in s | distance from ONNX Runtime |")
    for name, file in (item for item in FILES.items() if args.k in item[0]):
        start = partial(open_onnx, path=file.path(), threads=args.threads)
        outcomes = serve_stream(start, RUNTIMES, file.draw, min(file.per_round + 1, 4), file.per_round)
        *peers, ours = outcomes.values()
        ratios.append(min(peer.seconds for peer in peers) / ours.seconds)
        cells = [
            ", ".join(f"{x.seconds * 1e3:.3g}" for x in outcomes.values()),
            f"{ratios[-1]:.2f}",
            ", ".join(f"{x.ready_seconds:.2f}" for x in outcomes.values()),
            ", ".join(f"{distance(x.answers, peers[0].answers):.0e}" for x in (peers[1], ours)),
        ]
        print("|", " | ".join([name, *cells]), "|", flush=True)
    print(f"geometric mean: {statistics.geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main()
