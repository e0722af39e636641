import json

import gguf
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.llm.architectures import originals
from tests.llm.architectures.seeded import TOKENS, write_stored
from tests.llm.architectures.variants import ROWS
from tests.llm.lora.runs import assert_trees_close, products, random_adapter
from tests.llm.tiny_checkpoints import change_json, write_json
from tests.llm.tiny_models import tiny_model, write_tiny_model
from tljax import llm
from tljax.llm import lora
from tljax.llm.files import Tensor, open_model, write_gguf
from tljax.llm.files.adapter import write_adapter

WITH_TOWER = [f"{name}, wide" for name in ("gemma3", "gemma4", "gemma4 unified", "mistral3")]
LAYER = "base_model.model.model.layers.0"


@pytest.fixture
def folder(model, tmp_path):
    lora.save_peft(tmp_path / "peft", random_adapter(model, rank=4, scale=2.0), model)
    return tmp_path / "peft"


def of_mixed_ranks(model, **options):
    """An update to every matrix that PEFT adapts."""
    adapter = random_adapter(model, **options) | dict(
        list(random_adapter(model, 2, 0.5, seed=1).items())[::3]
    )
    return {name: own for name, own in adapter.items() if not name.endswith(model.config.family.peft_refuses)}


def change_weights(folder, change):
    path = folder / "adapter_model.safetensors"
    save_file(change(load_file(path)), path)


@pytest.mark.parametrize("name", ROWS)
def test_every_matrix_of_every_architecture_comes_back(stored_model, tmp_path, name):
    model = stored_model(name)[0]
    adapter = of_mixed_ranks(model)
    lora.save_peft(tmp_path, adapter, model, multimodal=name == "gemma3")
    assert_trees_close(products(lora.load(tmp_path, model)), products(adapter), 1e-6)


def test_a_fused_matrix_takes_the_updates_to_its_parts(model, folder, tmp_path):
    metadata, tensors = tiny_model(layers=1, tied=False)
    parts = [tensors.pop(f"blk.0.attn_{part}.weight").to_array() for part in "qkv"]
    fused = Tensor.from_array("blk.0.attn_qkv.weight", np.concatenate(parts))
    write_gguf(tmp_path / "fused.gguf", metadata, [*tensors.values(), fused])
    change_weights(folder, lambda arrays: {key: x for key, x in arrays.items() if "k_proj" not in key})
    apart, joined = (
        products(lora.load(folder, model)),
        lora.load(folder, llm.load(tmp_path / "fused.gguf")[0]),
    )
    expected = np.concatenate([apart["blk.0.attn_q"], np.zeros((32, 64)), apart["blk.0.attn_v"]])
    np.testing.assert_allclose(products(joined)["blk.0.attn_qkv"], expected, atol=1e-6)


def test_scales_are_honoured_and_a_tower_is_skipped(model, folder):
    change_json(folder / "adapter_config.json", use_rslora=True, alpha_pattern={"[qk]_proj": 3})
    tower = "base_model.model.model.visual.blocks.0.attn.qkv.lora_A.weight"
    change_weights(folder, lambda arrays: arrays | {tower: np.ones((2, 2), np.float16)})
    with pytest.warns(UserWarning, match="skipped 1 tensors"):
        adapter = lora.load(folder, model)
    assert [adapter[f"blk.0.attn_{part}"].scale for part in "qkv"] == [1.5, 1.5, 4.0]


@pytest.mark.parametrize(
    ("settings", "arrays", "cause"),
    [
        ({"peft_type": "IA3"}, {}, "IA3"),
        ({"init_lora_weights": "pissa_niter_4"}, {}, "pissa"),
        ({"lora_alpha": "8"}, {}, "lora_alpha should be a number"),
        ({"alpha_pattern": {"(": 1}}, {}, "no regular expression"),
        ({"lora_bias": True}, {}, "lora_bias"),
        ({"use_dora": True}, {"mlp.up_proj.lora_magnitude_vector": np.ones(96)}, "use_dora.*tljax merge"),
        ({"bias": "all"}, {"mlp.up_proj.base_layer.bias": np.ones(96)}, "up_proj.bias.*tljax merge"),
        ({}, {"input_layernorm.weight": np.ones(64)}, "layernorm.weight.*modules_to_save.*tljax merge"),
        ({}, {"mlp.other.lora_A.weight": np.ones((4, 64))}, "half a pair"),
        (
            {},
            {f"mlp.experts.0.up_proj.lora_{x}.weight": np.ones((4, 4)) for x in "AB"},
            r"experts\.0\.up_proj",
        ),
        ({}, {"mlp.up_proj.lora_A.weight": np.ones((4, 32))}, r"needs \(rank, 64\)"),
        ({}, {"mlp.up_proj.lora_A.weight": np.full((4, 64), np.nan)}, "NaN"),
    ],
)
def test_load_refuses(model, folder, settings, arrays, cause):
    change_json(folder / "adapter_config.json", **settings)
    change_weights(folder, lambda own: own | {f"{LAYER}.{key}": np.float32(x) for key, x in arrays.items()})
    with pytest.raises(ValueError, match=cause):
        lora.load(folder, model)


