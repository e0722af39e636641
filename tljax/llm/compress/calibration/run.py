"""Calibration from start to end: the tokens, the fit, and a check of the written file."""

import functools
import math
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tljax._extras import require
from tljax.llm.compress.calibration import tokens
from tljax.llm.compress.calibration.costs import squared_gradients, type_costs
from tljax.llm.compress.calibration.distillation import distilled
from tljax.llm.compress.calibration.journal import Journal, journal_for
from tljax.llm.compress.calibration.layerwise import Layerwise
from tljax.llm.compress.calibration.sequence import BYTES, fit_in_order
from tljax.llm.compress.mixes import is_quantizable
from tljax.llm.compress.writing import Spool, converted, spool_in
from tljax.llm.data.fields import Columns
from tljax.llm.data.sources import Source
from tljax.llm.evaluation import Comparison, compare_states
from tljax.llm.files import ModelFile, Tensor
from tljax.llm.model.config import Config, model_slots
from tljax.llm.text import Tokenizer
from tljax.ops.precision import fastest_activations
from tljax.quant.formats import FORMATS

TOKENS = 8192
# Below so many bits a weight, the tokens beyond `TOKENS` go to distilling, up to half of all.
_LOW_BITS, _FEWEST_DISTILLED = 4.25, 2048
# The default is then so many tokens for each input of the widest matrix, within these bounds.
_TOKENS_AN_INPUT, _USUAL_COUNTS = 4, (16384, 32768)
_FEWEST_TOKENS, _MOST_TOKENS = 16, 1 << 20
_GRADIENT_TOKENS = 4096
# Gradients come from a draft in Q8_0 up to this many weights. Beyond it, and to write text, Q4_0 serves.
_SMALL_MODEL = 2_500_000_000
# Roughly how the time divides, for the estimate of what is left.
_SHARES = {"sampling": 18, "gradients": 20, "fitting": 50, "distilling": 40, "checking": 3}


@dataclass(frozen=True)
class Request:
    """`data` is None for text that the model writes itself, and `count` for the default."""

    data: Source | None
    count: int | None
    columns: Columns | None
    encoding: str | None = None
    distils: bool = False

    def to_fit(self, file: ModelFile, size: int) -> "Request":
        """For weights of `size` bytes. More tokens and distilling are worth their time only at few bits."""
        if 8 * size >= _LOW_BITS * _weights_in(file):
            return self
        widest = max(
            t.shape[-1] for name, t in file.tensors.items() if name.startswith("blk.") and t.shape[1:]
        )
        count = self.count or int(np.clip(_TOKENS_AN_INPUT * widest, *_USUAL_COUNTS))
        return replace(self, count=count, distils=count > TOKENS)


def requested(
    calibrate: bool | Source | None,
    count: int | None,
    columns: Columns | None,
    encoding: str | None,
    by_default: bool = False,
) -> Request | None:
    """None for a run that does not calibrate. With `by_default` it needs tokens, asked for or not."""
    if not (is_given(calibrate) or by_default):
        if count is not None or columns:
            option = "columns" if columns else "calibration_tokens"
            raise ValueError(f"`{option}` has no effect without `calibrate`")
        return None
    if count is not None and not _FEWEST_TOKENS <= operator.index(count) <= _MOST_TOKENS:
        raise ValueError(
            f"`calibration_tokens` must be from {_FEWEST_TOKENS} to {_MOST_TOKENS:,}, got {count:,}"
        )
    data = None if isinstance(calibrate, bool) else calibrate
    if columns and data is None:
        raise ValueError("`columns` names the fields of data, but `calibrate` gives none")
    return Request(data, count, columns, encoding)


def is_given(calibrate: object) -> bool:
    """An empty list is data too, and is refused as such."""
    return calibrate is not None and calibrate is not False


