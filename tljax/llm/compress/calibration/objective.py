"""What one matrix is fitted to, and the fit."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tljax.llm.compress.calibration.layerwise import Flow, Layerwise, hook
from tljax.llm.files.values import decoded
from tljax.llm.model.attention import Attention
from tljax.llm.model.block import Block
from tljax.llm.model.context import Context, Weights
from tljax.llm.model.forward import run_block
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

Pull = Callable[[np.ndarray, slice], np.ndarray]
_PROBED_TOKENS = 2048
_ROW_DAMPING = 0.2
# Where each turn starts, as shares of a head's rows. The first rows count most, and cannot help each other.
_TURNS = (0, 0.04, 0.1, 0.2, 0.35, 0.6)
# A token counts by this power of its squared gradient, so that a few do not decide.
_TEMPERING = 0.3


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
            hessian += threads.gram(x)
        sizes.append(np.minimum(roots[:, 0], 1) ** 2)  # a sink's weight makes the other tokens no scarcer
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
    matrices: Sequence[np.ndarray],
    types: Sequence[str],
    evidence: Evidence,
    least_damping: float = 0.0,
    couplings: Sequence[np.ndarray | None] | None = None,
) -> list[np.ndarray]:
    """For matrices with one input, the bytes [n, bytes a row] that best give the original's outputs."""
    hessian, couplings = hessian_of(evidence, least_damping), couplings or [None] * len(types)
    results = {i: encode(w, types[i]) for i, w in enumerate(matrices) if _is_kept_whole(w, types[i])}
    pull = None if evidence.original is None else _pull(evidence, sum(map(len, matrices)))
    kinds = {i: (type, couplings[i] is not None) for i, type in enumerate(types) if i not in results}
    for type, is_coupled in dict.fromkeys(kinds.values()):
        try:
            fitter, own_pull = Fitter(hessian, type), pull
        except np.linalg.LinAlgError:
            fitter, own_pull = Fitter(hessian.diagonal(), type), None
        chosen = [index for index, kind in kinds.items() if kind == (type, is_coupled)]
        alike = [matrices[index] for index in chosen]
        w = np.concatenate(alike) if alike[1:] else alike[0]
        if is_coupled:
            data = _fit_in_turns(w, type, fitter, own_pull, np.concatenate([couplings[i] for i in chosen]))
        else:
            data = fit_rows(w, type, fitter, own_pull)
        results |= dict(zip(chosen, np.split(data, np.cumsum([len(w) for w in alike])[:-1]), strict=True))
    return [results[index] for index in range(len(types))]


