"""The dynamic loss scale, which keeps the gradients of float16 training within that type's range."""

from typing import NamedTuple

# Powers of two, so that scaling rounds nothing. They multiply the sum of a batch's terms and not their mean,
# which makes them about a thousand times smaller than PyTorch's, and independent of how a step is split.
FIRST, LEAST, MOST = 2.0**6, 2.0**-14, 2.0**12
STEPS_TO_GROW = 200


class LossScale(NamedTuple):
    value: float = FIRST
    streak: int = 0  # steps since the value last changed
    skipped: int = 0  # steps of the whole run that made no update

    def after_update(self) -> "LossScale":
        if self.streak + 1 < STEPS_TO_GROW:
            return self._replace(streak=self.streak + 1)
        return LossScale(min(2 * self.value, MOST), 0, self.skipped)

    def after_overflow(self) -> "LossScale":
        return LossScale(max(self.value / 2, LEAST), 0, self.skipped + 1)
