import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.llm.architectures import originals
from tests.llm.architectures.seeded import TOKENS
from tests.llm.architectures.variants import ROWS
from tests.llm.lora.runs import assert_trees_close, products, random_adapter
from tests.llm.tiny_checkpoints import change_json
from tests.llm.tiny_models import tiny_model
from tljax import llm
from tljax.llm import lora
from tljax.llm.files import Tensor, write_gguf

LAYER = "base_model.model.model.layers.0"


@pytest.fixture
def folder(model, tmp_path):
    lora.save_peft(tmp_path / "peft", random_adapter(model, rank=4, scale=2.0), model)
    return tmp_path / "peft"


def change_weights(folder, change):
    path = folder / "adapter_model.safetensors"
    save_file(change(load_file(path)), path)


@pytest.mark.parametrize("name", ROWS)
def test_every_matrix_of_every_architecture_comes_back(stored_model, tmp_path, name):
    model = stored_model(name)[0]
    adapter = random_adapter(model) | dict(list(random_adapter(model, 2, 0.5, seed=1).items())[::3])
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
        ({"use_dora": True}, {}, "use_dora"),
        ({"peft_type": "IA3"}, {}, "IA3"),
        ({"bias": "all"}, {}, "bias"),
        ({"modules_to_save": ["lm_head"]}, {}, "modules_to_save"),
        ({"init_lora_weights": "pissa_niter_4"}, {}, "pissa"),
        ({"lora_alpha": "8"}, {}, "lora_alpha should be a number"),
        ({"alpha_pattern": {"(": 1}}, {}, "no regular expression"),
        ({}, {"norm.weight": np.ones(64)}, "norm.weight' is not a matrix"),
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
    with pytest.raises(ValueError, match="a folder of its own"):
        lora.save_peft(tmp_path, random_adapter(model), model)


@pytest.mark.reference
@pytest.mark.parametrize("variant", [*(f"{name}, narrow" for name in ROWS), "gemma3, wide"])
def test_peft_gives_the_same_logits_and_its_own_folder_comes_back(tmp_path, variant):
    import peft

    base, model = originals.build(variant, tmp_path / "model"), llm.load(tmp_path / "model")[0]
    adapter = random_adapter(model, scale=0.8) | dict(
        list(random_adapter(model, 2, 0.5, seed=1).items())[::3]
    )
    tokens = TOKENS[:24]
    before = originals.run(base, tokens).logits[0].numpy()
    lora.save_peft(tmp_path / "ours", adapter, model, multimodal=variant.endswith("wide"))
    tuned = peft.PeftModel.from_pretrained(base, tmp_path / "ours")
    expected = originals.run(tuned, tokens).logits[0].detach().numpy()
    logits = jax.jit(lambda model, adapter: model(tokens, adapter))(model, adapter)
    print(f"{variant}: within {np.abs(logits - expected).max():.1e}")
    assert np.abs(expected - before).max() > 0.1
    np.testing.assert_allclose(logits, expected, atol=1e-3, rtol=0)

    tuned.save_pretrained(tmp_path / "theirs")
    assert_trees_close(products(lora.load(tmp_path / "theirs", model)), products(adapter), 1e-5)
