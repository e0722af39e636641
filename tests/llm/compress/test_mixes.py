import re
import subprocess
from collections import Counter
from math import prod

import gguf
import pytest

from tests.llm.architectures import originals
from tests.llm.tiny_models import even_imatrix, write_tiny_model
from tljax import llm
from tljax.llm.compress.mixes import MIXES, find_mix, tensor_types
from tljax.llm.families import FAMILIES
from tljax.llm.files import ModelFile, Tensor, open_model
from tljax.llm.files.loading import read_config
from tljax.llm.model.config import Config


def config(layers=32, heads=32, kv_heads=8, architecture="llama"):
    return Config(
        architecture, 32000, 4096, 14336, layers, heads, kv_heads, 128, 4096, family=FAMILIES[architecture]
    )


def type_of(mix, name, row_length=4096, tied=False, layers=32, **sizes):
    names = [
        name,
        *(f"blk.{i}.{stem}" for i in range(layers) for stem in ("attn_v", "ffn_down")),
        *["output"] * (not tied),
    ]
    tensors = {f"{own}.weight": Tensor(f"{own}.weight", "F16", (64, row_length), None) for own in names}
    file = ModelFile(None, {"llama.block_count": layers}, tensors)
    return tensor_types(MIXES[mix], file, config(layers, **sizes))[f"{name}.weight"]


def types_in(file, mix):
    types = tensor_types(MIXES[mix], file, read_config(file))
    return {name: type for name, type in types.items() if len(file.tensors[name].shape) == 2}


@pytest.mark.parametrize("name", MIXES)
def test_file_types_are_the_gguf_packages(name):
    assert MIXES[name].file_type == gguf.LlamaFileType["ALL_F32" if name == "F32" else f"MOSTLY_{name}"]


def test_names_take_either_case_and_llama_quantizes_aliases():
    assert find_mix("q4_k_m") is find_mix("Q4_K") is MIXES["Q4_K_M"]


@pytest.mark.parametrize("name", ["Q4", "", None, "IQ1_S"])
def test_an_unknown_name_lists_the_known(name):
    with pytest.raises(ValueError, match=r"unknown quantization type .* Q4_K_M"):
        find_mix(name)


@pytest.mark.parametrize(("mix", "usual"), [("Q4_K_M", "Q4_K"), ("Q5_K_M", "Q5_K")])
def test_medium_mixes_boost_values_and_down_projections_in_half_the_layers(mix, usual):
    boosted = {0, 1, 2, 3, 6, 9, 12, 15, 18, 21, 24, 27, 28, 29, 30, 31}
    for layer in range(32):
        expected = "Q6_K" if layer in boosted else usual
        assert type_of(mix, f"blk.{layer}.attn_v") == type_of(mix, f"blk.{layer}.ffn_down") == expected
        assert type_of(mix, f"blk.{layer}.attn_q") == type_of(mix, f"blk.{layer}.ffn_up") == usual


@pytest.mark.parametrize(
    ("mix", "usual", "head"), [("Q4_0", "Q4_0", "Q6_K"), ("Q8_0", "Q8_0", "Q8_0"), ("F16", "F16", "F16")]
)
def test_the_matrix_that_makes_logits_keeps_more_bits(mix, usual, head):
    assert type_of(mix, "output") == type_of(mix, "token_embd", tied=True) == head
    assert type_of(mix, "token_embd") == usual


@pytest.mark.parametrize(
    ("mix", "smaller"),
    [("Q4_K_M", "Q5_0"), ("Q5_K_M", "Q5_1"), ("Q6_K", "Q8_0"), ("Q2_K", "Q4_0"), ("IQ4_XS", "IQ4_NL")],
)
def test_rows_that_do_not_fit_a_block_fall_back(mix, smaller):
    assert type_of(mix, "blk.0.attn_q", 576) == smaller
    assert type_of(mix, "output", 576) == "Q8_0"
    assert type_of(mix, "blk.0.attn_q", 100) == type_of(mix, "output", 100) == "F16"


def test_70b_models_keep_five_bits_for_values():
    assert type_of("Q4_K_M", "blk.10.attn_v", layers=80) == "Q5_K"
    assert type_of("Q4_K_M", "blk.10.attn_v", layers=80, kv_heads=32) == "Q4_K"


@pytest.mark.reference
def test_smollm_has_the_shares_of_its_published_q4_k_m(smollm_folder):
    file, counts = open_model(smollm_folder), Counter()
    for name, type in types_in(file, "Q4_K_M").items():
        counts[type] += prod(file.tensors[name].shape)
    shares = {type: round(100 * count / counts.total()) for type, count in counts.items()}
    assert shares == {"Q5_0": 58, "Q8_0": 22, "Q4_K": 11, "Q6_K": 9}


