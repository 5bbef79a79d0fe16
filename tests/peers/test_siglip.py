"""examples/siglip.py against transformers."""

import numpy as np
import pytest
import siglip

from tests.harness import run_python

pytestmark = pytest.mark.peers

TEXTS = ["This is a photo of a red circle.", "This is a photo of a blue square.", "This is a photo of a cat."]


@pytest.fixture(scope="module")
def photo(tmp_path_factory):
    from PIL import Image, ImageDraw

    image, path = Image.new("RGB", (300, 280), "white"), tmp_path_factory.mktemp("siglip") / "circle.png"
    ImageDraw.Draw(image).ellipse((50, 40, 250, 240), "red")
    image.save(path)
    return path


@pytest.fixture(scope="module")
def expected(photo):
    import torch
    from checkpoints import find_model
    from transformers import SiglipModel

    ours = siglip.Siglip()
    pixels, tokens = ours.pixels(photo), ours.tokens(TEXTS)
    with torch.no_grad():
        theirs = SiglipModel.from_pretrained(find_model(siglip.DEFAULT_MODEL))(
            torch.from_numpy(tokens), torch.from_numpy(pixels)
        )
    return pixels, tokens, theirs


@pytest.mark.parametrize(("type", "tolerance"), [("f32", 2e-5), ("f16", 5e-3), ("bf16", 4e-2), ("fp8", 0.2)])
def test_embeddings_match_transformers(type, tolerance, expected):
    (pixels, tokens, theirs), model = expected, siglip.Siglip(type=type)
    for got, wanted in [
        (model.embed_images(pixels), theirs.image_embeds),
        (model.embed_texts(tokens), theirs.text_embeds),
    ]:
        got = got.astype(np.float64)
        distance = np.linalg.norm(got / np.linalg.norm(got, axis=1, keepdims=True) - wanted.numpy(), axis=1).max()
        print(type, distance)
        assert distance < tolerance
    probabilities = model.probabilities(pixels, tokens)
    assert probabilities.argmax() == 0
    if type == "f32":
        np.testing.assert_allclose(probabilities, theirs.logits_per_image.sigmoid(), rtol=1e-3)


RAMP = np.arange(0, 256, 5, dtype=np.uint8).reshape(4, 13)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("a.png", RAMP),
        *((name, RAMP * np.uint16(257)) for name in ("a.png", "a.tiff")),
        ("a.pgm", RAMP * np.int32(257)),
        ("a.tiff", RAMP / np.float32(255)),
        ("black-on-clear.png", np.dstack([RAMP * 0] * 3 + [255 - RAMP])),
        ("black-on-clear.png", np.dstack([RAMP * 0, 255 - RAMP])),
        ("white-on-clear.png", np.dstack([RAMP | 255] * 3 + [RAMP])),
    ],
)
def test_a_photo_is_read_as_it_is_shown(name, values, tmp_path):
    from PIL import Image

    Image.fromarray(values).save(tmp_path / name)
    np.testing.assert_array_equal(siglip.read_photo(tmp_path / name), np.dstack([RAMP] * 3))


@pytest.mark.parametrize("values", [np.uint8([[1, 0]]), np.uint16([[1, 0]])])
def test_a_colour_that_stands_for_clear(values, tmp_path):
    from PIL import Image

    Image.fromarray(values).save(tmp_path / "a.png", transparency=1)
    assert np.asarray(siglip.read_photo(tmp_path / "a.png"))[0, :, 0].tolist() == [255, 0]


@pytest.mark.parametrize("name", ["cut.png", "wide.tiff", "missing.png", "config.json"])
def test_a_bad_file_gets_one_line(name, photo, tmp_path, monkeypatch, capsys):
    from PIL import Image

    monkeypatch.chdir(tmp_path)
    (tmp_path / "cut.png").write_bytes(photo.read_bytes()[:200])
    (tmp_path / "config.json").write_text('{"model_type": "siglip"}')
    Image.fromarray(RAMP.astype(np.float32)).save("wide.tiff")
    monkeypatch.setattr("sys.argv", ["siglip.py", str(photo) if name == "config.json" else name, "a", "--model", "."])
    with pytest.raises(SystemExit, match="2"):
        siglip.main()
    (line,) = capsys.readouterr().err.splitlines()
    assert f"{name}: " in line


def test_the_command_answers_without_torch(photo):
    printed = run_python(f"""
        import runpy, sys
        sys.path.insert(0, "examples")
        sys.argv[1:] = ["{photo}", "a cat", "a red circle"]
        runpy.run_path("examples/siglip.py", run_name="__main__")
        assert "torch" not in sys.modules
    """)
    assert printed.splitlines()[0].endswith("a red circle")
