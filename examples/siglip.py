"""Says which labels fit a photo, with SigLIP compiled by fuelcpu.

    python examples/siglip.py photo.jpg "a cat" "a dog" "a plane"

It needs the `examples` extra, and downloads the model (810 MB) the first time.
"""

import argparse
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import fuelcpu
from fuelcpu import ops

DEFAULT_MODEL = "google/siglip-base-patch16-224"
TYPES = ("f32", "f16", "bf16", "fp8")
ACTIVATIONS = {"gelu_pytorch_tanh": ops.gelu_tanh, "gelu_new": ops.gelu_tanh, "gelu": ops.gelu_erf, "relu": ops.relu}
# What transformers takes for a setting that preprocessor_config.json lacks.
PREPROCESSING: dict[str, Any] = {
    "do_resize": True, "size": {"height": 224, "width": 224}, "resample": 3, "do_rescale": True,
    "rescale_factor": 1 / 255, "do_normalize": True, "image_mean": 0.5, "image_std": 0.5,
}  # fmt: skip

Array = NDArray[Any]


class Tower:
    """The image or the text encoder, on weights under transformers' names.

    With the type "fp8", the matrices are fp8 and all else is f32. `compile` packs them.
    """

    def __init__(
        self,
        weights: Mapping[str, Array],
        prefix: str,
        heads: int,
        type: str,
        scale: float | None = None,
        activation: str = "gelu_pytorch_tanh",
        eps: float = 1e-6,
    ) -> None:
        if activation not in ACTIVATIONS:
            raise ValueError(f"hidden_act is {activation!r}, expected one of {', '.join(ACTIVATIONS)}")
        self.activation, self.eps = ACTIVATIONS[activation], float(eps)
        self.heads, self.dtype = heads, "f32" if type == "fp8" else type
        ours = {name.removeprefix(prefix): w for name, w in weights.items() if name.startswith(prefix)}
        if "head.probe" in ours:
            for kind in ("weight", "bias"):
                for part, w in zip("qkv", np.split(ours.pop(f"head.attention.in_proj_{kind}"), 3), strict=True):
                    ours[f"head.attention.{part}_proj.{kind}"] = w
        self.weights: dict[str, Any] = {}
        for name, w in ours.items():
            is_matrix = w.ndim == 2 and "embedding" not in name
            self.weights[name] = (
                ops.quantize(w, "f8e4m3", scale=scale) if is_matrix and type == "fp8" else ops.cast(w, self.dtype)
            )
        self.depth = sum(name.endswith("layer_norm1.bias") for name in ours)

    def linear(self, name: str, x: Array) -> Array:
        return ops.add(ops.linear(x, self.weights[f"{name}.weight"]), self.weights[f"{name}.bias"])

    def norm(self, name: str, x: Array) -> Array:
        return ops.layer_norm(x, self.weights[f"{name}.weight"], self.weights[f"{name}.bias"], self.eps)

    def mlp(self, name: str, x: Array) -> Array:
        return self.linear(f"{name}.fc2", self.activation(self.linear(f"{name}.fc1", x)))

    def attention(self, name: str, queries: Array, x: Array) -> Array:
        q, k, v = (
            self.linear(f"{name}.{part}_proj", source).reshape(*source.shape[:2], self.heads, -1).swapaxes(1, 2)
            for part, source in zip("qkv", (queries, x, x), strict=True)
        )
        return self.linear(f"{name}.out_proj", ops.attention(q, k, v).swapaxes(1, 2).reshape(queries.shape))

    def encode(self, embedded: Array) -> Array:
        x = ops.add(embedded, self.weights["embeddings.position_embedding.weight"])
        for layer in (f"encoder.layers.{at}" for at in range(self.depth)):
            normed = self.norm(f"{layer}.layer_norm1", x)
            x = ops.add(x, self.attention(f"{layer}.self_attn", normed, normed))
            x = ops.add(x, self.mlp(f"{layer}.mlp", self.norm(f"{layer}.layer_norm2", x)))
        return x

    def embed_images(self, pixels: Array) -> Array:
        """From `[batch, 3, size, size]`. The patches do not overlap, so their convolution is a plain product."""
        name = "embeddings.patch_embedding"
        filters, batch = self.weights[f"{name}.weight"], pixels.shape[0]
        patch, side = filters.shape[-1], pixels.shape[-1] // filters.shape[-1]
        pixels = ops.cast(pixels[..., : side * patch, : side * patch], self.dtype)
        patches = (
            pixels.reshape(batch, 3, side, patch, side, patch)
            .transpose(0, 2, 4, 1, 3, 5)
            .reshape(batch, side * side, -1)
        )
        x = self.norm(
            "post_layernorm",
            self.encode(ops.linear(patches, filters.reshape(len(filters), -1), self.weights[f"{name}.bias"])),
        )
        pooled = self.attention("head.attention", self.weights["head.probe"].repeat(batch, 0), x)
        return ops.add(pooled, self.mlp("head.mlp", self.norm("head.layernorm", pooled)))[:, 0]

    def embed_texts(self, tokens: Array) -> Array:
        x = self.encode(ops.index_select(self.weights["embeddings.token_embedding.weight"], tokens))
        return self.linear("head", self.norm("final_layer_norm", x[:, -1]))


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """On a bad file, the libraries raise errors of many types, and few name the file."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"{path}: {'it lacks ' * isinstance(error, KeyError)}{error}") from error


def read_photo(path: Path) -> Any:
    """The picture as a viewer shows it, in 8-bit RGB."""
    from PIL import Image, ImageOps

    with reading(path), Image.open(path) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255.
            values, white = np.asarray(image), 1 if image.mode == "F" else 65535
            if (
                image.mode == "I" and stored.format not in ("PNG", "PPM")
            ) or not 0 <= values.min() <= values.max() <= white:
                raise ValueError("it is not clear which value is white. Save it with 8 or 16 bits, or floats up to 1")
            opaque = values != image.info.get("transparency", -1)
            image = Image.fromarray(np.dstack([values * (255 / white), opaque * 255]).round().astype(np.uint8))
        image = image.convert("RGBA")
    grey, alpha = np.asarray(image.convert("LA")).transpose(2, 0, 1)
    # A clear ground becomes white, unless the picture would vanish on that.
    ground = "black" if alpha.any() and np.average(grey, weights=alpha.astype(np.float32)) > 230 else "white"
    return Image.alpha_composite(Image.new("RGBA", image.size, ground), image).convert("RGB")


class Preprocessor:
    """Turns a photo into the model's input, as preprocessor_config.json says."""

    def __init__(self, file: Path, size: int) -> None:
        from PIL import Image

        with reading(file):
            stored = json.loads(file.read_bytes()) if file.exists() else {"size": size}
            settings: dict[str, Any] = PREPROCESSING | {name: x for name, x in stored.items() if x is not None}
            if (kind := settings.get("image_processor_type")) and not kind.startswith("SiglipImageProcessor"):
                raise ValueError(f"image_processor_type is {kind!r}, expected 'SiglipImageProcessor'")
            for name in settings:
                if name.startswith("do_") and name not in (*PREPROCESSING, "do_convert_rgb") and settings[name]:
                    raise ValueError(f"{name} is not supported")
            if not settings["do_resize"] or settings["size"] not in (size, {"height": size, "width": size}):
                raise ValueError(f"it does not resize to {size} by {size}, which the model takes")
            self.size, self.resample = size, Image.Resampling(settings["resample"])
            mean, spread = (settings["image_mean"], settings["image_std"]) if settings["do_normalize"] else (0, 1)
            self.mean, self.spread = (np.broadcast_to(np.float32(x), 3) for x in (mean, spread))
            self.factor = float(settings["rescale_factor"]) if settings["do_rescale"] else 1.0

    def __call__(self, photo: Path) -> Array:
        resized = np.asarray(read_photo(photo).resize((self.size, self.size), self.resample), np.float32)
        return ops.div(ops.sub(ops.affine(resized, self.factor, 0), self.mean), self.spread).transpose(2, 0, 1)[None]


