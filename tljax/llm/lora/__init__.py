"""LoRA on packed weights. An adapter is a dict of `LowRank`: a pytree apart from the frozen model."""

from tljax.llm.files.adapter import load, save
from tljax.llm.lora.initialization import init
from tljax.llm.lora.objective import loss

__all__ = ["init", "load", "loss", "save"]
