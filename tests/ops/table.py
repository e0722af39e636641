"""The table of cases that drives the checks of every op."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

import tljax as tl
from tests.ops import formulas as f
from tests.ops.case import Case

_generator = np.random.default_rng(0)


def normal(*shape):
    return np.asarray(_generator.normal(size=shape))


def positive(*shape):
    return _generator.uniform(0.5, 2, shape)


def key():
    return jax.random.key(0)


def elementwise(name, formula, slope, x=None, **more):
    return Case(name, (X if x is None else x,), formula, lambda g, x: [g * slope(x)], **more)


def broadcasting(name, formula, slopes):
    def gradient(g, a, b):
        left, right = slopes(a, b)
        return (g * left).sum(1, keepdims=True), (g * right).sum(0)

    return Case(name, (positive(2, 1), positive(4)), formula, gradient)


def comparison(name, formula):
    args = np.array([[1.0], [2.0]]), np.array([1.0, 2.0, 3.0])
    return Case(name, args, formula, None, lambda t, a, b: formula(a, b), differentiable=False)


def shared(name, args, formula, gradient=None, **more):
    """A row whose formula runs on NumPy arrays and PyTorch tensors alike."""
    return Case(name, args, formula, gradient, lambda t, *args: formula(*args), **more)


def constant(name, args, formula, torch, **more):
    return Case(name, args, formula, None, torch, differentiable=False, **more)


def layer(name, args, formula, **options):
    """A row that `torch.nn.functional` computes from the same arguments."""
    op = name.partition("-")[0]
    return Case(name, args, formula, None, lambda t, *a: getattr(t.nn.functional, op)(*a, **options), options)


def convolution(name, args, **options):
    return layer(name, args, functools.partial(f.conv2d, **options), **options)


def embedding(name, exempt, padding_idx=None, by_frequency=False):
    options = {"padding_idx": padding_idx, "scale_grad_by_freq": by_frequency}
    return Case(
        name,
        (normal(4, 2), np.array([[3, 1, 0], [1, 1, 3]])),
        lambda weight, indices: weight[indices],
        lambda *args: f.embedding_gradient(*args, padding_idx, by_frequency),
        lambda t, weight, indices: t.nn.functional.embedding(indices, weight, **options),
        options,
        exempt=exempt,
    )


def attention(name, args, **options):
    def in_torch(t, q, k, v, mask=None):
        heads_first = (x.transpose(-2, -3) for x in (q, k, v))
        settings = {"is_causal": options.get("causal", False), "scale": options.get("scale")}
        out = t.nn.functional.scaled_dot_product_attention(*heads_first, mask, enable_gqa=True, **settings)
        return out.transpose(-2, -3)

    return Case(name, args, functools.partial(f.attention, **options), None, in_torch, options)


def sparse_attention(args):
    def mask(indices, keys):
        return (indices[..., None] == keys).any(-2)[..., None, :, :]

    def in_torch(t, q, k, v, indices):
        return attention("attention", args).torch(t, q, k, v, mask(indices, t.arange(k.shape[-3])))

    def formula(q, k, v, indices):
        return f.attention(q, k, v, mask(indices, np.arange(k.shape[-3])))

    return Case("sparse_attention", args, formula, None, in_torch)


def capped_attention(name, args, **options):
    def in_torch(t, q, k, v, bias):
        scores = t.einsum("qhd,khd->hqk", q, k) * q.shape[-1] ** -0.5
        back = t.arange(len(q))[:, None] - t.arange(len(k))
        hidden = (back.abs() >= options["window"]) | ((back < 0) & options.get("causal", False))
        scores = (scores / options["softcap"]).tanh() * options["softcap"] + bias
        return t.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -t.inf).softmax(-1), v)

    return Case(name, args, functools.partial(f.attention, **options), None, in_torch, options)


def sunk_attention(name, args, **options):
    def in_torch(t, q, k, v, sinks):
        weights = (t.einsum("qhd,kgd->hqk", q, k) * q.shape[-1] ** -0.5).exp().tril()
        return t.einsum("hqk,kgd->qhd", weights / (weights.sum(-1, True) + sinks.exp()[:, None, None]), v)

    def taking_sinks(attend):
        return lambda q, k, v, sinks: attend(q, k, v, sinks=sinks, **options)

    return Case(name, args, taking_sinks(f.attention), None, in_torch, call=taking_sinks(tl.attention))


def running_statistics_in_torch(t, x, mean, variance):
    mean, variance = mean.clone(), variance.clone()
    t.nn.functional.batch_norm(x, mean, variance, training=True, momentum=0.3)
    return mean, variance


def angles(positions, factors):
    return positions[..., None] * 100 ** (-np.arange(2) / 2) / factors


def angles_in_torch(t, positions, factors):
    return positions[..., None] * 100 ** (-t.arange(2) / 2) / factors


def kept():
    return np.asarray(jax.random.bernoulli(key(), np.float32(0.75), (2, 4)))


X, CUBE, IMAGE = normal(2, 4), normal(2, 3, 2), normal(2, 2, 4, 5)
GELU_RULE = "the documented gradient is not the derivative"
NOT_THE_DERIVATIVE = {"differences": "the option changes the gradient and not the value"}

# fmt: off
CASES = [
    broadcasting("add", np.add, lambda a, b: (1, 1)),
    broadcasting("sub", np.subtract, lambda a, b: (1, -1)),
    broadcasting("mul", np.multiply, lambda a, b: (b, a)),
    broadcasting("div", np.divide, lambda a, b: (1 / b, -a / b**2)),
    broadcasting("pow", np.power, lambda a, b: (b * a ** (b - 1), a**b * np.log(a))),
    shared("pow-scalar", (X,), lambda x: x**3, lambda g, x: [g * 3 * x**2], options={"b": 3.0}),
    shared("mul-scalar", (X,), lambda x: x * 0.5, lambda g, x: [g * 0.5], options={"b": 0.5}),
    Case("rem", (4 * X, positive(4)), np.fmod, lambda g, a, b: (g, -(g * np.trunc(a / b)).sum(0)),
         lambda t, a, b: t.fmod(a, b)),
    Case("where", (X > 0, normal(2, 1), normal(4)), np.where),
    Case("clamp", (2 * X, -positive(4), positive(2, 1)), np.clip),
    comparison("eq", lambda a, b: a == b),
    comparison("neq", lambda a, b: a != b),
    comparison("lt", lambda a, b: a < b),
    comparison("le", lambda a, b: a <= b),
    comparison("gt", lambda a, b: a > b),
    comparison("ge", lambda a, b: a >= b),

    elementwise("neg", np.negative, lambda x: -1),
    elementwise("abs", np.abs, np.sign),
    elementwise("exp", np.exp, np.exp),
    elementwise("log", np.log, lambda x: 1 / x, positive(2, 3)),
    elementwise("sqrt", np.sqrt, lambda x: 0.5 / (np.sqrt(x) + 1e-12), positive(2, 3)),
    elementwise("sin", np.sin, np.cos),
    elementwise("cos", np.cos, lambda x: -np.sin(x)),
    elementwise("tan", np.tan, lambda x: 1 + np.tan(x) ** 2, positive(2, 3) - 1),
    elementwise("tanh", np.tanh, lambda x: 1 - np.tanh(x) ** 2),
    elementwise("sigmoid", f.sigmoid, lambda x: f.sigmoid(x) * (1 - f.sigmoid(x))),
    elementwise("relu", lambda x: np.maximum(x, 0), lambda x: x > 0),
    elementwise("silu", lambda x: x * f.sigmoid(x), lambda x: f.sigmoid(x) * (1 + x * (1 - f.sigmoid(x))),
                torch=lambda t, x: t.nn.functional.silu(x)),
    Case("clamped_swiglu", (3 * X, -4 * X[::-1]),
         lambda a, b: np.minimum(a, 2) * f.sigmoid(1.702 * np.minimum(a, 2)) * (np.clip(b, -2, 2) + 1), None,
         lambda t, a, b: t.nn.functional.silu(1.702 * a.clamp(max=2)) / 1.702 * (b.clamp(-2, 2) + 1),
         {"limit": 2.0}),
    Case("gelu_erf", (X,), lambda x: x * (1 + np.vectorize(math.erf)(x / np.sqrt(2))) / 2, None,
         lambda t, x: t.nn.functional.gelu(x)),
    Case("gelu", (X,), f.gelu, None, lambda t, x: t.nn.functional.gelu(x, approximate="tanh")),
    Case("gelu-as-in-tl", (X,), f.gelu, f.documented_gelu_gradient,
         lambda t, x: t.nn.functional.gelu(x, approximate="tanh"), {"exact_grad": False},
         exempt={"torch": GELU_RULE, "differences": GELU_RULE}),

    Case("sum", (X,), np.sum, lambda g, x: [np.full_like(x, g)]),
    shared("sum-axis", (CUBE,), lambda x: x.sum(-2), lambda g, x: [g[:, None].repeat(3, 1)],
           options={"axis": -2}),
    Case("mean", (X,), np.mean, lambda g, x: [np.full_like(x, g / x.size)]),
    shared("mean-axes", (CUBE,), lambda x: x.mean((0, 2), keepdims=True),
           options={"axis": [0, -1], "keepdims": True}),
    Case("max", (CUBE,), lambda x: x.max(1), None, lambda t, x: x.amax(1), {"axis": 1}),
    Case("min", (X,), lambda x: x.min(keepdims=True), None, lambda t, x: x.amin((0, 1), True),
         {"keepdims": True}),
    shared("argmax", (X,), lambda x: x.argmax(), differentiable=False),
    shared("argmin", (X,), lambda x: x.argmin(0)[None], options={"axis": 0, "keepdims": True},
           differentiable=False),

    Case("softmax", (CUBE,), lambda x: f.softmax(x, 1), lambda g, x: f.softmax_gradient(g, x, 1),
         lambda t, x: x.softmax(1), {"axis": 1}),
    Case("log_softmax", (X,), lambda x: np.log(f.softmax(x)),
         lambda g, x: [g - f.softmax(x) * g.sum(-1, keepdims=True)], lambda t, x: x.log_softmax(-1)),
    Case("cross_entropy", (normal(2, 2, 3), np.array([[2, -1], [0, 1]])), f.cross_entropy,
         f.cross_entropy_gradient,
         lambda t, x, labels: t.nn.functional.cross_entropy(x.movedim(-1, 1), labels, ignore_index=-1)),
    Case("cross_entropy-none", (normal(2, 2, 3), np.array([[2, -1], [0, 1]])), f.label_losses,
         f.label_losses_gradient,
         lambda t, x, labels: t.nn.CrossEntropyLoss(ignore_index=-1, reduction="none")(x.mT, labels),
         options={"reduction": "none"}),

    Case("matmul", (X, normal(4, 3)), np.matmul, lambda g, a, b: (g @ b.T, a.T @ g)),
    Case("matmul-broadcast", (normal(2, 1, 1, 2), normal(2, 2, 3)), np.matmul),
    Case("matmul-row", (normal(3), CUBE), np.matmul),
    Case("matmul-column", (CUBE, normal(2)), np.matmul),

    shared("reshape", (CUBE,), lambda x: x.reshape(3, 4), lambda g, x: [g.reshape(x.shape)],
           options={"shape": [3, -1]}),
    shared("transpose", (CUBE,), lambda x: x.swapaxes(0, 1), lambda g, x: [g.swapaxes(0, 1)],
           call=lambda x: tl.transpose(x, 0, -2)),
    Case("transpose-order", (CUBE,), lambda x: x.transpose(1, 2, 0), None, lambda t, x: x.permute(1, 2, 0),
         {"axes": (1, -1, 0)}),
    Case("squeeze", (normal(2, 1, 3),), np.squeeze, lambda g, x: [g[:, None]]),
    shared("unsqueeze", (X,), lambda x: x[:, None], lambda g, x: [g[:, 0]], options={"axis": -2}),
    Case("contiguous", (X,), np.ascontiguousarray, None, lambda t, x: x.contiguous()),
    shared("slice", (normal(6, 2),), lambda x: x[1:6:2],
           lambda g, x: [f.replaced(0 * x, slice(1, 6, 2), g)], call=lambda x: tl.slice(x, 0, 1, 6, 2)),
    Case("slice-backwards", (X,), lambda x: x[:, ::-2], None, lambda t, x: x.flip(1)[:, ::2],
         call=lambda x: tl.slice(x, -1, None, None, -2)),
    Case("narrow", (X,), lambda x: x[:, 1:3], None, lambda t, x: x.narrow(1, -3, 2),
         call=lambda x: tl.narrow(x, 1, -3, 2)),
    Case("cat", (X, normal(4, 4)), lambda *parts: np.concatenate(parts), None, lambda t, *parts: t.cat(parts),
         call=lambda *parts: tl.cat(parts)),
    Case("repeat_interleave", (X,), lambda x: x.repeat(3, 0), None, lambda t, x: x.repeat_interleave(3, 0),
         {"repeats": 3, "axis": 0}),
    Case("tril", (CUBE,), lambda x: np.tril(x, -1), lambda g, x: [np.tril(g, -1)], lambda t, x: x.tril(-1),
         {"diagonal": -1}),

    shared("new", (normal(4),), lambda x: x.reshape(2, 2), options={"shape": (2, 2)}),
    constant("zeros", (), lambda: np.zeros((2, 3)), lambda t: t.zeros(2, 3), options={"shape": [2, 3]}),
    constant("ones", (), lambda: np.ones(2), lambda t: t.ones(2), options={"shape": 2}),
    constant("randn", (), lambda: jax.random.normal(key(), (2, 3), np.float32), None,
             call=lambda: tl.randn((2, 3), key=key()), exempt={"torch": "it has another generator"}),
    constant("causal_mask", (), lambda: np.where(np.tri(3), 0, -np.inf),
             lambda t: t.nn.Transformer.generate_square_subsequent_mask(3), options={"size": 3}),
    Case("cast", (X,), lambda x: x.astype("float32"), None, lambda t, x: x.float(), {"dtype": "float32"},
         float32=True),
    constant("cast-integer", (3 * X,), np.trunc, lambda t, x: x.int(), options={"dtype": "int32"}),
    constant("detach", (X,), np.copy, lambda t, x: x.detach()),
    shared("get", (X, np.array(6)), lambda x, i: x.ravel()[i]),
    Case("set", (X, np.array(-1), normal()), lambda x, i, value: f.replaced(x, (1, i), value), None,
         lambda t, x, i, value: x.index_put((t.tensor(1), i), value),
         call=lambda x, i, value: tl.set(x, (1, i), value)),
    embedding("embedding", {}),
    embedding("embedding-padding", NOT_THE_DERIVATIVE, padding_idx=3),
    embedding("embedding-frequency", NOT_THE_DERIVATIVE, by_frequency=True),

    Case("layer_norm", (normal(2, 1, 4), normal(4), normal(4)), lambda x, w, b: f.standardize(x) * w + b,
         f.layer_norm_gradient, lambda t, x, w, b: t.layer_norm(x, (4,), w, b)),
    Case("layer_norm-eps", (X, np.array(0.1)), lambda x, eps: f.standardize(x, eps=eps), None,
         lambda t, x, eps: (x - x.mean(-1, True)) * t.rsqrt(x.var(-1, correction=0, keepdim=True) + eps),
         call=lambda x, eps: tl.layer_norm(x, eps=eps)),
    Case("rms_norm", (X, normal(4)), lambda x, w: f.rms_norm(x, w, 0.1), None,
         lambda t, x, w: t.rms_norm(x, (4,), w, 0.1), {"eps": 0.1}),
    # PyTorch's own op refuses gradients for the running statistics.
    shared("batch_norm", (X, normal(4), positive(4), normal(4), normal(4), np.array(0.1)),
           lambda x, mean, var, w, b, eps: (x - mean) / (var + eps) ** 0.5 * w + b,
           call=lambda *args: tl.batch_norm(*args[:5], eps=args[5])),
    Case("batch_norm-training", (normal(2, 2, 3), normal(2), normal(2)),
         lambda x, w, b: f.standardize(x, (0, 2)) * w[:, None] + b[:, None], None,
         lambda t, x, w, b: t.nn.functional.batch_norm(x, None, None, w, b, training=True),
         call=lambda x, w, b: tl.batch_norm(x, jnp.zeros(2), jnp.ones(2), w, b, training=True)[0]),
    constant("batch_norm-statistics", (normal(4, 2), normal(2), positive(2)),
             lambda x, mean, var: (0.7 * mean + 0.3 * x.mean(0), 0.7 * var + 0.3 * x.var(0, ddof=1)),
             running_statistics_in_torch,
             call=lambda *args: tl.batch_norm(*args, training=True, momentum=0.3)[1:]),

    convolution("conv2d", (normal(2, 1, 3, 3), normal(2, 1, 2, 2))),
    convolution("conv2d-options", (normal(2, 4, 4, 4), normal(2, 2, 2, 2), normal(2)),
                stride=(2, 3), padding=(2, 1), dilation=(1, 2), groups=2),
    layer("max_pool2d", (IMAGE,), lambda x: f.windows(x, (3, 2), (2, 2), (1, 0), fill=-np.inf).max((4, 5)),
          kernel_size=(3, 2), stride=2, padding=(1, 0)),
    layer("avg_pool2d", (IMAGE,), lambda x: f.windows(x, (2, 3), (2, 3), (1, 1)).mean((4, 5)),
          kernel_size=(2, 3), padding=1),

    Case("rope_tables", (positive(2, 2), positive(2)),
         lambda *args: np.cos(angles(*args)) + 2 * np.sin(angles(*args)), None,
         lambda *args: angles_in_torch(*args).cos() + 2 * angles_in_torch(*args).sin(),
         call=lambda p, factors: (lambda cos, sin: cos + 2 * sin)(*tl.rope_tables(p, 4, 100.0, factors)),
         float32=True),
    shared("rope", (normal(2, 2, 2, 4), normal(4, 2), normal(4, 2), np.array(1)), f.rope),
    shared("rope-interleaved", (X, normal(2, 2), normal(2, 2)), functools.partial(f.rope, interleaved=True),
           options={"interleaved": True}),
    attention("attention", (normal(2, 2, 4, 2), normal(2, 3, 2, 2), normal(2, 3, 2, 1)), causal=True),
    attention("attention-bias", (normal(2, 2, 2), normal(4, 1, 2), normal(4, 1, 2), X), scale=0.3),
    attention("attention-mask", (normal(2, 2, 2), normal(2, 2, 2), normal(2, 2, 2), np.tri(2, dtype=bool).T)),
    sunk_attention("attention-sinks", (normal(3, 2, 2), normal(3, 1, 2), normal(3, 1, 1), normal(2)),
                   causal=True),
    *(capped_attention(f"attention-capped-{causal}", (*(normal(4, 2, n) for n in (2, 2, 1)), normal(4, 4)),
                       causal=causal, window=2, softcap=0.8) for causal in (False, True)),
    sparse_attention((normal(2, 3, 4, 2), normal(2, 4, 2, 2), normal(2, 4, 2, 1),
                      np.array([[[0, -1], [3, 1], [1, 2]], [[2, 0], [4, 3], [0, 3]]]))),

    Case("causal_conv1d", (normal(2, 3, 2), normal(2, 3), normal(2, 2, 2)), f.causal_conv1d, None,
         lambda t, x, w, past: t.nn.functional.conv1d(t.cat([past, x], 1).mT, w[:, None], groups=2).mT),
    shared("gated_delta_rule",
           (normal(3, 2, 2), normal(3, 2, 2), normal(3, 2, 1),
            -positive(3, 2), positive(3, 2) / 2, normal(2, 2, 1)),
           f.gated_delta_rule,
           call=lambda *args: (lambda out, state: state + out.sum(0)[:, None])(*tl.gated_delta_rule(*args))),
    shared("selective_scan",
           (normal(3, 4, 1), positive(3, 4), -positive(4), normal(3, 2, 2), normal(3, 2, 2), normal(4, 2, 1)),
           f.selective_scan,
           call=lambda *args: (lambda out, state: state + out.sum(0)[:, None])(*tl.selective_scan(*args))),

    Case("dropout", (X,), lambda x: x * kept() / 0.75, None, lambda t, x: x * t.tensor(kept()) / 0.75,
         call=lambda x: tl.dropout(x, 0.25, key=key())),
    constant("sample", (X,), lambda x: x.argmax(-1), lambda t, x: x.argmax(-1), options={"temp": 0}),
    constant("sample-narrowed", (X, positive(2), np.array(0.01)), lambda x, *_: x.argmax(-1),
             lambda t, x, *_: x.argmax(-1), call=lambda *args: tl.sample(*args, top_k=3, key=key())),
]
# fmt: on

DIFFERENTIABLE = [case for case in CASES if case.differentiable]
WITH_OPERANDS = [case for case in CASES if case.args]
