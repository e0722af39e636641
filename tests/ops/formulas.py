"""The longer formulas of the docstrings, in NumPy and with plain loops."""

import numpy as np


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gelu(x):
    return x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2


def documented_gelu_gradient(g, x):
    return [g * ((1 + np.tanh(x / np.sqrt(2))) / 2 + x * np.exp(-(x**2) / 2) / np.sqrt(np.pi))]


def softmax(x, axis=-1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def softmax_gradient(g, x, axis=-1):
    out = softmax(x, axis)
    return [out * (g - (g * out).sum(axis, keepdims=True))]


def cross_entropy(logits, labels):
    kept = labels >= 0
    return -np.log(softmax(logits[kept])[np.arange(kept.sum()), labels[kept]]).mean()


def cross_entropy_gradient(g, logits, labels):
    kept = labels[..., None] >= 0
    return [g * kept * (softmax(logits) - np.eye(logits.shape[-1])[labels]) / kept.sum()]


def label_losses(logits, labels):
    chosen = np.take_along_axis(logits, labels[..., None], -1)[..., 0]
    return (labels >= 0) * (np.log(np.exp(logits).sum(-1)) - chosen)


def label_losses_gradient(g, logits, labels):
    errors = softmax(logits) - np.eye(logits.shape[-1])[labels]
    return [((labels >= 0) * g)[..., None] * errors]


def embedding_gradient(g, weight, indices, padding_idx=None, by_frequency=False):
    total = np.zeros_like(weight)
    for at, row in np.ndenumerate(indices):
        if row != padding_idx:
            total[row] += g[at] / ((indices == row).sum() if by_frequency else 1)
    return [total]


def standardize(x, axes=-1, eps=1e-5):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps)


def layer_norm_gradient(g, x, weight, _bias):
    unit, h = standardize(x), g * weight
    change = h - h.mean(-1, keepdims=True) - unit * (h * unit).mean(-1, keepdims=True)
    return change / np.sqrt(x.var(-1, keepdims=True) + 1e-5), (g * unit).sum((0, 1)), g.sum((0, 1))


def rms_norm(x, weight=1.0, eps=1e-5):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + eps) * weight


def replaced(x, index, value):
    x = x.copy()
    x[index] = value
    return x


def windows(x, size, stride, padding, dilation=(1, 1), fill=0.0):
    """Every window of an NCHW array, as [N, C, rows, columns, h, w]."""
    x = np.pad(x, [(0, 0), (0, 0), *((pad, pad) for pad in padding)], constant_values=fill)
    reach = [step * (n - 1) + 1 for step, n in zip(dilation, size, strict=True)]
    view = np.lib.stride_tricks.sliding_window_view(x, reach, (2, 3))
    return view[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]


def conv2d(x, weight, bias=0.0, stride=(1, 1), padding=(0, 0), dilation=(1, 1), groups=1):
    patches = np.split(windows(x, weight.shape[2:], stride, padding, dilation), groups, axis=1)
    outs = [
        np.einsum("ncijuv,ocuv->noij", *pair) for pair in zip(patches, np.split(weight, groups), strict=True)
    ]
    return np.concatenate(outs, axis=1) + np.reshape(bias, (-1, 1, 1))


def rope(x, cos, sin, pos=0, interleaved=False):
    """Pairs as complex numbers. It runs on PyTorch tensors too."""
    half = x.shape[-1] // 2
    u, v = (slice(0, None, 2), slice(1, None, 2)) if interleaved else (slice(half), slice(half, None))
    turn = (cos + 1j * sin)[..., int(pos) : int(pos) + x.shape[-3:][0], :]
    turned = (x[..., u] + 1j * x[..., v]) * (turn if x.ndim == 2 else turn[..., None, :])
    out = x * 0
    out[..., u], out[..., v] = turned.real, turned.imag
    return out


def attention(q, k, v, mask=None, causal=False, scale=None, window=0, softcap=None, sinks=None):
    k, v = (np.repeat(x, q.shape[-2] // k.shape[-2], -2) for x in (k, v))
    scores = np.einsum("...qhd,...khd->...hqk", q, k) * (scale or q.shape[-1] ** -0.5)
    scores = np.tanh(scores / softcap) * softcap if softcap else scores
    if window:
        scores = np.where(abs(np.subtract(*np.indices(scores.shape[-2:]))) < window, scores, -np.inf)
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    if causal:
        scores = np.where(np.tri(*scores.shape[-2:]), scores, -np.inf)
    if sinks is not None:
        scores = np.concatenate([scores, np.broadcast_to(sinks[:, None, None], scores[..., :1].shape)], -1)
    return np.einsum("...hqk,...khd->...qhd", softmax(scores)[..., : k.shape[-3]], v)


def causal_conv1d(x, weight, history):
    rows = np.concatenate([history, x], -2)
    return (np.lib.stride_tricks.sliding_window_view(rows, weight.shape[1], -2) * weight).sum(-1)


def gated_delta_rule(q, k, v, log_decay, beta, state):
    """For NumPy or PyTorch, and one sequence. The outputs are summed, and added to the last state's rows."""
    total = 0
    for t in range(len(q)):
        state = state * np.e ** log_decay[t, :, None, None]
        error = v[t] - (k[t, :, :, None] * state).sum(1)
        state = state + beta[t, :, None, None] * k[t, :, :, None] * error[:, None]
        total = total + (q[t, :, :, None] * state).sum(1)
    return state + total[:, None]


def selective_scan(x, dt, a, b, c, state):
    """In the same way."""
    total, group = 0, [head * b.shape[1] // len(a) for head in range(len(a))]
    for t in range(len(x)):
        write = dt[t, :, None, None] * b[t][group][:, :, None] * x[t][:, None]
        state = state * np.e ** (dt[t] * a)[:, None, None] + write
        total = total + (c[t][group][:, :, None] * state).sum(1)
    return state + total[:, None]