def read_tower(weights: Any, part: str, type: str) -> Tower:
    """`part` is "vision" or "text"."""
    config = weights.metadata[f"{part}_config"]
    if not config.get("vision_use_head", True):
        raise ValueError("vision_use_head is false, so the model gives no embedding of an image")
    heads, activation = config.get("num_attention_heads", 12), config.get("hidden_act", "gelu_pytorch_tanh")
    if not isinstance(heads, int) or heads < 1 or config.get("hidden_size", 768) % heads:
        raise ValueError(f"num_attention_heads is {heads!r}, expected a number that divides hidden_size")
    tower = Tower(weights, f"{part}_model.", heads, type, activation=activation, eps=config.get("layer_norm_eps", 1e-6))
    if tower.depth != (depth := config.get("num_hidden_layers", 12)):
        raise ValueError(f"num_hidden_layers is {depth!r}, and the weights have {tower.depth} {part} layers")
    return tower


def read_padding_tokenizer(folder: Path, length: int) -> Any:
    """The model reads a text's last position, so the token that pads and its side both matter."""
    from chat import read_tokenizer
    from checkpoints import read_tokenizer_settings, special_tokens
    from tokenizers import normalizers

    settings = read_tokenizer_settings(folder)
    tokenizer = read_tokenizer(folder / "tokenizer.json", settings)
    with reading(folder / "tokenizer_config.json"):
        pad = special_tokens(settings).get("pad_token", "</s>")
        if (pad_id := tokenizer.token_to_id(pad)) is None:
            raise ValueError(f"the vocabulary lacks the pad_token {pad!r}")
        tokenizer.enable_truncation(length, direction=settings.get("truncation_side", "right"))
        tokenizer.enable_padding(length=length, pad_id=pad_id, direction=settings.get("padding_side", "right"))
    if settings.get("tokenizer_class") == "Siglip2Tokenizer":
        steps = [tokenizer.normalizer] if tokenizer.normalizer else []
        tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *steps])
    return tokenizer


