"""examples/siglip.py against transformers."""

import numpy as np
import pytest
import siglip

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
