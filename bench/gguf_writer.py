"""Writes a Llama-shaped checkpoint as a .gguf file."""

import json
from typing import Any

import gguf
import numpy as np


def write_gguf(checkpoint: Any, path: str, format: str) -> None:
    """As llama.cpp's converter would, with the gguf package's own names and quantiser."""
    config, writer, kind = checkpoint.config, gguf.GGUFWriter(path, "llama"), gguf.GGMLQuantizationType[format.upper()]
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    bpe = json.loads(checkpoint.tokenizer.to_str())
    control = {token["id"] for token in bpe["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(bpe["model"]["vocab"], key=bpe["model"]["vocab"].get))
    writer.add_token_types([3 if at in control else 1 for at in range(config["vocab_size"])])
    writer.add_token_merges([" ".join(pair) for pair in bpe["model"]["merges"]])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_chat_template(config["chat_template"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in checkpoint.weights.items():
        weight, stored_as = weight.astype(np.float32), names.get_name(name, try_suffixes=[".weight"])
        if count := heads.get(name.split(".")[-2]):
            weight = weight.reshape(count, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
        if weight.ndim == 1:
            writer.add_tensor(stored_as, weight)
        else:
            writer.add_tensor(stored_as, gguf.quantize(weight, kind), raw_dtype=kind)
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