NARROW = {"width": 256, "ffn_width": 32, "head_dim": 8}
# llama-quantize takes seconds to prepare a grid, so the types of those mixes come from its dry run.
GRID_MIXES = [name for name, mix in MIXES.items() if mix.needs_data or name.startswith("IQ3")]
PLAIN_MIXES = [name for name in MIXES if name not in GRID_MIXES]
K_MIXES = ["Q2_K", "Q3_K_S", "Q4_K_M", "Q6_K"]
MODELS = {
    "rows of 256, untied": ({"layers": 2, "width": 256, "ffn_width": 256, "tied": False}, PLAIN_MIXES),
    "deep, four heads a key": ({**NARROW, "layers": 19, "kv_heads": 1}, PLAIN_MIXES),
    "deep, rows of 32 and 256": ({"layers": 33, "width": 32, "ffn_width": 256}, PLAIN_MIXES),
    # Some releases of llama-quantize fall back to F16 only from blocks of 256.
    "rows of 48": ({"layers": 1, "ffn_width": 48}, K_MIXES),
    "80 layers, llama": ({**NARROW, "layers": 80}, K_MIXES),
    "80 layers, qwen2": ({**NARROW, "layers": 80, "architecture": "qwen2"}, K_MIXES),
}


@pytest.mark.reference
@pytest.mark.parametrize(("options", "mixes"), MODELS.values(), ids=MODELS)
def test_every_mix_matches_llama_quantize(options, mixes, llama_cpp, tmp_path):
    source, out = write_tiny_model(tmp_path / "source.gguf", **options), tmp_path / "out.gguf"
    for mix in mixes:
        subprocess.run([llama_cpp("llama-quantize"), source, out, mix, "1"], check=True, capture_output=True)
        theirs = open_model(out)
        matrices = {name: tensor.type for name, tensor in theirs.tensors.items() if len(tensor.shape) == 2}
        assert types_in(open_model(source), mix) == matrices, mix
        assert theirs.metadata["general.file_type"] == MIXES[mix].file_type


@pytest.mark.reference
@pytest.mark.parametrize("model", [*list(MODELS)[:3], "80 layers, llama", "llama with experts", "qwen35moe"])
def test_the_grid_mixes_match_llama_quantize(model, llama_cpp, tmp_path):
    source = tmp_path / "source.gguf"
    if model in MODELS:
        write_tiny_model(source, **MODELS[model][0])
    else:
        originals.build(f"{model}, wide", tmp_path / "folder")
        llm.quantize_file(tmp_path / "folder", source, "F16")
    command = [llama_cpp("llama-quantize"), "--dry-run", "--imatrix", even_imatrix(source), source]
    for mix in GRID_MIXES:
        log = subprocess.run(
            [*command, mix], check=True, capture_output=True, text=True, errors="replace"
        ).stderr
        theirs = {name: type.upper() for name, type in re.findall(r"\] (\S+) +- .*-> .*\((\w+)\)", log)}
        file = open_model(source)
        ours = tensor_types(MIXES[mix], file, read_config(file))
        assert {name: type for name, type in ours.items() if type not in ("F32", "F16")} == theirs, mix


BY_HAND = {"attn_v": "q6_k", "attn_k": "q4_k", "attn_q": "iq4_xs", "ffn_up": "q3_k", "ffn_down": "q5_k"}
FALLBACKS = {"attn_v": "Q8_0", "attn_k": "Q5_0", "attn_q": "IQ4_NL", "ffn_up": "Q4_0", "ffn_down": "Q5_K"}


def by_hand(folder):
    source = write_tiny_model(folder / "a.gguf", layers=1, width=576, ffn_width=256, heads=9, kv_heads=3)
    llm.quantize_file(source, folder / "ours.gguf", "Q8_0", tensor_types=BY_HAND)
    return {name: tensor.type for name, tensor in open_model(folder / "ours.gguf").tensors.items()}


def test_a_type_given_by_hand_falls_back_on_rows_of_576(tmp_path):
    types = by_hand(tmp_path)
    assert {stem: types[f"blk.0.{stem}.weight"] for stem in BY_HAND} == FALLBACKS


@pytest.mark.reference
def test_types_given_by_hand_equal_llama_quantize_s(llama_cpp, tmp_path):
    ours, flags = (
        by_hand(tmp_path),
        [x for pair in BY_HAND.items() for x in ("--tensor-type", "=".join(pair))],
    )
    command = [llama_cpp("llama-quantize"), *flags, "a.gguf", "theirs.gguf", "Q8_0", "1"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    assert ours == {
        name: tensor.type for name, tensor in open_model(tmp_path / "theirs.gguf").tensors.items()
    }
