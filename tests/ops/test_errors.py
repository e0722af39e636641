"""A mistake is an error of one line that names the op and what arrived."""

import jax
import numpy as np
import pytest

import tljax as tl

X, IMAGE, HEADS = np.ones((2, 3)), np.ones((1, 4, 3, 3)), np.ones((2, 3, 4))
TABLE, VECTOR = np.ones((4, 2)), np.ones(3)

MISTAKES = [
    ("add", (X, np.ones(2)), ValueError, "(2, 3) and (2,)"),
    ("add", ([1, 2], X), TypeError, "list"),
    ("mul", (X, None), TypeError, "NoneType"),
    ("exp", (1j,), TypeError, "complex"),
    ("neg", (np.array(True),), TypeError, "bool"),
    ("lt", (X, X.T), ValueError, "(3, 2)"),
    ("clamp", (X, np.ones(2)), ValueError, "(2,)"),
    ("sum", (X, 2), ValueError, "axis 2 is out of range for shape (2, 3)"),
    ("sum", (X, 1.0), TypeError, "1.0"),
    ("mean", (X, (1, -1)), ValueError, "twice"),
    ("max", (np.ones((0, 2)), 0), ValueError, "(0, 2)"),
    ("argmax", (X, -3), ValueError, "axis -3"),
    ("softmax", (1.0,), ValueError, "shape ()"),
    ("cross_entropy", (X, np.ones(2)), TypeError, "float32"),
    ("cross_entropy", (X, np.ones(3, int)), ValueError, "(2, 3) and (3,)"),
    ("matmul", (X, X), ValueError, "(2, 3) and (2, 3)"),
    ("matmul", (1.0, X), ValueError, "() and (2, 3)"),
    ("matmul", (HEADS, np.ones((3, 4, 1))), ValueError, "(3, 4, 1)"),
    ("reshape", (X, (4, -1)), ValueError, "(4, -1)"),
    ("reshape", (X, (-1, -1)), ValueError, "(-1, -1)"),
    ("transpose", (X, 0), ValueError, "got 0"),
    ("squeeze", (X, 0), ValueError, "(2, 3)"),
    ("unsqueeze", (X, 3), ValueError, "axis 3"),
    ("slice", (X, 0, 0, 1, 0), ValueError, "step"),
    ("narrow", (X, 1, 2, 2), ValueError, "2 elements from 2"),
    ("cat", ([X, X.T],), ValueError, "(3, 2)"),
    ("cat", ([],), ValueError, "none"),
    ("cat", (X, 0), TypeError, "a single value"),
    ("repeat_interleave", (X, -1), ValueError, "-1"),
    ("tril", (VECTOR,), ValueError, "(3,)"),
    ("new", ([1, 2, 3], (2, 2)), ValueError, "(2, 2)"),
    ("zeros", ((2, -1),), ValueError, "-1"),
    ("causal_mask", (2, "int32"), TypeError, "int32"),
    ("cast", (X, "float33"), TypeError, "float33"),
    ("get", (X, 6), IndexError, "index 6"),
    ("get", (X, (1,)), ValueError, "(1,)"),
    ("get", (X, 1.0), TypeError, "float32"),
    ("set", (X, (0, -4), 1.0), IndexError, "(0, -4)"),
    ("set", (X, 0, VECTOR), ValueError, "(3,)"),
    ("embedding", (X, VECTOR), TypeError, "float32"),
    ("embedding", (VECTOR, 0), ValueError, "(3,)"),
    ("embedding", (X, 0, 2), ValueError, "padding_idx 2"),
    ("layer_norm", (X, np.ones(2)), ValueError, "(2,)"),
    ("rms_norm", (X, None, -1.0), ValueError, "-1.0"),
    ("batch_norm", (X, VECTOR, np.ones(2)), ValueError, "running_var"),
    ("batch_norm", (X[:1], VECTOR, VECTOR, None, None, True), ValueError, "(1, 3)"),
    ("conv2d", (X, IMAGE), ValueError, "(2, 3)"),
    ("conv2d", (IMAGE, IMAGE, None, 1, 0, 1, 2), ValueError, "groups=2"),
    ("conv2d", (IMAGE, IMAGE, None, 1, 0, 2), ValueError, "dilation 2"),
    ("conv2d", (IMAGE, IMAGE, None, 0), ValueError, "stride must be at least 1, got 0"),
    ("causal_conv1d", (X, X), ValueError, "weight [channels, size]"),
    ("causal_conv1d", (X, X.T, X), ValueError, "= (1, 3), got (2, 3)"),
    ("gated_delta_rule", (X, X, X, X, X), ValueError, "key_dim]"),
    ("gated_delta_rule", (*[X[..., None]] * 3, X, X, X), ValueError, "= (3, 1, 1), got (2, 3)"),
    ("selective_scan", (X, X, X, X, X), ValueError, "groups, state_size]"),
    ("selective_scan", (X[..., None], X, X[0], *[X[:, :2, None]] * 2), ValueError, "3 heads do not make 2"),
    ("selective_scan", (X[..., None], X, X[0], *[X[..., None]] * 2, X), ValueError, "(3, 1, 1), got (2, 3)"),
    ("max_pool2d", (IMAGE, 4), ValueError, "kernel_size 4"),
    ("avg_pool2d", (IMAGE, 2, 2, 2), ValueError, "got 2"),
    ("rope_tables", (4, 3), ValueError, "got 3"),
    ("rope_tables", (4, 4, 10.0, VECTOR), ValueError, "(3,)"),
    ("rope", (HEADS, TABLE, TABLE, 3), ValueError, "position 3"),
    ("rope", (X, TABLE, TABLE), ValueError, "(2, 3)"),
    ("attention", (HEADS, HEADS[:, :2], HEADS[:, :2]), ValueError, "(2, 2, 4)"),
    (
        "attention",
        (HEADS, HEADS, HEADS, None, True, None, 0, None, X),
        ValueError,
        "sinks must have shape (3,)",
    ),
    ("attention", (HEADS, HEADS, HEADS, X), ValueError, "mask (2, 3)"),
    ("attention", (HEADS, HEADS, HEADS, np.ones(2, int)), TypeError, "int32"),
    ("dropout", (X, 1.5), ValueError, "1.5"),
    ("dropout", (X, 0.5), ValueError, "key"),
    ("sample", (X,), ValueError, "key"),
    ("sample", (X, 0, -0.5), ValueError, "-0.5"),
    ("sample", (X, 0, 1, -1), ValueError, "top_k"),
    ("jvp", (tl.exp, X, X), TypeError, "ndarray"),
    ("jvp", (tl.exp, [X], [X, X]), TypeError, "structure"),
    ("jvp", (tl.exp, [X], [X.T]), ValueError, "(3, 2)"),
    ("jvp", (tl.exp, [X], [X.astype("float16")]), TypeError, "float16"),
]


@pytest.mark.parametrize(("name", "args", "kind", "arrived"), MISTAKES, ids=[row[0] for row in MISTAKES])
def test_error_names_the_op_and_what_arrived(name, args, kind, arrived):
    with pytest.raises(kind) as caught:
        getattr(tl, name)(*args)
    message = str(caught.value)
    assert message.startswith(f"{name}: ")
    assert arrived in message
    assert "\n" not in message


def test_a_traced_axis_is_an_error_that_says_what_to_do():
    with pytest.raises(TypeError, match=r"sum: axis .* make it static"):
        jax.jit(tl.sum)(X, 0)


def test_settings_may_be_lists_or_arrays():
    shapes = [tl.sum(X, axis).shape for axis in ([0], np.array([0]), np.int64(0), jax.numpy.array(0))]
    assert shapes == [(3,)] * 4
