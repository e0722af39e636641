"""Two-dimensional convolution."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from tljax.ops._arrays import Pair, along, as_float, check_int, check_pair, check_vector
from tljax.ops._op import op
from tljax.ops._rule import Gradients, apply_rule
from tljax.ops._sharding import Spec, may_be_split, merged, sharded, spec_of, whole_along


def _check_shapes(image: tuple[int, ...], kernel: tuple[int, ...], groups: int) -> None:
    if len(image) != 4 or len(kernel) != 4 or 0 in kernel:
        raise ValueError(
            f"expected x [N, C, H, W] and weight [O, C / groups, h, w], got {image} and {kernel}"
        )
    if image[1] != kernel[1] * groups or kernel[0] % groups:
        raise ValueError(
            f"x {image} and weight {kernel} do not fit with groups={groups}: "
            "weight must be [O, C / groups, h, w], with O a multiple of groups"
        )


def _mirrored(weight: Array, groups: int) -> Array:
    """The kernel that carries outputs back to inputs: flipped, with each group's channels swapped."""
    outputs, inputs, *window = weight.shape
    swapped = weight.reshape(groups, outputs // groups, inputs, *window).swapaxes(1, 2)
    return jnp.flip(swapped.reshape(groups * inputs, outputs // groups, *window), (2, 3))


def _result_spec(x: Array, weight: Array, bias: Array | None) -> Spec:
    batch, _, height, width = spec_of(x)
    return batch, *merged(spec_of(weight)[:1], spec_of(bias)), height, width


@op("stride", "padding", "dilation", "groups")
@sharded(_result_spec)
def conv2d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Array:
    """Cross-correlate `x [N, C, H, W]`, padded with zeros, with `weight [O, C / groups, h, w]`.

    `out[n, o, i, j] = bias[o] + Σ weight[o, c, u, v] · x[n, c, i·stride + u·dilation, j·stride + v·dilation]`
    over the channels of o's group. The gradient of `x` is `g` convolved with the flipped kernel, that of
    `weight` is `x` correlated with `g`, and that of `bias` is `Σ g`. The output size rounds down, and
    elements that no window reaches get gradient 0. Each setting is an integer or a (height, width) pair.
    """
    x, weight = as_float(x), as_float(weight)
    strides, dilations = check_pair(stride, "stride", 1), check_pair(dilation, "dilation", 1)
    pads, groups = check_pair(padding, "padding", 0), check_int(groups, "groups", least=1)
    _check_shapes(x.shape, weight.shape, groups)
    bias = check_vector(bias, "bias", weight.shape, 0)
    reaches = [step * (size - 1) for step, size in zip(dilations, weight.shape[2:], strict=True)]
    rooms = [size + 2 * pad - reach for size, pad, reach in zip(x.shape[2:], pads, reaches, strict=True)]
    if min(rooms) < 1:
        raise ValueError(
            f"weight {weight.shape} with dilation {dilation} exceeds x {x.shape} padded by {padding}"
        )
    if 1 < groups < x.shape[1] and may_be_split(x):
        # XLA gathers the batch of a grouped convolution, unless it is depthwise.
        biases: Any = [None] * groups if bias is None else jnp.split(bias, groups)
        parts = zip(jnp.split(x, groups, 1), jnp.split(weight, groups), biases, strict=True)
        return jnp.concatenate([conv2d(*part, strides, pads, dilations) for part in parts], 1)
    unreached = [(room - 1) % step for room, step in zip(rooms, strides, strict=True)]
    dtype = jnp.result_type(x, weight)

    def forward(x: Array, weight: Array, bias: Array | None) -> tuple[Array, Any]:
        x, weight = x.astype(dtype), weight.astype(dtype)
        edges = [(pad, pad) for pad in pads]
        out = lax.conv_general_dilated(x, weight, strides, edges, None, dilations, feature_group_count=groups)
        return out if bias is None else out + bias, (x, weight)

    def backward(saved: Any, g: Array) -> Gradients:
        x, weight = saved
        # What falls outside x is cut off afterwards, since negative padding aborts XLA's partitioner.
        edges = [(r - pad, r - pad + left) for r, pad, left in zip(reaches, pads, unreached, strict=True)]
        rows, columns = (slice(max(-low, 0), high if high < 0 else None) for low, high in edges)
        x_gradient = lax.conv_general_dilated(
            g.astype(dtype),
            _mirrored(weight, groups),
            window_strides=(1, 1),
            padding=[(max(low, 0), max(high, 0)) for low, high in edges],
            lhs_dilation=strides,
            rhs_dilation=dilations,
            feature_group_count=groups,
        )
        weight_gradient = lax.conv_general_dilated(
            x,
            g.astype(dtype),
            window_strides=dilations,
            padding=[(pad, pad - left) for pad, left in zip(pads, unreached, strict=True)],
            rhs_dilation=strides,
            dimension_numbers=("CNHW", "IOHW", "CNHW"),  # the sum runs over the batch
            batch_group_count=groups,
        )
        return x_gradient[..., rows, columns], weight_gradient, g

    bias = None if bias is None else along(bias, 1, 4)
    if max(*strides, *dilations) == 1 or not may_be_split(x):
        return apply_rule(forward, backward, x, weight, bias)
    # XLA can abort when it splits a dilated image, which the gradient of a strided convolution has too.
    x, weight = whole_along(x, (2, 3)), whole_along(weight, (2, 3))
    return whole_along(apply_rule(forward, backward, x, weight, bias), (2, 3))
