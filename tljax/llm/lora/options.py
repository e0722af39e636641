"""The settings of a fine-tuning run."""

import math
from dataclasses import dataclass

from tljax.llm.lora.initialization import LINEAR_LAYERS, checked_alpha

SCHEDULES = ("constant", "linear", "cosine")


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
    activations: str = "f32"

    def __post_init__(self) -> None:
        checked_alpha(self.rank, self.alpha)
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
