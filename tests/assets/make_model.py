"""Downloads SmolLM2-135M-Instruct from its publisher, and writes it for llama-server: make_model.py OUT.gguf"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401  It teaches numpy bfloat16.
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]


def add_shape(out: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    out.add_block_count(config["num_hidden_layers"])
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_head_count(config["num_attention_heads"])
    out.add_head_count_kv(config["num_key_value_heads"])
    out.add_rope_freq_base(config["rope_theta"])
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])


def add_tokenizer(out: gguf.GGUFWriter, source: Path) -> None:
    tokenizer = json.loads((source / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    special = {token["id"] for token in tokenizer["added_tokens"]}
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list(sorted(vocabulary, key=vocabulary.get))
    out.add_token_types(
        [gguf.TokenType.CONTROL if n in special else gguf.TokenType.NORMAL for n in range(len(vocabulary))]
    )
    out.add_add_bos_token(False)
    gguf.SpecialVocab(source, load_merges=True).add_to_gguf(out)


def add_weights(out: gguf.GGUFWriter, source: Path, config: dict[str, Any]) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, stored in load_file(source / "model.safetensors").items():
        weights = stored.astype(np.float32)
        # llama.cpp rotates neighbouring pairs, where the checkpoint pairs each head's two halves.
        if count := heads.get(name.split(".")[-2]):
            weights = weights.reshape(count, 2, -1, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)
        renamed = names.get_name(name, try_suffixes=[".weight"])
        if renamed is None:
            raise ValueError(f"llama.cpp has no tensor for {name}")
        out.add_tensor(renamed, weights.astype(np.float16) if weights.ndim == 2 else weights)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder)
        for file in FILES:
            hf_hub_download(MODEL, file, local_dir=source)
        config = json.loads((source / "config.json").read_text())
        out = gguf.GGUFWriter(sys.argv[1], "llama")
        add_shape(out, config)
        add_tokenizer(out, source)
        add_weights(out, source, config)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
