import json
import os
import subprocess
import tracemalloc
from dataclasses import replace

import gguf
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.llm.llama_reports import reported
from tests.llm.tiny_models import ARCHITECTURES, VOCAB_SIZE, tiny_model, tiny_vocabulary, write_tiny_model
from tljax import llm
from tljax.llm.compress.mixes import MIXES
from tljax.llm.compress.quantize import quantize_file
from tljax.llm.files import Tensor, open_model, write_gguf

SIZES = {"layers": 2, "width": 256, "ffn_width": 96}
PRECISE = ("Q6_K", "Q8_0", "F16", "BF16", "F32")
CHECKPOINT_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "blk": "model.layers",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}


@pytest.fixture
def source(tmp_path):
    return write_tiny_model(tmp_path / "source.gguf", type="F16", **SIZES)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.gguf"


def contents(path):
    """Each tensor's type and values, as the gguf package reads them."""
    tensors = gguf.GGUFReader(path).tensors
    return {t.name: (t.tensor_type.name, gguf.dequantize(t.data, t.tensor_type)) for t in tensors}


def write_checkpoint(folder, shards):
    """The weights of `tiny_model("qwen2")` in bfloat16, as transformers saves them."""
    folder.mkdir()
    weights = {
        ".".join(CHECKPOINT_NAMES.get(part, part) for part in name.split(".")): t.to_array().astype(
            jnp.bfloat16
        )
        for name, t in tiny_model("qwen2", **SIZES)[1].items()
    }
    files = [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
    homes = {name: files[n % shards] if shards > 1 else "model.safetensors" for n, name in enumerate(weights)}
    for file in set(homes.values()):
        save_file({name: w for name, w in weights.items() if homes[name] == file}, folder / file)
    tokens, merges = tiny_vocabulary()
    documents = {
        "config.json": {
            "architectures": ["Qwen2ForCausalLM"],
            "model_type": "qwen2",
            "vocab_size": VOCAB_SIZE,
            "hidden_size": SIZES["width"],
            "intermediate_size": SIZES["ffn_width"],
            "num_hidden_layers": SIZES["layers"],
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "max_position_embeddings": 256,
            "rms_norm_eps": 1e-5,
            "tie_word_embeddings": True,
            "eos_token_id": 2,
        },
        "tokenizer.json": {
            "model": {"type": "BPE", "vocab": {token: n for n, token in enumerate(tokens)}, "merges": merges},
            "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True},
            "decoder": {"type": "ByteLevel"},
        },
    }
    if shards > 1:
        documents["model.safetensors.index.json"] = {"weight_map": homes}
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document))
    return folder


def write_shards(folder):
    metadata, tensors = tiny_model(**SIZES)
    paths = [folder / f"split-0000{n}-of-00002.gguf" for n in (1, 2)]
    for n, path in enumerate(paths):
        split = {"split.no": np.uint16(n), "split.count": np.uint16(2)}
        write_gguf(path, metadata | split, list(tensors.values())[n::2])
    return paths


@pytest.mark.parametrize(
    ("mix", "usual", "head", "down", "tolerance"),
    [
        ("Q4_0", "Q4_0", "Q6_K", "Q4_0", 0.085),
        ("Q8_0", "Q8_0", "Q8_0", "Q8_0", 0.0053),
        ("Q4_K_M", "Q4_K", "Q6_K", "Q5_0", 0.072),
        ("Q5_K_M", "Q5_K", "Q6_K", "Q5_1", 0.036),
        ("Q6_K", "Q6_K", "Q6_K", "Q8_0", 0.018),
        ("F16", "F16", "F16", "F16", 0),
    ],
)
def test_the_gguf_package_reads_back_the_weights(source, out, mix, usual, head, down, tolerance):
    quantize_file(source, out, mix)
    before, after = contents(source), contents(out)
    assert list(after) == list(before)
    names = ["blk.0.attn_q", "token_embd", "blk.0.ffn_down", "output_norm"]
    assert [after[f"{name}.weight"][0] for name in names] == [usual, head, down, "F32"]
    for name, (_, w) in before.items():
        limit = tolerance * np.linalg.norm(w) if w.ndim == 2 else 0
        assert np.linalg.norm(after[name][1] - w) <= limit, name


