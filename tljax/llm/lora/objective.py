"""What a run learns: how it reads its data, how it batches that, and which trainer takes the batches."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import numpy as np

from tljax.llm.data import Examples, Source, read
from tljax.llm.data.passages import Match, Matches, Text, candidates_of, read_matches
from tljax.llm.lora.batches import Item, Packing
from tljax.llm.lora.contrastive import Contest, ContrastiveTrainer
from tljax.llm.lora.losses import USUAL_TEMPERATURE
from tljax.llm.lora.options import Options
from tljax.llm.lora.trainer import Trainer
from tljax.llm.model.adapter import Adapter
from tljax.llm.model.config import Config
from tljax.llm.model.forward import Model
from tljax.llm.text import Tokenizer

_USUAL_BETA = 0.1
_MOST_TEXTS = 64  # in a micro-batch on one device


class Objective(ABC):
    """`settle` comes after `read`, and before the rest."""

    defaults: ClassVar[dict[str, Any]] = {}  # where they differ from those of `Options`
    fewest_to_split = 10  # A smaller data set has no examples held out by default.
    guessing_loss: float

    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        self._config, self._tokenizer = config, tokenizer

    @abstractmethod
    def read(self, source: Source, max_length: int | None, options: Options) -> Examples | Matches: ...

    @abstractmethod
    def settle(self, datasets: Sequence[Any], options: Options) -> dict[str, Any]:
        """Checks the options against the data, and gives the settings that a resumed run must keep."""

    @abstractmethod
    def trainer(self, model: Model, adapter: Adapter) -> Trainer: ...

    @abstractmethod
    def packing(self, buckets: list[int], size: int, shards: int) -> Packing:
        """For batches of `size` examples."""

    def rows(self, examples: Sequence[Any]) -> Sequence[Item]:
        """What the examples put in the rows of their batches."""
        return examples

    def batches(self, examples: Sequence[Any], packing: Packing) -> Iterable[Any]:
        """What the trainer takes."""
        return packing.padded(examples)


class NextTokens(Objective):
    """Cross-entropy, or DPO if the data holds chosen and rejected answers."""

    def read(self, source: Source, max_length: int | None, options: Options) -> Examples:
        for name in ("temperature", "query_prefix", "passage_prefix"):
            if getattr(options, name) is not None:
                raise ValueError(f"`{name}` is for an embedding model, but this one predicts tokens")
        context = self._config.context_length
        return read(
            source, self._tokenizer, max_length, options.columns, context=context, encoding=options.encoding
        )

    def settle(self, datasets: Sequence[Examples], options: Options) -> dict[str, Any]:
        examples = datasets[0]
        if datasets[-1].are_pairs != examples.are_pairs:
            raise ValueError(
                "the held-out data must hold chosen and rejected pairs if, and only if, the data does"
            )
        if options.beta is not None and not examples.are_pairs:
            raise ValueError(f"`beta` is for DPO, but {examples.name} holds no chosen and rejected pairs")
        self._beta = (options.beta or _USUAL_BETA) if examples.are_pairs else None
        self.guessing_loss = math.log(self._config.vocab_size)
        return {"DPO beta": self._beta}

    def trainer(self, model: Model, adapter: Adapter) -> Trainer:
        return Trainer(model, adapter, beta=self._beta)

    def packing(self, buckets: list[int], size: int, shards: int) -> Packing:
        return Packing(buckets, size, shards, are_pairs=self._beta is not None)


class Passages(Objective):
    """Each query is to find its passage among all those of its step."""

    defaults: ClassVar[dict[str, Any]] = {"batch_size": 32}
    fewest_to_split = 80  # The held-out pairs are each other's negatives, so it takes several.

    def read(self, source: Source, max_length: int | None, options: Options) -> Matches:
        if options.beta is not None:
            raise ValueError("`beta` is for DPO, but this is an embedding model")
        how = {name: getattr(options, name) for name in ("encoding", "query_prefix", "passage_prefix")}
        context = self._config.context_length
        return read_matches(source, self._tokenizer, max_length, options.columns, context=context, **how)

    def settle(self, datasets: Sequence[Matches], options: Options) -> dict[str, Any]:
        matches, self._per_step = datasets[0], options.examples_per_step
        negatives, passages = max(len(match.negatives) for match in matches), len(candidates_of(matches))
        if all(len(match.relevant) == passages for match in matches):
            raise ValueError(
                f"every passage of {matches.name} answers every query, so there is nothing to learn"
            )
        if self._per_step == 1 and not negatives:
            raise ValueError("a query's negatives are the other passages of its step: raise `batch_size`")
        self._temperature = options.temperature or USUAL_TEMPERATURE
        self.guessing_loss = math.log(self._per_step * (1 + negatives))
        prefixes = {"query prefix": options.query_prefix, "passage prefix": options.passage_prefix}
        return {"temperature": self._temperature, **prefixes}

    def trainer(self, model: Model, adapter: Adapter) -> Trainer:
        return ContrastiveTrainer(model, adapter, self._temperature)

    def packing(self, buckets: list[int], size: int, shards: int) -> Packing:
        return Packing(buckets, min(size, _MOST_TEXTS * shards), shards)

    def rows(self, examples: Sequence[Match]) -> list[Text]:
        return [text for match in examples for text in match.texts]

    def batches(self, examples: Sequence[Match], packing: Packing) -> Iterable[Contest]:
        """Held-out pairs are split as steps are, since the loss grows with the number of negatives."""
        groups = np.array_split(np.arange(len(examples)), -(-len(examples) // self._per_step))
        return (Contest.of([examples[at] for at in group], packing) for group in groups)


def objective_for(config: Config, tokenizer: Tokenizer) -> Objective:
    return (Passages if config.embeds else NextTokens)(config, tokenizer)
