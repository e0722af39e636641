"""Whole models in the 16-bit modes."""

import functools

import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import tljax as tl
from tests.llm.lora.runs import random_adapter
from tests.quant.reference import relative_error
from tljax import llm
from tljax.llm.model.forward import forward, tensors_of

TOKENS = np.random.default_rng(0).integers(3, 300, (2, 21))


@functools.partial(jax.jit, static_argnums=2)
def loss_and_gradient(adapter, model, remat, weight=1.0):
    loss, gradient = jax.value_and_grad(lambda a: weight * llm.lora.loss(a, model, TOKENS, remat=remat))(
        adapter
    )
    return loss / weight, ravel_pytree(gradient)[0] / weight


def overflowing(model):
    """As in Gemma, the feed-forward layers' activations and the stream pass 65,504."""
    ups = {name: np.asarray(tl.dequantize(q)) for name, q in tensors_of(model).items() if "ffn_up" in name}
    return model.with_weights(
        {name: tl.quantize(w * (6e4 / abs(w).max()), "Q8_0") for name, w in ups.items()}
    )


@pytest.mark.parametrize(
    ("mode", "limit"), [pytest.param("bf16", 5e-2, marks=pytest.mark.slow), ("f16", 5e-3)]
)
def test_the_gradient_needs_no_loss_scale_and_survives_huge_activations(model, mode, limit):
    adapter, huge = random_adapter(model), overflowing(model)
    assert np.abs(huge.hidden_states(huge.embed(TOKENS))[1]).max() > 2 * 65504
    for exact, weight in (model, 1e-12), (model, 1e12), (huge, 1.0):
        expected = loss_and_gradient(adapter, exact, False, 1.0)
        loss, gradient = loss_and_gradient(adapter, exact.with_activations(mode), True, weight)
        assert float(loss) == pytest.approx(float(expected[0]), rel=limit / 10)
        assert limit / 100 < relative_error(gradient, np.float64(expected[1])) < limit


@pytest.mark.parametrize("mode", ["bf16", "f16"])
def test_recomputation_keeps_the_stream_in_16_bits(model, mode):
    own = model.with_activations(mode)
    adapter = {name: update for name, update in random_adapter(model).items() if name.startswith("blk.")}

    def pull_back(adapter):
        return jax.vjp(lambda adapter: forward(own.with_adapter(adapter), TOKENS, remat=True)[0], adapter)[1]

    shape = (*TOKENS.shape, model.config.width)
    streams = [saved for saved in jax.tree.leaves(jax.eval_shape(pull_back, adapter)) if saved.shape == shape]
    assert [saved.dtype.itemsize for saved in streams] == [2] * model.config.layers + [4]  # the final norm's