def test_metadata_is_kept_and_names_the_mix(tmp_path, out):
    metadata, tensors = tiny_model(**SIZES)
    metadata |= {"general.alignment": 24, "general.file_type": 0, "general.author": "naïve {x}"}
    write_gguf(tmp_path / "source.gguf", metadata, tensors)
    quantize_file(str(tmp_path / "source.gguf"), str(out))
    expected = open_model(tmp_path / "source.gguf").metadata
    del expected["general.alignment"]
    expected |= {"general.file_type": 15, "general.quantization_version": 2}
    np.testing.assert_equal(open_model(out).metadata, expected)


def test_single_and_sharded_checkpoints_and_their_gguf_give_the_same_weights(tmp_path, out):
    single, sharded = write_checkpoint(tmp_path / "single", 1), write_checkpoint(tmp_path / "sharded", 3)
    quantize_file(single, tmp_path / "bf16.gguf", "BF16")
    original = load_file(single / "model.safetensors")["model.layers.1.mlp.up_proj.weight"]
    np.testing.assert_array_equal(contents(tmp_path / "bf16.gguf")["blk.1.ffn_up.weight"][1], original)
    results = []
    for model in (single, sharded, tmp_path / "bf16.gguf"):
        quantize_file(model, out)
        results.append({name: (t.type, t.read().tobytes()) for name, t in open_model(out).tensors.items()})
    assert results[0] == results[1] == results[2]


def test_a_split_gguf_becomes_one_file(tmp_path, out):
    quantize_file(write_shards(tmp_path)[0], out)
    assert contents(out).keys() == tiny_model(**SIZES)[1].keys()
    assert not any(key.startswith("split.") for key in gguf.GGUFReader(out).fields)


def test_memory_does_not_grow_with_the_model(tmp_path, out):
    source = write_tiny_model(tmp_path / "deep.gguf", layers=60, width=128, ffn_width=256)
    quantize_file(source, out, "Q8_0")
    tracemalloc.start()
    try:
        quantize_file(source, out, "Q8_0")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < out.stat().st_size / 3


def test_progress_goes_to_standard_error_only_when_asked(source, out, capsys):
    quantize_file(source, out)
    assert capsys.readouterr() == ("", "")
    quantize_file(source, out, progress=True)
    printed = capsys.readouterr()
    assert not printed.out
    assert "quantizing" in printed.err


def assert_kept(model, target):
    before = target.read_bytes()
    with pytest.raises(ValueError, match="is an input, or part of one"):
        quantize_file(model, target)
    assert target.read_bytes() == before


def test_the_source_is_never_overwritten_under_any_name(source, tmp_path):
    (tmp_path / "soft.gguf").symlink_to(source)
    os.link(source, tmp_path / "hard.gguf")
    for name in ("source.gguf", f"../{tmp_path.name}/source.gguf", "soft.gguf", "hard.gguf"):
        assert_kept(source, tmp_path / name)
        assert_kept(tmp_path / name, source)


def test_no_shard_or_checkpoint_file_is_overwritten(tmp_path):
    first, second = write_shards(tmp_path)
    assert_kept(first, second)
    assert_kept(tmp_path, first)
    folder = write_checkpoint(tmp_path / "checkpoint", 2)
    for path in folder.iterdir():
        assert_kept(folder, path)


def test_an_earlier_output_in_the_checkpoints_folder_is_replaced(tmp_path):
    folder = write_checkpoint(tmp_path / "checkpoint", 1)
    for mix in ("Q8_0", "Q4_0"):
        quantize_file(folder, folder / "model.gguf", mix)
        assert contents(folder / "model.gguf")["blk.0.attn_q.weight"][0] == mix


