"""The training loop."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from tljax.llm.files.adapter import save
from tljax.llm.files.loading import read_model
from tljax.llm.files.values import first_not_finite
from tljax.llm.lora import batches, parallel
from tljax.llm.lora.checkpoint import Checkpoint, State, write_checkpoint
from tljax.llm.lora.initialization import init
from tljax.llm.lora.plan import Plan
from tljax.llm.lora.step import Trainer, updated
from tljax.llm.model.low_rank import Adapter
from tljax.quant.matmul import fastest_activations

Metrics = dict[str, float]


class Run:
    """Carries out a plan. Every process trains, and the first one writes the files.

    A state is good, and fit for a checkpoint, once a finite loss has been computed from it.
    """

    def __init__(self, plan: Plan, devices: Sequence[Any]) -> None:
        # The checkpoint names the mode, so that a resumed run keeps it on any device.
        activations = plan.options.activations or fastest_activations(training=True)
        self.options = options = dataclasses.replace(plan.options, activations=activations)
        self._plan = plan
        self._leads = jax.process_index() == 0
        shared = (plan.identity, plan.first_step, plan.steps, repr(options))
        if not parallel.same_in_all_processes(shared):
            raise ValueError("the processes of a run need the same model, data, options and checkpoint")
        model = read_model(plan.file, plan.config, activations)
        adapter = init(model, jax.random.key(options.seed), options.rank, options.alpha, plan.targets)
        self._trainer = Trainer(model, adapter, devices, options.remat, plan.beta)
        start = plan.resumed.state if plan.resumed else self._trainer.initial
        self.good_step, self._good = plan.first_step, parallel.replicate(start, self._trainer.mesh)
        self._saved_step = plan.first_step if plan.resumed else None

    def train(self, report: Callable[[Metrics], object], interrupted: Callable[[], bool]) -> Adapter:
        """Train, and write the adapter. However it ends, the last good state is left in the checkpoint.

        `report` gets each line of metrics. KeyboardInterrupt is raised after a step if `interrupted()`.
        """
        outputs = self._plan.outputs
        with outputs.claimed() if self._leads else contextlib.nullcontext():
            if self._leads:
                self._save_checkpoint()
                outputs.rewind_metrics(self.good_step)
            try:
                for metrics in self._steps(interrupted):
                    if self._leads:
                        outputs.log(metrics)
                    report(metrics)
            finally:
                self._save_checkpoint()
            adapter = self._trainer.layout.unravel(parallel.to_host(self._good.parameters))
            if self._leads:
                save(outputs.adapter, adapter, self._trainer.model)
        return adapter

    def _steps(self, interrupted: Callable[[], bool]) -> Iterator[Metrics]:
        plan, options, state = self._plan, self.options, self._good
        order = batches.step_order(
            plan.examples, plan.buckets, options.examples_per_step, options.seed, plan.first_step
        )
        if plan.held_out and plan.first_step == 0:
            yield {"step": 0, "held_out_loss": self._held_out_loss(state)}
        for done, examples in zip(range(plan.first_step, plan.steps), order, strict=False):
            started = time.perf_counter()
            loss, norm, gradient = self._trainer.gradient(state, self._padded(examples))
            self._check_finite(loss + norm, examples)
            self.good_step, self._good = done, state
            if parallel.in_any_process(interrupted()):
                raise KeyboardInterrupt
            if done % options.save_every == 0:
                self._save_checkpoint()
            step, rate = done + 1, options.rate_at(done, plan.steps)
            state = jax.block_until_ready(updated(state, gradient, done, rate))
            tokens = sum(len(side.tokens) for example in examples for side in batches.sides_of(example))
            speed = {"tokens": tokens, "tokens_per_second": tokens / (time.perf_counter() - started)}
            yield {"step": step, "loss": loss, "gradient_norm": norm, "lr": rate, **speed}
            if plan.held_out and (step % options.eval_every == 0 or step == plan.steps):
                yield {"step": step, "held_out_loss": self._held_out_loss(state)}
                self.good_step, self._good = step, state
            elif step == plan.steps:
                self._check_finite(
                    self._trainer.gradient(state, self._padded(examples[-1:]))[0], examples[-1:]
                )
                self.good_step, self._good = step, state

    def _padded(self, examples: Sequence[batches.Item]) -> Iterator[batches.Batch]:
        return batches.padded(examples, self._plan.buckets, self._plan.batch_size, self._trainer.mesh.size)

    def _held_out_loss(self, state: State) -> float:
        loss = self._trainer.evaluate(state, self._padded(self._plan.held_out))
        self._check_finite(loss, self._plan.held_out)
        return loss

    def _check_finite(self, value: float, examples: Sequence[batches.Item]) -> None:
        if math.isfinite(value):
            return
        # The first adapter changes nothing, so what fails with that is not the fault of training.
        untrained = parallel.replicate(self._trainer.initial, self._trainer.mesh)
        loss, norm, _ = self._trainer.gradient(untrained, self._padded(examples))
        if not math.isfinite(loss + norm):
            name = first_not_finite(self._plan.file)
            cause = f"its tensor {name} holds NaN or infinity" if name else "its values overflow"
            raise FloatingPointError(f"{self._plan.file.path} gives NaN without any training: {cause}")
        raise FloatingPointError(
            f"the loss or its gradient became NaN or infinite; {self._plan.outputs.checkpoint} keeps "
            f"the last good state, of step {self.good_step:,}: resume with a lower `lr`"
        )

    def _save_checkpoint(self) -> None:
        plan = self._plan
        if self._leads and self._saved_step != self.good_step:
            state = parallel.to_host(self._good)
            write_checkpoint(
                plan.outputs.checkpoint, Checkpoint(self.good_step, state, self.options, plan.identity)
            )
            self._saved_step = self.good_step
