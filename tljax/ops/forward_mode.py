"""Forward-mode derivatives of functions that use `custom_vjp`, which `jax.jvp` refuses.

A VJP is linear in its cotangent, and its transpose is the JVP.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def _zero_tangent(x: Any) -> Any:
    if jnp.issubdtype(jnp.result_type(x), jnp.inexact):
        return jnp.zeros_like(x)
    return np.zeros(np.shape(x), jax.dtypes.float0)


def _linearize(f: Callable[..., Any], primals: Sequence[Any], has_aux: bool) -> tuple[Any, Any, list[Any]]:
    """The result, the map from a tuple of tangents to its tangent, and a list of any auxiliary result."""
    out, pull_back, *aux = jax.vjp(f, *primals, has_aux=has_aux)  # type: ignore[call-overload]
    _, transposed = jax.vjp(pull_back, jax.tree.map(_zero_tangent, out))
    return out, lambda tangents: transposed(tangents)[0], aux


def _checked_tangent(primal: Any, tangent: Any) -> Any:
    given, wanted = jax.typeof(tangent), jax.typeof(primal).to_tangent_aval()
    if given.shape != wanted.shape:
        raise ValueError(f"jvp: a primal of shape {wanted.shape} got a tangent of shape {given.shape}")
    if given.dtype != wanted.dtype:
        raise TypeError(f"jvp: expected a tangent of dtype {wanted.dtype}, got {given.dtype}")
    return tangent


def jvp(f: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False) -> Any:
    """`jax.jvp` for functions made of these ops: `f(*primals)` and its derivative along `tangents`.

    It transposes the gradient rules, so it agrees with `jax.grad` wherever they depart from the true
    derivative. Like `jax.grad`, it cannot pass through `lax.while_loop`.

    >>> [value.item() for value in tl.jvp(lambda x: tl.mul(x, x), (3.0,), (1.0,))]
    [9.0, 6.0]
    """
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        kinds = f"{type(primals).__name__} and {type(tangents).__name__}"
        raise TypeError(f"jvp: primals and tangents must be tuples or lists, got {kinds}")
    structures: list[Any] = [jax.tree.structure(tuple(tree)) for tree in (primals, tangents)]
    expected, given = structures
    if expected != given:
        raise TypeError(f"jvp: primals and tangents must have one structure, got {expected} and {given}")
    tangents = jax.tree.map(_checked_tangent, tuple(primals), tuple(tangents))
    out, push_forward, aux = _linearize(f, primals, has_aux)
    return out, push_forward(tangents), *aux


def jacfwd(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """`jax.jacfwd` for functions made of these ops: the Jacobian, a column at a time, as in `jvp`.

    Like `jax.grad`, it cannot pass through `lax.while_loop`.
    """
    positions = [argnums] if isinstance(argnums, int) else list(argnums)

    @functools.wraps(f)
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        if not all(-len(args) <= position < len(args) for position in positions):
            raise TypeError(
                f"jacfwd: argnums is {argnums}, but the call has {len(args)} positional arguments"
            )

        def of_chosen(*chosen: Any) -> Any:
            changed = {position % len(args): x for position, x in zip(positions, chosen, strict=True)}
            return f(*(changed.get(position, x) for position, x in enumerate(args)), **kwargs)

        chosen = [args[position] for position in positions]
        _, push_forward, aux = _linearize(of_chosen, chosen, has_aux)
        columns = 0 if isinstance(argnums, int) else tuple(range(len(chosen)))
        # A linear map has one Jacobian everywhere, and it holds no `custom_vjp`.
        matrix = jax.jacfwd(lambda *tangents: push_forward(tangents), columns)(*chosen)
        return (matrix, *aux) if has_aux else matrix

    return jacobian
