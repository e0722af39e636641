"""Folders that PEFT trained with more than plain LoRA, against its forward pass and `merge_and_unload`."""

import shutil

import numpy as np
import pytest

from tests.llm.architectures import originals
from tests.llm.architectures.seeded import TOKENS
from tests.llm.tiny_checkpoints import added_token, change_json
from tests.llm.tiny_models import VOCAB_SIZE
from tljax import llm

pytestmark = [pytest.mark.reference, pytest.mark.filterwarnings("ignore::UserWarning:peft")]

TABLES, DORA = ["embed_tokens", "lm_head"], {"use_dora": True, "target_modules": "all-linear"}
# The variant, and LoraConfig's settings. Of these variants, qwen2 and the Gemmas tie their embeddings.
CASES = {
    "changed tables beside their updates": ("llama", {"target_modules": TABLES}),
    "DoRA": ("llama", {"use_dora": True, "target_modules": ["q_proj", "k_proj", "down_proj", *TABLES]}),
    "DoRA on fused matrices": ("phi3", DORA),
    "DoRA on reordered value heads": ("qwen35", DORA),
    "every linear module of Gemma 4": ("gemma4", DORA),
    "the shared expert's gate": ("qwen35moe", {"target_modules": ["shared_expert_gate"]}),
    "saved modules": ("llama", {"modules_to_save": [*TABLES, "k_proj", "norm"]}),
    "saved norms that GGUF shifts": ("gemma3", {"modules_to_save": ["input_layernorm", "k_norm", "q_norm"]}),
    "biases": ("qwen2", {"bias": "all"}),
    "a copy of a tied head": ("qwen2", {"modules_to_save": ["lm_head"]}),
    "a copy of a tied embedding": ("qwen2", {"modules_to_save": ["embed_tokens"]}),
    "a copy that stays tied": ("qwen2", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "an update to a tied head": ("qwen2", {"target_modules": ["lm_head"]}),
    "an update to a tied embedding": ("gemma3", {"target_modules": ["embed_tokens"]}),
    "tokens": ("llama", {"trainable_token_indices": TOKENS[:3].tolist()}),
    "tied tokens": ("qwen2", {"trainable_token_indices": {"embed_tokens": TOKENS[:3].tolist()}}),
}


def trained(base, folder, **settings):
    """Noise stands in for training, on all that PEFT trains and on a table that it saves beside an update."""
    import peft
    import torch

    torch.manual_seed(0)
    config = peft.LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": ["q_proj"]} | settings)
    tuned = peft.get_peft_model(base, config).eval()
    for name, parameter in tuned.named_parameters():
        is_table = any(f"{table}.base_layer" in name for table in TABLES if table in config.target_modules)
        if parameter.requires_grad or is_table:
            parameter.data += 0.05 * torch.randn_like(parameter)
    tuned.requires_grad_(False).save_pretrained(folder)
    return tuned


@pytest.mark.parametrize("case", CASES)
def test_merge_applies_all_that_a_folder_changes(tmp_path, case):
    name, settings = CASES[case]
    base, tokens = originals.build(f"{name}, narrow", tmp_path / "base"), TOKENS[:16]
    before = originals.run(base, tokens).logits[0].numpy()
    tuned = trained(base, tmp_path / "peft", **settings)
    expected = originals.run(tuned, tokens).logits[0].numpy()
    assert np.abs(expected - before).max() > 0.05

    llm.quantize_file(tmp_path / "base", tmp_path / "base.gguf", "F32")
    llm.merge(tmp_path / "base.gguf", tmp_path / "peft", tmp_path / "out.gguf")
    logits = llm.load(tmp_path / "out.gguf")[0](tokens)
    np.testing.assert_allclose(logits, expected, atol=1e-3, rtol=0)
    if not case.startswith("an update to a tied"):  # PEFT merges that into both uses, unlike what it trained.
        np.testing.assert_allclose(
            logits, originals.run(tuned.merge_and_unload(), tokens).logits[0], atol=1e-3
        )
    with pytest.raises(ValueError, match="tljax merge"):
        llm.lora.load(tmp_path / "peft", llm.load(tmp_path / "base")[0])


def test_new_tokens_come_with_the_folder_s_tokenizer(tmp_path):
    base, folder = originals.build("qwen2, narrow", tmp_path / "base"), tmp_path / "peft"
    base.resize_token_embeddings(VOCAB_SIZE + 1)
    tuned = trained(base, folder, modules_to_save=TABLES)
    with pytest.raises(ValueError, match=r"321 rows and the model's 320.*save the tokenizer"):
        llm.merge(tmp_path / "base", folder, tmp_path / "out.gguf")
    for path in (tmp_path / "base").glob("tokenizer*"):
        shutil.copy(path, folder)
    change_json(
        folder / "tokenizer_config.json",
        added_tokens_decoder={VOCAB_SIZE: added_token(VOCAB_SIZE, "<|new|>")},
    )
    llm.merge(tmp_path / "base", folder, tmp_path / "out.gguf")
    model, tokenizer = llm.load(tmp_path / "out.gguf")
    tokens = np.array(tokenizer.encode("the<|new|> cat", special=True))
    assert VOCAB_SIZE in tokens
    np.testing.assert_allclose(model(tokens), originals.run(tuned, tokens).logits[0], atol=1e-3)


@pytest.mark.parametrize("calibrate", [False, True])
def test_dora_and_a_saved_head_survive_on_a_quantized_base(tmp_path, calibrate):
    base, tokens = originals.build("qwen2, narrow", tmp_path / "base"), TOKENS[:64]
    before = originals.run(base, tokens).logits[0].numpy()
    expected = originals.run(trained(base, tmp_path / "peft", modules_to_save=["lm_head"], **DORA), tokens)
    llm.quantize_file(tmp_path / "base", tmp_path / "base.gguf", "Q8_0")
    options = {"calibrate": True, "calibration_tokens": 2048} if calibrate else {}
    merged = llm.merge(tmp_path / "base.gguf", tmp_path / "peft", tmp_path / "out.gguf", **options)
    assert merged.types["output.weight"] == "Q8_0" and merged.survived > 0.9
    wanted = expected.logits[0].numpy()
    error = llm.load(tmp_path / "out.gguf")[0](tokens) - wanted
    assert np.linalg.norm(error) < 0.1 * np.linalg.norm(wanted - before)
