"""Small random embedding models as sentence-transformers folders, written without PyTorch or a network."""

import string
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tests.llm.tiny_checkpoints import added_token, tokenizer_json, write_json
from tests.llm.tiny_models import tiny_vocabulary
from tljax.llm.files import open_model, write_gguf

KINDS = ("bert", "nomic-bert", "qwen3", "gemma-embedding")
CONTEXT = 128
VOCAB_SIZE = len(tiny_vocabulary()[0])
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_LETTERS = string.ascii_lowercase + string.digits
PIECES = [*SPECIAL, *_LETTERS, *string.punctuation, *(f"##{letter}" for letter in _LETTERS), *"中文か"]
PIECES += ["the", "cat", "and", "is", "hello", "cafe", "##ing", "##ed"]


def write_folder(folder, kind="bert", *, layers=None, width=64, **settings):
    """`settings` go into config.json."""
    folder.mkdir(exist_ok=True)
    layers = layers or (6 if kind == "gemma-embedding" else 2)  # Only its sixth layer sees the whole text.
    is_bert = kind.endswith("bert")
    config, shapes = {"bert": _bert, "nomic-bert": _nomic}.get(kind, _decoder)(kind, layers, width)
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": 4, "max_position_embeddings": CONTEXT}
    sizes["vocab_size"] = len(PIECES) if is_bert else VOCAB_SIZE
    write_json(folder / "config.json", sizes | config | settings)
    random = np.random.default_rng(0)
    ones = kind != "gemma-embedding"  # transformers adds the 1 to Gemma's norms
    weights = {name: _random(random, name, shape, ones) for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (_write_wordpiece if is_bert else _write_bpe)(folder, kind)

    pooling = "lasttoken" if kind == "qwen3" else "mean_tokens"
    modules = {"": None, "1_Pooling": {"word_embedding_dimension": width, f"pooling_mode_{pooling}": True}}
    if kind == "gemma-embedding":
        plain = {"bias": False, "activation_function": "torch.nn.modules.linear.Identity"}
        modules["2_Dense"] = {"in_features": width, "out_features": 2 * width, **plain}
        modules["3_Dense"] = {"in_features": 2 * width, "out_features": width, **plain}
    for path, own in modules.items():
        if own:
            (folder / path).mkdir(exist_ok=True)
            write_json(folder / path / "config.json", own)
        if path.endswith("Dense"):
            matrix = _random(random, path, (own["out_features"], own["in_features"]))
            save_file({"linear.weight": matrix}, folder / path / "model.safetensors")
    listed = [
        {
            "idx": i,
            "name": str(i),
            "path": path,
            "type": f"sentence_transformers.models.{path[2:] or 'Transformer'}",
        }
        for i, path in enumerate([*modules, f"{len(modules)}_Normalize"])
    ]
    write_json(folder / "modules.json", listed)
    return folder


def write_tiny_encoder(path, kind="bert", **options):
    """The same model as a GGUF file in F32, which llama.cpp loads too."""
    with tempfile.TemporaryDirectory() as folder:
        file = open_model(write_folder(Path(folder), kind, **options))
        write_gguf(path, file.metadata, file.tensors)
    return path


def _random(random, name, shape, ones=True):
    values = random.standard_normal(shape, np.float32)
    if len(shape) == 1:
        return values * 0.2 + (ones and name.endswith(".weight"))
    return values * np.float32(1.5 / shape[1] ** 0.5)


def _biased(weights):
    shapes = {f"{name}.weight": shape for name, shape in weights.items()}
    return shapes | {f"{name}.bias": shape[:1] for name, shape in weights.items()}


def _tables(width, **rows):
    rows |= {"word": len(PIECES), "token_type": 2}
    return {f"embeddings.{name}_embeddings.weight": (count, width) for name, count in rows.items()}


def _bert(_, layers, width):
    layer = {
        f"attention.{name}": (width, width)
        for name in ("self.query", "self.key", "self.value", "output.dense")
    }
    layer |= {"intermediate.dense": (2 * width, width), "output.dense": (width, 2 * width)}
    layer |= {"attention.output.LayerNorm": (width,), "output.LayerNorm": (width,)}
    modules = {f"encoder.layer.{i}.{name}": shape for i in range(layers) for name, shape in layer.items()}
    modules |= {"embeddings.LayerNorm": (width,), "pooler.dense": (width, width)}
    config = {
        "architectures": ["BertModel"],
        "model_type": "bert",
        "id2label": {"0": "LABEL_0"},
        "layer_norm_eps": 1e-12,
        "type_vocab_size": 2,
    }
    return config, _tables(width, position=CONTEXT) | _biased(modules)


def _nomic(_, layers, width):
    """With Nomic's own names. llama.cpp's converter insists on the published n_positions."""
    maps = {"attn.Wqkv": (3 * width, width), "attn.out_proj": (width, width), "mlp.fc2": (width, 2 * width)}
    maps |= {"mlp.fc11": (2 * width, width), "mlp.fc12": (2 * width, width)}
    layer = {f"{name}.weight": shape for name, shape in maps.items()}
    layer |= _biased({"norm1": (width,), "norm2": (width,)})
    shapes = {f"encoder.layers.{i}.{name}": shape for i in range(layers) for name, shape in layer.items()}
    config = {"architectures": ["NomicBertModel"], "model_type": "nomic_bert", "type_vocab_size": 2}
    config |= {"n_embd": width, "n_head": 4, "n_inner": 2 * width, "n_layer": layers, "n_positions": 8192}
    config |= {"activation_function": "swiglu", "layer_norm_epsilon": 1e-12, "rotary_emb_base": 1000}
    config |= {"rotary_emb_fraction": 1.0, "rotary_emb_scale_base": None}
    config |= dict.fromkeys(["causal", "prenorm", "rotary_emb_interleaved", "qkv_proj_bias"], False)
    config |= {"mlp_fc1_bias": False, "mlp_fc2_bias": False}
    return config, _tables(width) | _biased({"emb_ln": (width,)}) | shapes


def _decoder(kind, layers, width):
    """With no head, and no "model." before the names."""
    norms = ["input_layernorm", "post_attention_layernorm"]
    config = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "tie_word_embeddings": False}
    if kind == "gemma-embedding":
        norms += ["pre_feedforward_layernorm", "post_feedforward_layernorm"]
        config = {"architectures": ["Gemma3TextModel"], "model_type": "gemma3_text", "sliding_window": 10}
        config |= {"use_bidirectional_attention": True, "query_pre_attn_scalar": width // 4}
    layer = dict.fromkeys(norms, (width,)) | {f"self_attn.{own}_norm": (width // 4,) for own in "qk"}
    layer |= {f"self_attn.{own}_proj": (width // (1 + (own in "kv")), width) for own in "qkvo"}
    layer |= {f"mlp.{own}_proj": (2 * width, width) for own in ("gate", "up")} | {
        "mlp.down_proj": (width, 2 * width)
    }
    shapes = {f"layers.{i}.{name}.weight": shape for i in range(layers) for name, shape in layer.items()}
    config |= {"num_key_value_heads": 2, "head_dim": width // 4, "rms_norm_eps": 1e-6, "rope_theta": 1e6}
    return config, {"embed_tokens.weight": (VOCAB_SIZE, width), "norm.weight": (width,)} | shapes


def _template(before, after):
    """Both are tokens with their ids."""
    single = [{"SpecialToken": {"id": text, "type_id": 0}} for text in before | after]
    single.insert(len(before), {"Sequence": {"id": "A", "type_id": 0}})
    special = {
        text: {"id": text, "ids": [index], "tokens": [text]} for text, index in (before | after).items()
    }
    pair = [*single, {"Sequence": {"id": "B", "type_id": 0}}]
    return {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": special}


def _write_bpe(folder, kind):
    """Qwen3-Embedding ends a text with another token than its EOS."""
    start, end = {"<|endoftext|>": 0}, {"<|im_end|>": 2}
    template = _template({}, start) if kind == "qwen3" else _template(start, end)
    write_json(folder / "tokenizer.json", tokenizer_json(post_processor=template))
    options = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
    }
    write_json(
        folder / "tokenizer_config.json",
        options | ({} if kind == "qwen3" else {"bos_token": "<|endoftext|>"}),
    )


def _write_wordpiece(folder, _):
    normalizer = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": None, "lowercase": True}
    model = {"unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    described = tokenizer_json(
        added_tokens=[added_token(index, text) for index, text in enumerate(SPECIAL)],
        normalizer={"type": "BertNormalizer", **normalizer},
        pre_tokenizer={"type": "BertPreTokenizer"},
        post_processor=_template({"[CLS]": 2}, {"[SEP]": 3}),
        decoder={"type": "WordPiece", "prefix": "##", "cleanup": True},
        model={"type": "WordPiece", **model, "vocab": {text: index for index, text in enumerate(PIECES)}},
    )
    write_json(folder / "tokenizer.json", described)
    roles = {f"{text[1:-1].lower()}_token": text for text in SPECIAL}
    write_json(
        folder / "tokenizer_config.json", {"tokenizer_class": "BertTokenizer", "do_lower_case": True, **roles}
    )
