"""The GPU kernel on a CPU, in Pallas's interpreter. This is the one place that uses its private parts."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
from jax._src.pallas.mosaic_gpu.interpret import interpret_pallas_call
from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

from tljax.quant import kernels, primitive
from tljax.quant.kernels import pallas, xla
from tljax.quant.kernels.pallas.cards import Card

# With so few multiprocessors, a small weight already gives each thread block several groups of rows.
CARD = Card("the interpreter", capability=90, multiprocessors=1)
PARAMS = InterpretGPUParams(detect_races=True, out_of_bounds_reads="raise")


def checked(function: Any, *arguments: Any, **keywords: Any) -> Any:
    """Call a function that interprets kernels, and raise if one reads out of bounds or the last one races."""
    interpret_pallas_call.reset_gpu_interpret_mode_state()
    with jax.disable_jit(False):
        results = jax.block_until_ready(function(*arguments, **keywords))
        jax.effects_barrier()
    if races_found():
        raise RuntimeError("the interpreter found a race")
    return results


def races_found() -> bool:
    with contextlib.suppress(AssertionError):  # No kernel ran.
        return interpret_pallas_call.get_races().races_found
    return False


@functools.partial(jax.jit, static_argnames=("specs", "transposed", "precision", "kernel"))
def _as_on_a_gpu(*operands: jax.Array, **params: Any) -> list[jax.Array]:
    chosen = xla.Decoding() if params["kernel"] == "xla" else pallas.Fused(CARD, PARAMS)
    with mock.patch.object(kernels, "for_platform", return_value=chosen):
        return primitive._compute("cuda", None, *operands, **params)


@contextlib.contextmanager
def interpreting() -> Iterator[None]:
    """Make `qmatmul` take the GPU's kernels. Its transform rules are the usual ones.

    Interpreted kernels have effects, which qmatmul does not declare, so everything else runs op by op.
    """

    def evaluate(x: jax.Array, *others: jax.Array, specs: Any, **params: Any) -> list[jax.Array]:
        chosen, weights = primitive._split(others, specs)
        pairs = zip(weights, specs, strict=True)
        return [checked(_as_on_a_gpu, x, *chosen, tiles, specs=(spec,), **params)[0] for tiles, spec in pairs]

    with jax.disable_jit(), mock.patch.object(primitive.qmatmul_p, "impl", evaluate):
        yield
