"""A model's attention within a whole sequence."""

from typing import Any

from jax import Array

from tljax.ops._rows import skip_padding
from tljax.ops.attention_kernels import dense
from tljax.ops.attention_kernels.dense import Watch
from tljax.ops.attention_kernels.scores import Settings
from tljax.ops.dot_attention import attend, each_sink


def causal_attention(
    q: Array,
    k: Array,
    v: Array,
    scale: float,
    window: int = 0,
    softcap: float | None = None,
    watch: Watch = None,
    real: Array | None = None,
    half: Any = None,
    sinks: Array | None = None,
) -> Array:
    """Each query of [..., seq, heads, dim] sees the last `window` keys up to its own, or all of those.

    Only the results of the `real` queries [..., seq] matter. `half` is the type of the products' operands.
    """
    how = Settings(scale, True, window if window < q.shape[-3] else 0, softcap, half, "highest")
    if watch:
        return skip_padding(dense.forward(q, k, v, each_sink(sinks, q), how=how, watch=watch)[0], real)
    return skip_padding(attend(q, k, v, sinks, None, how), real)


def bidirectional_attention(
    q: Array,
    k: Array,
    v: Array,
    scale: float,
    window: int = 0,
    softcap: float | None = None,
    watch: Watch = None,
    lengths: Array | None = None,
    half: Any = None,
) -> Array:
    """Each query sees the keys that are under `window` places from its own on either side, or all.

    Past the sequences' int32 `lengths` [...] lies padding, which no query sees and which gives zeros.
    """
    how = Settings(scale, False, window if window < q.shape[-3] else 0, softcap, half, "highest")
    if watch:
        mask = dense.length_mask(q, k, lengths)
        return dense.forward(q, k, v, each_sink(None, q), mask, how=how, watch=watch)[0]
    return attend(q, k, v, None, None, how, *([] if lengths is None else [lengths]))
