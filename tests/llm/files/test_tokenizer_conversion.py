"""A checkpoint's tokenizer against the metadata that llama.cpp's converter writes for it."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.llm.files.test_checkpoint_tokenizer import PIPELINES
from tests.llm.files.tiny_sentencepiece import train_sentencepiece
from tests.llm.text.tiny_tokenizers import CONTROL, USER_DEFINED
from tests.llm.tiny_checkpoints import added_token, write_json
from tljax.llm.files import read_gguf
from tljax.llm.files.pretrained.tokenizer import tokenizer_metadata

pytestmark = pytest.mark.reference

# Only the tokenizer's part of the converter, and for every folder at once, since it is slow to import.
CONVERT = """
import json, sys
from pathlib import Path
source, output, *folders = sys.argv[1:]
sys.path[:0] = [source, source + "/gguf-py"]
import gguf
from conversion import get_model_class
for number, folder in enumerate(map(Path, folders)):
    kind = get_model_class(json.loads((folder / "config.json").read_text())["architectures"][0])
    kind.index_tensors = lambda self, **options: {}
    model = kind(folder, gguf.LlamaFileType.MOSTLY_F16, Path(output))
    model = getattr(model, "impl", model)
    if (folder / "pre").exists():
        model.get_vocab_base_pre = lambda tokenizer: (folder / "pre").read_text()
    model.set_vocab()
    model.gguf_writer.write_header_to_file(Path(output) / f"{number}.gguf")
    model.gguf_writer.write_kv_data_to_file()
    model.gguf_writer.close()
"""
COMPARED = (
    "model pre tokens token_type scores merges bos_token_id eos_token_id unknown_token_id padding_token_id "
    "mask_token_id"
)
PUBLISHED = {"granite": "ibm-granite/granite-3.1-1b-a400m-instruct", "smollm3": "HuggingFaceTB/SmolLM3-3B"}


def write_config(folder, architecture, model_type, **settings):
    config = {"architectures": [architecture], "model_type": model_type, "num_hidden_layers": 1}
    write_json(folder / "config.json", config | settings)


def write_options(folder, added, **options):
    write_json(
        folder / "tokenizer_config.json", {"added_tokens_decoder": {t["id"]: t for t in added}} | options
    )


def gemma3(folder, source):
    symbols = ["<mask>", "<unused0>", "<start_of_turn>", "<end_of_turn>", "\n", "\n\n", "▁▁", "<b>", "</s>"]
    names = {"pad_id": 3, "bos_piece": "<bos>", "eos_piece": "<eos>"}
    pieces = train_sentencepiece(folder, user_defined_symbols=symbols, add_dummy_prefix=False, **names)
    added = [added_token(pieces.piece_to_id(text), text, "turn" in text) for text in symbols]
    write_options(folder, [*added, added_token(600, "<image_soft_token>")], add_bos_token=True)
    write_json(folder / "added_tokens.json", {"<image_soft_token>": 600})
    text_config = {"vocab_size": 600, "bos_token_id": 1, "eos_token_id": 2}
    write_config(folder, "Gemma3ForConditionalGeneration", "gemma3", text_config=text_config)


def phi3(folder, source):
    train_sentencepiece(folder, user_defined_symbols=["\n", "▁▁"])
    added = [added_token(600 + at, text) for at, text in enumerate(("<|endoftext|>", "<|user|>", "<|end|>"))]
    write_options(
        folder, [added_token(2, "</s>", False), *added], tokenizer_class="LlamaTokenizer", add_bos_token=False
    )
    write_config(folder, "Phi3ForCausalLM", "phi3", vocab_size=608, bos_token_id=1, eos_token_id=600)


def qwen3_moe(folder, source):
    """Qwen's real vocabulary, as vocab.json and merges.txt alone."""
    metadata = read_gguf(source / "models" / "ggml-vocab-qwen2.gguf").metadata
    tokens = metadata["tokenizer.ggml.tokens"][:151643]
    write_json(folder / "vocab.json", {text: index for index, text in enumerate(tokens)})
    merges = ["#version: 0.2", *metadata["tokenizer.ggml.merges"], ""]
    (folder / "merges.txt").write_text("\n".join(merges), encoding="utf-8")
    texts = ("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|fim_pad|>", "<think>")
    added = [added_token(151643 + at, text, at < 3) for at, text in enumerate(texts)]
    write_options(folder, added, tokenizer_class="Qwen2Tokenizer")
    ids = {"bos_token_id": 151643, "eos_token_id": 151645}
    write_config(folder, "Qwen3MoeForCausalLM", "qwen3_moe", vocab_size=151936, num_experts=2, **ids)