def _is_kept_whole(w: np.ndarray, type: str) -> bool:
    """Whether the weights were trained for this format, so that there is no error to make up for."""
    if isinstance(SCHEMES[type], GridScheme):
        return False
    sample = w[:: max(len(w) // _SAMPLED_ROWS, 1)].astype(np.float32)
    errors = np.abs(decoded(encode(sample, type), type) - sample)
    return bool(sample.any() and (errors <= 2 * BF16_ERROR * np.abs(sample)).all())


def fit_rows(w: np.ndarray, type: str, fitter: Fitter, pull: Pull | None = None) -> np.ndarray:
    """`w` may be in half precision."""
    return _by_rows(lambda rows: _rounded(_aims(w, rows, fitter, pull), w[rows], type, fitter), w)


def _fit_in_turns(
    w: np.ndarray, type: str, fitter: Fitter, pull: Pull | None, coupling: np.ndarray
) -> np.ndarray:
    """Some rows of each head at a time, whose errors the later ones make up for."""
    aims = _by_rows(lambda rows: _aims(w, rows, fitter, pull), w)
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


def _aims(w: np.ndarray, rows: slice, fitter: Fitter, pull: Pull | None) -> np.ndarray:
    """What the rows should be."""
    weights = w[rows].astype(np.float32)
    with np.errstate(all="ignore"):
        return weights if pull is None else weights + _CORRECTION * fitter.solve(pull(weights, rows))


def _rounded(aims: np.ndarray, weights: np.ndarray, type: str, fitter: Fitter) -> np.ndarray:
    """A row that plain rounding serves better keeps that. A grid's is as slow as the fit, and is left out."""
    fitted = fitter.encode(aims)
    values = decoded(fitted, type)
    if isinstance(SCHEMES[type], GridScheme) and np.isfinite(values).all():
        return fitted
    plain = encode(weights, type)
    with np.errstate(all="ignore"):
        costs = [fitter.cost(own - aims) for own in (values, decoded(plain, type))]
        return np.where((costs[0] < costs[1])[:, None], fitted, plain)


def _pull(evidence: Evidence, n: int) -> Pull:
    """For some rows, the error that their outputs have before any rounding, times the inputs."""
    k, original, missing = evidence.x.shape[-1], evidence.original, evidence.missing
    assert original is not None

    def summed(errors: Callable[[np.ndarray, slice], np.ndarray], size: int) -> np.ndarray:
        total = np.zeros((size, k), np.float32)
        for part, tokens, roots in evidence.pieces():
            x = evidence.x[tokens]
            weighted = errors(original[tokens] - x, part)
            weighted *= np.square(roots)
            total += threads.product(weighted.T, x)
        return total

    if missing is None and k < 2 * n:
        drift = summed(lambda drift, _: drift, k)
        return lambda w, rows: w @ drift
    return lambda w, rows: summed(
        lambda drift, part: drift @ w.T + (0 if missing is None else missing[part, rows]), len(w)
    )


def couplings(run: Layerwise, layer: int, weights: Weights, flows: Sequence[Flow]) -> dict[str, np.ndarray]:
    """By matrix, the curvature [heads, dim, dim] of attention's squared error in each head's rows.

    Those rows' errors can cancel each other. Attention sees a key only along the queries, which keep to a few
    directions, and likewise the reverse.
    """
    block = run.config.blocks[layer]
    if not isinstance(mixer := block.mixer, Attention):
        return {}
    # Keys that later layers read too are seen along other queries.
    wanted = ["attn_q"] if mixer.is_source else ["attn_q", "attn_k", "attn_qkv"]
    sites = {f"blk.{layer}.{stem}.weight": f"{stem}.out" for stem in wanted if f"{stem}.weight" in weights}
    found = []
    for batch in range(0, len(flows), max(run.batches.size // _PROBED_TOKENS, 1)):
        probe = np.random.default_rng(batch).standard_normal(flows[batch].x.shape, np.float32)
        probe[run.batches[batch] < 0] = 0
        ctx = run.context(layer, weights, batch, [*sites.values(), "attn_out"])
        found.append(
            run.through(layer, ctx, flows[batch], functools.partial(_curvatures, probe, mixer.dim))[1]
        )
    return {name: np.sum([own[site] for own in found], 0) for name, site in sites.items()}


def turns(curvature: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Rows [heads, now] to round, rows [heads, later], and how the first's errors move the second's aims."""
    heads, dim, _ = curvature.shape
    curvature = np.where(np.isfinite(curvature).all((1, 2), keepdims=True), curvature, 0).astype(np.float64)
    diagonal = np.einsum("hii->hi", curvature)
    diagonal += _ROW_DAMPING * (diagonal + np.median(diagonal, 1, keepdims=True)) / 2
    diagonal += 1e-6 * diagonal.max(1, keepdims=True) + 1e-30
    order, head = np.argsort(-diagonal, 1, kind="stable"), np.arange(heads)[:, None]
    ordered, rows = curvature[head[..., None], order[..., None], order[:, None]], head * dim + order
    starts = sorted({int(share * dim) for share in _TURNS})
    for first, end in zip(starts, [*starts[1:], dim], strict=True):
        carry = -np.linalg.solve(ordered[:, end:, end:], ordered[:, end:, first:end])
        yield rows[:, first:end], rows[:, end:], carry.astype(np.float32)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _curvatures(probe: Array, dim: int, block: Block, ctx: Context, x: Array, state: Any) -> Any:
    """The gradients along a random `probe` have the curvature as their second moment."""

    def run(nudges: dict[str, Array]) -> dict[str, Array]:
        hooks = {site: hook(site, jnp.add, nudge) for site, nudge in nudges.items()}
        return run_block(block, replace(ctx, hooks=hooks), x, state)[2]

    nudges = {
        site: jnp.zeros_like(own) for site, own in jax.eval_shape(run, {}).items() if site != "attn_out"
    }
    found = {}
    for site, g in jax.grad(lambda nudges: jnp.vdot(run(nudges)["attn_out"], probe))(nudges).items():
        g = g.reshape(-1, g.shape[-1] // dim, dim)
        g *= (jnp.square(g).sum(-1, keepdims=True) + 1e-30) ** ((_TEMPERING - 1) / 2)
        found[site] = jnp.einsum("thi,thj->hij", g, g, precision="highest")
    return None, None, found
