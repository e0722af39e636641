"""A whole training run: its checks, its loop and its three files."""

import dataclasses
import inspect
import itertools
import json
import math
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TextIO

import jax

from tljax._extras import require
from tljax.llm.data import DataWarning, Examples, Source, read
from tljax.llm.files import open_model
from tljax.llm.files.adapter import save
from tljax.llm.files.disk import writing_to
from tljax.llm.files.loading import read_config, read_model
from tljax.llm.files.outputs import check_output, locked
from tljax.llm.files.values import first_not_finite
from tljax.llm.lora import batches, checkpoint
from tljax.llm.lora.batches import Item
from tljax.llm.lora.checkpoint import Checkpoint, State
from tljax.llm.lora.initialization import checked_alpha, choose_targets, init
from tljax.llm.lora.options import Options
from tljax.llm.lora.trainer import Trainer, in_any_process, same_in_all_processes, to_host, updated
from tljax.llm.model.adapter import LowRank
from tljax.llm.model.config import targets_among
from tljax.llm.text import Tokenizer
from tljax.ops.precision import fastest_activations
from tljax.quant import kernel_name

_HELD_OUT_SHARE, _MOST_HELD_OUT, _FEWEST_TO_SPLIT = 0.05, 32, 10
_USUAL_BETA = 0.1
# A run has diverged if it does this much worse than the untrained model, on its own training data too.
_DIVERGED_BY = 1.0
_STEPS_TO_RECOVER = 100  # from a spike in the loss


def finetune(
    source: str | os.PathLike[str],
    data: Source,
    output: str | os.PathLike[str],
    *,
    held_out_data: Source | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: bool = True,
    **options: Any,
) -> dict[str, LowRank]:
    """Train an adapter for the model `source`, write it to the GGUF file `output`, and return it.

    A checkpoint and the metrics are written beside `output`. The keywords are the flags of `tljax finetune`.
    One that is left out or None takes its default, or with `resume` the run's own value. A run that
    diverges raises FloatingPointError.

    Args:
        data: a file, a list of dicts or a `datasets.Dataset`. Records with `chosen` and `rejected` train by
            DPO.
        held_out_data: validation data, to use in place of examples held out of `data`.
        resume: continue from the checkpoint beside `output`.
        overwrite: replace a trained adapter at `output`, and without `resume` its checkpoint too.
        progress: show the command's messages and bar on standard error. Warnings are given either way.
    """
    say = (lambda line: print(line, file=sys.stderr)) if progress else None
    run = Run(source, data, output, options, held_out_data, resume, overwrite, say)
    return run.train(jax.devices(), sys.stderr)


def _show_options(function: Any) -> None:
    """Put each field of Options in the signature and the docstring, in place of `**options`."""
    signature, options = inspect.signature(function), dataclasses.fields(Options)
    keywords = [
        inspect.Parameter(own.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=own.type | None)  # type: ignore[operator]
        for own in options
    ]
    function.__signature__ = signature.replace(parameters=[*signature.parameters.values()][:-1] + keywords)
    lines = [f"    {option.name}: {option.metadata['help']}." for option in options]
    function.__doc__ = "\n".join([inspect.getdoc(function) or "", *lines])


_show_options(finetune)


