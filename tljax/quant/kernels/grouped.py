"""Products with chosen experts, on any kernel for one matrix, by sorting the rows into groups."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from tljax.quant.qtensor import Spec

_MOST_ROWS = 128


@dataclass(frozen=True)
class Grouped:
    kernel: Any

    def experts_forward(
        self, x: Array, chosen: Array, stacks: Sequence[Array], specs: Sequence[Spec], int8: bool
    ) -> list[Array]:
        """x [m, k] and chosen [m, used] give [m · used, n] for each stack."""

        def multiply(choices: Array, expert: Array) -> list[Array]:
            matrices = [stack[expert] for stack in stacks]
            return self.kernel.forward(x[choices // chosen.shape[1]], matrices, specs, int8)

        results = [jnp.zeros((chosen.size, spec.n), x.dtype) for spec in specs]
        return _fill_by_expert(results, multiply, chosen.ravel(), len(stacks[0]))

    def experts_backward(self, g: Array, chosen: Array, stack: Array, spec: Spec, rounded: bool) -> Array:
        """g [choices, n] and chosen [choices] give [choices, k]."""

        def multiply(choices: Array, expert: Array) -> list[Array]:
            return [self.kernel.backward(g[choices], stack[expert], spec, rounded)]

        return _fill_by_expert([jnp.zeros((len(g), spec.k), g.dtype)], multiply, chosen, len(stack))[0]


def _fill_by_expert(
    results: list[Array], multiply: Callable[[Array, Array], list[Array]], chosen: Array, count: int
) -> list[Array]:
    """The row of a choice outside the stack is left as it is."""
    rows = min(-(-len(chosen) // count), _MOST_ROWS)
    chosen = jnp.pad(
        jnp.where((chosen >= 0) & (chosen < count), chosen, count), (0, rows), constant_values=count
    )
    order = jnp.argsort(chosen)
    experts = chosen[order]

    def visit(state: Any) -> Any:
        done, results = state
        choices = lax.dynamic_slice_in_dim(order, done, rows)
        same = lax.dynamic_slice_in_dim(experts, done, rows) == experts[done]
        targets = jnp.where(same, choices, len(chosen))
        pairs = zip(results, multiply(choices, experts[done]), strict=True)
        return done + same.sum(dtype=done.dtype), [
            whole.at[targets].set(new, mode="drop") for whole, new in pairs
        ]

    return lax.while_loop(lambda state: experts[state[0]] < count, visit, (jnp.int32(0), results))[1]
