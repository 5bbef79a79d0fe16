"""Libraries that open their own sessions, each in a new process: once on ONNX Runtime, and once after `install`."""

import json
import shutil
import wave

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from tests.harness import run_python

pytestmark = pytest.mark.peers


def on_both(program):
    """The JSON that the program's `result` is, on ours and on theirs."""
    ending = "\nimport json, onnxruntime\nprint(json.dumps([onnxruntime.__name__, result]))"
    beginnings = "import fuelcpu.onnx\nfuelcpu.onnx.install()\n", ""
    (name, ours), (_, theirs) = (json.loads(run_python(x + program + ending).splitlines()[-1]) for x in beginnings)
    assert name == "fuelcpu.onnx"
    return ours, theirs


def test_fastembed(tmp_path):
    for name in (
        "onnx/model.onnx",
        "config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
    ):
        shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", name), tmp_path)
    ours, theirs = on_both(f"""
from fastembed import TextEmbedding
folder = {str(tmp_path)!r}
model = TextEmbedding("sentence-transformers/all-MiniLM-L6-v2", cache_dir=folder, specific_model_path=folder)
result = [x.tolist() for x in model.embed(["Where is the station?", "Thanks!", "The ferry leaves at seven."])]
""")
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_magika():
    ours, theirs = on_both("""
from magika import Magika
found = Magika().identify_paths(["examples/speak.py", "kernels/params.h", "pyproject.toml"])
result = {str(x.output.label): x.score for x in found}
""")
    assert [*ours] == [*theirs]
    assert len(ours) == 3
    np.testing.assert_allclose([*ours.values()], [*theirs.values()], atol=1e-3)


def test_piper_without_noise():
    ours, theirs = on_both("""
from huggingface_hub import hf_hub_download
from piper import PiperVoice, SynthesisConfig
from examples.speak import VOICE
voice = PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", VOICE + x) for x in ("", ".json")))
chunks = voice.synthesize("Good morning. Where is the station?", SynthesisConfig(noise_scale=0, noise_w_scale=0))
result = [sample for chunk in chunks for sample in chunk.audio_float_array.tolist()]
""")
    assert np.linalg.norm(np.subtract(ours, theirs)) < 1e-3 * np.linalg.norm(theirs)


def test_the_example_speaks(tmp_path):
    run_python(f"from examples.speak import main; main(['Good morning.', '--out', {str(tmp_path / 'a.wav')!r}])")
    with wave.open(str(tmp_path / "a.wav")) as sound:
        samples = np.frombuffer(sound.readframes(sound.getnframes()), np.int16)
        assert 0.4 < len(samples) / sound.getframerate() < 3
    assert samples.std() > 1000
