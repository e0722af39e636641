"""New adapters, and the choice of the weights that they update."""

import functools
import math
from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax import Array

from tljax.llm.model.adapter import LowRank, Targets
from tljax.llm.model.config import stem_of
from tljax.llm.model.forward import Model, targets_of

LINEAR_LAYERS = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
# The maps that take the usual ones' place in recurrent layers, in fused files and beside experts.
_IN_THEIR_PLACE = (
    "attn_qkv",
    "attn_gate",
    "attn_qkv_gate",
    "ssm_in",
    "ssm_out",
    "shortconv.in_proj",
    "shortconv.out_proj",
    "ffn_gate_shexp",
    "ffn_up_shexp",
    "ffn_down_shexp",
)
MOST_RANK = 1024


def init(
    model: Model,
    key: Array,
    rank: int = 8,
    alpha: float | None = None,
    targets: str | Iterable[str] = LINEAR_LAYERS,
) -> dict[str, LowRank]:
    """An adapter that changes nothing yet: each `a` is random and each `b` is zero.

    Updates are scaled by `alpha / rank`, and `alpha` defaults to twice the rank. A target is a matrix of
    every layer ("attn_q") or of one ("blk.0.attn_q"), or "token_embd" or "output" where those are not tied.
    The default stands for the large maps of any layer, recurrent ones too, except Mamba's "ssm_out". Experts
    must be named, as in "ffn_down_exps", since each gets an update of its own.
    """
    scale = checked_alpha(rank, alpha) / rank
    chosen = choose_targets(targets_of(model), targets)
    # A token is a one-hot input, so only one column of the embedding's `a` acts at a time.
    fan_in = {name: 1 if name == "token_embd" else shape[-1] for name, shape in chosen.items()}
    return {
        name: _new_update(key, index, fan_in[name] ** -0.5, rank, shape, scale)
        for index, (name, shape) in enumerate(chosen.items())
    }


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _new_update(
    key: Array, index: int, bound: float, rank: int, shape: tuple[int, ...], scale: float
) -> LowRank:
    *stack, n, k = shape
    a = jax.random.uniform(jax.random.fold_in(key, index), (*stack, rank, k), jnp.float32, -bound, bound)
    return LowRank(a, jnp.zeros((*stack, n, rank), jnp.float32), scale)


def checked_alpha(rank: int, alpha: float | None) -> float:
    if not 1 <= rank <= MOST_RANK or rank % 1:
        raise ValueError(f"the rank must be a whole number from 1 to {MOST_RANK:,}, got {rank}")
    if alpha is not None and not 0 < alpha < math.inf:
        raise ValueError(f"alpha must be above 0, got {alpha}")
    return float(2 * rank if alpha is None else alpha)


def choose_targets(available: Targets, wanted: str | Iterable[str]) -> Targets:
    """The targets that `wanted` names, sorted. Any that llama.cpp could not load is refused."""
    chosen: set[str] = set()
    wanted = (wanted,) if isinstance(wanted, str) else tuple(wanted)
    if wanted == LINEAR_LAYERS:
        known = set(map(stem_of, available))
        is_mamba = {stem for stem in known if stem.startswith("ssm_")} == {"ssm_in", "ssm_out"}
        # Mamba's fused kernels in PyTorch pass over an update to the output map, so PEFT may refuse one.
        wanted = tuple(known & {*LINEAR_LAYERS, *_IN_THEIR_PLACE} - ({"ssm_out"} if is_mamba else set()))
    for target in wanted:
        found = {name for name in available if target in (name, stem_of(name))}
        if not found and target in ("token_embd", "output"):
            raise ValueError(
                f"{target} cannot be a target: this model ties its head to its embedding, "
                "and llama.cpp cannot apply an adapter to either"
            )
        if not found:
            stems = ", ".join(sorted({stem_of(name) for name in available}))
            raise ValueError(
                f"{target!r} is not a matrix that llama.cpp can adapt in this model; "
                f"the targets are {stems}, or one layer's, such as blk.0.attn_q"
            )
        chosen |= found
    if not chosen:
        raise ValueError("an adapter needs at least one target")
    return {name: available[name] for name in sorted(chosen)}
