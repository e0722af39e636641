"""All that can be checked before training starts. Nothing here touches a device."""

import dataclasses
import math
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tljax.llm.data import Examples, read
from tljax.llm.data.sources import Source
from tljax.llm.files import open_model
from tljax.llm.lora import batches, identity, version1
from tljax.llm.lora.checkpoint import Checkpoint, read_checkpoint
from tljax.llm.lora.initialization import checked_alpha, choose_targets
from tljax.llm.lora.options import Options
from tljax.llm.lora.outputs import Outputs
from tljax.llm.model.config import Config
from tljax.llm.model.low_rank import targets_among
from tljax.llm.text import Tokenizer

_HELD_OUT_SHARE = 0.05
_MOST_HELD_OUT = 32
_FEWEST_TO_SPLIT = 10
_USUAL_BETA = 0.1
_PLAIN = "reading of version 1"


class Plan:
    """A run, ready to start. `chosen` holds fields of Options; a resumed run keeps its own for the rest."""

    def __init__(
        self,
        source: str | os.PathLike[str],
        data: Source,
        output: Path,
        chosen: Mapping[str, Any],
        *,
        held_out_data: Source | None = None,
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

        sources = [_lasting(given) for given in (data, held_out_data) if given is not None]
        files = [given for given in sources if isinstance(given, Path)]
        for path in files:
            path.stat()  # A misspelt name should not wait for a download.
        self.file = open_model(source)
        self.outputs.check([self.file.path, *files], keep_checkpoint=not (resume or overwrite))
        self.config, tokenizer = Config.from_file(self.file), Tokenizer.from_file(self.file)
        self.targets = choose_targets(targets_among(self.config, self.file.tensors), options.targets)

        def kept(option: str, key: str) -> int | None:
            """What the resumed run made of an unchanged option: a later release might make another thing."""
            unchanged = self.resumed and getattr(options, option) == getattr(earlier, option)
            value = self.resumed.identity.get(key) if self.resumed and unchanged else None
            return value if isinstance(value, int) else None

        max_length = kept("max_length", "maximum length") or min(
            options.max_length, self.config.context_length
        )
        self._is_read_plainly = False
        datasets = [self._read(given, tokenizer, max_length) for given in sources]
        examples = datasets[0]
        if datasets[-1].are_pairs != examples.are_pairs:
            raise ValueError(
                "the held-out data must hold chosen and rejected pairs if, and only if, the data does"
            )
        if options.beta is not None and not examples.are_pairs:
            raise ValueError(f"`beta` is for DPO, but {examples.name} holds no chosen and rejected pairs")
        self.beta = (options.beta or _USUAL_BETA) if examples.are_pairs else None
        if held_out_data is None:
            counts = options.held_out, kept("held_out", "held-out data"), _held_out_count(len(examples))
            count = next(count for count in counts if count is not None)
            self.examples, self.held_out = batches.hold_out(examples, count, options.seed)
        else:
            self.examples, self.held_out = list(examples), list(datasets[1])
        self.buckets = batches.choose_buckets(self.examples + self.held_out, max_length)
        self.held_out.sort(key=batches.length_of)
        self.batch_size = min(options.batch_size, len(self.examples))
        epoch = batches.steps_per_epoch(len(self.examples), options.examples_per_step)
        self.steps = options.steps or options.epochs * epoch

        digests = [
            identity.data_digests(*both, options.columns) for both in zip(sources, datasets, strict=True)
        ]
        self.identity = {
            "model": identity.model_digest(self.file),
            "data": digests[0],
            "DPO beta": self.beta,
            _PLAIN: self._is_read_plainly,
            "rank": options.rank,
            "alpha": checked_alpha(options.rank, options.alpha),
            "set of targets": list(self.targets),
            "seed": options.seed,
            "maximum length": max_length,
            "number of examples in a step": options.examples_per_step,
            "held-out data": len(self.held_out) if held_out_data is None else digests[1],
        }
        if self.resumed:
            self._check_resumable(self.resumed, sources)
        for dataset in datasets:
            say(dataset.summary())

    @property
    def first_step(self) -> int:
        return self.resumed.step if self.resumed else 0

    def _read(self, source: Source, tokenizer: Tokenizer, max_length: int) -> Examples:
        """A run begun in version 1 goes on even with records that are now refused, or are now pairs."""
        is_old = self.resumed and (self.resumed.version == 1 or self.resumed.identity.get(_PLAIN))
        try:
            examples = read(source, tokenizer, max_length, self.options.columns)
            if not (is_old and examples.are_pairs):
                return examples
            refusal = ValueError(f"cannot resume {self.outputs.checkpoint}: the data is not the same")
        except ValueError as error:
            refusal = error
        if not is_old or (plain := version1.plain_examples(source, tokenizer, max_length)) is None:
            raise refusal
        self._is_read_plainly = True
        return plain

    def _check_resumable(self, checkpoint: Checkpoint, sources: list[Source]) -> None:
        then = checkpoint.identity | {_PLAIN: self._is_read_plainly}
        reread: list[str] = []
        if checkpoint.version == 1:
            then, reread = version1.upgraded(then, self.identity, self.file, sources)
            reread += ["data"] * self._is_read_plainly
        if checkpoint.step > self.steps:
            raise ValueError(
                f"{self.outputs.checkpoint} is at step {checkpoint.step:,}, past the {self.steps:,} asked for"
            )
        identity.check_same(self.outputs.checkpoint, then, self.identity, reread)


def _lasting(data: Source) -> Source:
    """In a form that can be read twice."""
    if isinstance(data, str | os.PathLike):
        return Path(data).expanduser()
    return list(data) if isinstance(data, Iterator) else data


def _held_out_count(examples: int) -> int:
    return min(math.ceil(examples * _HELD_OUT_SHARE), _MOST_HELD_OUT) if examples >= _FEWEST_TO_SPLIT else 0
