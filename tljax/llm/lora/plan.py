"""All that can be checked before training starts. Nothing here touches a device."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tljax.llm.data import read
from tljax.llm.files import open_model
from tljax.llm.lora import batches
from tljax.llm.lora.checkpoint import Checkpoint, model_digest, read_checkpoint
from tljax.llm.lora.initialization import checked_alpha, choose_targets
from tljax.llm.lora.options import Options
from tljax.llm.lora.outputs import Outputs
from tljax.llm.model.config import Config
from tljax.llm.model.low_rank import targets_among
from tljax.llm.text import Tokenizer

_HELD_OUT_SHARE = 0.05
_MOST_HELD_OUT = 32
_FEWEST_TO_SPLIT = 10


class Plan:
    """A run, ready to start. `chosen` holds fields of Options; a resumed run keeps its own for the rest."""

    def __init__(
        self,
        source: str | Path,
        data: Path,
        output: Path,
        chosen: Mapping[str, Any],
        *,
        held_out_data: Path | None = None,
        resume: bool = False,
        overwrite: bool = False,
        say: Callable[[str], object] = print,
    ) -> None:
        self.outputs = Outputs(output)
        self.resumed = read_checkpoint(self.outputs.checkpoint) if resume else None
        earlier = self.resumed.options if self.resumed else Options()
        # A count of epochs replaces an earlier count of steps.
        changes: dict[str, Any] = {"steps": None, **chosen} if "epochs" in chosen else dict(chosen)
        self.options = options = dataclasses.replace(earlier, **changes)

        files = [data] if held_out_data is None else [data, held_out_data]
        for path in files:
            path.stat()  # A misspelt name should not wait for a download.
        self.file = open_model(source)
        self.outputs.check([self.file.path, *files], keep_checkpoint=not (resume or overwrite))
        self.config, tokenizer = Config.from_file(self.file), Tokenizer.from_file(self.file)
        self.targets = choose_targets(targets_among(self.config, self.file.tensors), options.targets)

        max_length = min(options.max_length, self.config.context_length)
        datasets = [read(path, tokenizer, max_length, options.columns) for path in files]
        for dataset in datasets:
            if dataset.are_pairs:
                raise ValueError(
                    f"{dataset.name} holds chosen and rejected pairs, which cannot be trained on"
                )
        examples = datasets[0]
        if held_out_data is None:
            count = _held_out_count(len(examples)) if options.held_out is None else options.held_out
            self.examples, self.held_out = batches.hold_out(examples, count, options.seed)
        else:
            self.examples, self.held_out = list(examples), list(datasets[1])
        self.buckets = batches.choose_buckets(self.examples + self.held_out, max_length)
        self.held_out.sort(key=lambda example: len(example.tokens))
        self.batch_size = min(options.batch_size, len(self.examples))
        epoch = batches.steps_per_epoch(len(self.examples), options.examples_per_step)
        self.steps = options.steps or options.epochs * epoch

        self.identity = {
            "model": model_digest(self.file),
            "data": datasets[0].digest,
            "rank": options.rank,
            "alpha": checked_alpha(options.rank, options.alpha),
            "set of targets": list(self.targets),
            "seed": options.seed,
            "maximum length": max_length,
            "number of examples in a step": options.examples_per_step,
            "held-out data": datasets[1].digest if held_out_data else len(self.held_out),
        }
        if self.resumed:
            self._check_resumable(self.resumed)
        for dataset in datasets:
            say(dataset.summary())

    @property
    def first_step(self) -> int:
        return self.resumed.step if self.resumed else 0

    def _check_resumable(self, checkpoint: Checkpoint) -> None:
        for what, now in self.identity.items():
            if (then := checkpoint.identity.get(what)) != now:
                numbers = isinstance(then, int | float) and isinstance(now, int | float)
                change = f"was {then}, and is now {now}" if numbers else "is not the same"
                raise ValueError(f"cannot resume {self.outputs.checkpoint}: the {what} {change}")
        if checkpoint.step > self.steps:
            raise ValueError(
                f"{self.outputs.checkpoint} is at step {checkpoint.step:,}, past the {self.steps:,} asked for"
            )


def _held_out_count(examples: int) -> int:
    return min(math.ceil(examples * _HELD_OUT_SHARE), _MOST_HELD_OUT) if examples >= _FEWEST_TO_SPLIT else 0
