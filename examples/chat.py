"""Tokenizers and chat templates, for checkpoints.py."""

import json
import re
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

Settings = dict[str, Any]

WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
UNKNOWN, CONTROL, USER_DEFINED = 2, 3, 4


def read_tokenizer(file: Path, settings: Settings) -> Tokenizer:
    """`settings` is tokenizer_config.json, which may add tokens."""
    try:
        tokenizer = Tokenizer.from_str(file.read_text(encoding="utf-8-sig"))
    except Exception as error:  # The package raises nothing narrower.
        raise ValueError(f"{file} is not a tokenizer: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    added = settings.get("added_tokens_decoder") or {}
    try:
        for at in sorted(added, key=int):
            tokenizer.add_tokens([AddedToken(**{name: x for name, x in dict(added[at]).items() if name != "__type"})])
    except (TypeError, ValueError) as error:
        raise ValueError(f"added_tokens_decoder in tokenizer_config.json is not valid: {error}") from None
    return tokenizer


def gguf_tokenizer(fields: Settings) -> Tokenizer | None:
    def split(digits: str) -> list[Any]:
        by_words = pre_tokenizers.Split(Regex(WORDS.replace("DIGITS", digits)), "isolated")
        return [by_words, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]

    plain = pre_tokenizers.ByteLevel(add_prefix_space=False)
    steps = {
        "gpt-2": [plain],
        "smollm": [pre_tokenizers.Digits(individual_digits=True), plain],
        "llama-bpe": split("{1,3}"),
        "qwen2": split(""),
    }
    if fields.get("model") != "gpt2" or fields.get("pre") not in steps:
        return None
    vocabulary = {token: at for at, token in enumerate(fields["tokens"])}
    merges = [tuple(pair.split(" ")) for pair in fields["merges"]]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=fields["pre"] == "llama-bpe"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps[fields["pre"]]), decoders.ByteLevel()
    kinds = zip(fields["tokens"], fields.get("token_type", ()), strict=False)
    whole = [(token, kind) for token, kind in kinds if kind in (UNKNOWN, CONTROL, USER_DEFINED)]
    tokenizer.add_tokens([AddedToken(token, special=kind != USER_DEFINED, normalized=False) for token, kind in whole])
    return tokenizer


def refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def render(config: Settings, question: str) -> str:
    """With the names that transformers gives a template."""
    if isinstance(template := config["chat_template"], list):
        template = {str(entry.get("name")): entry.get("template") for entry in template if isinstance(entry, dict)}
    if isinstance(template, dict) and not isinstance(template := template.get("default"), str):
        raise ValueError("the model has several chat templates, and none is the default")
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    jinja.filters["tojson"] = lambda x, ensure_ascii=False, **options: json.dumps(
        x, ensure_ascii=ensure_ascii, **options
    )
    jinja.globals |= {"raise_exception": refuse, "strftime_now": datetime.now().strftime}
    # These tags only mark the model's turns, for training.
    source = re.sub(r"({%[-+]?\s*(end)?)generation\b", lambda tag: tag[1] + ("if" if tag[2] else "if true"), template)
    given = {"messages": [{"role": "user", "content": question}], "tools": None, "documents": None}
    try:
        chat = jinja.from_string(source.removeprefix("\ufeff"))
        return str(chat.render(**given, add_generation_prompt=True, **config["special_tokens"]))
    except (TemplateError, TypeError) as error:
        raise ValueError(f"the chat template failed: {error}") from None