@pytest.mark.parametrize(
    ("name", "value", "mix", "message"),
    [
        ("blk.1.ffn_up.weight", np.nan, "Q4_K_M", "NaN or infinity"),
        ("blk.1.ffn_norm.weight", np.inf, "Q4_K_M", "NaN or infinity"),
        ("blk.1.ffn_up.weight", 1e5, "F16", "too large for F16"),
    ],
)
def test_a_bad_weight_is_named_and_the_old_output_stays(tmp_path, out, name, value, mix, message):
    metadata, tensors = tiny_model(**SIZES)
    tensors[name] = Tensor.from_array(name, np.full(tensors[name].shape, value, np.float32))
    write_gguf(tmp_path / "bad.gguf", metadata, tensors)
    earlier = write_tiny_model(out).read_bytes()
    with pytest.raises(ValueError, match=f"tensor {name}: .*{message}"):
        quantize_file(tmp_path / "bad.gguf", out, mix)
    assert out.read_bytes() == earlier
    assert {path.name for path in tmp_path.iterdir()} == {"bad.gguf", "out.gguf"}


def test_refusals_leave_no_file(source, tmp_path, out):
    metadata, tensors = tiny_model()
    router = replace(tensors["blk.0.ffn_up.weight"], name="blk.0.ffn_gate_inp.weight")
    write_gguf(tmp_path / "experts.gguf", metadata, [*tensors.values(), router])
    quantized = write_tiny_model(tmp_path / "quantized.gguf", type="Q4_0")
    before = set(tmp_path.iterdir())
    for arguments, message in [
        ((quantized, out), "already quantized"),
        ((tmp_path / "experts.gguf", out), "ffn_gate_inp.weight' is not supported"),
        ((source, out, "Q9"), "unknown quantization type 'Q9'"),
        ((tmp_path / "absent.gguf", out), "no such file"),
        ((source, tmp_path / "absent" / "out.gguf"), "no folder"),
        ((source, tmp_path), "not a regular file"),
    ]:
        with pytest.raises((ValueError, OSError), match=message):
            quantize_file(*arguments)
    assert set(tmp_path.iterdir()) == before


def perplexity_command(llama_cpp, model, text, *options):
    return [llama_cpp("llama-perplexity"), "-m", model, "-f", text, "-t", "2", "--no-warmup", *options]


@pytest.fixture
def text(tmp_path):
    from pydoc_data.topics import topics

    path = tmp_path / "text.txt"
    path.write_text(topics["execmodel"], encoding="utf-8")
    return path


@pytest.mark.reference
@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_llama_cpp_runs_every_mix(architecture, llama_cpp, tmp_path, out, text):
    source = write_tiny_model(tmp_path / "source.gguf", architecture, width=256, ffn_width=288, tied=False)
    options = "-c", "64", "--chunks", "4"
    exact = reported(perplexity_command(llama_cpp, source, text, *options))
    for mix in MIXES if architecture == "llama" else ["Q4_K_M"]:
        is_coarse = MIXES[mix].needs_data  # A random model's perplexity does not survive those.
        quantize_file(source, out, mix, **{"calibration_tokens": 512} if is_coarse else {})
        perplexity = reported(perplexity_command(llama_cpp, out, text, *options))
        expected = llm.perplexity(*llm.load(out), text.read_text(), 64, chunks=4) if is_coarse else exact
        assert perplexity == pytest.approx(expected, rel=0.03 if is_coarse or mix in PRECISE else 0.25), mix


@pytest.mark.reference
def test_smollm_stays_closer_to_the_original_than_with_llama_quantize(
    smollm_folder, llama_cpp, tmp_path, text
):
    exact, ours, theirs = (tmp_path / f"{name}.gguf" for name in ("exact", "ours", "theirs"))
    quantize_file(smollm_folder, exact, "F16")
    quantize_file(smollm_folder, ours)
    subprocess.run([llama_cpp("llama-quantize"), exact, theirs, "Q4_K_M"], check=True, capture_output=True)
    types = [{name: t.type for name, t in open_model(path).tensors.items()} for path in (ours, theirs)]
    assert types[0] == types[1]
    options = "-c", "256", "--chunks", "2", "--kl-divergence-base", tmp_path / "logits"
    subprocess.run(perplexity_command(llama_cpp, exact, text, *options), check=True, capture_output=True)
    divergences = [
        reported(perplexity_command(llama_cpp, path, text, *options, "--kl-divergence"), r"Mean\s+KLD:")
        for path in (ours, theirs)
    ]
    assert divergences[0] < divergences[1]
