"""A tiny GGUF model and an adapter, as PyTorch and PEFT hold them."""

import re

import gguf
import numpy as np

from tests.llm.tiny_models import VOCAB_SIZE


def peft_model(path, config, adapter):
    """The file's dequantized weights and the adapter in PEFT, and its layers by our names."""
    import peft
    import torch
    import transformers

    sizes = {"hidden_size": config.width, "intermediate_size": config.ffn_width, "head_dim": config.head_dim}
    heads = {"num_attention_heads": config.heads, "num_key_value_heads": config.kv_heads}
    rest = {"num_hidden_layers": config.layers, "vocab_size": VOCAB_SIZE, "rms_norm_eps": config.norm_eps}
    settings = transformers.AutoConfig.for_model(config.architecture, **sizes, **heads, **rest)
    base = transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.float32)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config.architecture.upper()], config.layers)
    weights = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}
    for name, parameter in base.named_parameters():
        ours = names.get_name(name, (".weight", ".bias"))
        parameter.data = torch.tensor(in_their_order(config, ours, weights[ours]))
    theirs = {
        names.get_name(name): name for name, _ in base.named_modules() if names.get_name(name) in adapter
    }
    wrapped = peft.get_peft_model(
        base, peft.LoraConfig(r=3, lora_alpha=4.5, target_modules=[*theirs.values()])
    )
    factors = {}
    for name, update in adapter.items():
        layer = base.get_submodule(theirs[name])
        if name == "token_embd":
            a, b = layer.lora_embedding_A["default"], layer.lora_embedding_B["default"]
        else:
            a, b = layer.lora_A["default"].weight, layer.lora_B["default"].weight
        a.data, b.data = torch.tensor(update.a), torch.tensor(in_their_order(config, name, update.b))
        factors[name] = a, b
    return wrapped, factors


def in_their_order(config, name, rows):
    """A llama GGUF interleaves the two halves of each head of q and k."""
    if not config.rope_interleaved or not re.search(r"attn_[qk]\b", name):
        return np.asarray(rows)
    return (
        np.asarray(rows)
        .reshape(-1, config.head_dim // 2, 2, rows.shape[1])
        .swapaxes(1, 2)
        .reshape(rows.shape)
    )
