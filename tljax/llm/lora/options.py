"""The options of a training run. The command's flags and `finetune`'s keywords follow from these fields."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

import jax
import numpy as np

from tljax._extras import require
from tljax.llm.lora.initialization import LINEAR_LAYERS, checked_alpha
from tljax.ops.precision import MODES


def _option(default: Any, type: type, help: str, least: int | None = None, choices: Any = None) -> Any:
    """A default of None or a tuple is described in `help`. An int has a `least` value; a float is above 0."""
    help += "" if default is None or type is tuple else f" (default: {default})"
    return field(default=default, metadata={"type": type, "help": help, "least": least, "choices": choices})


@dataclass(frozen=True)
class Options:
    steps: int | None = _option(None, int, "optimizer steps in the whole run, in place of epochs", least=1)
    epochs: int = _option(3, int, "passes over the data", least=1)
    rank: int = _option(8, int, "the rank of each update", least=1)
    alpha: float | None = _option(None, float, "scales updates by alpha / rank (default: twice the rank)")
    targets: tuple[str, ...] = _option(LINEAR_LAYERS, tuple, "matrices to adapt (default: all linear layers)")
    lr: float = _option(2e-4, float, "Adam's learning rate")
    warmup: int = _option(0, int, "steps in which the learning rate rises", least=0)
    schedule: str = _option("constant", str, "how the rate decays", choices=("constant", "linear", "cosine"))
    beta: float | None = _option(None, float, "DPO's beta, for chosen and rejected pairs (default: 0.1)")
    temperature: float | None = _option(None, float, "divides an embedding model's cosines (default: 0.05)")
    query_prefix: str | None = _option(None, str, "goes before each query, for an embedding model")
    passage_prefix: str | None = _option(None, str, "goes before each passage, for an embedding model")
    batch_size: int = _option(
        4, int, "examples in a batch, over all devices; 32 for an embedding model", least=1
    )
    accumulate: int = _option(1, int, "batches in a step", least=1)
    max_length: int | None = _option(None, int, "truncate to so many tokens (default: keep whole)", least=2)
    columns: dict[str, str] | None = _option(None, dict, "the data's names for fields such as the prompt")  # noqa: RUF009
    encoding: str | None = _option(None, str, "the encoding of text files (default: UTF-8)")
    held_out: int | None = _option(None, int, "examples for validation (default: 5%, at most 32)", least=0)
    eval_every: int = _option(100, int, "steps between held-out losses", least=1)
    save_every: int = _option(10, int, "steps between checkpoints", least=1)
    seed: int = _option(0, int, "decides the first adapter and the order of examples", least=0)
    remat: bool | None = _option(None, bool, "gradient checkpointing (default: on where memory needs it)")
    activations: str | None = _option(
        None,
        str,
        "the precision of matmuls (default: integer on a CPU, elsewhere bf16, or f16 on a GPU without it)",
        choices=tuple(MODES),
    )

    def __post_init__(self) -> None:
        for option in fields(self):
            name, value, rule = option.name, getattr(self, option.name), option.metadata
            if value is None:
                continue
            if rule["type"] is int and not (isinstance(value, int) and value >= rule["least"]):
                raise ValueError(
                    f"`{name}` must be a whole number of at least {rule['least']}, got {value!r}"
                )
            if rule["type"] is float and not (isinstance(value, int | float) and 0 < value < math.inf):
                raise ValueError(f"`{name}` must be a number above 0, got {value!r}")
            if rule["choices"] and value not in rule["choices"]:
                raise ValueError(f"`{name}` must be one of {', '.join(rule['choices'])}, got {value!r}")
        checked_alpha(self.rank, self.alpha)
        if self.seed >= 2**32:
            raise ValueError(f"`seed` must be below 2^32, got {self.seed}")

    def changed(self, given: Mapping[str, Any]) -> "Options":
        """These options with a caller's values. None leaves an option as it is."""
        types = {option.name: option.metadata["type"] for option in fields(self)}
        for name in given.keys() - types:
            raise TypeError(f"there is no training option {name!r}; the options are {', '.join(types)}")
        changes = {name: _for_json(value, types[name]) for name, value in given.items() if value is not None}
        if "epochs" in changes and changes.setdefault("steps", None) is not None:
            raise ValueError("give `steps` or `epochs`, not both")
        return replace(self, **changes)

    @property
    def examples_per_step(self) -> int:
        return self.batch_size * self.accumulate

    def rates(self, steps: int) -> Callable[[int], float]:
        """The learning rate in a run of `steps`, by the number of steps already taken."""
        optax, after = require("optax"), max(steps - self.warmup, 1)
        decays = {
            "constant": optax.constant_schedule(1.0),
            "linear": optax.linear_schedule(1.0, 0.0, after),
            "cosine": optax.cosine_decay_schedule(1.0, after),
        }
        rise = optax.linear_schedule(1 / max(self.warmup, 1), 1.0, max(self.warmup - 1, 1))
        factor = jax.jit(optax.join_schedules([rise, decays[self.schedule]], [self.warmup]))
        return lambda done: self.lr * float(factor(done))


def _for_json(value: Any, type: type) -> Any:
    """A checkpoint holds the options as JSON, which has no NumPy numbers, sets or generators."""
    if type is tuple and isinstance(value, Iterable):
        return (value,) if isinstance(value, str) else tuple(value)
    if isinstance(value, Mapping):
        return dict(value)
    return value.item() if isinstance(value, np.generic | jax.Array) else value