def write_small_vocabulary(folder, pre, texts, **options):
    """The converter knows a pre-tokenizer only by a real vocabulary's ids, so here it is told the name."""
    described = PIPELINES[pre]
    first = len(described["model"]["vocab"])
    added = [added_token(first + at, text, "think" not in text) for at, text in enumerate(texts)]
    added = described["added_tokens"] + added
    write_json(folder / "tokenizer.json", described | {"added_tokens": added})
    write_options(folder, added, chat_template="{{ messages }}", **options)
    (folder / "pre").write_text(pre)


def qwen35(folder, source):
    roles = {"bos_token": None, "eos_token": "<|im_end|>", "pad_token": "<|endoftext|>", "unk_token": None}
    write_small_vocabulary(
        folder, "qwen35", ["<|image_pad|>", "<think>"], tokenizer_class="Qwen2Tokenizer", **roles
    )
    text_config = {"vocab_size": 600, "eos_token_id": 0, "mtp_num_hidden_layers": 1}
    write_config(folder, "Qwen3_5ForConditionalGeneration", "qwen3_5", text_config=text_config)


def mistral3(folder, source):
    roles = {"bos_token": "<|endoftext|>", "eos_token": "</s>", "pad_token": "<pad>", "unk_token": "<unk>"}
    texts = ["<unk>", "</s>", "[INST]", "<pad>"]
    write_small_vocabulary(folder, "tekken", texts, tokenizer_class="TokenizersBackend", **roles)
    text_config = {"vocab_size": 600, "model_type": "ministral3"}
    write_config(folder, "Mistral3ForConditionalGeneration", "mistral3", text_config=text_config)


GENERATED = {write.__name__: write for write in (gemma3, phi3, qwen3_moe, qwen35, mistral3)}


@pytest.fixture(scope="module")
def converted(llama_cpp_source, tmp_path_factory):
    """By name, a checkpoint's folder and the file that the converter made of it."""
    from huggingface_hub import snapshot_download

    patterns = ["config.json", "generation_config.json", "*token*.json", "*.jinja"]
    folders = {
        name: Path(snapshot_download(repo, allow_patterns=patterns)) for name, repo in PUBLISHED.items()
    }
    for name, write in GENERATED.items():
        folders[name] = tmp_path_factory.mktemp(name)
        write(folders[name], llama_cpp_source)
    output = tmp_path_factory.mktemp("converted")
    subprocess.run([sys.executable, "-c", CONVERT, llama_cpp_source, output, *folders.values()], check=True)
    return {
        name: (folder, output / f"{number}.gguf") for number, (name, folder) in enumerate(folders.items())
    }


def assert_same_tokenizer(ours, theirs, keys):
    for key in (f"tokenizer.ggml.{name}" for name in keys):
        same = np.array_equal if key.endswith(("token_type", "scores")) else lambda a, b: a == b
        is_same = same(ours.get(key), theirs.get(key))  # apart, or pytest would print a whole vocabulary
        assert is_same, key
    is_sentencepiece = theirs["tokenizer.ggml.model"] == "llama"
    for key in ("tokenizer.ggml.add_bos_token", "tokenizer.ggml.add_space_prefix"):
        assert ours.get(key, is_sentencepiece) == theirs.get(key, is_sentencepiece), key


@pytest.mark.parametrize("name", [*PUBLISHED, *GENERATED])
def test_metadata_equals_the_converters(converted, name):
    folder, path = converted[name]
    config = json.loads((folder / "config.json").read_text())
    ours = tokenizer_metadata(folder, config, config.get("text_config", config)["vocab_size"])
    theirs = read_gguf(path).metadata
    assert_same_tokenizer(ours, theirs, COMPARED.split())
    assert ours.get("tokenizer.chat_template") == theirs.get("tokenizer.chat_template")


def test_gemma4_comes_back_as_llama_cpps_own_vocabulary(llama_cpp_source, tmp_path):
    theirs = read_gguf(llama_cpp_source / "models" / "ggml-vocab-gemma-4.gguf").metadata
    tokens, types = theirs["tokenizer.ggml.tokens"], theirs["tokenizer.ggml.token_type"]
    special = np.flatnonzero(np.isin(types, (CONTROL, USER_DEFINED))).tolist()
    vocab = {text: index for index, text in enumerate(tokens)}
    described = {
        "added_tokens": [added_token(index, tokens[index]) for index in special],
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "pre_tokenizer": {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious"},
        "model": {
            "type": "BPE",
            "byte_fallback": True,
            "vocab": vocab,
            "merges": theirs["tokenizer.ggml.merges"],
        },
    }
    write_json(tmp_path / "tokenizer.json", described)
    write_options(
        tmp_path, [], **{f"{role}_token": f"<{role}>" for role in ("bos", "eos", "unk", "pad", "mask")}
    )
    ours = tokenizer_metadata(tmp_path, {"model_type": "gemma4"}, len(tokens))
    assert_same_tokenizer(ours, theirs, COMPARED.split())
