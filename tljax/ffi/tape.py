"""The tape: a record of the ops on tracked handles, and the backward pass over it."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from tljax import ops
from tljax.ffi.op import Op, Transfer
from tljax.ffi.values import is_traced

# A longer tape goes backward node by node, since compiling it whole would take seconds.
MAX_FUSED_NODES = 128
# After this many tapes in a row of a structure not seen before, only those that repeat are compiled whole.
MAX_NEW_PLANS = 8

_serials = itertools.count()


class Leaf:
    """Where gradients add up."""

    __slots__ = ("grad",)

    def __init__(self, grad: Array | None = None) -> None:
        self.grad = grad


class Node:
    """One op. It refers to the arrays that the op saw, so later changes to their handles do not reach it."""

    __slots__ = ("op", "operands", "parents", "serial", "settings")

    def __init__(self, op: Op, settings: tuple[Any, ...], operands: Any, parents: "Sequence[Origin]") -> None:
        self.op, self.settings, self.operands, self.parents = op, settings, operands, parents
        self.serial = next(_serials)


class Boundary:
    """Stands for history on the other side of `ffi.jit` or `ffi.functional`."""


Origin = Leaf | Node | Boundary | None

# For each node, newest first: its op and settings, the operands that want a gradient, and the slots to which
# those add. Slot i is node i's cotangent; slot ~i is leaf i's gradient.
Plan = tuple[tuple[Op, tuple[Any, ...], tuple[int, ...], tuple[int, ...]], ...]


def backward(root: Leaf | Node | Boundary, value: Array) -> None:
    """Add the gradients of `value`, whose origin is `root`, into its leaves, then free the nodes."""
    if isinstance(root, Leaf):
        root.grad = _add(root.grad, jnp.ones_like(value))
        return
    nodes = _newest_first(root)
    plan, leaves = _plan(nodes)
    arrays = (value, [node.operands for node in nodes], [leaf.grad for leaf in leaves])
    fusable = len(plan) <= MAX_FUSED_NODES and not is_traced(value)
    grads = _fused(plan)(*arrays) if fusable else _sweep(plan, *arrays)
    for leaf, grad in zip(leaves, grads, strict=True):
        leaf.grad = grad
    for node in nodes:
        node.operands, node.parents = None, ()


def _newest_first(root: Node | Boundary) -> list[Node]:
    found: set[Node] = set()
    pending: list[Origin] = [root]
    while pending:
        origin = pending.pop()
        if isinstance(origin, Node) and origin not in found:
            if origin.operands is None:
                raise ValueError("an earlier backward has freed this graph; run the forward pass again")
            found.add(origin)
            pending += origin.parents
        elif isinstance(origin, Boundary):
            raise ValueError(
                "backward cannot cross into or out of ffi.jit or ffi.functional; "
                "run the forward pass and backward on the same side, or detach the handle that crosses"
            )
    return sorted(found, key=operator.attrgetter("serial"), reverse=True)


def _plan(nodes: Sequence[Node]) -> tuple[Plan, list[Leaf]]:
    slots: dict[Any, int] = {node: slot for slot, node in enumerate(nodes)}
    leaves: list[Any] = []
    steps = []
    for node in nodes:
        wanted, targets = [], []
        for position, parent in enumerate(node.parents):
            if parent is not None:
                if parent not in slots:
                    slots[parent] = ~len(leaves)
                    leaves.append(parent)
                wanted.append(position)
                targets.append(slots[parent])
        steps.append((node.op, node.settings, tuple(wanted), tuple(targets)))
    return tuple(steps), leaves


def _sweep(plan: Plan, value: Array, operands: Sequence[Any], grads: Sequence[Array | None]) -> list[Any]:
    sums = {0: jnp.ones_like(value)} | {~i: grad for i, grad in enumerate(grads)}
    for slot, (op, settings, wanted, targets) in enumerate(plan):
        parts = op.pull_back(settings, wanted, sums.pop(slot), *operands[slot])
        for target, part in zip(targets, parts, strict=True):
            sums[target] = _add(sums.get(target), part)
    return [sums[~i] for i in range(len(grads))]


def _add(total: Array | None, part: Array) -> Array:
    return part if total is None else ops.add(total, part)


class _Fused:
    """A plan's sweep as one program, which saves a dispatch for each node once it has been compiled."""

    new_in_a_row = 0

    def __init__(self, plan: Plan) -> None:
        self._by_node = functools.partial(_sweep, plan)
        crosses_devices = any(isinstance(op, Transfer) for op, *_ in plan)
        self._program = self._by_node if crosses_devices else jax.jit(self._by_node)
        self._new = True

    def __call__(self, *arrays: Any) -> list[Any]:
        _Fused.new_in_a_row = _Fused.new_in_a_row + 1 if self._new else 0
        self._new = False
        return (self._program if _Fused.new_in_a_row <= MAX_NEW_PLANS else self._by_node)(*arrays)


_fused = functools.lru_cache(maxsize=128)(_Fused)
