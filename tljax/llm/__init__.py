"""Language models from GGUF files and checkpoints, with their weights still packed."""

from tljax.llm import data, lora
from tljax.llm.compress.quantize import quantize_file
from tljax.llm.evaluation import perplexity
from tljax.llm.files.loading import load
from tljax.llm.generation import Chat, generate, stream
from tljax.llm.model.config import Config
from tljax.llm.model.low_rank import LowRank
from tljax.llm.model.transformer import Model
from tljax.llm.text import Tokenizer

__all__ = [
    "Chat",
    "Config",
    "LowRank",
    "Model",
    "Tokenizer",
    "data",
    "generate",
    "load",
    "lora",
    "perplexity",
    "quantize_file",
    "stream",
]
