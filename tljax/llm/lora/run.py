"""A whole training run: its checks, its loop and its three files."""

import dataclasses
import functools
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
from typing import Any, NamedTuple, TextIO

import jax
from jax.sharding import Mesh

from tljax._extras import require
from tljax.llm.data import DataWarning, Examples, Source
from tljax.llm.data.passages import Matches
from tljax.llm.devices import (
    described,
    in_any_process,
    make_mesh,
    parse_mesh,
    same_in_all_processes,
    training_meshes,
)
from tljax.llm.files import open_model
from tljax.llm.files.adapter import save
from tljax.llm.files.disk import writing_to
from tljax.llm.files.loading import read_config, read_model
from tljax.llm.files.outputs import check_output, locked
from tljax.llm.files.values import first_not_finite
from tljax.llm.lora import batches, checkpoint, loss_scale
from tljax.llm.lora.batches import Item
from tljax.llm.lora.checkpoint import Checkpoint, State
from tljax.llm.lora.initialization import checked_alpha, choose_targets, init
from tljax.llm.lora.loss_scale import LossScale
from tljax.llm.lora.memory import Planner, abstract_model
from tljax.llm.lora.objective import objective_for
from tljax.llm.lora.options import Options
from tljax.llm.lora.trainer import first_state, to_host, updated
from tljax.llm.model.adapter import LowRank
from tljax.llm.model.config import targets_among
from tljax.llm.model.forward import Model
from tljax.llm.text import Tokenizer
from tljax.ops.precision import fastest_activations
from tljax.quant import kernel_name

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.05, 32
# A run has diverged if it does this much worse than the untrained model, on its own training data too.
_DIVERGED_BY = 1.0
_STEPS_TO_RECOVER = 100  # from a spike in the loss


class _Progress(NamedTuple):
    """What a checkpoint keeps of a run, and so what a failed run goes back to."""

    step: int
    state: State
    scale: LossScale


