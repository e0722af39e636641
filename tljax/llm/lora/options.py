"""The settings of a fine-tuning run."""

import math
from dataclasses import dataclass

from tljax.llm.lora.initialization import LINEAR_LAYERS, checked_alpha
from tljax.quant.matmul import check_activations

SCHEDULES = ("constant", "linear", "cosine")
LEAST_COUNTS = {
    "steps": 1,
    "epochs": 1,
    "warmup": 0,
    "batch_size": 1,
    "accumulate": 1,
    "max_length": 2,
    "held_out": 0,
    "eval_every": 1,
    "save_every": 1,
    "seed": 0,
}


@dataclass(frozen=True)
class Options:
    """One field for each flag of `tljax finetune`. None stands for a default that depends on the run."""

    rank: int = 8
    alpha: float | None = None
    targets: tuple[str, ...] = LINEAR_LAYERS
    steps: int | None = None
    epochs: int = 3
    lr: float = 2e-4
    warmup: int = 0
    schedule: str = "constant"
    batch_size: int = 4
    accumulate: int = 1
    max_length: int = 512
    columns: dict[str, str] | None = None
    held_out: int | None = None
    eval_every: int = 100
    save_every: int = 10
    seed: int = 0
    remat: bool | None = None
    activations: str | None = None
    beta: float | None = None

    def __post_init__(self) -> None:
        checked_alpha(self.rank, self.alpha)
        if self.activations is not None:
            check_activations(self.activations)
        for name, least in LEAST_COUNTS.items():
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int) and value >= least):
                raise ValueError(f"`{name}` must be a whole number of at least {least}, got {value!r}")
        if self.schedule not in SCHEDULES:
            raise ValueError(f"`schedule` must be one of {', '.join(SCHEDULES)}, got {self.schedule!r}")
        if self.beta is not None and not 0 < self.beta < math.inf:
            raise ValueError(f"`beta` must be above 0, got {self.beta}")
        if not 0 < self.lr < math.inf:
            raise ValueError(f"the learning rate must be above 0, got {self.lr}")
        if self.seed >= 2**32:
            raise ValueError(f"the seed must be below 2^32, got {self.seed}")

    @property
    def examples_per_step(self) -> int:
        return self.batch_size * self.accumulate

    def rate_at(self, done: int, steps: int) -> float:
        """The learning rate after `done` of `steps` steps."""
        if done < self.warmup:
            return self.lr * (done + 1) / self.warmup
        part = (done - self.warmup) / (steps - self.warmup)
        factors = {"constant": 1, "linear": 1 - part, "cosine": (1 + math.cos(math.pi * part)) / 2}
        return self.lr * factors[self.schedule]
