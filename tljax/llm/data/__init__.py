"""Training data: records of every form, as tokens and masks."""

from tljax.llm.data.examples import Example, Examples, Pair
from tljax.llm.data.fields import Columns
from tljax.llm.data.reading import DataWarning, read
from tljax.llm.data.sources import Source

__all__ = ["Columns", "DataWarning", "Example", "Examples", "Pair", "Source", "read"]