def test_save_leaves_a_model_s_folder_alone(model, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(ValueError, match="is a model, not a PEFT adapter"):
        lora.save_peft(tmp_path, random_adapter(model), model)


def settings_of(folder):
    return json.loads((folder / "adapter_config.json").read_text())


@pytest.mark.parametrize(
    ("keys", "name"),
    [
        ({"general.source.huggingface.repository": "owner/repo"}, "owner/repo"),
        ({"general.base_model.0.repo_url": "https://huggingface.co/owner/Tiny-Llama"}, "owner/Tiny-Llama"),
        ({"general.base_model.0.repo_url": "https://huggingface.co/owner/its-parent"}, "base.gguf"),
    ],
)
def test_the_export_names_its_base(tmp_path, keys, name):
    metadata, tensors = tiny_model(layers=1)
    write_gguf(tmp_path / "base.gguf", metadata | keys, tensors)
    model = llm.load(tmp_path / "base.gguf")[0]
    lora.save_peft(tmp_path / "peft", random_adapter(model), model)
    assert settings_of(tmp_path / "peft")["base_model_name_or_path"] == name
    llm.merge(tmp_path / "base.gguf", tmp_path / "peft", tmp_path / "merged.gguf")
    assert open_model(tmp_path / "merged.gguf").origin() == "merged.gguf"


def test_a_converted_checkpoint_remembers_its_tower(tmp_path):
    folder = write_stored(tmp_path / "model", "gemma3")
    text = json.loads((folder / "config.json").read_text())
    for settings, prefix in ((text, "model.layers"), ({"text_config": text}, "model.language_model.layers")):
        write_json(folder / "config.json", settings)
        llm.quantize_file(folder, tmp_path / "a.gguf", "F16")
        model = llm.load(tmp_path / "a.gguf")[0]
        lora.save_peft(tmp_path / "peft", random_adapter(model), model)
        assert settings_of(tmp_path / "peft")["target_modules"][0].startswith(prefix)


def test_updates_to_keys_that_a_layer_does_not_use_are_skipped(stored_model, tmp_path):
    model = stored_model("gemma4")[0]
    adapter = random_adapter(model)
    lora.save_peft(tmp_path / "peft", adapter, model)
    change_weights(
        tmp_path / "peft",
        lambda own: own | {k.replace(".1.", ".3."): x for k, x in own.items() if ".1.self_attn.k_proj" in k},
    )
    write_adapter(tmp_path / "a.gguf", adapter | {"blk.3.attn_v": adapter["blk.1.attn_v"]}, "gemma4")
    for path in ("peft", "a.gguf"):
        assert_trees_close(products(lora.load(tmp_path / path, model)), products(adapter), 1e-6)


@pytest.mark.parametrize("type", ["F32", "BF16", "Q8_0", "Q4_K_M", "Q2_K"])
def test_a_saved_table_loads_only_if_it_is_unchanged(tmp_path, type):
    source = write_tiny_model(tmp_path / "a.gguf", layers=1, width=256, tied=False)
    llm.quantize_file(source, tmp_path / "base.gguf", type)
    model, folder = llm.load(tmp_path / "base.gguf")[0], tmp_path / "peft"
    adapter = random_adapter(model)
    for name, module in (("token_embd", "model.embed_tokens"), ("output", "lm_head")):
        lora.save_peft(folder, adapter, model)
        table = open_model(source).tensors[f"{name}.weight"].to_array()
        saved = {f"base_model.model.{module}.base_layer.weight": table}
        change_weights(folder, saved.__ror__)
        assert lora.load(folder, model).keys() == adapter.keys()
        table[7] = -table[7]
        change_weights(folder, saved.__ror__)
        with pytest.raises(ValueError, match=f"replaces '{module}.weight'.*tljax merge"):
            lora.load(folder, model)
        assert llm.merge(tmp_path / "base.gguf", folder, tmp_path / "out.gguf").survived > 0.9
        merged = next(t for t in gguf.GGUFReader(tmp_path / "out.gguf").tensors if t.name == f"{name}.weight")
        update = products(adapter)[name]
        expected = table + (update.T if name == "token_embd" else update)
        np.testing.assert_allclose(gguf.dequantize(merged.data, merged.tensor_type), expected, atol=4e-3)


@pytest.mark.reference
@pytest.mark.slow
@pytest.mark.parametrize("variant", [*(f"{name}, narrow" for name in ROWS), *WITH_TOWER])
def test_peft_gives_the_same_logits_and_its_own_folder_comes_back(tmp_path, variant):
    import peft

    base, model = originals.build(variant, tmp_path / "model"), llm.load(tmp_path / "model")[0]
    adapter = of_mixed_ranks(model, scale=0.8)
    tokens = TOKENS[:24]
    before = originals.run(base, tokens).logits[0].numpy()
    lora.save_peft(tmp_path / "ours", adapter, model)
    tuned = peft.PeftModel.from_pretrained(base, tmp_path / "ours")
    expected = originals.run(tuned, tokens).logits[0].detach().numpy()
    logits = jax.jit(lambda model, adapter: model(tokens, adapter))(model, adapter)
    print(f"{variant}: within {np.abs(logits - expected).max():.1e}")
    assert np.abs(expected - before).max() > 0.1
    np.testing.assert_allclose(logits, expected, atol=1e-3, rtol=0)

    tuned.save_pretrained(tmp_path / "theirs")
    assert_trees_close(products(lora.load(tmp_path / "theirs", model)), products(adapter), 1e-5)
