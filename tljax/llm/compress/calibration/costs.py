"""An estimate of the KL that each type would add to the model, tensor by tensor.

The labels are drawn from the model's own predictions, so that squared gradients are the KL's curvature.
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tljax.llm.compress.calibration.layerwise import Flow, Layerwise, by_token, hook
from tljax.llm.compress.calibration.objective import Evidence, hessian_of
from tljax.llm.compress.calibration.tokens import drawn
from tljax.llm.compress.writing import Spool
from tljax.llm.files import Tensor
from tljax.llm.files.values import decoded, naming, stored_rows
from tljax.llm.model.block import Block
from tljax.llm.model.context import Context
from tljax.llm.model.forward import Model, final_norm, run_block
from tljax.ops.label_scores import ROWS
from tljax.quant import QTensor
from tljax.quant.quantizer import encode, threads
from tljax.quant.quantizer.feedback import conditional_weights

_SAMPLED_ROWS = 48
_SAMPLED_EXPERTS = 4
# A head's rows make up for each other too, which leaves about this share of their cost.
_COUPLED, _COUPLED_SHARE = ("attn_q.weight", "attn_k.weight"), 0.5


class Slopes(NamedTuple):
    """Squared gradients of a matrix's outputs, summed two ways, and what the matrix was given."""

    by_token: np.ndarray  # [tokens], or [choices] for experts
    by_row: np.ndarray  # [matrices, n]
    x: np.ndarray | None  # [tokens or choices, k]
    experts: np.ndarray | None  # like `by_token`


def squared_gradients(
    run: Layerwise, spool: Spool, advance: Callable[[float], object]
) -> Iterator[tuple[str, Slopes]]:
    """Each matrix by name, last to first. A tied embedding comes twice. `advance` is told of each layer."""
    flows = run.embedded()
    for layer in range(run.config.layers):
        weights = run.read(layer)
        for batch, flow in enumerate(flows):
            spool[layer, batch] = np.asarray(flow.x).astype(jnp.bfloat16)
            flows[batch], _ = run.step(layer, weights, batch, flow)
        advance(1 / 3)
    # From here on a flow holds the gradients of the stream, and of the shared keys and values.
    states = [flow.states for flow in flows]
    flows, slopes = _through_head(run, flows)
    yield "token_embd.weight" if run.model.head is None else "output.weight", slopes
    for layer in reversed(range(run.config.layers)):
        block, weights = run.config.blocks[layer], run.read(layer)
        stems = tuple(name.removesuffix(".weight") for name, w in weights.items() if isinstance(w, QTensor))
        sites = [f"{stem}.{end}" for stem in stems for end in ("out", "experts", "in")]
        found = []
        for batch, (g, g_states) in enumerate(flows):
            x, source = jnp.asarray(spool[layer, batch].astype(np.float32)), block.mixer.source
            ctx = run.context(layer, weights, batch, sites)
            ctx.shared = None if source is None else states[batch][source]
            g, g_read, *own = _backward(block, ctx, x, g, g_states[layer])
            if source is not None:
                earlier = g_states[source]
                g_states[source] = g_read if earlier is None else jax.tree.map(jnp.add, earlier, g_read)
            flows[batch] = Flow(jax.block_until_ready(g), g_states)
            found.append(own)
        for stem in stems:
            yield f"blk.{layer}.{stem}.weight", _gathered(stem, found)
        advance(2 / 3)
    yield "token_embd.weight", _of_embedding(run, by_token(flow.x for flow in flows))


def _gathered(stem: str, found: list[Any]) -> Slopes:
    tokens, rows, seen = zip(*found, strict=True)
    weights = by_token(own[stem] for own in tokens)
    x, experts = (
        by_token(own[site] for own in seen) if site in seen[0] else None
        for site in (f"{stem}.in", f"{stem}.experts")
    )
    return Slopes(
        weights.ravel(),
        np.sum([own[stem] for own in rows], 0),
        None if x is None else x.reshape(-1, x.shape[-1]),
        None if experts is None else experts.ravel(),
    )


def _of_embedding(run: Layerwise, g: np.ndarray) -> Slopes:
    """A row's error goes straight into the stream, as if through a matrix whose inputs were the gradients."""
    g = g.reshape(len(g), -1, run.config.width).sum(1)  # A wider stream starts as copies of the row.
    g = g[run.real] * np.float32(run.config.embedding_scale)
    sizes = np.einsum("tk,tk->t", g, g)
    by_row = np.bincount(run.ids[run.real], sizes, run.config.vocab_size)
    return Slopes(sizes, by_row[None], None, None)


def _through_head(run: Layerwise, flows: list[Flow]) -> tuple[list[Flow], Slopes]:
    keys = jax.random.split(jax.random.key(0), len(flows))
    # What follows from the first token alone is of no use, and can hang on two huge numbers that cancel.
    scored = [(ids >= 0) & (np.arange(ids.shape[-1]) > 0) for ids in run.batches]
    found = [
        jax.block_until_ready(_head_backward(run.model, flow.x, own, key))
        for flow, own, key in zip(flows, scored, keys, strict=True)
    ]
    g, normed, by_row = zip(*found, strict=True)
    slopes = Slopes(by_token(scored).astype(np.float32), np.sum(by_row, 0)[None], by_token(normed), None)
    return [Flow(own, [None] * run.config.layers) for own in g], slopes


