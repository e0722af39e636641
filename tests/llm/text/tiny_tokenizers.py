"""One small tokenizer of each kind, with no model around it."""

from pathlib import Path

from tests.llm.tiny_models import CHATML, tiny_vocabulary, tokenizer_metadata
from tljax.llm.files import ModelFile
from tljax.llm.text import Tokenizer

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, BYTE = 1, 2, 3, 4, 6


def sentencepiece_metadata():
    words = [
        token.replace("Ġ", "▁") for token in tiny_vocabulary()[0][3:] if token.replace("Ġ", "").isascii()
    ]
    groups = {
        UNKNOWN: ["<unk>"],
        CONTROL: ["<s>", "</s>", "<|im_start|>", "<|im_end|>"],
        BYTE: [f"<0x{byte:02X}>" for byte in range(256)],
        NORMAL: [*words, "<s"],  # from "<s" and ">", merging alone would reach BOS
    }
    tokens = [token for group in groups.values() for token in group]
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [kind for kind, group in groups.items() for _ in group],
        "tokenizer.ggml.scores": [-float(index) for index in range(len(tokens))],
    }


def gemma4_metadata():
    metadata = sentencepiece_metadata()
    merges = [merge.replace("Ġ", "▁") for merge in tiny_vocabulary()[1]]
    settings = {"model": "gemma4", "merges": [*merges, "< s", "<s >"], "bos_token_id": 1, "eos_token_id": 2}
    return metadata | {f"tokenizer.ggml.{key}": value for key, value in settings.items()}


def make_tokenizer(metadata, template=CHATML, extra=None, **settings):
    """`extra` maps further tokens to their types; `settings` replace `tokenizer.ggml` keys."""
    metadata = metadata() | {"tokenizer.chat_template": template}
    for token, kind in (extra or {}).items():
        metadata["tokenizer.ggml.tokens"].append(token)
        metadata["tokenizer.ggml.token_type"].append(kind)
        metadata.get("tokenizer.ggml.scores", []).append(0.0)
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in settings.items()}
    present = {key: value for key, value in metadata.items() if value is not None}
    return Tokenizer.from_file(ModelFile(Path("tiny.gguf"), present, {}))


KINDS = [tokenizer_metadata, sentencepiece_metadata]
