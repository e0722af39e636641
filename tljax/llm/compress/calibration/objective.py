"""What one matrix is fitted to, and the fit."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tljax.llm.compress.calibration.heads import turns
from tljax.llm.files.values import decoded
from tljax.quant.formats import FORMATS
from tljax.quant.quantizer import encode, threads
from tljax.quant.quantizer.feedback import Fitter
from tljax.quant.quantizer.schemes import SCHEMES, GridScheme
from tljax.quant.quantizer.trained import BF16_ERROR

# These were chosen by the KL on other text.
# Damping adds a share of each input's own square, and of the median square for each input a token.
_OWN_DAMPING, _SCARCITY_DAMPING = 0.2, 2.5
# How far the weights move towards those that would undo the earlier matrices' errors on these tokens.
_CORRECTION = 0.65
# Of weights for one thread, and the fewest rows for one.
_MOST_AT_ONCE, _LEAST_ROWS = 1 << 22, 96
_SAMPLED_ROWS = 8
_TOKENS_AT_ONCE = 2048

# From some rows' weights and their place, to the change that would undo the error of their outputs.
Correction = Callable[[np.ndarray, slice], np.ndarray]


class Evidence(NamedTuple):
    """A matrix's inputs [tokens, k] in the model so far, and each token's weight.

    With the `original` inputs or the `outputs` [tokens, n] to aim at, it also makes up for earlier errors.
    These three arrays may be in half precision.
    """

    x: np.ndarray
    weights: np.ndarray
    original: np.ndarray | None = None
    outputs: np.ndarray | None = None
    tokens: np.ndarray | None = None  # the rows of those arrays that it meets, if not all

    def of_expert(self, experts: np.ndarray, expert: int) -> "Evidence":
        """From that of a stack, whose `weights` are by choice and whose inputs are by choice or by token."""
        choices = np.flatnonzero(experts.ravel() == expert)
        return self._replace(weights=self.weights[choices], tokens=choices // (experts.size // len(self.x)))

    def pieces(self, values: np.ndarray) -> Iterator[np.ndarray]:
        """Its rows of one of its arrays, each times the root of its weight."""
        for first in range(0, len(self.weights), _TOKENS_AT_ONCE):
            part = slice(first, first + _TOKENS_AT_ONCE)
            piece = values[part if self.tokens is None else self.tokens[part]].astype(np.float32)
            piece *= np.sqrt(self.weights[part, None]).astype(np.float32)
            yield piece


def hessian_of(evidence: Evidence, least_damping: float = 0.0) -> np.ndarray:
    """Positive definite, and nearer to a diagonal the fewer tokens there are."""
    k = evidence.x.shape[-1]
    hessian = threads.gram(evidence.pieces(evidence.x), k)
    weights = np.minimum(evidence.weights, 1, dtype=np.float64)  # A sink makes the other tokens no scarcer.
    diagonal = hessian.diagonal().copy()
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
    matrices: Sequence[np.ndarray],
    types: Sequence[str],
    evidence: Evidence,
    least_damping: float = 0.0,
    couplings: Sequence[np.ndarray | None] | None = None,
) -> list[np.ndarray]:
    """For matrices with one input, the bytes [n, bytes a row] that best give the original's outputs."""
    hessian, couplings = hessian_of(evidence, least_damping), couplings or [None] * len(types)
    results = {i: encode(w, types[i]) for i, w in enumerate(matrices) if _is_kept_whole(w, types[i])}
    shared = None
    kinds = {i: (type, couplings[i] is not None) for i, type in enumerate(types) if i not in results}
    for type, is_coupled in dict.fromkeys(kinds.values()):
        try:
            fitter = Fitter(hessian, type)
        except np.linalg.LinAlgError:
            fitter, correction = Fitter(hessian.diagonal(), type), None
        else:
            correction = shared = shared or _correction(evidence, hessian.diagonal(), fitter)
        chosen = [index for index, kind in kinds.items() if kind == (type, is_coupled)]
        alike = [matrices[index] for index in chosen]
        w = np.concatenate(alike) if alike[1:] else alike[0]
        if is_coupled:
            data = _fit_in_turns(w, type, fitter, correction, np.concatenate([couplings[i] for i in chosen]))
        else:
            data = fit_rows(w, type, fitter, correction)
        results |= dict(zip(chosen, np.split(data, np.cumsum([len(w) for w in alike])[:-1]), strict=True))
    return [results[index] for index in range(len(types))]