class Siglip:
    def __init__(self, name: str = DEFAULT_MODEL, type: str = "f32") -> None:
        from checkpoints import find_model

        folder = find_model(name)
        with reading(file := folder / "config.json"):
            config = json.loads(file.read_bytes())
            if config.get("model_type") != "siglip":
                raise ValueError(f"it is of a {config.get('model_type')} model, expected a siglip one")
            if config.get("quantization_config"):
                raise ValueError("it has a quantization_config, expected weights that are floats")
            size = config["vision_config"].get("image_size", 224)
        self.pixels, weights = Preprocessor(folder / "preprocessor_config.json", size), fuelcpu.load_weights(folder)
        with reading(folder):
            self.scale, self.bias = np.exp(weights["logit_scale"].item()), weights["logit_bias"].item()
            vision, text = (read_tower(weights, part, type) for part in ("vision", "text"))
        self.embed_images = fuelcpu.compile(vision.embed_images, pure=True)
        self.embed_texts = fuelcpu.compile(text.embed_texts, pure=True)
        length = len(text.weights["embeddings.position_embedding.weight"])
        self.tokenizer = read_padding_tokenizer(folder, length)

    def tokens(self, texts: Sequence[str]) -> Array:
        return np.array([encoding.ids for encoding in self.tokenizer.encode_batch(list(texts))])

    def probabilities(self, pixels: Array, tokens: Array) -> Array:
        """`[images, texts]`. Each says by itself whether the two go together, so they need not add up to 1."""
        images, texts = (
            ops.rms_norm(ops.cast(x, "f32"), eps=0) for x in (self.embed_images(pixels), self.embed_texts(tokens))
        )
        return ops.sigmoid(ops.affine(ops.linear(images, texts), self.scale / images.shape[1], self.bias))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photo", type=Path)
    parser.add_argument("labels", nargs="+")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a name on Hugging Face, or a folder")
    parser.add_argument("--dtype", choices=TYPES, default="f32", help="fp8 is for the weights alone")
    parser.add_argument(
        "--profile", type=Path, metavar="FILE", help="save the image encoder's profile, as .html or .json"
    )
    args = parser.parse_args()
    try:
        read_photo(args.photo)  # A bad one should not wait for a download.
        model = Siglip(args.model, args.dtype)
        pixels = model.pixels(args.photo)
        scores = model.probabilities(pixels, model.tokens([f"This is a photo of {label}." for label in args.labels]))[0]
        for score, label in sorted(zip(scores.tolist(), args.labels, strict=True), reverse=True):
            print(f"{score:8.3%}  {label}")
        if args.profile:
            profile = model.embed_images.plan(pixels).profile(pixels)
            print(f"\n{profile}")
            profile.save(args.profile)
    except (OSError, ValueError, fuelcpu.FuelError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")


if __name__ == "__main__":
    main()
