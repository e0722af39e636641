"""Models with the layer sizes of published ones and random weights, which are as good for timing."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks import lora, peers
from benchmarks.timing import Row
from tljax import llm
from tljax.llm.families import FAMILIES
from tljax.llm.families.gguf_keys import Keys
from tljax.llm.files import ModelFile, Tensor, write_gguf
from tljax.llm.lora.trainer import Trainer
from tljax.llm.model.block import Slot
from tljax.llm.model.config import model_slots

# A tensor repeats this many random numbers. It is a prime, so that its rows differ all the same.
_PERIOD = 1_000_003
_UNUSED_TOKEN = 5


@dataclass(frozen=True)
class Shaped:
    name: str
    architecture: str
    keys: Mapping[str, Any] = field(repr=False)  # the GGUF's, without the architecture's prefix
    vocabulary: str  # a BPE one from llama.cpp's tests, which is filled up to `vocab_size`
    vocab_size: int
    optional: tuple[str, ...] = ()  # the ends of the names of tensors that it has but need not have

    def file(self, type: str) -> Path:
        """In a type or mix of llama-quantize."""
        return peers.made_file(self.name, type, self.write)

    def write(self, path: Path) -> None:
        """In F16."""
        metadata = {"general.architecture": self.architecture} | self._tokenizer()
        for key, value in self.keys.items():
            metadata[f"{self.architecture}.{key}"] = np.int32(value) if isinstance(value, list) else value
        # The family reads the embedding's shape, and asks for a tensor in each layer.
        names = ["token_embd.weight", *(f"blk.{i}" for i in range(self.keys["block_count"]))]
        shape = (self.vocab_size, self.keys["embedding_length"])
        outline = ModelFile(path, metadata, {name: _random(name, Slot(shape)) for name in names})
        slots = model_slots(FAMILIES[self.architecture].config(Keys(outline)), ())
        wanted = {
            name: slot for name, slot in slots.items() if slot.required or f".{name}".endswith(self._ends)
        }
        write_gguf(path, metadata, [_random(name, slot) for name, slot in wanted.items()])

    @property
    def _ends(self) -> tuple[str, ...]:
        return tuple(f".{name}" for name in self.optional)

    def _tokenizer(self) -> dict[str, Any]:
        source = llm.files.read_gguf(peers.source() / "models" / f"ggml-vocab-{self.vocabulary}.gguf")
        metadata = {key: value for key, value in source.metadata.items() if key.startswith("tokenizer.")}
        spare = [f"[PAD{i}]" for i in range(len(metadata["tokenizer.ggml.tokens"]), self.vocab_size)]
        metadata["tokenizer.ggml.tokens"] += spare
        metadata["tokenizer.ggml.token_type"] = np.pad(
            metadata["tokenizer.ggml.token_type"], (0, len(spare)), constant_values=_UNUSED_TOKEN
        )
        return metadata


def _random(name: str, slot: Slot) -> Tensor:
    in_half = slot.is_matrix and "ffn_gate_inp" not in name

    def read() -> np.ndarray:
        random = np.random.default_rng(list(name.encode()))
        values = (
            random.standard_normal(min(_PERIOD, np.prod(slot.shape)), np.float32) * slot.shape[-1] ** -0.5
        )
        values = values + 1 if "norm" in name else -abs(values) if name.endswith("ssm_a") else values
        return (
            np.resize(values.astype(np.float16 if in_half else np.float32), slot.shape).ravel().view(np.uint8)
        )

    return Tensor(name, "F16" if in_half else "F32", slot.shape, read)


def linear_memory(name: str, path: Path, tokens: int = 4096) -> Row:
    """The scratch memory of the compiled step of `tljax finetune`, at two lengths. Nothing is run."""
    model = llm.load(path, "integer")[0]
    trainer = Trainer(model, jax.eval_shape(lambda: llm.lora.init(model, jax.random.key(0), lora.RANK)))
    short, long = (
        trainer.program((1, length + 1), True, True).memory_analysis().temp_size_in_bytes / 1e9
        for length in (tokens, 2 * tokens)
    )
    measure = f"{name} LoRA step, {2 * tokens:,} tokens, remat, memory beyond the weights"
    return Row(measure, "GB", long, f"{tokens:,} tokens", short, "<= 2.1")
