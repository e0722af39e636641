"""Model files: GGUF, safetensors checkpoints and hub repositories, all seen in GGUF's form."""

from tljax.llm.files.model_file import ModelFile, Tensor
from tljax.llm.files.reader import read_gguf
from tljax.llm.files.sources import open_model
from tljax.llm.files.writer import write_gguf

__all__ = ["ModelFile", "Tensor", "open_model", "read_gguf", "write_gguf"]
