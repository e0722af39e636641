"""At few bits, each row's scale is then trained on the KL from the original, through the packed model.

The fit lowers each matrix's squared error, which cannot tell how far later layers should trust a noisy row.
The tokens have to be new ones, since the fit has left little error on its own.
"""

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tljax._extras import require
from tljax.llm.compress.calibration.journal import Journal
from tljax.llm.compress.calibration.layerwise import Layerwise, hook
from tljax.llm.evaluation.text import divergence
from tljax.llm.files import ModelFile, Tensor
from tljax.llm.files.loading import read_model
from tljax.llm.model.block import Block
from tljax.llm.model.context import Context
from tljax.llm.model.forward import Model, embed_and_place, final_norm, run_block, run_layers, without_layers
from tljax.ops.precision import fastest_activations
from tljax.ops.recomputation import checkpoint
from tljax.quant.quantizer.scaling import SCALABLE, scale_rows

# Adam's first rate for so many steps. It falls to a tenth, and starts lower in a longer run.
_RATE, _USUAL_STEPS = 3.5e-3, 32
_WHOLE_SHARE = 0.4  # of that rate, for the gain that all rows of a matrix share
_DECAYS = 0.7, 0.95
_STEP = "step"

# By matrix, the logarithms of its own gain and of its rows'. A stack's matrices share them.
Gains = dict[str, tuple[Array, Array]]


def distilled(
    original: Layerwise,
    packed: ModelFile,
    names: Collection[str],
    journal: Journal,
    advance: Callable[[float], object],
) -> dict[str, Tensor]:
    """The tensors of `packed`, with the rows of those in `names` rescaled to suit the original's tokens.

    `advance` is told each share of the work. It goes on after the last step that the journal has.
    """
    tensors = {name: packed.tensors[name] for name in names if _can_scale(packed, name)}
    texts = np.concatenate(original.batches)
    targets = np.zeros((*texts.shape, original.config.width), np.float32)
    targets[texts >= 0] = journal.once("targets", lambda: {"states": original.last_states()})["states"]
    advance(1 / 3)
    model = read_model(packed, original.config, fastest_activations())
    order = np.random.default_rng(0).permutation(np.flatnonzero(texts[:, 1] >= 0))
    gains: Gains = {name: (jnp.zeros(()), jnp.zeros(t.shape[-2])) for name, t in tensors.items()}
    optimizer = _optimizer(len(order))
    state, first, update = (gains, optimizer.init(gains)), 0, jax.jit(functools.partial(_update, optimizer))
    if _STEP in journal:
        first, *leaves = journal[_STEP].values()  # type: ignore[assignment]
        state = jax.tree.unflatten(jax.tree.structure(state), list(map(jnp.asarray, leaves)))
    advance(2 / 3 * first / len(order))
    for done, text in enumerate(order[first:], first + 1):
        slopes = jax.grad(_kl)(state[0], model, original.model, texts[text, None], targets[text, None])
        state = update(slopes, *state)
        journal[_STEP] = {str(i): np.asarray(own) for i, own in enumerate([done, *jax.tree.leaves(state)])}
        advance(2 / 3 / len(order))
    return packed.tensors | {name: _scaled(tensors[name], own) for name, own in _factors(state[0]).items()}


def _can_scale(file: ModelFile, name: str) -> bool:
    tensor = file.tensors[name]
    if not name.startswith("blk."):  # Most rows of the head meet no token.
        return False
    # A hook cannot tell which expert's bias it sees.
    has_biases = len(tensor.shape) > 2 and name.replace(".weight", ".bias") in file.tensors
    return tensor.type in SCALABLE and not has_biases


def _scaled(tensor: Tensor, factors: Array) -> Tensor:
    def read() -> np.ndarray:
        rows = tensor.read().reshape(*tensor.shape[:-1], -1)
        return scale_rows(rows, tensor.type, np.asarray(factors)).ravel()

    return replace(tensor, read=read)


def _optimizer(steps: int) -> Any:
    optax, rate = require("optax"), _RATE * min(_USUAL_STEPS / steps, 1) ** 0.25
    return optax.chain(
        optax.zero_nans(),
        optax.clip_by_global_norm(1e-3),  # Every text counts alike.
        optax.adam(optax.linear_schedule(rate, rate / 10, steps), *_DECAYS, eps=1e-14),
    )


def _update(optimizer: Any, slopes: Gains, gains: Gains, moments: Any) -> tuple[Gains, Any]:
    steps, moments = optimizer.update(slopes, moments)
    return {
        name: (whole + _WHOLE_SHARE * steps[name][0], rows + steps[name][1])
        for name, (whole, rows) in gains.items()
    }, moments


@jax.jit
def _factors(gains: Gains) -> dict[str, Array]:
    return {name: jnp.exp(whole + rows) for name, (whole, rows) in gains.items()}


def _kl(gains: Gains, model: Model, reference: Model, ids: np.ndarray, targets: np.ndarray) -> Array:
    """It is not compiled as a whole, so that equal layers share a program."""
    features = scaled_features(model, _factors(gains), ids)
    return _mean_kl(without_layers(reference), without_layers(model), targets, features, ids >= 0)


def scaled_features(model: Model, factors: Mapping[str, Array], ids: np.ndarray) -> Array:
    """The features that the model would give if those matrices' rows were multiplied."""
    x, _, layers, _ = embed_and_place(model, ids)
    for index, ctx in layers.items():
        hooks = {}
        for name in ctx.weights:
            if (own := factors.get(f"blk.{index}.{name}")) is not None:
                stem = name.removesuffix(".weight")
                site, bias = f"{stem}.out", ctx.weights.get(f"{stem}.bias")
                hooks[site] = hook(site, _before_bias, (own, bias))
        # Padding is computed, so that texts share a program.
        layers[index] = replace(ctx, hooks=hooks, counts=None)
    return final_norm(model, run_layers(model.config.blocks, layers, x, [None] * len(layers), _layer)[0])


def _before_bias(given: tuple[Array, Array | None], y: Array) -> Array:
    factors, bias = jax.tree.map(lambda own: jnp.broadcast_to(own, y.shape), given)
    return y * factors if bias is None else (y - bias) * factors + bias


@functools.partial(jax.jit, static_argnums=0)
def _layer(block: Block, ctx: Context, x: Array, state: Any) -> Any:
    layer, arguments = checkpoint(
        functools.partial(run_block, block), ctx, x, state, keep_matmuls=True, closes_over=False
    )
    return layer(*arguments)


@jax.jit
def _mean_kl(reference: Model, model: Model, expected: Array, got: Array, real: Array) -> Array:
    kl, _ = divergence(reference, model, expected, got)
    # What follows from the first token can hang on two huge numbers that cancel, and must not drown the rest.
    kl = kl.at[:, 0].set(jnp.log1p(kl[:, 0]))
    return jnp.where(real, kl, 0).sum() / real.sum()
