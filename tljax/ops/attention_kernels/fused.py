"""An accelerator's own attention kernel: where it applies, and its check on the device before it is trusted.

Only bfloat16 goes there. float16 needs scales that depend on the data, and cuDNN's is fixed when compiling.
"""

import functools
import math
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tljax.ops._arrays import widen
from tljax.ops._lowering import Target
from tljax.ops.attention_kernels.blocked import Blocked, padded
from tljax.ops.attention_kernels.cudnn import CuDNN
from tljax.ops.attention_kernels.scores import Kernel, Settings, join_sinks
from tljax.ops.attention_kernels.splash import Splash

# XLA takes a shorter sequence as one block.
_SHORTEST = 256
# The check has several of a kernel's blocks, and a window that ends inside them.
_CHECK_LENGTH, _CHECK_WINDOW = 1024, 300
# Of a result's largest value. Rounding to bfloat16 in another order stays under 0.02.
_TOLERANCE = 0.05

Shapes = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Fused:
    """Gives the `inner` kernel one batch axis, whole tiles and bfloat16, and adds the sinks."""

    inner: CuDNN | Splash

    def forward(self, q: Array, k: Array, v: Array, sinks: Array) -> Sequence[Array]:
        out, lse = self.inner.forward(*map(_tiled, (widen(q) * self._query_scale, k, v)))
        lse = lse[..., : q.shape[-3]].reshape(*sinks.shape, -1)
        return join_sinks(_untiled(out, q), lse, sinks)

    def backward(self, q: Array, k: Array, v: Array, out: Array, lse: Array, g: Array) -> Sequence[Array]:
        scaled, k, v, out, g = map(_tiled, (widen(q) * self._query_scale, k, v, out, g))
        lse = padded(lse.reshape(-1, *lse.shape[-2:]), _tile(q.shape[-3]), -1)
        dq, dk, dv = (_untiled(x, q) for x in self.inner.backward(scaled, k, v, out, lse, g))
        return dq * self._query_scale, dk, dv

    @property
    def _query_scale(self) -> float:
        return self.inner.how.scale if isinstance(self.inner, Splash) else 1.0


def choose(target: Target, shapes: Shapes, how: Settings) -> Fused | None:
    """The kernel for q, k and v of these shapes, if there is one that works."""
    (length, _, dim), (keys, _, width) = shapes[0][-3:], shapes[2][-3:]
    # Padding is out of sight only under a causal mask.
    fits = _SHORTEST <= length == keys and (how.causal or length % _tile(length) == 0)
    if not fits or how.half != jnp.bfloat16 or target.platform not in ("cuda", "tpu"):
        return None
    kernel, device = Fused(CuDNN(how) if target.platform == "cuda" else Splash(how)), _present(target)
    if not kernel.inner.applies(dim, width, device):
        return None
    return kernel if device is None or _is_trusted(kernel, shapes, device) else None


def _present(target: Target) -> Any:
    """The oldest of this machine's devices that the program may be for, or None."""
    try:
        devices = jax.local_devices(backend=target.platform)
    except RuntimeError:
        return None
    devices = [d for d in devices if target.device is None or d.device_kind == target.device.device_kind]
    return min(devices, key=lambda d: float(getattr(d, "compute_capability", 0)), default=None)


@functools.cache
def _is_trusted(kernel: Fused, shapes: Shapes, device: Any) -> bool:
    """Whether it compiles at these sizes, and agrees with XLA on a short sequence. If not, it warns."""
    how = kernel.inner.how
    short = Fused(replace(kernel.inner, how=how._replace(window=min(how.window, _CHECK_WINDOW))))
    # The caller is lowering a program. Another thread is outside its traces, mesh and settings.
    with ThreadPoolExecutor(1) as thread:
        try:
            thread.submit(_compile, kernel, shapes, device).result()
            error = thread.submit(_error, short, tuple(shape[-2:] for shape in shapes), device).result()
            fault = None if error < _TOLERANCE else f"a result was wrong by {error:.1g} of its size"
        except Exception as refusal:  # Whatever keeps the kernel from running, XLA's may still.
            fault = " ".join(str(refusal).split())[:300]
    if fault is not None:
        message = (
            f"attention is on the slower XLA kernel, because {kernel.inner.name} failed its check: {fault}"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    return fault is None


@functools.partial(jax.jit, static_argnums=0)
def _both_passes(kernel: Kernel, q: Array, k: Array, v: Array, g: Array) -> Sequence[Array]:
    out, lse = kernel.forward(q, k, v, jnp.full((*q.shape[:-3], q.shape[-2]), -jnp.inf, jnp.float32))
    return out, lse, *kernel.backward(q, k, v, out, lse, g)


def _compile(kernel: Fused, shapes: Shapes, device: Any) -> None:
    shapes, place = (*shapes, (*shapes[0][:-1], shapes[2][-1])), jax.sharding.SingleDeviceSharding(device)
    _both_passes.lower(
        kernel, *(jax.ShapeDtypeStruct(s, jnp.float32, sharding=place) for s in shapes)
    ).compile()


@functools.cache
def _error(kernel: Fused, heads: Shapes, device: Any) -> float:
    random, how = np.random.default_rng(0), kernel.inner.how
    heads = (*heads, (heads[0][0], heads[2][1]))
    q, k, v, g = (random.standard_normal((2, _CHECK_LENGTH, *shape), np.float32) for shape in heads)
    # With scores this spread, a few keys carry each query's weight, and one key too many shows.
    operands = jax.device_put((q * np.float32(2 / how.scale / math.sqrt(q.shape[-1])), k, v, g), device)
    actual, expected = (jax.device_get(_both_passes(each, *operands)) for each in (kernel, Blocked(how, 256)))
    return float(np.max([abs(a - b).max() / abs(b).max() for a, b in zip(actual, expected, strict=True)]))


def _tile(length: int) -> int:
    """A long sequence can afford the padding that lets a kernel take large blocks."""
    return 512 if length > 2048 else 128


def _tiled(x: Array) -> Array:
    x = lax.collapse(x[None], 0, -3).astype(jnp.bfloat16)
    return padded(x, _tile(x.shape[1]), 1)


def _untiled(x: Array, q: Array) -> Array:
    return x[:, : q.shape[-3]].reshape(*q.shape[:-2], *x.shape[-2:]).astype(jnp.float32)