class Run:
    """Making a run checks all that can be checked without a device, and `train` carries it out.

    Every process trains, and the first one writes the files. `say` gets the messages; None keeps it quiet.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        data: Source,
        output: str | os.PathLike[str],
        given: Mapping[str, Any],
        held_out_data: Source | None = None,
        resume: bool = False,
        overwrite: bool = False,
        say: Callable[[str], object] | None = None,
    ) -> None:
        if held_out_data is not None and given.get("held_out") is not None:
            raise ValueError("give `held_out` or `held_out_data`, not both")
        self._speaker, self._leads = say, True
        self.adapter = Path(output).expanduser()
        if self.adapter.is_dir():
            example = self.adapter / "adapter.gguf"
            raise ValueError(f"{self.adapter} is a folder: name the adapter's file, such as {example}")
        stem = self.adapter.name.removesuffix(".gguf")
        self.checkpoint = self.adapter.with_name(f"{stem}.checkpoint")
        self.metrics = self.adapter.with_name(f"{stem}.metrics.jsonl")
        self._checkpoint_seen = checkpoint.file_digest(self.checkpoint)
        self._resumed = resumed = checkpoint.read_checkpoint(self.checkpoint) if resume else None
        self.step = resumed.step if resumed else 0
        self.options = (resumed.options if resumed else Options()).changed(given)

        sources = [_lasting(own) for own in (data, held_out_data) if own is not None]
        self._file = open_model(source)
        self._check_outputs([self._file.path, *sources], overwrite)
        self._config, self._tokenizer = read_config(self._file), Tokenizer.from_file(self._file)
        self._targets = choose_targets(targets_among(self._config, self._file.tensors), self.options.targets)
        datasets = self._plan_steps(sources)
        if resumed:
            self._check_resumable(resumed, sources)
        for dataset in datasets:
            self._say(dataset.summary())
        self._say(f"training on {len(self.examples):,} examples, holding out {len(self.held_out):,}")

    def train(
        self, devices: Sequence[Any], results: TextIO, interrupted: Callable[[], bool] = lambda: False
    ) -> dict[str, LowRank]:
        """Train, and write the adapter. However it ends, the last good state is left in the checkpoint.

        `results` gets the held-out losses. KeyboardInterrupt is raised between steps if `interrupted()`.
        """
        self._leads = jax.process_index() == 0
        with self._claimed():
            self._load(devices)
            if in_any_process(interrupted()):
                raise KeyboardInterrupt  # Nothing has been replaced yet.
            if self._leads:
                self._save_checkpoint()
                _rewind(self.metrics, self.step)
            try:
                try:
                    self._log(self._steps(interrupted), results)
                finally:
                    self._save_checkpoint()
            except KeyboardInterrupt:
                self._say(f"saved step {self.step:,} in {self.checkpoint}; continue with `resume`")
                raise
            except jax.errors.JaxRuntimeError as error:
                if "RESOURCE_EXHAUSTED" not in str(error):
                    raise
                longest = max(map(batches.length_of, self.examples + self.held_out))
                raise MemoryError(
                    f"out of memory, with examples of up to {longest:,} tokens: lower `batch_size` and raise "
                    "`accumulate` to match, pass `remat`, or start again with a lower `max_length`"
                ) from error
            adapter = self._write_adapter()
        self._say(f"wrote {self.adapter}, with metrics in {self.metrics}")
        self._check_not_overfitted()
        return adapter

    # Before training

    def _check_outputs(self, inputs: list[Any], overwrite: bool) -> None:
        check_output(self.adapter, "adapter", inputs)
        check_output(self.checkpoint, "checkpoint", inputs)
        check_output(self.metrics, "metrics", inputs)
        resumed, self._replaces = self._resumed, checkpoint.file_digest(self.adapter) or ""
        if self.checkpoint.exists() and not (resumed or overwrite):
            raise ValueError(
                f"{self.checkpoint} is an earlier run's checkpoint: "
                "continue it with `resume`, or replace it with `overwrite`"
            )
        # A run may replace its own adapter. Before version 3 a checkpoint did not say which that is.
        is_own = resumed is not None and (resumed.version < 3 or resumed.replaces == self._replaces)
        check_output(self.adapter, "adapter", overwrite=overwrite or is_own)

    def _plan_steps(self, sources: list[Source]) -> list[Examples]:
        options, context = self.options, self._config.context_length
        length = options.max_length and min(options.max_length, context)
        self._max_length = self._kept("max_length", "maximum length", length)
        datasets = [self._read(source, options) for source in sources]
        examples, count = datasets[0], len(datasets[0])
        if datasets[-1].are_pairs != examples.are_pairs:
            raise ValueError(
                "the held-out data must hold chosen and rejected pairs if, and only if, the data does"
            )
        if options.beta is not None and not examples.are_pairs:
            raise ValueError(f"`beta` is for DPO, but {examples.name} holds no chosen and rejected pairs")
        self._beta = (options.beta or _USUAL_BETA) if examples.are_pairs else None
        if len(datasets) == 2:
            self.examples, self.held_out = list(examples), list(datasets[1])
        else:
            usual = min(math.ceil(count * _HELD_OUT_SHARE), _MOST_HELD_OUT) * (count >= _FEWEST_TO_SPLIT)
            held = self._kept(
                "held_out", "held-out data", usual if options.held_out is None else options.held_out
            )
            self.examples, self.held_out = batches.hold_out(examples, held, options.seed)
        self.held_out.sort(key=batches.length_of)
        everything, longest = self.examples + self.held_out, self._max_length or context
        self.buckets = batches.choose_buckets(everything, longest)
        self._lengths = batches.refined(self.buckets, everything, longest)
        epoch = batches.steps_per_epoch(len(self.examples), options.examples_per_step)
        self.steps = options.steps or options.epochs * epoch

        digests = [checkpoint.data_digests(*both, options) for both in zip(sources, datasets, strict=True)]
        self.identity = {
            "model": checkpoint.model_digest(self._file.path),
            "data": digests[0],
            "DPO beta": self._beta,
            "rank": options.rank,
            "alpha": checked_alpha(options.rank, options.alpha),
            "set of targets": list(self._targets),
            "seed": options.seed,
            "maximum length": self._max_length,
            "number of examples in a step": options.examples_per_step,
            "held-out data": digests[1] if len(digests) == 2 else len(self.held_out),
        }
        return datasets

    def _kept(self, option: str, key: str, otherwise: Any) -> Any:
        """What the resumed run made of an unchanged option, of which a later release might make another."""
        resumed = self._resumed
        if resumed is None or getattr(self.options, option) != getattr(resumed.options, option):
            return otherwise
        return resumed.identity[key] if isinstance(resumed.identity.get(key), int) else otherwise

    def _read(self, source: Source, options: Options) -> Examples:
        tokenizer, length, context = self._tokenizer, self._max_length, self._config.context_length
        with warnings.catch_warnings():
            if self._speaker:
                warnings.simplefilter("ignore", DataWarning)  # The summary says it all.
            return read(
                source, tokenizer, length, options.columns, context=context, encoding=options.encoding
            )

    def _check_resumable(self, resumed: Checkpoint, sources: list[Source]) -> None:
        if resumed.step > self.steps:
            raise ValueError(
                f"{self.checkpoint} is at step {resumed.step:,}, past the {self.steps:,} asked for: "
                "raise `steps`"
            )
        then, now = resumed.options, self.options
        is_read_alike = (then.columns, then.encoding) == (now.columns, now.encoding)
        digests = [checkpoint.source_digest(source, then) for source in sources]
        # Other columns or another encoding make other data, unless the run's own no longer read these files.
        if not is_read_alike and all(digests) and self._is_readable(sources, then):
            digests = []
        same_bytes = {what: own for what, own in zip(("data", "held-out data"), digests, strict=False) if own}
        checkpoint.check_same_run(
            self.checkpoint, resumed, self.identity, self._file.path.is_dir(), same_bytes
        )
        weights = sum(math.prod(stack) * now.rank * (n + k) for *stack, n, k in self._targets.values())
        if resumed.state.parameters.size != weights:
            raise ValueError(f"cannot resume {self.checkpoint}: the model is not the same")

    def _is_readable(self, sources: list[Source], options: Options) -> bool:
        try:
            return all(self._read(source, options) for source in sources)
        except ValueError:
            return False

    def _load(self, devices: Sequence[Any]) -> None:
        # The checkpoint names the mode, so that a resumed run keeps it on any device.
        activations = self.options.activations or fastest_activations(training=True)
        self.options = options = dataclasses.replace(self.options, activations=activations)
        if not same_in_all_processes((self.identity, self.step, self.steps, repr(options))):
            raise ValueError("the processes of a run need the same model, data, options and checkpoint")
        self._say(f"kernel: {kernel_name()}, {activations} activations, devices: {len(devices)}")
        model = read_model(self._file, self._config, activations)
        adapter = init(model, jax.random.key(options.seed), options.rank, options.alpha, self._targets)
        self._trainer = trainer = Trainer(model, adapter, devices, options.remat, self._beta)
        self._state = trainer.replicate(self._resumed.state if self._resumed else trainer.initial)
        self._saved = (self.step, self._replaces) if self._resumed else None
        self._held_out_loss = self._untrained_held_out = math.nan  # until they are measured

    # The loop

    def _steps(self, interrupted: Callable[[], bool]) -> Iterator[dict[str, float]]:
        """Trains, and yields each line of metrics. `step` and `_state` are what a stop would save."""
        options, trainer, rates = self.options, self._trainer, self.options.rates(self.steps)
        order = batches.step_order(
            self.examples, self.buckets, options.examples_per_step, options.seed, self.step
        )
        finite = self.step, self._state  # the last state that gave a finite loss
        sound = self.step, to_host(self._state)  # the last state that was seen not to have diverged
        if self.held_out and self.step == 0:
            self._check_finite(loss := self._untrained_loss(self.held_out), self.held_out, finite)
            yield {"step": 0, "held_out_loss": loss}
        for done, examples in zip(range(self.step, self.steps), order, strict=False):
            if in_any_process(interrupted()):
                raise KeyboardInterrupt
            started = time.perf_counter()
            loss, norm, gradient = trainer.gradient(self._state, self._padded(examples))
            self._check_finite(loss + norm, examples, finite)
            finite = done, self._state
            if done % options.save_every == 0:
                self._save_checkpoint()
            step, rate = done + 1, rates(done)
            self.step, self._state = step, jax.block_until_ready(updated(self._state, gradient, done, rate))
            tokens = sum(len(side.tokens) for example in examples for side in batches.sides_of(example))
            speed = {"tokens": tokens, "tokens_per_second": tokens / (time.perf_counter() - started)}
            yield {"step": step, "loss": loss, "gradient_norm": norm, "lr": rate, **speed}

            if step < self.steps and (step % options.eval_every or in_any_process(interrupted())):
                continue
            probe = self.held_out or examples[-options.batch_size :]
            self._check_finite(loss := self._loss(self._state, probe), probe, finite)
            if self.held_out:
                self._held_out_loss = loss
                yield {"step": step, "held_out_loss": loss}
            if not (change := self._divergence(loss, probe)):
                sound = step, to_host(self._state)
            elif step == self.steps or step - sound[0] > _STEPS_TO_RECOVER:
                raise self._failure(f"training diverged: {change}", sound[0], trainer.replicate(sound[1]))

    def _padded(self, examples: Sequence[Item]) -> Iterator[batches.Batch]:
        size = min(self.options.batch_size, len(self.examples))
        return batches.padded(examples, self._lengths, size, self._trainer.mesh.size)

    def _loss(self, state: State, examples: Sequence[Item]) -> float:
        if self.held_out:
            return self._trainer.evaluate(state, self._padded(examples))
        return self._trainer.gradient(state, self._padded(examples))[0]  # It needs no further compile.

    def _untrained_loss(self, examples: Sequence[Item]) -> float:
        """The first adapter changes nothing, so this is the model's own loss."""
        untrained = self._trainer.replicate(self._trainer.initial)
        if examples is not self.held_out:
            return self._loss(untrained, examples)
        if math.isnan(self._untrained_held_out):
            self._untrained_held_out = self._loss(untrained, examples)
        return self._untrained_held_out

    def _divergence(self, loss: float, probe: Sequence[Item]) -> str | None:
        """How the loss rose, if it did on a sample of the training data too, as overfitting never does."""
        if loss <= _DIVERGED_BY or loss <= (before := self._untrained_loss(probe)) + _DIVERGED_BY:
            return None
        sample = self.examples[:: -(-len(self.examples) // _MOST_HELD_OUT)]
        then, now = self._untrained_loss(sample), self._loss(self._state, sample)
        if now <= then + _DIVERGED_BY:
            return None
        held_out = f"the held-out loss went from {before:.3g} to {loss:.3g}, and " * bool(self.held_out)
        return f"{held_out}the training loss went from {then:.3g} to {now:.3g} by step {self.step:,}"

    def _check_not_overfitted(self) -> None:
        """Such an adapter has learned its data, so it is written, but the run is no success."""
        loss, guessing = self._held_out_loss, math.log(self._config.vocab_size)
        if loss > guessing and loss > 2 * (before := self._untrained_loss(self.held_out)):
            raise FloatingPointError(
                f"the held-out loss went from {before:.3g} to {loss:.3g}, so {self.adapter} is overfitted "
                "and ruined for other text: train again with fewer `steps`, a lower `lr` or more data"
            )

    def _check_finite(self, value: float, examples: Sequence[Item], good: tuple[int, State]) -> None:
        if math.isfinite(value):
            return
        failure = self._failure("the loss or its gradient became NaN or infinite", *good)
        untrained = self._trainer.replicate(self._trainer.initial)
        if math.isfinite(sum(self._trainer.gradient(untrained, self._padded(examples))[:2])):
            raise failure
        name = first_not_finite(self._file)
        cause = f"its tensor {name} holds NaN or infinity" if name else "its values overflow"
        raise FloatingPointError(f"{self._file.path} gives NaN without any training: {cause}")

    def _failure(self, cause: str, step: int, state: State) -> FloatingPointError:
        """Goes back to `state`, for the checkpoint."""
        self.step, self._state = step, state
        return FloatingPointError(
            f"{cause}; no adapter was written, and {self.checkpoint} keeps the state of step {step:,}: "
            f"give an `lr` well below {self.options.lr:g}, with `resume` or, to start again, `overwrite`"
        )

    # Messages and files

    def _say(self, line: str) -> None:
        if self._speaker and self._leads:
            self._speaker(line)

    def _log(self, lines: Iterator[dict[str, float]], results: TextIO) -> None:
        shown = self._leads and self._speaker is not None
        steps = {"total": self.steps, "initial": self.step, "unit": "step"}
        with require("tqdm").tqdm(postfix="compiling", disable=not shown, **steps) as bar:
            for line in lines:
                if self._leads:
                    with writing_to(self.metrics), self.metrics.open("a", encoding="utf-8") as stream:
                        stream.write(json.dumps(line) + "\n")
                if "loss" in line:
                    figures = f"loss {line['loss']:.4f}, {line['tokens_per_second']:,.0f} tokens/s"
                    bar.set_postfix_str(figures, refresh=False)
                    bar.update()
                elif shown:
                    bar.write(f"step {line['step']}: held-out loss {line['held_out_loss']:.4f}", results)

    @contextmanager
    def _claimed(self) -> Iterator[None]:
        """Keeps other runs from this one's files."""
        with ExitStack() as stack:
            advice = "wait for it, or choose another name for the adapter"
            try:
                if self._leads:
                    stack.enter_context(locked(self.checkpoint.with_name(f".{self.checkpoint.name}.lock")))
            except TimeoutError:
                raise ValueError(f"another run is writing {self.adapter}: {advice}") from None
            except OSError as error:
                if os.access(self.adapter.parent, os.W_OK):  # Otherwise the first checkpoint says so.
                    warnings.warn(
                        f"cannot lock {self.adapter} ({error}): start no other run on it", stacklevel=1
                    )
            if self._leads and checkpoint.file_digest(self.checkpoint) != self._checkpoint_seen:
                raise ValueError(f"another run wrote {self.checkpoint} while this one was starting: {advice}")
            yield

    def _save_checkpoint(self) -> None:
        if self._leads and self._saved != (self.step, self._replaces):
            own = Checkpoint(self.step, to_host(self._state), self.options, self.identity, self._replaces)
            checkpoint.write_checkpoint(self.checkpoint, own)
            self._saved = self.step, self._replaces

    def _write_adapter(self) -> dict[str, LowRank]:
        adapter = dict(self._trainer.unravel(to_host(self._state.parameters)))
        if self._leads:
            is_expected = checkpoint.file_digest(self.adapter) == self._replaces
            check_output(self.adapter, "adapter", overwrite=is_expected)
            save(self.adapter, adapter, self._trainer.model)
            self._replaces = checkpoint.file_digest(self.adapter) or ""
            self._save_checkpoint()
        return adapter


def _lasting(data: Source) -> Source:
    """In a form that can be read twice."""
    if isinstance(data, str | os.PathLike):
        (path := Path(data).expanduser()).stat()  # A misspelt name should not wait for a download.
        return path
    return list(data) if isinstance(data, Iterator) else data


def _rewind(metrics: Path, step: int) -> None:
    """Drops the lines after `step`, which a run wrote between its last checkpoint and its end."""

    def is_kept(line: bytes) -> bool:
        try:
            return step > 0 and line.endswith(b"\n") and json.loads(line)["step"] <= step
        except (ValueError, KeyError, TypeError):
            return False

    with metrics.open("ab+") as stream:
        stream.seek(0)
        stream.truncate(sum(map(len, itertools.takewhile(is_kept, stream))))
