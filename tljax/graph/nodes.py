"""Tensors without data, the nodes that compute them, and graphs of nodes."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import lax

from tljax import ops
from tljax.graph.devices import op_name
from tljax.quant import QTensor, qmatmul
from tljax.quant.formats import FORMATS

_serials = itertools.count()


class Tensor:
    """The shape and type of a value in a graph. Make one with `tensor`, `apply` or `mul_mat`."""

    def __init__(self, abstract: Any, name: str, node: "Node | None" = None, data: Any = None) -> None:
        self.name = name
        self._abstract = abstract
        self._node = node
        self._data = data

    @property
    def shape(self) -> tuple[int, ...]:
        """In NumPy's order, which is the reverse of ggml's."""
        return self._abstract.shape

    @property
    def dtype(self) -> Any:
        """A NumPy dtype, or the name of a block format such as "Q4_K"."""
        return self._abstract.type if isinstance(self._abstract, QTensor) else self._abstract.dtype

    @property
    def nbytes(self) -> int:
        """What it takes of a backend's budget."""
        (array,) = jax.tree.leaves(self._abstract)
        return math.prod(array.shape) * array.dtype.itemsize

    def __repr__(self) -> str:
        return f"{self.name}: {self.dtype}{list(self.shape)}"


class Node:
    """One call of a pure op, whose array arguments are tensors."""

    def __init__(self, op: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self.name = op_name(op)
        self.serial = next(_serials)
        self._op = op
        leaves, self._structure = jax.tree.flatten((args, kwargs), is_leaf=is_packed)
        self._arguments = [_as_constant(leaf) for leaf in leaves]
        self.operands = tuple(dict.fromkeys(each for each in self._arguments if isinstance(each, Tensor)))
        self.results: tuple[Tensor, ...] = ()

    def evaluate(self, *operands: Any) -> Any:
        values = dict(zip(self.operands, operands, strict=True))
        filled = (values[each] if isinstance(each, Tensor) else each for each in self._arguments)
        args, kwargs = jax.tree.unflatten(self._structure, filled)
        # A weak type would promote one way inside a run of nodes, and another way across two runs.
        return jax.tree.map(_strongly_typed, self._op(*args, **kwargs))


@dataclass(frozen=True, repr=False)
class Graph:
    """What `build` returns: the outputs, and every node and leaf that they need."""

    outputs: tuple[Tensor, ...]
    _nodes: tuple[Node, ...]
    _leaves: tuple[Tensor, ...]

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """The tensors to set before computing."""
        return tuple(leaf for leaf in self._leaves if leaf._data is None)

    def __repr__(self) -> str:
        return f"Graph(inputs={list(self.inputs)}, nodes={len(self._nodes)}, outputs={list(self.outputs)})"


def tensor(shape: Sequence[int], dtype: Any = "float32", name: str | None = None) -> Tensor:
    """An input with no data yet. `dtype` may be a block format such as "Q4_K", for a matrix (n, k)."""
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        raise TypeError(f"a shape is a sequence of integers, got {shape!r}") from None
    if any(size < 0 for size in sizes):
        raise ValueError(f"a shape has no negative sizes, got {sizes}")
    name = name or f"input{next(_serials)}"
    if isinstance(dtype, str) and dtype in FORMATS:
        return Tensor(QTensor.abstract(dtype, sizes), name)
    try:
        abstract = jax.ShapeDtypeStruct(sizes, dtype)
    except TypeError:
        raise TypeError(f"unknown type {dtype!r}; use a NumPy dtype or one of {', '.join(FORMATS)}") from None
    if (narrowed := jax.dtypes.canonicalize_dtype(abstract.dtype, True)) != abstract.dtype:
        raise TypeError(f"{abstract.dtype} needs JAX's jax_enable_x64 setting; turn it on or use {narrowed}")
    return Tensor(abstract, name)


def apply(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A node for `op(*args, **kwargs)`, with tensors in place of arrays. Shape errors are raised now.

    Arrays and QTensors among the arguments become constants of the graph. The result is a tensor, or
    several, arranged as the op returns them.

    >>> from tljax import graph
    >>> graph.apply(tl.sum, graph.tensor((4, 2)), axis=1).shape
    (4,)
    """
    if not callable(op):
        raise TypeError(f"apply takes a function first, such as tljax.add, got {op!r}")
    node = Node(op, args, kwargs)
    abstract = jax.eval_shape(node.evaluate, *(operand._abstract for operand in node.operands))
    leaves, structure = jax.tree.flatten(abstract, is_leaf=is_packed)
    suffixes = [""] if len(leaves) == 1 else [f".{i}" for i in range(len(leaves))]
    node.results = tuple(
        Tensor(_describe(leaf), f"{node.name}#{node.serial}{suffix}", node)
        for leaf, suffix in zip(leaves, suffixes, strict=True)
    )
    return jax.tree.unflatten(structure, node.results)


def mul_mat(a: Any, b: Any, *, activations: str = "f32") -> Tensor:
    """ggml's product `b @ a.T`, of a [..., n, k] and b [..., m, k].

    `a` may be quantized, as a QTensor or a tensor of a block format; `activations` is then `qmatmul`'s.
    """

    def mul_mat(a: Any, b: Any) -> jax.Array:
        if isinstance(b, QTensor):
            raise TypeError("mul_mat takes the quantized weight first, but its second operand is quantized")
        if len(a.shape) < 2 or a.shape[-1:] != b.shape[-1:]:
            raise ValueError(f"mul_mat takes a [..., n, k] and b [..., m, k], got {a.shape} and {b.shape}")
        if isinstance(a, QTensor):
            return qmatmul(b, a, activations)
        return ops.matmul(b, ops.transpose(a, -2, -1))

    for operand in (a, b):
        if not isinstance(operand, Tensor | QTensor | np.ndarray | jax.Array):
            raise TypeError(f"mul_mat takes tensors, arrays or a QTensor, got {type(operand).__name__}")
    return apply(mul_mat, a, b)


def build(*outputs: Tensor) -> Graph:
    """The graph that computes `outputs`, with its nodes in the order in which they were described."""
    if not outputs or not all(isinstance(output, Tensor) for output in outputs):
        raise TypeError(f"build takes one or more tensors, got {outputs}")
    reached: dict[Tensor, None] = {}
    pending = list(reversed(outputs))
    while pending:
        if (current := pending.pop()) not in reached:
            reached[current] = None
            pending += reversed(current._node.operands) if current._node else ()
    nodes = sorted({each._node for each in reached if each._node}, key=lambda node: node.serial)
    leaves = tuple(each for each in reached if each._node is None)
    return Graph(tuple(dict.fromkeys(outputs)), tuple(nodes), leaves)


def is_packed(value: Any) -> bool:
    return isinstance(value, QTensor)


def _describe(value: Any) -> Any:
    return jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), value)


def _strongly_typed(result: Any) -> Any:
    kind = jax.typeof(result)
    return lax.convert_element_type(result, kind.dtype) if kind.weak_type else result


def _as_constant(argument: Any) -> Any:
    """Data becomes an argument, since XLA would fold a captured packed weight into a dense one."""
    if isinstance(argument, np.ndarray):
        argument = jax.device_put(argument.copy())
    if not isinstance(argument, jax.Array | QTensor):
        return argument
    data = jax.tree.map(_strongly_typed, argument)
    return Tensor(_describe(data), f"constant{next(_serials)}", data=data)
