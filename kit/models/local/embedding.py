"""A BERT sentence embedder on llama.cpp, converted once from a Sentence Transformers checkpoint."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from kit.models.failures import ModelSetupError
from kit.models.local import weights
from kit.models.local.server import Server

MOST_TOKENS = 128  # These models were trained on no more.
_MOST_CHARACTERS = 16 * MOST_TOKENS
_NEEDED = ("config.json", "tokenizer.json", "model.safetensors")
_POOLING = "1_Pooling/config.json"


class LocalEmbedder(Server):
    """Each text runs alone, so its vector never depends on what else was in a batch."""

    def __init__(self, name: str) -> None:
        from tokenizers import Tokenizer

        source = weights.checked_source(name)
        folder = Path(source) if Path(source).is_absolute() else _fetch(source)
        _check(folder, name, _NEEDED)
        # The checkpoint's own tokenizer: llama.cpp's would need a conversion for each kind.
        settings = json.loads((folder / "tokenizer.json").read_bytes()) | {"padding": None, "truncation": None}
        tokenizer: Any = Tokenizer.from_str(json.dumps(settings))
        self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # From version 1.
        converted = weights.converted_file(source)
        if not converted.exists():
            weights.write_once(converted, lambda draft: _convert(folder, draft))
        super().__init__(converted, 2 * MOST_TOKENS, converted.parent)

    def _parameters(self, llama: Any, *args: Any) -> Any:
        parameters = super()._parameters(llama, *args)
        parameters.embedding, parameters.n_batch, parameters.n_ubatch = True, parameters.n_ctx, parameters.n_ctx
        parameters.flash_attn_type = llama.llama_flash_attn_type.LLAMA_FLASH_ATTN_TYPE_ENABLED
        return parameters

    def __call__(self, texts: Sequence[str]) -> list[list[float]]:
        return list(map(self._vector, texts))

    def _vector(self, text: str) -> list[float]:
        *tokens, end = self._tokenizer.encode(text[:_MOST_CHARACTERS]).ids
        return self.post("/v1/embeddings", {"input": [*tokens[: MOST_TOKENS - 1], end]})["data"][0]["embedding"]


def _check(folder: Path, name: str, needed: Sequence[str]) -> None:
    if missing := [file for file in needed if not (folder / file).is_file()]:
        raise ModelSetupError(f"{name} has no {missing[0]}. Name a model that Sentence Transformers saved.")
    config = json.loads((folder / "config.json").read_bytes())
    is_plain = config.get("position_embedding_type", "absolute") == "absolute" and config.get("hidden_act") == "gelu"
    if config.get("model_type") != "bert" or not is_plain:
        raise ModelSetupError(f"{name} is not a plain BERT model. Give it as a DSPy or LangChain embedder instead.")


def _fetch(name: str) -> Path:
    """The hub is asked only when its cache lacks the files."""
    import huggingface_hub as hub
    from huggingface_hub.errors import LocalEntryNotFoundError

    files = [*_NEEDED, _POOLING]
    with suppress(LocalEntryNotFoundError):
        folder = Path(hub.snapshot_download(name, allow_patterns=files, local_files_only=True))
        if all((folder / file).is_file() for file in _NEEDED):
            return folder
    with weights.downloading(name, "a folder on this machine: local:FOLDER"):
        # The settings first: a model that cannot run is refused before its weights are fetched.
        _check(Path(hub.hf_hub_download(name, "config.json")).parent, name, ())
        return Path(hub.snapshot_download(name, allow_patterns=files))


def _convert(folder: Path, target: Path) -> None:
    import gguf

    from kit.models.local import convert

    config, pooling = (convert.read_settings(folder / file) for file in ("config.json", _POOLING))
    takes_first = pooling.get("pooling_mode_cls_token") or pooling.get("pooling_mode") == "cls"
    writer = gguf.GGUFWriter(target, "bert")
    convert.add_sizes(writer, config)
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType.CLS if takes_first else gguf.PoolingType.MEAN)
    writer.add_token_type_count(config["type_vocab_size"])
    writer.add_tokenizer_model("bert")
    writer.add_token_list([f"[{number}]" for number in range(config["vocab_size"])])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
    for name, tensor in convert.tensors(folder):
        known = names.get_name(name.removeprefix("bert."), [".weight", ".bias"])
        if known and name.removeprefix("bert.").startswith(("embeddings.", "encoder.")):
            is_large = tensor.ndim == 2 and ("encoder." in name or "word_" in name) and tensor.shape[1] % 32 == 0
            kind = convert.QUANTISATION if is_large else gguf.GGMLQuantizationType.F32
            writer.add_tensor(known, gguf.quantize(tensor, kind), raw_dtype=kind)
    convert.finish(writer)