def finetune(
    source: str | os.PathLike[str],
    data: Source,
    output: str | os.PathLike[str],
    *,
    held_out_data: Source | None = None,
    mesh: Mesh | str | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: bool = True,
    **options: Any,
) -> dict[str, LowRank]:
    """Train an adapter for the model `source`, write it to the GGUF file `output`, and return it.

    A checkpoint and the metrics are written beside `output`. The keywords are the flags of `tljax finetune`.
    One that is left out or None takes its default, or with `resume` the run's own value. A run that
    diverges raises FloatingPointError, and one that cannot fit raises MemoryError before its first step.

    Args:
        data: a file, a list of dicts or a `datasets.Dataset`. Records with `chosen` and `rejected` train by
            DPO. An embedding model takes a `query` and its `passage`, and any hard `negatives`.
        held_out_data: validation data, to use in place of examples held out of `data`.
        mesh: a `jax.sharding.Mesh` with `data`, `fsdp` and `tensor` axes, or their sizes, as in
            "fsdp=4,tensor=2". By default all devices train, and split the weights if memory needs it.
        resume: continue from the checkpoint beside `output`.
        overwrite: replace a trained adapter at `output`, and without `resume` its checkpoint too.
        progress: show the command's messages and bar on standard error. Warnings are given either way.
    """
    say = (lambda line: print(line, file=sys.stderr)) if progress else None
    run = Run(source, data, output, options, held_out_data, resume, overwrite, say)
    return run.train(jax.devices(), sys.stderr, mesh=mesh)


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
        unloaded: Any = None
        self._now = _Progress(resumed.step if resumed else 0, unloaded, LossScale())
        Options().changed(given)  # A mistake should not wait for a download.

        sources = [_lasting(own) for own in (data, held_out_data) if own is not None]
        self._file = open_model(source)
        self._check_outputs([self._file.path, *sources], overwrite)
        self._config = read_config(self._file)
        self._objective = objective_for(self._config, Tokenizer.from_file(self._file))
        self.options = (resumed.options if resumed else Options(**self._objective.defaults)).changed(given)
        self._targets = choose_targets(targets_among(self._config, self._file.tensors), self.options.targets)
        datasets = self._plan_steps(sources)
        if resumed:
            self._check_resumable(resumed, sources)
        for dataset in datasets:
            self._say(dataset.summary())
        self._say(f"training on {len(self.examples):,} examples, holding out {len(self.held_out):,}")

    @property
    def step(self) -> int:
        return self._now.step

    def train(
        self,
        devices: Sequence[Any],
        results: TextIO,
        interrupted: Callable[[], bool] = lambda: False,
        mesh: Mesh | str | None = None,
    ) -> dict[str, LowRank]:
        """Train, and write the adapter. However it ends, the last good state is left in the checkpoint.

        `results` gets the held-out losses. KeyboardInterrupt is raised between steps if `interrupted()`.
        """
        self._leads = jax.process_index() == 0
        with self._claimed(), jax.set_mesh(None):  # The caller's mesh may be another than the run's.
            self._load(devices, mesh)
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
            if skipped := self._now.scale.skipped:
                self._say(f"skipped {skipped:,} of {self.steps:,} steps, whose gradients overflowed float16")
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

    def _plan_steps(self, sources: list[Source]) -> list[Examples | Matches]:
        options, context = self.options, self._config.context_length
        length = options.max_length and min(options.max_length, context)
        self._max_length = self._kept("max_length", "maximum length", length)
        datasets = [self._read(source, options) for source in sources]
        examples, count = datasets[0], len(datasets[0])
        settings = self._objective.settle(datasets, options)
        if len(datasets) == 2:
            self.examples, self.held_out = list(examples), list(datasets[1])
        else:
            usual = min(math.ceil(count * _HELD_OUT_SHARE), _MOST_HELD_OUT)
            usual *= count >= self._objective.fewest_to_split
            held = self._kept(
                "held_out", "held-out data", usual if options.held_out is None else options.held_out
            )
            self.examples, self.held_out = batches.hold_out(examples, held, options.seed)
        self.held_out.sort(key=batches.length_of)
        everything, longest = self._objective.rows(self.examples + self.held_out), self._max_length or context
        self.buckets = batches.choose_buckets(everything, longest)
        self._lengths = batches.refined(self.buckets, everything, longest)
        epoch = batches.steps_per_epoch(len(self.examples), options.examples_per_step)
        self.steps = options.steps or options.epochs * epoch

        digests = [checkpoint.data_digests(*both, options) for both in zip(sources, datasets, strict=True)]
        self.identity = {
            "model": checkpoint.model_digest(self._file.path),
            "data": digests[0],
            **settings,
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

    def _read(self, source: Source, options: Options) -> Examples | Matches:
        with warnings.catch_warnings():
            if self._speaker:
                warnings.simplefilter("ignore", DataWarning)  # The summary says it all.
            return self._objective.read(source, self._max_length, options)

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

    def _load(self, devices: Sequence[Any], given: Mesh | str | None) -> None:
        # The checkpoint names the mode, so that a resumed run keeps it on any device.
        device = given.local_devices[0] if isinstance(given, Mesh) and given.local_devices else None
        activations = self.options.activations or fastest_activations(training=True, device=device)
        self.options = options = dataclasses.replace(self.options, activations=activations)
        if not same_in_all_processes((self.identity, self.step, self.steps, repr(options), str(given))):
            raise ValueError("the processes of a run need the same model, data, options, mesh and checkpoint")
        shapes = abstract_model(self._file, self._config, activations)
        self._fit(shapes, self._meshes(devices, given), devices)
        self._trainer.model = read_model(self._file, self._config, activations, self._trainer.model.mesh)
        self._initial = first_state(self._first_adapter(shapes))
        state, scale = self._initial, LossScale()
        if resumed := self._resumed:
            state, scale = resumed.state, resumed.loss_scale
        self._now = _Progress(self.step, self._trainer.replicate(state), scale)
        self._saved = (self.step, self._replaces) if resumed else None
        self._held_out_loss = self._untrained_held_out = math.nan  # until they are measured

    def _first_adapter(self, model: Model) -> dict[str, LowRank]:
        options = self.options
        return init(model, jax.random.key(options.seed), options.rank, options.alpha, self._targets)

    def _meshes(self, devices: Sequence[Any], given: Mesh | str | None) -> list[Mesh | None]:
        if given is None:
            return training_meshes(self._file, devices)
        if isinstance(given, str):
            return [make_mesh(parse_mesh(given), devices)]
        if not isinstance(given, Mesh):
            raise TypeError(
                f"`mesh` should be a Mesh, or a text such as 'fsdp=4', got {type(given).__name__}"
            )
        if len({device.process_index for device in given.devices.flat}) < jax.process_count():
            raise ValueError("`mesh` needs devices of every process, since all of them train together")
        return [Mesh(given.devices, given.axis_names)]  # With Auto axes: the run's arrays never leave it.

    def _fit(self, shapes: Model, meshes: list[Mesh | None], devices: Sequence[Any]) -> None:
        """Takes the first mesh on which every batch of the run can be made to fit. No weight is read yet."""
        options, adapter = self.options, jax.eval_shape(self._first_adapter, shapes)
        # The rest of an epoch and a whole one hold every example.
        epoch = batches.steps_per_epoch(len(self.examples), options.examples_per_step)
        steps = list(itertools.islice(self._order(), min(self.steps - self.step, 2 * epoch)))
        size, rows = min(options.batch_size, len(self.examples)), self._objective.rows
        for mesh in meshes:
            model = shapes.with_mesh(mesh) if mesh else shapes
            self._say(f"kernel: {kernel_name()}, {model.activations} activations, {described(mesh, devices)}")
            self._trainer = trainer = self._objective.trainer(model, adapter)
            packing = self._objective.packing(self._lengths, size, trainer.shards)
            trained = {packing.bucket(row) for step in steps for row in rows(step)}
            planner = Planner(trainer, packing, options, list(mesh.devices.flat) if mesh else devices)
            if planner.fit(trained, set(map(packing.bucket, rows(self.held_out) if steps else ()))):
                break
            if mesh is meshes[-1]:
                raise planner.refusal()
            self._say("a step does not fit beside the weights, so they are split further")
        self._padded = functools.partial(self._objective.batches, packing=planner.packing)
        self._planned_for = [own for own in self.examples if set(map(packing.bucket, rows([own]))) <= trained]
        self._say(planner.summary(trained))
        if size < trainer.shards <= len(self.examples):
            self._say(f"a `batch_size` of {size} leaves devices idle: make it a multiple of {trainer.shards}")

    # The loop

    def _order(self) -> Iterator[list[Item]]:
        per_step = self.options.examples_per_step
        return batches.step_order(self.examples, self.buckets, per_step, self.options.seed, self.step)

    def _steps(self, interrupted: Callable[[], bool]) -> Iterator[dict[str, Any]]:
        """Trains, and yields each line of metrics. `_now` is what a stop would save."""
        options, trainer, rates = self.options, self._trainer, self.options.rates(self.steps)
        finite = self._now  # the last state that gave a finite loss
        sound = finite._replace(state=to_host(finite.state))  # the last that was seen not to have diverged
        if self.held_out and self.step == 0:
            self._check_finite(loss := self._untrained_loss(self.held_out), self.held_out, finite)
            yield {"step": 0, "held_out_loss": loss}
        for done, examples in zip(range(self.step, self.steps), self._order(), strict=False):
            if in_any_process(interrupted()):
                raise KeyboardInterrupt
            started, now = time.perf_counter(), self._now
            loss, norm, gradient = self._gradient(now.state, examples, now.scale.value)
            if not (overflowed := self._is_scale_too_high(loss, norm, examples)):
                self._check_finite(loss + norm, examples, finite)
            finite = now
            if done % options.save_every == 0:
                self._save_checkpoint()
            step, rate = done + 1, rates(done)
            if overflowed:
                self._now = _Progress(step, now.state, now.scale.after_overflow())
            else:
                state = jax.block_until_ready(updated(now.state, gradient, done - now.scale.skipped, rate))
                self._now = _Progress(step, state, now.scale.after_update() if self._scales else now.scale)
            del gradient
            tokens = sum(len(side.tokens) for example in examples for side in batches.sides_of(example))
            line = {"step": step, "loss": loss, "gradient_norm": None if overflowed else norm, "lr": rate}
            line |= {"tokens": tokens, "tokens_per_second": tokens / (time.perf_counter() - started)}
            yield line | {"loss_scale": now.scale.value} if self._scales else line

            if step < self.steps and (step % options.eval_every or in_any_process(interrupted())):
                continue
            probe = self.held_out or examples[-options.batch_size :]
            self._check_finite(loss := self._loss(self._now.state, probe), probe, finite)
            if self.held_out:
                self._held_out_loss = loss
                yield {"step": step, "held_out_loss": loss}
            if not (change := self._divergence(loss, probe)):
                sound = self._now._replace(state=to_host(self._now.state))
            elif step == self.steps or step - sound.step > _STEPS_TO_RECOVER:
                sound = sound._replace(state=trainer.replicate(sound.state))
                raise self._failure(f"training diverged: {change}", sound)

    @property
    def _scales(self) -> bool:
        return self.options.activations == "f16"

    def _gradient(self, state: State, examples: Sequence[Item], scale: float) -> tuple[float, float, Any]:
        return self._trainer.gradient(state, self._padded(examples), scale if self._scales else 1.0)

    def _is_scale_too_high(self, loss: float, norm: float, examples: Sequence[Item]) -> bool:
        """A gradient that no scale makes finite is a failure, and skipping steps would only hide it."""
        if not self._scales or math.isfinite(norm) or not math.isfinite(loss):
            return False
        return math.isfinite(self._gradient(self._now.state, examples, loss_scale.LEAST)[1])

    def _loss(self, state: State, examples: Sequence[Item]) -> float:
        if self.held_out:
            return self._trainer.evaluate(state, self._padded(examples))
        return self._gradient(state, examples, 1.0)[0]  # It needs no further compile.

    def _untrained(self) -> State:
        """The first adapter changes nothing. A loss needs no moments, so they stay on the host."""
        return self._initial._replace(parameters=self._trainer.replicate(self._initial.parameters))

    def _untrained_loss(self, examples: Sequence[Item]) -> float:
        if examples is not self.held_out:
            return self._loss(self._untrained(), examples)
        if math.isnan(self._untrained_held_out):
            self._untrained_held_out = self._loss(self._untrained(), examples)
        return self._untrained_held_out

    def _divergence(self, loss: float, probe: Sequence[Item]) -> str | None:
        """How the loss rose, if it did on a sample of the training data too, as overfitting never does."""
        if loss <= _DIVERGED_BY or loss <= (before := self._untrained_loss(probe)) + _DIVERGED_BY:
            return None
        sample = self._planned_for[:: -(-len(self._planned_for) // _MOST_HELD_OUT)]
        then, now = self._untrained_loss(sample), self._loss(self._now.state, sample)
        if now <= then + _DIVERGED_BY:
            return None
        held_out = f"the held-out loss went from {before:.3g} to {loss:.3g}, and " * bool(self.held_out)
        return f"{held_out}the training loss went from {then:.3g} to {now:.3g} by step {self.step:,}"

    def _check_not_overfitted(self) -> None:
        """Such an adapter has learned its data, so it is written, but the run is no success."""
        loss, guessing = self._held_out_loss, self._objective.guessing_loss
        if loss > guessing and loss > 2 * (before := self._untrained_loss(self.held_out)):
            raise FloatingPointError(
                f"the held-out loss went from {before:.3g} to {loss:.3g}, so {self.adapter} is overfitted "
                "and ruined for other text: train again with fewer `steps`, a lower `lr` or more data"
            )

    def _check_finite(self, value: float, examples: Sequence[Item], good: _Progress) -> None:
        if math.isfinite(value):
            return
        failure = self._failure("the loss or its gradient became NaN or infinite", good)
        if examples is self.held_out:  # There may be no room for their gradient.
            untrained = self._untrained_loss(examples)
        else:
            untrained = sum(self._gradient(self._untrained(), examples, loss_scale.LEAST)[:2])
        if math.isfinite(untrained):
            raise failure
        name = first_not_finite(self._file)
        cause = f"its tensor {name} holds NaN or infinity" if name else "its values overflow"
        raise FloatingPointError(f"{self._file.path} gives NaN without any training: {cause}")

    def _failure(self, cause: str, good: _Progress) -> FloatingPointError:
        """Goes back to `good`, for the checkpoint."""
        self._now = good
        return FloatingPointError(
            f"{cause}; no adapter was written, and {self.checkpoint} keeps the state of step {good.step:,}: "
            f"give an `lr` well below {self.options.lr:g}, with `resume` or, to start again, `overwrite`"
        )

    # Messages and files

    def _say(self, line: str) -> None:
        if self._speaker and self._leads:
            self._speaker(line)

    def _log(self, lines: Iterator[dict[str, Any]], results: TextIO) -> None:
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
            step, state, scale = self._now
            own = Checkpoint(step, to_host(state), self.options, self.identity, self._replaces, scale)
            checkpoint.write_checkpoint(self.checkpoint, own)
            self._saved = self.step, self._replaces

    def _write_adapter(self) -> dict[str, LowRank]:
        adapter = self._trainer.layout.unravel(to_host(self._now.state.parameters))
        if self._leads:
            is_expected = checkpoint.file_digest(self.adapter) == self._replaces
            check_output(self.adapter, "adapter", overwrite=is_expected)
            save(self.adapter, adapter, self._trainer.model)
            self._replaces = checkpoint.file_digest(self.adapter) or ""
            self._save_checkpoint()
        return dict(jax.device_put(adapter))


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