class Calibration:
    """Its steps are taken in the order that they stand here."""

    def __init__(
        self,
        file: ModelFile,
        config: Config,
        request: Request,
        spool: Spool,
        journal: Journal,
        report: Callable[[str, float], object],
    ) -> None:
        self._file, self._config, self._spool, self._report = file, config, spool, report
        tokenizer, count = Tokenizer.from_file(file), request.count or TOKENS
        self._draft = functools.cache(functools.partial(_draft, file, config, spool))

        def sampled() -> dict[str, np.ndarray]:
            advance = functools.partial(report, "sampling")
            return tokens.sampled(self._draft("Q4_0"), tokenizer, config, count, advance)._asdict()

        if request.data is None:
            self._tokens = tokens.Tokens(**journal.given(count).once("tokens", sampled))
        else:
            self._tokens = tokens.from_data(
                request.data, request.columns, tokenizer, config, count, request.encoding
            )
        self._fitted, self._distilled = _shared_out(self._tokens.fitted, request.distils)
        self._openings = tokens.openings(self._fitted, tokenizer, config)
        self._journal = journal.given(self._fitted, self._distilled, *self._openings)

    def costs(self, options: Mapping[str, Sequence[str]]) -> dict[str, dict[str, float]]:
        """An estimate of the KL that each of the types in `options` would add."""
        costs = self._journal.given(options).once("costs", lambda: self._measured_costs(options))
        return {name: dict(zip(options[name], own.tolist(), strict=True)) for name, own in costs.items()}

    def _measured_costs(self, options: Mapping[str, Sequence[str]]) -> dict[str, np.ndarray]:
        batches = self._fitted[:: max(self._fitted.size // _GRADIENT_TOKENS, 1)]
        draft = self._draft("Q8_0" if _weights_in(self._file) <= _SMALL_MODEL else "Q4_0")
        run = Layerwise(draft, self._config, batches, fastest_activations())
        costs: dict[str, np.ndarray] = {}
        for name, slopes in squared_gradients(run, self._spool, self._by_layer("gradients")):
            if name in options:
                costs[name] = costs.get(name, 0) + type_costs(self._file.tensors[name], options[name], slopes)
        return costs

    def fit(self, types: Mapping[str, str], copied: Collection[str] = ()) -> list[Tensor]:
        """All the tensors in their `types`. Those that no token passes through are rounded plainly."""
        wanted = {
            name: type for name, type in types.items() if not FORMATS[type].is_float and name not in copied
        }
        journal = self._journal.given(wanted)
        fit_in_order(
            Layerwise(self._file, self._config, [*self._fitted, *self._openings]),
            wanted,
            journal,
            self._by_layer("fitting"),
        )
        tensors = {
            name: replace(tensor, type=types[name], read=lambda name=name: journal[name][BYTES].ravel())  # type: ignore[misc]
            if name in journal
            else converted(tensor, types[name])
            for name, tensor in self._file.tensors.items()
        }
        if len(self._distilled):
            original = Layerwise(self._file, self._config, self._distilled)
            advance = functools.partial(self._report, "distilling")
            tensors = distilled(original, replace(self._file, tensors=tensors), wanted, journal, advance)
        return list(tensors.values())

    def check(self, *others: ModelFile) -> tuple[Comparison, list[np.ndarray]]:
        """On the held-out tokens, the first of `others` beside the original, and all their last states."""
        activations, models, states = fastest_activations(), [], []
        for file in (self._file, *others):
            run = Layerwise(
                file, self._config, self._tokens.held_out, "f32" if file is self._file else activations
            )
            models.append(run.model)
            states.append(run.last_states())
            self._report("checking", 1 / (1 + len(others)))
        return Comparison.of([compare_states(models[0], models[1], *states[:2])]), states

    def _by_layer(self, step: str) -> Callable[[float], object]:
        return lambda layers: self._report(step, layers / self._config.layers)


def _weights_in(file: ModelFile) -> int:
    return sum(math.prod(tensor.shape) for tensor in file.tensors.values())


def _shared_out(batches: np.ndarray, distils: bool) -> tuple[np.ndarray, np.ndarray]:
    """The batches to fit on, and those to distil on. Both come from all over, as texts lie by length."""
    count = int((batches >= 0).sum())
    spare = min(count // 2, count - TOKENS) * distils
    taken = len(batches) * spare // count if spare >= _FEWEST_DISTILLED else 0
    is_taken = np.diff(np.arange(len(batches) + 1) * taken // len(batches)) > 0
    return batches[~is_taken], batches[is_taken]


def _draft(file: ModelFile, config: Config, spool: Spool, type: str) -> ModelFile:
    """The model plainly rounded, which is close enough to write text and to give gradients, and faster."""
    tensors = dict(file.tensors)
    for name, slot in model_slots(config, tensors).items():
        tensor = tensors.get(name)
        is_float = tensor and slot.is_matrix and is_quantizable(tensor) and FORMATS[tensor.type].is_float
        if tensor and is_float and tensor.shape[-1] % FORMATS[type].block_size == 0:
            tensors[name] = replace(tensor, type=type, read=spool.once(converted(tensor, type).read))
    return replace(file, tensors=tensors)


@contextmanager
def calibrating(
    file: ModelFile, config: Config, request: Request, out: Path, progress: bool, with_costs: bool = False
) -> Iterator[Calibration]:
    if not config.causal:
        raise ValueError(
            f"`calibrate` and `size` go by a model's predictions of tokens, and {config.architecture} is an "
            "encoder, which makes none: give a `type` alone, from IQ3_S up"
        )
    total = (
        sum(_SHARES.values())
        - _SHARES["sampling"] * (request.data is not None)
        - _SHARES["gradients"] * (not with_costs)
        - _SHARES["distilling"] * (not request.distils)
    )
    layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed} so far, {remaining} left"
    with (
        spool_in(out.parent) as spool,
        journal_for(out) as journal,
        require("threadpoolctl").threadpool_limits(1, "blas"),  # The quantizer has threads of its own.
        require("tqdm").tqdm(
            total=total + 1e-6,
            bar_format=layout,
            smoothing=0,
            leave=False,
            disable=not progress,
            desc="calibrating",
        ) as bar,
    ):

        def report(step: str, share: float) -> None:
            bar.set_description_str(f"calibrating, {step}", refresh=False)
            bar.update(_SHARES[step] * share)

        yield Calibration(file, config, request, spool, journal.given_model(file), report)