@jax.jit
def _head_backward(model: Model, x: Array, real: Array, key: Array) -> tuple[Array, Array, Array]:
    def visit(by_row: Array, chunk: tuple[Array, ...]) -> tuple[Array, Array]:
        x, real, chance = chunk
        logits, pull_back = jax.vjp(model.logits, x)
        p = jax.nn.softmax(logits)
        labels = drawn(p, chance)
        g = jnp.where(real, p - jax.nn.one_hot(labels, p.shape[-1]), 0)
        return by_row + real[:, 0].astype(p.dtype) @ (p * (1 - p)) * model.config.logit_scale**2, pull_back(
            g
        )[0]

    rows = np.gcd(ROWS, real.size)
    chunks = [
        own.reshape(real.size // rows, rows, -1) for own in (x, real, jax.random.uniform(key, (real.size, 2)))
    ]
    by_row, g = lax.scan(visit, jnp.zeros(model.config.vocab_size, jnp.float32), tuple(chunks))
    return g.reshape(x.shape), final_norm(model, x), by_row


@functools.partial(jax.jit, static_argnums=0)
def _backward(block: Block, ctx: Context, x: Array, g: Array, g_state: Any) -> Any:
    """The gradients of x and of the keys and values that were read, both sums of squares, and the inputs."""

    def run(x: Array, shared: Any, nudges: dict[str, Array]) -> Any:
        hooks = {site: hook(site, jnp.add, nudge) for site, nudge in nudges.items()}
        x, state, seen = run_block(block, replace(ctx, shared=shared, hooks=hooks), x, None)
        return (x, None if g_state is None else state), seen

    shapes = jax.eval_shape(run, x, ctx.shared, {})[1]
    nudges = {site: jnp.zeros_like(own) for site, own in shapes.items() if site.endswith(".out")}
    _, pull_back, seen = jax.vjp(run, x, ctx.shared, nudges, has_aux=True)
    g, g_read, slopes = pull_back((g, g_state))
    by_token, by_row = {}, {}
    for site, slope in slopes.items():
        stem, squares = site.removesuffix(".out"), jnp.square(slope)
        by_token[stem], squares = squares.sum(-1), squares.reshape(-1, slope.shape[-1])
        if (experts := seen.get(f"{stem}.experts")) is None:
            by_row[stem] = squares.sum(0, keepdims=True)
        else:
            by_row[stem] = jax.ops.segment_sum(
                squares, experts.ravel(), ctx.weights[f"{stem}.weight"].shape[0]
            )
    return g, g_read, by_token, by_row, {site: own for site, own in seen.items() if site not in slopes}


def type_costs(tensor: Tensor, types: Sequence[str], slopes: Slopes) -> np.ndarray:
    """Squared rounding errors, times their rows' squared gradients and what their columns' inputs are worth.

    The result is twice the KL, summed over the tokens. Rows are sampled as often as they count.
    """
    stored, random = stored_rows(tensor), np.random.default_rng(0)
    by_row = np.nan_to_num(slopes.by_row.astype(np.float64), posinf=0)
    costs, total = np.zeros(len(types)), by_row.sum()
    if not total:
        return costs
    drawn = random.choice(len(stored), _SAMPLED_EXPERTS, p=by_row.sum(1) / total)
    for matrix, count in Counter(drawn.tolist()).items():
        rows = random.choice(by_row.shape[1], _SAMPLED_ROWS, p=by_row[matrix] / by_row[matrix].sum())
        w, columns = (
            decoded(stored[matrix, rows], tensor.type),
            _column_weights(slopes, matrix, tensor.shape[-1]),
        )
        with naming(tensor.name):
            errors = threads.each(functools.partial(_squared_errors, w), types)
        costs += np.array(errors) @ columns * total * count / _SAMPLED_EXPERTS
    return costs * (_COUPLED_SHARE if tensor.name.endswith(_COUPLED) else 1)


def _squared_errors(w: np.ndarray, type: str) -> np.ndarray:
    return np.square(decoded(encode(w, type), type) - w).mean(0)


def _column_weights(slopes: Slopes, matrix: int, k: int) -> np.ndarray:
    """Each column's mean squared input, times the share of its error that other columns cannot make up for.

    A token's input is paired with its own gradient: an attention sink has a huge one, and a small input.
    """
    if slopes.x is None:
        return np.full(k, 1 / k)
    by_token = np.nan_to_num(slopes.by_token.astype(np.float64), posinf=0)
    evidence = Evidence(slopes.x, by_token)
    evidence = evidence if slopes.experts is None else evidence.of_expert(slopes.experts, matrix)
    squares = sum(np.square(x, dtype=np.float64).sum(0) for x in evidence.pieces(slopes.x))
    hessian = hessian_of(evidence._replace(weights=(evidence.weights > 0).astype(np.float32)))
    return squares / (evidence.weights.sum() or 1) * conditional_weights(hessian) / hessian.diagonal()
