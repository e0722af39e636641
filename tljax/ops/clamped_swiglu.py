"""The gated activation of gpt-oss."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from tljax.ops._arrays import as_float, check_number, widen
from tljax.ops._op import op
from tljax.ops._rule import Gradients, apply_rule

# Below this the sigmoid is exactly 0 even in float64. Holding its argument there keeps inf · 0 out.
_CLOSED = -1000.0


@op("limit", "alpha")
def clamped_swiglu(gate: ArrayLike, up: ArrayLike, limit: float = 7.0, alpha: float = 1.702) -> Array:
    """`a · s · (b + 1)`, where `a = min(gate, limit)`, `s = sigmoid(alpha · a)`, and b is up within ±limit.

    The operands have one shape. The gradients are `g · (b + 1) · s · (1 + alpha · a · (1 - s))` and
    `g · a · s`. As in `clamp`, each passes at the limit and is 0 beyond it. A gate of -inf gives 0 in both
    passes.

    >>> round(tl.clamped_swiglu(100.0, 100.0).item(), 3)
    56.0
    """
    gate, up = as_float(gate), as_float(up)
    if gate.shape != up.shape:
        raise ValueError(f"gate and up must have one shape, got {gate.shape} and {up.shape}")
    if min(check_number(limit, "limit"), check_number(alpha, "alpha")) <= 0:
        raise ValueError(f"limit and alpha must be positive, got {limit} and {alpha}")
    dtype = jnp.result_type(gate, up)

    def terms(gate: Array, up: Array) -> tuple[Array, Array, Array]:
        a = jnp.clip(widen(gate), _CLOSED / alpha, limit)
        return a, jax.nn.sigmoid(alpha * a), jnp.clip(widen(up), -limit, limit) + 1

    def forward(gate: Array, up: Array) -> tuple[Array, Any]:
        a, s, b = terms(gate, up)
        return (a * s * b).astype(dtype), (gate, up)

    def backward(saved: Any, g: Array) -> Gradients:
        (gate, up), (a, s, b), g = saved, terms(*saved), widen(g)
        by_gate = g * b * s * (1 + alpha * a * (1 - s))
        return jnp.where(gate > limit, 0, by_gate), jnp.where(jnp.abs(up) > limit, 0, g * a * s)

    return apply_rule(forward, backward, gate.astype(dtype), up.astype(dtype))
