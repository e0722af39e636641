"""One row of the table of cases, and what the checks do with it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np

import tljax as tl

# Compiling dominates these tests, and the arrays are tiny.
UNOPTIMIZED = {"xla_backend_optimization_level": 0}


@functools.cache
def _quickest_options():
    """XLA's older code generator takes half the time, in the releases that still have it."""
    options = UNOPTIMIZED | {"xla_cpu_use_fusion_emitters": False}
    try:
        jax.jit(jnp.negative, compiler_options=options)(1.0)
    except jax.errors.JaxRuntimeError:
        return UNOPTIMIZED
    return options


def quick_jit(function):
    return jax.jit(function, compiler_options=_quickest_options())


@dataclass(frozen=True, eq=False)
class Case:
    """`name` is the op's, with any variant after a dash. `options` are keywords for the op, unless `call`
    replaces the whole call. `formula(*args)` is the value in NumPy, and `gradient(g, *args)` the documented
    rule. `torch(torch, *args)` defaults to PyTorch's function of the op's name. `exempt` maps a reference
    that the row departs from on purpose ("torch" or "differences") to the reason.
    """

    name: str
    args: tuple
    formula: Callable
    gradient: Callable | None = None
    torch: Callable | None = None
    options: dict = field(default_factory=dict)
    call: Callable | None = None
    differentiable: bool = True
    exempt: dict = field(default_factory=dict)
    float32: bool = False

    def __str__(self):
        return self.name

    @property
    def op(self):
        return self.name.partition("-")[0]

    @property
    def floats(self):
        return tuple(i for i, x in enumerate(self.args) if x.dtype.kind == "f")

    @property
    def step(self):
        """The step for finite differences."""
        return 2e-3 if self.float32 else 1e-5

    def __call__(self, *args):
        return self.call(*args) if self.call else getattr(tl, self.op)(*args, **self.options)

    def loss(self, *args):
        """Curved, so that linear ops have second derivatives, and different for every element."""
        out = self(*args)
        return jnp.sum(jnp.sin(out + phases(out.shape).astype(out.dtype)))

    def grad(self, *args):
        return jax.grad(self.loss, self.floats)(*args)

    def results(self, *args):
        return self(*args), self.grad(*args) if self.differentiable else ()

    @functools.cached_property
    def compiled(self):
        """The value and gradients from the usual code generator. Every transform is compared with these."""
        return jax.jit(self.results, compiler_options=UNOPTIMIZED)

    def with_floats(self, floats):
        changed = dict(zip(self.floats, floats, strict=True))
        return [changed.get(i, x) for i, x in enumerate(self.args)]

    def pair(self, position):
        """The arguments, and the same with another valid value at one position."""
        x = self.args[position]
        other = np.asarray(0.9 * x if position in self.floats else np.roll(x, 1) if x.ndim else x - 1)
        return self.args, (*self.args[:position], other, *self.args[position + 1 :])

    def assert_close(self, actual, expected):
        tolerance = 1e-3 if self.float32 else 1e-6
        for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
            assert np.shape(ours) == np.shape(theirs)
            np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=False)


def phases(shape):
    return np.arange(np.prod(shape), dtype=float).reshape(shape)


def stack(trees, axis=0):
    return jax.tree.map(lambda *leaves: np.stack(leaves, axis), *trees)
