"""What one matrix is fitted to, and the fit."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tljax.llm.files.values import decoded
from tljax.quant.formats import FORMATS
from tljax.quant.quantizer import encode
from tljax.quant.quantizer.feedback import Fitter

# These were chosen by the KL on other text.
# Damping adds a share of each input's own square, and of the median square for each input a token.
_OWN_DAMPING, _SCARCITY_DAMPING = 0.2, 2.5
# How far the weights move towards those that would undo the earlier matrices' errors on these tokens.
_CORRECTION = 0.65
_MOST_AT_ONCE = 1 << 24
_TOKENS_AT_ONCE = 2048


class Evidence(NamedTuple):
    """A matrix's inputs [tokens, k] in the model so far and in the original, and each token's weight."""

    x: np.ndarray
    weights: np.ndarray
    original: np.ndarray | None = None
    # [tokens, n], what the residual stream lacks where the matrix adds to it
    missing: np.ndarray | None = None
    tokens: np.ndarray | None = None  # the rows of `x` and `original` that it meets, if not all

    def of_expert(self, experts: np.ndarray, expert: int) -> "Evidence":
        """From that of a stack, whose `weights` are by choice and whose inputs are by choice or by token."""
        choices = np.flatnonzero(experts.ravel() == expert)
        # The shares of a token's experts sum to one, so each has to add all that is missing.
        missing = (
            None if self.missing is None else self.missing[choices // (experts.size // len(self.missing))]
        )
        tokens = choices // (experts.size // len(self.x))
        return self._replace(weights=self.weights[choices], missing=missing, tokens=tokens)

    def pieces(self) -> Iterator[tuple[slice, np.ndarray | slice, np.ndarray]]:
        for first in range(0, len(self.weights), _TOKENS_AT_ONCE):
            part = slice(first, first + _TOKENS_AT_ONCE)
            yield part, part if self.tokens is None else self.tokens[part], np.sqrt(self.weights[part, None])


def hessian_of(evidence: Evidence, least_damping: float = 0.0) -> np.ndarray:
    """Positive definite, and nearer to a diagonal the fewer tokens there are."""
    k = evidence.x.shape[-1]
    hessian, sizes = np.zeros((k, k), np.float32), [np.zeros(0)]
    for _, tokens, roots in evidence.pieces():
        x = evidence.x[tokens] * roots
        with np.errstate(all="ignore"):
            hessian += x.T @ x
        sizes.append(roots[:, 0] ** 2)
    weights, diagonal = np.concatenate(sizes).astype(np.float64), hessian.diagonal().copy()
    if not 1e-30 < diagonal.mean() < np.inf:
        return np.eye(k, dtype=np.float32)
    tokens = weights.sum() ** 2 / np.square(weights).sum()
    scarcity = _SCARCITY_DAMPING * k / tokens
    typical = max(np.median(diagonal), 1e-3 * diagonal.mean())
    hessian[np.diag_indices(k)] += (
        _OWN_DAMPING * diagonal + scarcity * typical + least_damping * diagonal.mean()
    )
    return hessian


def fit(
    matrices: Sequence[np.ndarray], types: Sequence[str], evidence: Evidence, least_damping: float = 0.0
) -> list[np.ndarray]:
    """For matrices with one input, the bytes [n, bytes a row] that best give the original's outputs."""
    hessian = hessian_of(evidence, least_damping)
    results: dict[int, np.ndarray] = {}
    pull = None if evidence.original is None else _pull(evidence, sum(map(len, matrices)))
    for type in dict.fromkeys(types):
        try:
            fitter, own_pull = Fitter(hessian, type), pull
        except np.linalg.LinAlgError:
            fitter, own_pull = Fitter(hessian.diagonal(), type), None
        chosen = [index for index, own in enumerate(types) if own == type]
        alike = [matrices[index] for index in chosen]
        data = fit_rows(np.concatenate(alike) if alike[1:] else alike[0], type, fitter, own_pull)
        results |= dict(zip(chosen, np.split(data, np.cumsum([len(w) for w in alike])[:-1]), strict=True))
    return [results[index] for index in range(len(types))]


def fit_rows(
    w: np.ndarray, type: str, fitter: Fitter, pull: Callable[[np.ndarray, slice], np.ndarray] | None = None
) -> np.ndarray:
    """`w` may be in half precision. A row that plain rounding serves better keeps that."""
    out = np.empty((len(w), FORMATS[type].row_bytes(w.shape[1])), np.uint8)
    step = max(_MOST_AT_ONCE // w.shape[1], 1)
    for first in range(0, len(w), step):
        rows = slice(first, first + step)
        weights = w[rows].astype(np.float32)
        plain = encode(weights, type)
        aims = weights if pull is None else weights + _CORRECTION * fitter.solve(pull(weights, rows))
        fitted = fitter.encode(aims)
        with np.errstate(all="ignore"):
            costs = [fitter.cost(decoded(own, type) - aims) for own in (fitted, plain)]
            out[rows] = np.where((costs[0] < costs[1])[:, None], fitted, plain)
    return out


def _pull(evidence: Evidence, n: int) -> Callable[[np.ndarray, slice], np.ndarray]:
    """For some rows, the error that their outputs have before any rounding, times the inputs."""
    k, original, missing = evidence.x.shape[-1], evidence.original, evidence.missing
    assert original is not None

    def summed(errors: Callable[[np.ndarray, slice], np.ndarray], size: int) -> np.ndarray:
        total = np.zeros((size, k), np.float32)
        for part, tokens, roots in evidence.pieces():
            x = evidence.x[tokens]
            weighted = errors(original[tokens] - x, part)
            weighted *= np.square(roots)
            total += weighted.T @ x
        return total

    if missing is None and k < 2 * n:
        drift = summed(lambda drift, _: drift, k)
        return lambda w, rows: w @ drift
    return lambda w, rows: summed(
        lambda drift, part: drift @ w.T + (0 if missing is None else missing[part, rows]), len(w)
    )
