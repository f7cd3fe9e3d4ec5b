import json

import numpy as np
import pytest

import kit
from kit.bridge.nearest.index import unit
from kit.models import embedders

WORDS = ["[UNK]", "[CLS]", "[SEP]", "red", "green", "blue"]
WIDTH = 32


@pytest.fixture
def bert(tmp_path, monkeypatch):
    """A checkpoint of one layer with random weights, as Sentence Transformers would save it."""
    monkeypatch.setenv("KIT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("KIT_LOCAL_THREADS", "1")
    (folder := tmp_path / "bert").mkdir()
    config = {"model_type": "bert", "hidden_act": "gelu", "hidden_size": WIDTH, "intermediate_size": WIDTH}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 1, "max_position_embeddings": 512, "type_vocab_size": 2}
    (folder / "config.json").write_text(json.dumps(config | {"layer_norm_eps": 1e-12, "vocab_size": 128}))
    model = {"type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##"}
    model |= {"max_input_chars_per_word": 100, "vocab": {word: number for number, word in enumerate(WORDS)}}
    steps = {"pre_tokenizer": {"type": "BertPreTokenizer"}, "normalizer": None, "decoder": None}
    steps["post_processor"] = {"type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2]}
    (folder / "tokenizer.json").write_text(json.dumps({"version": "1.0", "added_tokens": [], "model": model, **steps}))
    sizes = {"word": 128, "position": 512, "token_type": 2}
    shapes = {f"embeddings.{name}_embeddings.weight": (size, WIDTH) for name, size in sizes.items()}
    linear = "attention.self.query attention.self.key attention.self.value attention.output.dense intermediate.dense"
    for name in (*linear.split(), "output.dense"):
        shapes |= {f"encoder.layer.0.{name}.weight": (WIDTH, WIDTH), f"encoder.layer.0.{name}.bias": (WIDTH,)}
    for name in ("embeddings", "encoder.layer.0.attention.output", "encoder.layer.0.output"):
        shapes |= {f"{name}.LayerNorm.{part}": (WIDTH,) for part in ("weight", "bias")}
    rng, header, body = np.random.default_rng(0), {}, b""
    for name, shape in shapes.items():
        tensor = rng.normal(name.endswith("LayerNorm.weight"), 1 if "word" in name else 0.05, shape).astype("<f4")
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [len(body), len(body) + tensor.nbytes]}
        body += tensor.tobytes()
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + body)
    return folder


def test_a_checkpoint_embeds_any_text_alike_alone_and_in_a_batch(bert):
    embedder = embedders.embedder(f"local:{bert}")
    texts = ["red red green", "red green red", "blue blue blue", "", "green \ud800\x00 " * 5000]
    vectors = embedder.vectors(texts)
    assert (vectors == [embedder.vector(text) for text in reversed(texts)][::-1]).all()
    same_words, other_words = unit(vectors[1:3]) @ unit(vectors[0])
    assert same_words > 0.95 > other_words


def test_a_checkpoint_that_cannot_run_is_named(bert):
    (bert / "config.json").write_text('{"model_type": "mpnet"}')
    with pytest.raises(kit.KitError, match="not a plain BERT model"):
        embedders.embedder(f"local:{bert}").vector("red")
    (bert / "tokenizer.json").unlink()
    with pytest.raises(kit.KitError, match=r"has no tokenizer\.json"):
        embedders.embedder(f"local:{bert}").vector("red")


def test_the_lexical_embedder_reads_scripts_without_spaces():
    card, same_card, weather = unit(
        embedders.embedder("lexical").vectors(["我的卡丢了", "卡丢了怎么办", "明天天气如何"])
    )
    assert card @ same_card > card @ weather + 0.2


@pytest.mark.slow
@pytest.mark.parametrize(("name", "alike"), [("local", "My debit is gone"), ("multilingual", "Meine Karte ist weg")])
def test_the_real_models_go_by_meaning(name, alike):
    asked, same, other = unit(embedders.embedder(name).vectors(["I lost my card", alike, "I like my garden"]))
    assert asked @ same > asked @ other + 0.2
