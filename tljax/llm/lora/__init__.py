"""LoRA on packed weights. An adapter is a dict of `LowRank`: a pytree apart from the frozen model."""

from tljax.llm.files.adapter import load, save
from tljax.llm.files.peft import save_peft
from tljax.llm.lora.initialization import init
from tljax.llm.lora.losses import contrastive_loss, dpo_loss, loss
from tljax.llm.model.adapter import restored

__all__ = ["contrastive_loss", "dpo_loss", "init", "load", "loss", "restored", "save", "save_peft"]
