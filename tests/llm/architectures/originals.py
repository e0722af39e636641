"""The variants as transformers builds, saves and runs them."""

import copy
import json
import sys
import tempfile
from pathlib import Path

from safetensors import safe_open

from tests.llm.architectures.seeded import STORED_PART, TOKENS, stored_path, write_seeded
from tests.llm.architectures.sizes import NESTED
from tests.llm.architectures.variants import ROWS, VARIANTS

TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "depth": 1,
    "num_heads": 2,
    "deepstack_visual_indexes": [0],
}


def auto_class(variant):
    import transformers

    return (
        transformers.AutoModelForImageTextToText
        if NESTED in VARIANTS[variant][1]
        else transformers.AutoModelForCausalLM
    )


def as_saved(variant):
    """The config.json that transformers writes, and the names and shapes of its tensors."""
    from transformers import AutoConfig

    model_type, settings = copy.deepcopy(VARIANTS[variant])
    outer = settings.pop(NESTED, None)
    config = AutoConfig.for_model(model_type, **settings)
    if outer:
        tower = {"vision_config": dict(QWEN_TOWER if outer.startswith("qwen") else TOWER)}
        if outer == "gemma4_unified":  # It has an embedder for patches in place of a tower.
            tower = {"vision_config": {"mm_embed_dim": 16, "output_proj_dims": 16, "mm_posemb_size": 4}}
        if outer == "qwen2_vl":  # Its `hidden_size` is that of its output.
            tower["vision_config"]["embed_dim"] = 16
        config = AutoConfig.for_model(outer, text_config=config.to_dict(), **tower)
    with tempfile.TemporaryDirectory() as folder:
        auto_class(variant).from_config(config).save_pretrained(folder)
        with safe_open(Path(folder, "model.safetensors"), "np") as weights:
            shapes = {name: weights.get_slice(name).get_shape() for name in weights.keys()}  # noqa: SIM118
            for name in filter(lambda name: weights.get_slice(name).get_dtype() == "I64", list(shapes)):
                shapes[name] = {"integers": weights.get_tensor(name).tolist()}
        if outer == "qwen3_vl_moe":  # Its experts are published transposed, and only so can be converted.
            shapes |= {name: [n[0], n[2], n[1]] for name, n in shapes.items() if ".experts." in name}
        saved = json.loads(Path(folder, "config.json").read_text())
    return {key: value for key, value in saved.items() if key != "transformers_version"}, shapes


def build(variant, folder):
    """Write the variant's checkpoint, and load it in transformers."""
    write_seeded(folder, *as_saved(variant))
    model = auto_class(variant).from_pretrained(
        folder, attn_implementation="eager", experts_implementation="eager"
    )
    return model.float().eval().requires_grad_(False)


def run(model, tokens, **options):
    import torch

    return model(input_ids=torch.tensor(tokens)[None], use_cache=False, **options)


if __name__ == "__main__":  # Stores the rows that are named, or all of them.
    for name in sys.argv[1:] or ROWS:
        with tempfile.TemporaryDirectory() as folder:
            logits = run(build(f"{name}, narrow", Path(folder)), TOKENS).logits[0].double().numpy()
        config, shapes = as_saved(f"{name}, narrow")
        entry = {"logits": logits[STORED_PART].round(5).tolist(), "config": config, "shapes": shapes}
        stored_path(name).write_text(json.dumps(entry, separators=(",", ":")) + "\n")
