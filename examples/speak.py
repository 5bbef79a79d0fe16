"""Speaks a sentence into a .wav file with Piper, whose voice runs on fuelcpu. It needs `pip install piper-tts`."""

import argparse
import time
import wave

from huggingface_hub import hf_hub_download

import fuelcpu.onnx

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", default="The ferry leaves at seven, unless the wind has turned by then.")
    parser.add_argument(
        "--voice", help="a voice's .onnx file, with its .onnx.json beside it; by default one is fetched"
    )
    parser.add_argument("--out", default="speech.wav")
    args = parser.parse_args(argv)

    fuelcpu.onnx.install()  # From here on, `import onnxruntime` gives fuelcpu.onnx.
    from piper import PiperVoice

    files = [args.voice] if args.voice else [hf_hub_download("rhasspy/piper-voices", VOICE + x) for x in ("", ".json")]
    voice = PiperVoice.load(*files)
    for attempt in ("first", "again"):
        start = time.perf_counter()
        with wave.open(args.out, "wb") as sound:
            voice.synthesize_wav(args.text, sound)
            length = sound.getnframes() / sound.getframerate()
        print(f"{attempt}: {length:.1f} s of speech in {time.perf_counter() - start:.2f} s, in {args.out}")


if __name__ == "__main__":
    main()
