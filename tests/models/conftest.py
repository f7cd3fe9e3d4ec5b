import json
import struct

import numpy as np
import pytest

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def byte_tokens():
    """How byte-level BPE spells each byte."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    return [*map(chr, visible), *(chr(256 + index) for index in range(256 - len(visible)))]


def write_tensors(path, tensors):
    header, start = {}, 0
    for name, tensor in tensors.items():
        header[name] = {"dtype": "F32", "shape": tensor.shape, "data_offsets": [start, start + tensor.nbytes]}
        start += tensor.nbytes
    encoded = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(encoded)) + encoded + b"".join(t.tobytes() for t in tensors.values()))


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A tiny model of random weights. It babbles, which is the hardest case for constrained decoding."""
    folder, width = tmp_path_factory.mktemp("babbler"), 64
    tokens = [*SPECIAL, *byte_tokens(), "ab"]
    files = {
        "config.json": {
            "model_type": "llama",
            "hidden_size": width,
            "intermediate_size": width,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "max_position_embeddings": 8192,
            "rms_norm_eps": 1e-5,
            "rope_theta": 1e4,
            "vocab_size": len(tokens),
            "bos_token_id": 1,
            "eos_token_id": 2,
        },
        "tokenizer.json": {
            "model": {"vocab": {token: index for index, token in enumerate(tokens)}, "merges": ["a b"]},
            "added_tokens": [{"id": index, "content": token, "special": True} for index, token in enumerate(SPECIAL)],
            "pre_tokenizer": {"pretokenizers": [{"type": "Digits"}, {"type": "ByteLevel"}]},
        },
        "tokenizer_config.json": {"chat_template": TEMPLATE},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    matrices = [f"self_attn.{kind}_proj" for kind in "qkvo"] + [f"mlp.{kind}_proj" for kind in ("gate", "up", "down")]
    shapes = {"model.embed_tokens": (len(tokens), width), "lm_head": (len(tokens), width), "model.norm": (width,)}
    shapes |= {f"model.layers.0.{name}": (width, width) for name in matrices}
    shapes |= {f"model.layers.0.{name}_layernorm": (width,) for name in ("input", "post_attention")}
    random = np.random.default_rng(0)
    tensors = {f"{name}.weight": random.normal(0, 0.4, shape).astype("f4") for name, shape in shapes.items()}
    write_tensors(folder / "model.safetensors", tensors)
    return folder
