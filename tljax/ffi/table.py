"""The pure op behind each flat function, with the source's conventions for shapes and types."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from tljax import ops
from tljax.ffi.op import Op, Transfer
from tljax.ffi.values import F32, I64, as_f32, as_indices
from tljax.quant import qmatmul

_EQUAL_WITHIN = 1e-6


def _never_scalar(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda *arguments: jnp.atleast_1d(function(*arguments))


def _key(words: Array) -> Array:
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def _close(a: Array, b: Array) -> Array:
    if a.dtype != F32:
        return ops.eq(a, b)
    return ops.eq(a, b) | ops.lt(ops.abs(ops.sub(a, b)), _EQUAL_WITHIN)


def _position(find: Callable[..., Array], extreme: Callable[..., Array]) -> Op:
    def position(x: Array, axis: int | None, keepdims: bool) -> Array:
        if x.dtype == F32:
            return as_f32(find(x, axis, keepdims))
        # JAX cannot lower an argmax of i64 outside its 64-bit mode, so look for the first match instead.
        matches = ops.eq(x, extreme(x, axis, True))
        with jax.enable_x64(False):
            return as_f32(ops.argmax(matches, axis, keepdims))

    return Op(_never_scalar(position), exact=True, tracked=False)


def _sample(logits: Array, temp: Any, top_p: Any, key: Array) -> Array:
    return as_f32(
        ops.sample(ops.reshape(logits, (1, -1)), temp, 1.0 if top_p is None else top_p, key=_key(key))
    )


def _to_i64(x: Array) -> Array:
    with jax.enable_x64(True):
        return ops.cast(x, I64)


def _batch_norm(*arguments: Any) -> Array:
    result = ops.batch_norm(*arguments)
    return result[0] if isinstance(result, tuple) else result


ZEROS, ONES, CAUSAL_MASK = Op(ops.zeros), Op(ops.ones), Op(ops.causal_mask)
RANDN = Op(lambda key, shape: ops.randn(shape, key=_key(key)), data=0)
ROPE_COS = Op(lambda *settings: ops.rope_tables(*settings)[0])
ROPE_SIN = Op(lambda *settings: ops.rope_tables(*settings)[1])

ADD, SUB, MUL, REM = (Op(op, exact=True) for op in (ops.add, ops.sub, ops.mul, ops.rem))
DIV, POW, CLAMP = Op(ops.div), Op(ops.pow), Op(ops.clamp)
MATMUL = Op(_never_scalar(ops.matmul), exact=True)
NEG, ABS, RELU = (Op(op, exact=True) for op in (ops.neg, ops.abs, ops.relu))
SIGMOID, TANH, SILU = map(Op, (ops.sigmoid, ops.tanh, ops.silu))
GELU = Op(lambda x: ops.gelu(x, exact_grad=False))  # The flat API reproduces TL, its gradient included.
EXP, LOG, SIN, COS, TAN, SQRT = map(Op, (ops.exp, ops.log, ops.sin, ops.cos, ops.tan, ops.sqrt))

EQ = Op(_close, exact=True, tracked=False)
NEQ = Op(lambda a, b: ~_close(a, b), exact=True, tracked=False)
LT, LE, GT, GE = (Op(op, exact=True, tracked=False) for op in (ops.lt, ops.le, ops.gt, ops.ge))

SUM, MAX, MIN = (Op(_never_scalar(op), exact=True) for op in (ops.sum, ops.max, ops.min))
MEAN = Op(_never_scalar(ops.mean))
ARGMAX, ARGMIN = _position(ops.argmax, ops.max), _position(ops.argmin, ops.min)
SOFTMAX = Op(ops.softmax)
SAMPLE = Op(_sample, data=1, tracked=False)

TO_F32 = Op(ops.contiguous)
TO_I64 = Op(_to_i64, exact=True, tracked=False)
TO_DEVICE = Transfer()
SET = Op(lambda x, value, position: ops.set(x, position, value), exact=True, data=2, tracked=False)

RESHAPE, TRANSPOSE, CONTIGUOUS = (Op(op, exact=True) for op in (ops.reshape, ops.transpose, ops.contiguous))
NARROW, TRIL, REPEAT = (Op(op, exact=True) for op in (ops.narrow, ops.tril, ops.repeat_interleave))
REVERSE_AXES = Op(jnp.transpose, exact=True)
CAT = Op(lambda a, b, axis: ops.cat([a, b], axis), exact=True)

CONV2D, MAX_POOL2D, AVG_POOL2D = Op(ops.conv2d), Op(ops.max_pool2d), Op(ops.avg_pool2d)
LAYER_NORM, RMS_NORM, BATCH_NORM = Op(ops.layer_norm), Op(ops.rms_norm), Op(_batch_norm)
RUNNING_MEAN = Op(lambda *arguments: ops.batch_norm(*arguments)[1])
RUNNING_VAR = Op(lambda *arguments: ops.batch_norm(*arguments)[2])
DROPOUT = Op(
    lambda x, key, p: ops.dropout(x, p, key=None if key is None else _key(key), training=key is not None),
    data=1,
)
EMBEDDING = Op(lambda table, indices, *settings: ops.embedding(table, as_indices(indices), *settings), data=1)
CROSS_ENTROPY = Op(
    _never_scalar(lambda logits, labels: ops.cross_entropy(logits, as_indices(labels))), data=1
)
ROPE = Op(ops.rope, data=3)
QMATMUL = Op(lambda x, weight, kernel: qmatmul(x, weight, kernel=kernel), data=1)
