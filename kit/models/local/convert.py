"""Writing a SmolLM-family checkpoint as the GGUF file that llama.cpp reads, without PyTorch."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from numpy import ndarray  # First: DSPy 3.4 leaves numpy half loaded, and gguf's import of it would fail.

# isort: split
import gguf

from kit.models.failures import ModelSetupError

QUANTISATION = gguf.GGMLQuantizationType.Q8_0


def check_convertible(folder: Path, name: str) -> None:
    """Refuse what `convert` would turn into a model that loads and then talks nonsense."""
    config, tokenizer = read_settings(folder / "config.json"), read_settings(folder / "tokenizer.json")
    splitters = [step["type"] for step in (tokenizer.get("pre_tokenizer") or {}).get("pretokenizers", [])]
    plain_llama = config.get("model_type") == "llama" and not config.get("rope_scaling")
    if (
        not plain_llama
        or config.get("attention_bias")
        or config.get("mlp_bias")
        or splitters != ["Digits", "ByteLevel"]
    ):
        raise ModelSetupError(
            f"{name} has no GGUF file, and only SmolLM2 models and their fine-tunes can be converted. "
            "Name a repository of GGUF files, or a file: local:OWNER/MODEL-GGUF or local:FILE.gguf."
        )


def convert(folder: Path, target: Path, metadata: Mapping[str, str] = {}) -> None:
    config = read_settings(folder / "config.json")
    writer = gguf.GGUFWriter(target, "llama")
    for key, text in metadata.items():  # First, where they can be read without the vocabulary.
        writer.add_string(key, text)
    _add_shape(writer, config)
    _add_tokenizer(writer, folder, config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weights in tensors(folder):
        if name.endswith("q_proj.weight"):
            weights = _interleave_halves(weights, config["num_attention_heads"])
        elif name.endswith("k_proj.weight"):
            weights = _interleave_halves(weights, config["num_key_value_heads"])
        kind = QUANTISATION if weights.ndim == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(str(names.get_name(name, [".weight"])), gguf.quantize(weights, kind), raw_dtype=kind)
    finish(writer)


def finish(writer: gguf.GGUFWriter) -> None:
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def read_settings(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {}


def add_sizes(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])


def _add_shape(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    add_sizes(writer, config)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])


def _add_tokenizer(writer: gguf.GGUFWriter, folder: Path, config: dict[str, Any]) -> None:
    tokenizer = read_settings(folder / "tokenizer.json")
    texts = {index: text for text, index in tokenizer["model"]["vocab"].items()}
    texts |= {token["id"]: token["content"] for token in tokenizer["added_tokens"]}
    special = {token["id"] for token in tokenizer["added_tokens"] if token["special"]}
    indexes = range(config["vocab_size"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([texts.get(index, f"[unused {index}]") for index in indexes])
    writer.add_token_types([gguf.TokenType.CONTROL if i in special else gguf.TokenType.NORMAL for i in indexes])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)


def tensors(folder: Path) -> Iterator[tuple[str, ndarray]]:
    for path in sorted(folder.glob("*.safetensors")):
        for name, tensor in gguf.utility.SafetensorsLocal(path).tensors.items():
            if "F" in tensor.dtype:  # Whole numbers, such as positions, are no weights.
                kind = gguf.GGMLQuantizationType[tensor.dtype]
                yield name, gguf.dequantize(tensor.mmap_bytes(), kind).reshape(tensor.shape)


def _interleave_halves(weights: ndarray, heads: int) -> ndarray:
    """Transformers rotates the two halves of a head against each other; llama.cpp rotates neighbours."""
    return weights.reshape(heads, 2, -1, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)
