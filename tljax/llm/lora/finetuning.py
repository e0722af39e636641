"""A whole run in one call."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import jax
import numpy as np

from tljax._extras import require
from tljax.llm.data.sources import Source
from tljax.llm.lora.plan import Plan
from tljax.llm.lora.run import Metrics, Run
from tljax.llm.model.low_rank import LowRank


def finetune(
    source: str | os.PathLike[str],
    data: Source,
    output: str | os.PathLike[str],
    *,
    columns: Mapping[str, str] | None = None,
    steps: int | None = None,
    epochs: int | None = None,
    rank: int | None = None,
    alpha: float | None = None,
    targets: str | Iterable[str] | None = None,
    lr: float | None = None,
    warmup: int | None = None,
    schedule: str | None = None,
    beta: float | None = None,
    batch_size: int | None = None,
    accumulate: int | None = None,
    max_length: int | None = None,
    held_out: int | None = None,
    held_out_data: Source | None = None,
    eval_every: int | None = None,
    save_every: int | None = None,
    seed: int | None = None,
    remat: bool | None = None,
    activations: str | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: bool = True,
) -> dict[str, LowRank]:
    """Train an adapter for the model `source`, write it to the GGUF file `output`, and return it.

    `data` is a file, a list of dicts or a `datasets.Dataset`. Records with `chosen` and `rejected` train by
    DPO. The keywords are the flags of `tljax finetune`, and None stands for the flag's default (3 epochs at
    rank 8, `lr` 2e-4, 4 examples a step), or with `resume` for the run's own value. A checkpoint and the
    metrics are written beside `output`. `progress` shows the data's counts and a bar on standard error.
    """
    given = {
        "columns": None if columns is None else dict(columns),
        "steps": steps,
        "epochs": epochs,
        "rank": rank,
        "alpha": alpha,
        "targets": (targets,) if isinstance(targets, str) else None if targets is None else tuple(targets),
        "lr": lr,
        "warmup": warmup,
        "schedule": schedule,
        "beta": beta,
        "batch_size": batch_size,
        "accumulate": accumulate,
        "max_length": max_length,
        "held_out": held_out,
        "eval_every": eval_every,
        "save_every": save_every,
        "seed": seed,
        "remat": remat,
        "activations": activations,
    }
    _refuse_both(steps=steps, epochs=epochs)
    _refuse_both(held_out=held_out, held_out_data=held_out_data)
    _refuse_both(resume=resume or None, overwrite=overwrite or None)
    plan = Plan(
        source,
        data,
        Path(output).expanduser(),
        # The checkpoint holds them as JSON, which has no NumPy numbers.
        {
            name: v.item() if isinstance(v, np.generic | jax.Array) else v
            for name, v in given.items()
            if v is not None
        },
        held_out_data=held_out_data,
        resume=resume,
        overwrite=overwrite,
        say=lambda line: print(line, file=sys.stderr) if progress else None,
    )
    run = Run(plan, jax.devices())
    with reporting(plan, progress and jax.process_index() == 0, sys.stderr) as report:
        return dict(run.train(report, lambda: False))


@contextmanager
def reporting(plan: Plan, shown: bool, results: TextIO) -> Iterator[Callable[[Metrics], None]]:
    """Draws a bar on standard error, and writes each held-out loss to `results`."""

    def report(metrics: Metrics) -> None:
        if "loss" in metrics:
            figures = f"loss {metrics['loss']:.4f}, {metrics['tokens_per_second']:,.0f} tokens/s"
            bar.set_postfix_str(figures, refresh=False)
            bar.update()
        elif shown:
            bar.write(f"step {metrics['step']}: held-out loss {metrics['held_out_loss']:.4f}", results)

    steps = {"total": plan.steps, "initial": plan.first_step, "unit": "step"}
    with require("tqdm").tqdm(postfix="compiling", disable=not shown, **steps) as bar:
        yield report


def _refuse_both(**two: object) -> None:
    if all(value is not None for value in two.values()):
        raise ValueError("give `{}` or `{}`, not both".format(*two))
