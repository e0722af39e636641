"""Language models from GGUF files and checkpoints, with their weights still packed."""

import importlib
from typing import Any

from tljax.llm import data, files, lora
from tljax.llm.compress.merging import merge
from tljax.llm.compress.quantize import quantize_file
from tljax.llm.embedding import embed
from tljax.llm.evaluation import Comparison, compare, evaluate, loglikelihood, perplexity
from tljax.llm.files.control_vector import load_control_vector, save_control_vector
from tljax.llm.files.loading import load
from tljax.llm.generation import Chat, Completion, generate, stream
from tljax.llm.lora.run import finetune
from tljax.llm.model.adapter import LowRank
from tljax.llm.model.attribution import site_gradients
from tljax.llm.model.cache import Cache
from tljax.llm.model.config import Config
from tljax.llm.model.forward import Model
from tljax.llm.model.pooling import pooled
from tljax.llm.model.sampling import Sample, sample
from tljax.llm.model.scoring import log_probs
from tljax.llm.text import Tokenizer
from tljax.llm.text.harmony import parse_harmony

__all__ = [
    "Cache",
    "Chat",
    "Comparison",
    "Completion",
    "Config",
    "LowRank",
    "Model",
    "Sample",
    "Tokenizer",
    "compare",
    "data",
    "embed",
    "evaluate",
    "files",
    "finetune",
    "generate",
    "load",
    "load_control_vector",
    "log_probs",
    "loglikelihood",
    "lora",
    "merge",
    "parse_harmony",
    "perplexity",
    "pooled",
    "quantize_file",
    "sample",
    "save_control_vector",
    "site_gradients",
    "stream",
]


def __getattr__(name: str) -> Any:
    if name == "harness":  # It imports lm_eval, which is an extra.
        return importlib.import_module("tljax.llm.harness")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