def _is_kept_whole(w: np.ndarray, type: str) -> bool:
    """Whether the weights were trained for this format, so that there is no error to make up for."""
    if isinstance(SCHEMES[type], GridScheme):
        return False
    sample = w[:: max(len(w) // _SAMPLED_ROWS, 1)].astype(np.float32)
    errors = np.abs(decoded(encode(sample, type), type) - sample)
    return bool(sample.any() and (errors <= 2 * BF16_ERROR * np.abs(sample)).all())


def fit_rows(w: np.ndarray, type: str, fitter: Fitter, correction: Correction | None = None) -> np.ndarray:
    """`w` may be in half precision."""
    return _by_rows(lambda rows: _rounded(_aims(w, rows, correction), w[rows], type, fitter), w)


def _fit_in_turns(
    w: np.ndarray, type: str, fitter: Fitter, correction: Correction | None, coupling: np.ndarray
) -> np.ndarray:
    """Some rows of each head at a time, whose errors the later ones make up for."""
    aims = _by_rows(lambda rows: _aims(w, rows, correction), w)
    out = np.empty((len(w), FORMATS[type].row_bytes(w.shape[1])), np.uint8)

    def rounded(aims: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return _by_rows(lambda rows: _rounded(aims[rows], weights[rows], type, fitter), aims)

    for now, later, carry in turns(coupling):
        rows = now.ravel()
        out[rows] = rounded(aims[rows], w[rows])
        aims[later] += carry @ (decoded(out[rows], type) - aims[rows]).reshape(*now.shape, -1)
    return out


def _by_rows(function: Callable[[slice], np.ndarray], w: np.ndarray) -> np.ndarray:
    return np.concatenate(
        threads.each(function, threads.shares(len(w), _LEAST_ROWS, _MOST_AT_ONCE // w.shape[1]))
    )


def _aims(w: np.ndarray, rows: slice, correction: Correction | None) -> np.ndarray:
    """What the rows should be."""
    weights = w[rows].astype(np.float32)
    with np.errstate(all="ignore"):
        return weights if correction is None else weights + _CORRECTION * correction(weights, rows)


def _rounded(aims: np.ndarray, weights: np.ndarray, type: str, fitter: Fitter) -> np.ndarray:
    """A row that plain rounding serves better keeps that. A grid's is as slow as the fit, and is left out."""
    fitted = fitter.encode(aims)
    if isinstance(SCHEMES[type], GridScheme) and _has_finite_units(fitted, type):
        return fitted
    plain = encode(weights, type)
    with np.errstate(all="ignore"):
        costs = [fitter.cost(decoded(own, type) - aims) for own in (fitted, plain)]
        return np.where((costs[0] < costs[1])[:, None], fitted, plain)


def _has_finite_units(data: np.ndarray, type: str) -> bool:
    """A grid's block starts with its float16."""
    return bool(np.isfinite(data.view(np.float16)[:, :: FORMATS[type].block_bytes // 2]).all())


def _correction(evidence: Evidence, diagonal: np.ndarray, fitter: Fitter) -> Correction | None:
    """By least squares, for the error that the outputs have before rounding. `diagonal` is the Hessian's."""
    wanted = evidence.original if evidence.outputs is None else evidence.outputs
    if wanted is None:
        return None
    pull, damping = np.zeros((wanted.shape[1], len(diagonal)), np.float32), diagonal.copy()
    with np.errstate(all="ignore"):
        for x, y in zip(evidence.pieces(evidence.x), evidence.pieces(wanted), strict=True):
            if evidence.outputs is None:
                y -= x
            else:
                damping -= np.einsum("tk,tk->k", x, x)
            pull += threads.product(y.T, x)
        if evidence.outputs is None:
            drift = _by_rows(lambda rows: fitter.solve(pull[rows]), pull)
            return lambda w, rows: w @ drift
    # The damping holds the weights where they are. Written so, their own outputs are never computed.
    return lambda w, rows: fitter.solve(pull[rows] + w * damping) - w
