"""Text to token ids and back, and chat templates, from a model file alone."""

from tljax.llm.text.stream import TextStream
from tljax.llm.text.tokenizer import Tokenizer

__all__ = ["TextStream", "Tokenizer"]
