"""Training data: records of every form, as tokens and masks."""

from tljax.llm.data.examples import Example, Examples, Pair
from tljax.llm.data.reading import read

__all__ = ["Example", "Examples", "Pair", "read"]
